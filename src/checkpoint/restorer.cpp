#include "checkpoint/restorer.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <tuple>

#include "base/checksum.h"
#include "base/fair_shares.h"
#include "base/text.h"
#include "optim/fields.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

using Bytes = std::span<std::byte>;

std::string describe(const std::vector<std::uint64_t>& shape) {
  std::string text;
  for (const std::uint64_t size : shape) text += concat(text.empty() ? "" : ", ", size);
  return concat('(', text, ')');
}

[[noreturn]] void throw_another_models(const CheckpointFiles::Tensor& tensor,
                                       const TensorInfo& here) {
  throw CheckpointError(concat(tensor.file->buffered.path().string(),
                               " is another model's: ", tensor.key, " is ", tensor.info.dtype, ' ',
                               describe(tensor.info.shape), " there, and ", here.dtype, ' ',
                               describe(here.shape), " here"));
}

/// Fills a home in any tier from its start.
class HomeWriter {
 public:
  HomeWriter(Context& context, Ring& ring, const Home& home)
      : context_(context), ring_(ring), home_(home) {}

  /// Where the next bytes go. Not empty, until the home is full.
  Bytes room() {
    if (part_.empty()) {
      const bool in_ram = !home_.memory.on_device() && first_byte_ < home_.memory_bytes();
      part_ = in_ram ? home_.memory.bytes() : ring_.take();
      part_ = part_.first(std::min(part_.size(), home_.size_bytes - first_byte_));
      context_.device->note_host_access(part_, Access::write);
    }
    return part_.subspan(used_bytes_);
  }

  void advance(std::size_t size_bytes) {
    used_bytes_ += size_bytes;
    if (used_bytes_ < part_.size()) return;
    if (home_.memory.on_device()) {
      Device& device = *context_.device;
      device.upload(home_.memory.bytes().subspan(first_byte_, part_.size()), part_);
      block_on(device, device.record(device.upload_stream()), Wait::load_after_upload);
      context_.ledger.moved(Route::upload, home_.field, part_.size());
    } else if (first_byte_ >= home_.memory_bytes()) {
      const Bytes pages(part_.data(), round_up(part_.size(), kPageBytes));
      ring_.start(pages, [&](Ring::Done done) {
        context_.disk->submit(home_.transfer(nvme::Direction::write, first_byte_, pages),
                              std::move(done));
      });
    }
    first_byte_ += std::exchange(used_bytes_, 0);
    part_ = {};
  }

 private:
  Context& context_;
  Ring& ring_;
  const Home& home_;
  std::size_t first_byte_ = 0;
  Bytes part_;
  std::size_t used_bytes_ = 0;
};

/// Fills a home of a smaller moment, from fp32 values that come in parts of any size.
void write_narrowed(const Record& record, Field moment, TensorReader& reader, HomeWriter& home) {
  // A page at most, since that is all the room that a home is sure to have.
  std::array<float, kPageBytes / 2> buffer{};
  const Bytes wide = std::as_writable_bytes(std::span(buffer));
  std::size_t used_bytes = 0;
  const auto flush = [&] {
    const std::size_t size_bytes = used_bytes / sizeof(float) * record.bytes_each(moment);
    record.narrow(moment, wide.first(std::exchange(used_bytes, 0)), home.room().first(size_bytes));
    home.advance(size_bytes);
  };
  reader.read_next([&](std::span<const std::byte> part) {
    while (!part.empty()) {
      const std::size_t size_bytes = std::min(part.size(), wide.size() - used_bytes);
      std::memcpy(&wide[used_bytes], part.data(), size_bytes);
      used_bytes += size_bytes;
      part = part.subspan(size_bytes);
      if (used_bytes == wide.size()) flush();
    }
  });
  if (used_bytes > 0) flush();
}

}  // namespace

Restorer::Restorer(Context& context, const std::function<Record&(RecordId)>& record_of,
                   const CheckpointFiles& checkpoint, std::span<const NamedRecord> records,
                   FileSystem& files, Bytes memory)
    : context_(context), checkpoint_(checkpoint), memory_(memory), engine_(files.make_engine()) {
  std::set<RecordId> seen;
  for (const NamedRecord& named : records) {
    Record& record = record_of(named.record);
    if (!seen.insert(record.id).second) {
      throw UsageError(concat(record.demand.name, " appears twice in one load"));
    }
    const TensorInfo counted{record.packed ? named.packed_dtype : "U8", named.shape};
    if (format::size_bytes(counted) != record.demand.elements) {
      throw UsageError(concat("the shape of ", named.key, " does not match its ",
                              record.demand.elements, " elements"));
    }
    if (record.packed) {
      if (!named.with_weight) continue;
      const Tensor& weight = checkpoint.at(named.key);
      if (weight.info != counted) throw_another_models(weight, counted);
      targets_.push_back({&weight, &record, Field::weight});
      continue;
    }
    if (named.with_weight && !record.state_only) {
      const Tensor& weight = checked(checkpoint.at(named.key), named, record.dtype);
      const bool splits = weight.info.dtype != format::name_of(record.dtype);
      targets_.push_back({&weight, &record, Field::weight, splits, splits && named.with_master});
    }
    resets_.push_back({&record, named.with_weight, named.with_state,
                       named.with_state ? read_step_count(named) : 0});
    for (const Field moment : {Field::moment1, Field::moment2}) {
      const Tensor* saved = checkpoint.find(format::key_of(named.key, moment));
      if (saved == nullptr || !named.with_state) continue;
      targets_.push_back({&checked(*saved, named, DType::fp32), &record, moment});
    }
  }
  std::ranges::sort(targets_, {}, [](const Target& target) {
    return std::tuple(target.tensor->file->direct.descriptor(), target.tensor->first_byte);
  });
}

const Restorer::Tensor& Restorer::checked(const Tensor& tensor, const NamedRecord& named,
                                          DType type) const {
  const TensorInfo& info = tensor.info;
  if (info.shape == named.shape && (info.dtype == "F32" || info.dtype == format::name_of(type))) {
    return tensor;
  }
  throw_another_models(tensor, {std::string(format::name_of(type)), named.shape});
}

std::int64_t Restorer::read_step_count(const NamedRecord& named) const {
  const Tensor* saved = checkpoint_.find(format::step_key_of(named.key));
  if (saved == nullptr) return 0;
  std::int64_t count = -1;
  if (saved->info == TensorInfo{"I64"}) {
    const Bytes bytes = std::as_writable_bytes(std::span(&count, 1));
    saved->file->buffered.read(saved->first_byte, bytes);
    saved->check(Checksum().add(bytes).value());
  }
  if (count >= 0) return count;
  throw CheckpointError(
      concat(saved->file->buffered.path().string(), ": ", saved->key, " is not a step count"));
}

void Restorer::verify(const std::function<bool()>& cancelled, int share, int shares) {
  std::vector<const Tensor*> tensors;
  FairShares readers(shares);
  for (const Tensor& tensor : checkpoint_.all()) {
    if (readers.take(tensor.size_bytes) == share) tensors.push_back(&tensor);
  }
  Ring reads(memory_, kTransferBlocks);
  TensorReader reader(reads, *engine_, tensors);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (cancelled()) throw CheckpointError("the load was cancelled");
    reader.read_next([](std::span<const std::byte> /*part*/) {});
  }
}

void Restorer::add_demands(std::vector<Demand>& demands) const {
  for (const Target& target : targets_) {
    const Field field = target.keeps_remainder ? Field::remainder : target.field;
    demands[target.record->id].element_bytes[field] = target.record->bytes_each(field);
    if (target.field == Field::weight) demands[target.record->id].in_file = false;
  }
}

void Restorer::reset() {
  for (const Reset& reset : resets_) {
    for (const Field field : kStateFields) {
      if (field == Field::remainder ? reset.with_weight : reset.with_state) {
        Fields::clear(*reset.record, field);
      }
    }
    if (reset.with_state) reset.record->step_count = reset.step_count;
  }
}

void Restorer::throw_half_loaded(const CheckpointError& cause) {
  throw IoError(concat(cause.what(), ". It was sound a moment before, and is half loaded; ",
                       "check the drive, and load into a new model"));
}

void Restorer::write() {
  reset();
  std::vector<const Tensor*> tensors;
  tensors.reserve(targets_.size());
  for (const Target& target : targets_) tensors.push_back(target.tensor);
  Ring reads(memory_.first(memory_.size() / 2), kTransferBlocks / 2);
  Ring writes(memory_.last(memory_.size() / 2), kTransferBlocks / 2);
  TensorReader reader(reads, *engine_, tensors);
  try {
    for (const Target& target : targets_) write(target, reader, writes);
    writes.await_all();
  } catch (const CheckpointError& error) {
    throw_half_loaded(error);
  }
}

void Restorer::write(const Target& target, TensorReader& reader, Ring& writes) {
  Record& record = *target.record;
  const std::size_t each = record.bytes_each(target.field);
  const std::size_t rest_each = remainder_bytes(record.dtype);
  HomeWriter main(context_, writes, record.homes[target.field]);
  if (record.is_narrowed(target.field)) {
    write_narrowed(record, target.field, reader, main);
    record.homes[target.field].blank = false;
    return;
  }
  HomeWriter remainder(context_, writes, record.homes[Field::remainder]);
  std::vector<std::byte> dropped(target.splits && !target.keeps_remainder ? kPageBytes : 0);

  reader.read_next([&](std::span<const std::byte> part) {
    while (!part.empty()) {
      const Bytes room = main.room();
      if (!target.splits) {
        const std::size_t size_bytes = std::min(part.size(), room.size());
        std::memcpy(room.data(), part.data(), size_bytes);
        main.advance(size_bytes);
        part = part.subspan(size_bytes);
        continue;
      }
      const Bytes rest = target.keeps_remainder ? remainder.room() : Bytes(dropped);
      const std::size_t count =
          std::min({part.size() / sizeof(float), room.size() / each, rest.size() / rest_each});
      cpu_adam::split_master(record.dtype, part.first(count * sizeof(float)),
                             room.first(count * each), rest.first(count * rest_each));
      main.advance(count * each);
      if (target.keeps_remainder) remainder.advance(count * rest_each);
      part = part.subspan(count * sizeof(float));
    }
  });
  record.homes[target.field].blank = false;
  if (target.keeps_remainder) record.homes[Field::remainder].blank = false;
}

}  // namespace tierflow
