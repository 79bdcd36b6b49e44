#include "tierflow/runtime.h"

#include <utility>

#include "base/text.h"
#include "runtime/arguments.h"
#include "runtime/core.h"

namespace tierflow {
namespace {

/// A forked child has neither the threads nor the memory, so it must not run the destructor.
void abandon_if_forked(std::shared_ptr<Backend>& backend) {
  if (!backend || !backend->forked()) return;
  union Abandoned {
    std::shared_ptr<Backend> backend;
    ~Abandoned() {}
  } const abandoned{std::move(backend)};
}

void check_not_carry(Field field) {
  if (field == Field::carry) throw UsageError("a carry is part of its gradient; use that");
}

void update_in_turn(Backend& backend, std::span<const Group> groups, Stream stream,
                    bool ends_step) {
  backend.call([&] {
    check_groups(backend, groups);
    const Tracer::Interlude traced(backend.compute_tracer, stream, ends_step ? "" : "backward");
    backend.update(groups, stream, ends_step);
  });
}

}  // namespace

Backend::Turn::Turn(Backend& backend) : backend_(backend) {
  if (backend.forked()) {
    throw UsageError(
        "offloaded tensors cannot be used in a forked process, such as a DataLoader worker");
  }
  if (backend.caller_ == std::this_thread::get_id()) {
    throw UsageError(
        "offloaded tensors cannot be used by a signal handler while they are loaded or ranks meet");
  }
  lock_ = std::unique_lock(backend.calls_);
  backend.caller_ = std::this_thread::get_id();
}

Lease& Lease::operator=(Lease&& other) noexcept {
  if (this == &other) return *this;
  release();
  backend_ = std::move(other.backend_);
  pieces_ = std::move(other.pieces_);
  weights_ = std::move(other.weights_);
  stream_ = other.stream_;
  return *this;
}

void Lease::release() noexcept {
  abandon_if_forked(backend_);
  if (const auto backend = std::move(backend_)) backend->release(pieces_, weights_, stream_);
  weights_.clear();
}

Runtime::Runtime(const Config& config) : backend_(std::make_shared<Core>(config)) {}

Runtime::Runtime(std::shared_ptr<Backend> backend) : backend_(std::move(backend)) {}

Runtime::~Runtime() { abandon_if_forked(backend_); }

std::vector<RecordId> Runtime::add(std::span<const TensorSpec> tensors) {
  return backend_->call(
      [&] { return tensors.empty() ? std::vector<RecordId>() : backend_->add(tensors); });
}

void Runtime::remove(std::span<const RecordId> records) {
  backend_->call([&] { backend_->remove(records); });
}

void Runtime::expect(std::span<const TensorSpec> tensors, std::optional<int> moments) {
  backend_->call(
      [&] { backend_->expect(tensors, moments ? fields_for(*moments) : std::vector<Field>()); });
}

void Runtime::reserve(std::span<const Reservation> reservations) {
  backend_->call([&] {
    for (const Reservation& one : reservations) check_not_packed(backend_->at(one.record));
    backend_->reserve(reservations);
  });
}

void Runtime::set_moment_type(std::span<const RecordId> records, MomentType type) {
  backend_->call([&] {
    std::vector<NewMomentType> changes;
    for (const RecordId id : records) {
      const Record& record = trainable(backend_->at(id));
      const MomentType suited = moment_type_for(record.demand.elements, type);
      if (suited != record.moment_type) changes.push_back({id, suited});
    }
    if (!changes.empty()) backend_->retype_moments(changes);
  });
}

Lease Runtime::acquire(std::span<const RecordId> records, Stream stream) {
  std::vector<Slice> slices;
  backend_->call([&] {
    for (const RecordId id : records) slices.push_back({id, 0, backend_->at(id).demand.elements});
  });
  return acquire_slices(slices, stream);
}

Lease Runtime::acquire_slices(std::span<const Slice> slices, Stream stream) {
  return backend_->call([&] {
    for (const Slice& slice : slices) check_slice(with_weight(backend_->at(slice.record)), slice);
    const Tracer::Interlude traced(
        backend_->compute_tracer, stream,
        slices.empty() ? std::string_view() : backend_->at(slices.back().record).demand.name);
    Grant grant = backend_->acquire(slices, stream);
    Lease lease;
    lease.backend_ = backend_;
    lease.pieces_ = std::move(grant.pieces);
    lease.weights_ = std::move(grant.weights);
    lease.stream_ = stream;
    Device& device = *backend_->local().context->device;
    for (const auto weight : lease.weights_) device.note_compute_read(stream, weight);
    return lease;
  });
}

std::size_t Runtime::tile_bytes() {
  return backend_->call([&] { return backend_->window_bytes() / 4; });
}

bool Runtime::fits_as_block(std::span<const RecordId> records) {
  return backend_->call([&] {
    std::uint64_t room_bytes = 0;
    for (const RecordId id : records) {
      const Record& record = backend_->at(id);
      if (backend_->streams(record)) room_bytes += record.demand.bytes(Field::weight);
    }
    return room_bytes <= backend_->window_bytes() / 2;
  });
}

std::optional<StashId> Runtime::stash(std::span<const std::byte> values, Stream stream) {
  Core& core = backend_->local();
  return core.call([&] { return core.activations.stash(values, stream); });
}

void Runtime::restore(StashId stash, std::span<std::byte> values, Stream stream) {
  Core& core = backend_->local();
  core.call([&] { core.activations.restore(stash, values, stream); });
}

void Runtime::drop(StashId stash) {
  if (!backend_->forked()) backend_->local().activations.drop(stash);
}

void Runtime::accumulate(RecordId record, DType dtype, std::span<const std::byte> values,
                         Stream stream) {
  backend_->call([&] {
    Record& target = trainable(backend_->at(record));
    check_range(target, element_bytes(dtype), 0, values.size(), true);
    const Tracer::Interlude traced(backend_->compute_tracer, stream, "backward");
    backend_->accumulate(target, dtype, values, stream);
  });
}

TurnPlan Runtime::plan_turns(const MicroBatches& batches) {
  return backend_->call([&] {
    Turns turns{.micro_batches = batches.count,
                .saved_bytes = batches.saved_bytes,
                .live_bytes = batches.live_bytes};
    for (const std::vector<RecordId>& records : batches.turns) {
      Turns one{.tensors = records.size()};
      for (const RecordId id : records) {
        one.weight_bytes += backend_->at(id).demand.bytes(Field::weight);
        one.gradient_bytes += backend_->at(id).demand.bytes(Field::gradient);
        one.gradients += backend_->at(id).demand.trained() ? 1 : 0;
      }
      turns.add(one);
    }
    return backend_->plan_turns(std::move(turns));
  });
}

void Runtime::begin_turn(std::size_t index, bool more_follow) {
  backend_->call([&] { backend_->begin_turn(index, more_follow); });
}

GradientInfo Runtime::gradient_info(RecordId record) {
  return backend_->call([&] { return backend_->gradient_info(backend_->at(record)); });
}

void Runtime::scale_gradient(RecordId record, double factor) {
  backend_->call([&] { backend_->scale_gradient(trainable(backend_->at(record)), factor); });
}

void Runtime::update(std::span<const Group> groups, Stream stream) {
  update_in_turn(*backend_, groups, stream, false);
}

void Runtime::step(std::span<const Group> groups, Stream stream) {
  update_in_turn(*backend_, groups, stream, true);
}

void Runtime::clear(RecordId record, Field field) {
  backend_->call([&] {
    if (field == Field::weight) throw UsageError("a weight cannot be cleared; write zeros to it");
    check_not_carry(field);
    backend_->clear(backend_->at(record), field);
  });
}

void Runtime::read(RecordId record, Field field, std::size_t first_element,
                   std::span<std::byte> values) {
  backend_->call([&] {
    Record& source = backend_->at(record);
    check_not_carry(field);
    check_range(source, source.value_bytes(field), first_element, values.size());
    backend_->read(source, field, first_element, values);
  });
}

void Runtime::write(RecordId record, Field field, std::size_t first_element,
                    std::span<const std::byte> values) {
  backend_->call([&] {
    Record& target = backend_->at(record);
    check_not_carry(field);
    check_range(target, target.value_bytes(field), first_element, values.size());
    backend_->write(target, field, first_element, values);
  });
}

void Runtime::read_master(RecordId record, std::span<float> values) {
  backend_->call(
      [&] { check_range(backend_->at(record), sizeof(float), 0, values.size_bytes(), true); });
  read_master(record, 0, values);
}

void Runtime::write_master(RecordId record, std::span<const float> values) {
  backend_->call(
      [&] { check_range(backend_->at(record), sizeof(float), 0, values.size_bytes(), true); });
  write_master(record, 0, values);
}

void Runtime::read_master(RecordId record, std::size_t first_element, std::span<float> values) {
  backend_->call([&] {
    Record& source = trainable(backend_->at(record));
    check_range(source, sizeof(float), first_element, values.size_bytes());
    backend_->read_master(source, first_element, values);
  });
}

void Runtime::write_master(RecordId record, std::size_t first_element,
                           std::span<const float> values) {
  backend_->call([&] {
    Record& target = trainable(backend_->at(record));
    check_range(target, sizeof(float), first_element, values.size_bytes());
    backend_->write_master(target, first_element, values);
  });
}

bool Runtime::has_remainder(RecordId record) {
  return backend_->call([&] { return !backend_->at(record).homes[Field::remainder].blank; });
}

std::uint64_t Runtime::remainder_checksum(RecordId record) {
  return backend_->call(
      [&] { return backend_->remainder_checksum(trainable(backend_->at(record))); });
}

void Runtime::restore_remainder(RecordId record, std::span<const std::byte> values,
                                std::uint64_t checksum) {
  backend_->call([&] {
    Record& target = backend_->at(record);
    check_range(target, remainder_bytes(target.dtype), 0, values.size(), true);
    backend_->restore_remainder(target, values, checksum);
  });
}

std::int64_t Runtime::step_count(RecordId record) {
  return backend_->call([&] { return backend_->at(record).step_count; });
}

void Runtime::set_step_count(RecordId record, std::int64_t count) {
  backend_->call([&] {
    if (count < 0) throw UsageError(concat("a step count cannot be ", count));
    backend_->at(record).step_count = count;
  });
}

Saving Runtime::save(const std::filesystem::path& folder, std::span<const NamedRecord> records,
                     std::vector<NamedBytes> others) {
  return backend_->call([&] { return backend_->save(folder, records, std::move(others)); });
}

void Runtime::load(const Checkpoint& checkpoint, std::span<const NamedRecord> records,
                   const std::function<bool()>& cancelled) {
  backend_->call([&] { backend_->load(*checkpoint.files_, records, cancelled); });
}

bool Runtime::wait(std::span<const RecordId> records, Timeout timeout) {
  return backend_->call([&] {
    std::vector<Record*> wanted;
    for (const RecordId id : records) wanted.push_back(&backend_->at(id));
    return backend_->wait(wanted, timeout);
  });
}

bool Runtime::synchronize(Timeout timeout) {
  return backend_->call([&] { return backend_->synchronize(timeout); });
}

Review Runtime::review(const DeviceUse& use) {
  Core& core = backend_->local();
  return core.call([&] { return core.review(use); });
}

void Runtime::rebalance() {
  Core& core = backend_->local();
  core.call([&] { core.rebalance(); });
}

Stats Runtime::stats() {
  const Backend::Turn turn(backend_->local());
  return backend_->local().stats();
}

}  // namespace tierflow
