// The ranks divide the checking of a checkpoint, and then each reads its own parts.

#include <algorithm>
#include <array>

#include "base/checksum.h"
#include "base/text.h"
#include "checkpoint/restorer.h"
#include "shard/shards.h"

namespace tierflow {
namespace {

/// Turns masters into weights where they lie, and returns these.
std::span<std::byte> drop_remainders(DType type, std::span<std::byte> masters) {
  constexpr std::size_t kAtOnce = 1024;
  std::array<std::byte, kAtOnce * sizeof(float)> weights{};
  std::array<std::byte, kAtOnce * sizeof(float)> remainders{};
  const std::size_t each = element_bytes(type);
  const std::size_t elements = masters.size() / sizeof(float);
  for (std::size_t first = 0; first < elements; first += kAtOnce) {
    const std::size_t count = std::min(kAtOnce, elements - first);
    const std::span<std::byte> part = std::span(weights).first(count * each);
    cpu_adam::split_master(type, masters.subspan(first * sizeof(float), count * sizeof(float)),
                           part, std::span(remainders).first(count * remainder_bytes(type)));
    std::ranges::copy(part, masters.subspan(first * each).begin());
  }
  return masters.first(elements * each);
}

void read_own_parts(Shards& shards, const Restorer::Target& target) {
  const Sharded& tensor = shards.tensors[target.record->id];
  const Source source{tensor.id, target.field, target.keeps_remainder};
  const std::size_t each = tensor.packed ? 1 : format::element_bytes(target.tensor->info);
  for (const HeldStripe& stripe : tensor.stripes) {
    const Range own = stripe.of(Side::own, shards.sharding.rank);
    if (own.count == 0) continue;
    std::span<std::byte> values = shards.wire.host_cell().first(own.count * each);
    try {
      target.tensor->file->buffered.read(target.tensor->first_byte + own.first * each, values);
    } catch (const CheckpointError& error) {
      Restorer::throw_half_loaded(error);
    }
    if (target.splits && !target.keeps_remainder) values = drop_remainders(tensor.dtype, values);
    shards.values.write_own(source, stripe, 0, values);
  }
}

}  // namespace

void Shards::load(const CheckpointFiles& checkpoint, std::span<const NamedRecord> records,
                  const std::function<bool()>& cancelled) {
  Checksum contents;
  for (const auto& tensor : checkpoint.all()) {
    contents.add(std::as_bytes(std::span(&tensor.checksum, 1)));
  }
  std::string subject = concat("load a checkpoint\none with the checksum ", contents.value());
  for (const NamedRecord& named : records) {
    gatherer.check_unused(tensors.at(named.record), "load");
    subject +=
        concat('\n', named.key, " for record ", named.record, named.with_state ? " with state" : "",
               named.with_master ? "" : " rounded", named.with_weight ? "" : " without its weight");
  }
  meetings.call(subject);

  std::optional<Restorer> restorer;
  channel.agree([&] {
    restorer.emplace(
        *core->context, [&](RecordId id) -> Record& { return tensors.at(id); }, checkpoint, records,
        *core->files, core->call([&] { return core->transfer_memory(); }));
    restorer->verify([&] { return cancelled && cancelled(); }, channel.rank(), channel.size());
  });
  std::vector<Demand> wholes = tensors.demands();
  restorer->add_demands(wholes);
  reserve(wholes);

  restorer->reset();
  channel.attempt([&] {
    for (const NamedRecord& named : records) {
      const Sharded& tensor = tensors[named.record];
      for (const Field field : kStateFields) {
        if (!tensor.homes[field].blank) continue;
        tensors.for_each_local(tensor, field, [&](Record& own) { Fields::clear(own, field); });
      }
    }
    for (const Restorer::Target& target : restorer->targets()) read_own_parts(*this, target);
  });
  for (const Restorer::Target& target : restorer->targets()) {
    target.record->homes[target.field].blank = false;
    if (target.keeps_remainder) target.record->homes[Field::remainder].blank = false;
  }
  for (const NamedRecord& named : records) {
    const Sharded& tensor = tensors[named.record];
    values.publish(tensor, {0, tensor.stripes.size()});
  }
  channel.exchange();
}

}  // namespace tierflow
