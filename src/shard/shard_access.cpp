// Reads, writes and clears fields of whole tensors, with the ranks that each needs.

#include <algorithm>

#include "base/checksum.h"
#include "base/text.h"
#include "shard/shards.h"

namespace tierflow {
namespace {

std::string describe(const char* verb, const Sharded& tensor, const Source& source, Range range) {
  return concat(verb, " the ", source.master ? "master" : name(source.field), " of ",
                tensor.demand.name, "\nrecord ", tensor.id, " from element ", range.first, " to ",
                range.end());
}

void read_shards(Shards& shards, const Source& source, std::size_t first,
                 std::span<std::byte> values) {
  const Sharded& tensor = shards.tensors.at(source.tensor);
  const std::size_t each = source.bytes_each(tensor);
  const Range range{first, values.size() / each};
  const auto copy = [&](std::span<const std::byte> part) {
    std::ranges::copy(part, values.begin());
    values = values.subspan(part.size());
  };
  if (source.field != Field::gradient) return shards.meetings.read(source, range, copy);
  // A rank that has gone on may have cleared its part.
  shards.reduce();
  shards.meetings.call(describe("read", tensor, source, range));
  shards.values.read(source, range, copy);
  shards.channel.exchange();
}

void write_shards(Shards& shards, const Source& source, std::size_t first,
                  std::span<const std::byte> values) {
  Sharded& tensor = shards.tensors.at(source.tensor);
  const std::size_t each = source.bytes_each(tensor);
  if (values.empty()) return;
  if (source.field == Field::weight) shards.gatherer.check_unused(tensor, "write a weight");
  if (source.field == Field::gradient) shards.reduce();
  shards.meetings.call(describe("write", tensor, source, {first, values.size() / each}));

  const Field field = source.master ? Field::remainder : source.field;
  if (field == Field::gradient || tensor.demand.element_bytes[field] != tensor.bytes_each(field)) {
    std::vector<Demand> wholes = shards.tensors.demands();
    wholes[tensor.id].element_bytes[field] = tensor.bytes_each(field);
    shards.reserve(wholes);
  }
  const Message checksum = Message().put(Checksum().add(values).value());
  const bool same =
      std::ranges::all_of(shards.channel.exchange(checksum),
                          [&](const Message& other) { return other.bytes() == checksum.bytes(); });
  shards.values.write(source, first, values, same);
  shards.channel.exchange();
  if (field != Field::gradient) return;
  tensor.gradient.scale = 1;
  if (values.size() == each * tensor.demand.elements) tensor.history = {};
  shards.reducer.changed(tensor);
  shards.reducer.share_summaries();
}

/// Reads the whole weight.
std::uint64_t weight_checksum(Shards& shards, const Sharded& tensor) {
  Checksum checksum;
  shards.meetings.read({tensor.id}, {0, tensor.demand.elements},
                       [&](std::span<const std::byte> part) { checksum.add(part); });
  return checksum.value();
}

/// The remainder counts if the whole weight has this checksum. No part of it has, so the local
/// records keep theirs aside until they are told.
void await_weight(Shards& shards, Sharded& tensor, std::uint64_t checksum) {
  tensor.awaited_checksum.reset();
  if (weight_checksum(shards, tensor) != checksum) tensor.awaited_checksum = checksum;
  shards.tensors.for_each_local(tensor, Field::remainder, [&](Record& own) {
    own.awaited_checksum = tensor.awaited_checksum;
  });
}

}  // namespace

void Shards::clear(Record& record, Field field) {
  Sharded& tensor = tensors[record.id];
  if (field == Field::gradient) return reducer.clear(tensor);
  // Another rank may still be reading it.
  meetings.call(describe("clear", tensor, {record.id, field}, {0, tensor.demand.elements}));
  Fields::clear(tensor, field);
  tensors.for_each_local(tensor, field, [&](Record& own) { Fields::clear(own, field); });
}

void Shards::read(Record& record, Field field, std::size_t first, std::span<std::byte> bytes) {
  read_shards(*this, {record.id, field}, first, bytes);
}

void Shards::write(Record& record, Field field, std::size_t first,
                   std::span<const std::byte> bytes) {
  write_shards(*this, {record.id, field}, first, bytes);
  if (field == Field::weight && record.awaited_checksum) {
    await_weight(*this, tensors[record.id], *record.awaited_checksum);
  }
}

void Shards::read_master(Record& record, std::size_t first, std::span<float> masters) {
  read_shards(*this, {record.id, Field::weight, true}, first, std::as_writable_bytes(masters));
}

void Shards::write_master(Record& record, std::size_t first, std::span<const float> masters) {
  write_shards(*this, {record.id, Field::weight, true}, first, std::as_bytes(masters));
  record.homes[Field::remainder].blank = record.dtype == DType::fp32;
  record.awaited_checksum.reset();
}

std::uint64_t Shards::remainder_checksum(Record& record) {
  return record.awaited_checksum ? *record.awaited_checksum
                                 : weight_checksum(*this, tensors[record.id]);
}

void Shards::restore_remainder(Record& record, std::span<const std::byte> bytes,
                               std::uint64_t checksum) {
  write_shards(*this, {record.id, Field::remainder}, 0, bytes);
  await_weight(*this, tensors[record.id],
               channel.exchange(Message().put(checksum))[0].take<std::uint64_t>());
}

}  // namespace tierflow
