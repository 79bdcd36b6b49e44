#include "runtime/core.h"

#include <unordered_map>
#include <utility>

#include "base/rounding.h"
#include "base/text.h"
#include "checkpoint/restorer.h"
#include "optim/device_update.h"

namespace tierflow {
namespace {

using Until = Pipeline::Until;

Pipeline::Deadline deadline_after(Runtime::Timeout timeout) {
  constexpr std::chrono::years kAsGoodAsForever{100};
  return timeout > kAsGoodAsForever ? Pipeline::kNever : Clock::now() + timeout;
}

}  // namespace

Core::Core(const Config& config, Parts parts)
    : files(parts.files ? parts.files : std::make_shared<FileSystem>(config.io_engine)),
      context(make_context(config, std::move(parts))),
      budgets(make_budgets(config, *context)),
      heap(budgets.host_bytes),
      activations(*context, budgets),
      store(*context),
      fields(*context, store.io(), budgets.host_bytes),
      gradients(*context, store),
      cache(*context, store),
      pipeline(*context),
      saver_(*context, pipeline, *files),
      budget_is_given_(config.device_memory_bytes.has_value()) {
  compute_tracer = context->tracer.get();
  context->chunk_elements = budgets.chunk_elements;
  plan_.device_budget_bytes = budgets.device_bytes;
  plan_.activation_pool = activation_device_pool(budgets);
  plan_.activation_bytes = budgets.activation_bytes;
  plan_.activation_part_bytes = activation_part_bytes(budgets);
}

Core::~Core() {
  saver_.wait();
  cache.stop();
  try {
    context->device->drain();
  } catch (const DeviceError&) {
    // A failed device runs nothing more, so its memory can go.
  }
}

void Core::check_not_leased(const Monitor::Lock& /*lock*/, const Record& record,
                            const char* action) {
  if (record.leases == 0) return;
  throw UsageError(concat("cannot ", action, " while ", record.demand.name,
                          " is in use; release its lease first"));
}

Record& Core::settled(Record& record, Until until) {
  Monitor::Lock lock = context->monitor.lock();
  pipeline.wait(lock, std::array{&record}, until);
  return record;
}

Grant Core::acquire(std::span<const Slice> slices, Stream stream) {
  std::vector<Record*> records;
  std::vector<WeightCache::Request> requests;
  std::uint64_t op_bytes = 0;
  for (const Slice& slice : slices) {
    Record& record = *records.emplace_back(&store.at(slice.record));
    const std::size_t each = record.weight_bytes_each();
    // Another micro-batch has begun. By the time of its gradient, a lease may be held.
    if (wants_carry(record) && !record.gradient.applied) prepare_long_sums();
    fields.realize(record, Field::weight);
    requests.push_back({&record, slice.first_element * each, slice.elements * each});
    op_bytes += slice.elements * each + 2 * kPageBytes;
    // The caller unpacks it into a tensor that it frees, each thread in a heap of its own.
    if (record.packed && !context->device->discrete()) heap.handed_over(slice.elements);
  }
  if (device_budget_) budgets.op_bytes = std::max(budgets.op_bytes, op_bytes);
  Monitor::Lock lock = context->monitor.lock();
  pipeline.wait(lock, records, Until::published);
  return cache.acquire(lock, requests, stream);
}

void Core::accumulate(Record& record, DType dtype, std::span<const std::byte> bytes,
                      Stream stream) {
  reserve(settled(record, Until::published), Field::gradient);
  accumulates_ |= !record.homes[Field::gradient].blank && plan_.turns.together == 1;
  if (wants_carry(record)) prepare_long_sums();
  gradients.accumulate(record, dtype, bytes, stream);
  if (!context->device->discrete()) heap.handed_over(bytes.size());
}

GradientInfo Core::gradient_info(Record& record) {
  return gradients.info(settled(record, Until::published));
}

void Core::scale_gradient(Record& record, double factor) {
  reserve(settled(record, Until::published), Field::gradient);
  if (record.homes[Field::gradient].blank) gradients.send_held();
  fields.scale_gradient(record, factor);
}

void Core::update(std::span<const Group> groups, Stream stream, bool ends_step) {
  std::unordered_map<RecordId, const Hyperparameters*> hyper_of;
  std::vector<Reservation> reservations;
  std::vector<Record*> records;
  for (const Group& group : groups) {
    for (const RecordId id : group.records) {
      hyper_of[id] = &group.hyper;
      reservations.push_back({id, moment_count(group.hyper)});
      records.push_back(&store.at(id));
    }
  }
  reserve(reservations);
  gradients.send_held();

  Monitor::Lock lock = context->monitor.lock();
  for (const Record* record : records) check_not_leased(lock, *record, "step");
  pipeline.wait(lock, records, Until::written);
  for (Record* record : records) {
    if (record->residence == Residence::device || record->edits) {
      pipeline.wait(lock, {&record, 1}, Until::saved);
    }
    const Home& gradient = record->homes[Field::gradient];
    context->monitor.stall(lock, Awaited::gradients, [&] { return gradient.pending_writes == 0; });
  }
  lock.unlock();
  for (Record* record : records) {
    fields.realize(*record, Field::weight);
    fields.drop_unmatched_remainder(*record);
    fields.apply_edits(*record);
    if (record->residence == Residence::device && record->dtype == DType::fp16) {
      fields.realize(*record, Field::remainder);
    }
  }

  lock.lock();
  for (Record* record : records) {
    if (record->residence != Residence::device && record->demand.elements > 0) {
      cache.invalidate(lock, *record);
    }
  }
  cache.sort_by_next_use(lock, records);
  for (Record* record : records) {
    const UpdateJob job(*record, *hyper_of[record->id]);
    count_update(*record, *hyper_of[record->id]);
    if (record->demand.elements == 0) continue;
    if (record->residence == Residence::device) {
      update_on_device(lock, *context->device, job, stream);
    } else {
      pipeline.enqueue(lock, job);
    }
  }
  if (!ends_step) return;
  cache.end_step(lock);
  ++steps_;
  if (device_budget_) device_budget_->stepped();
  context->monitor.changed.notify_all();
  lock.unlock();
  flush_trace();
}

bool Core::wait(std::span<Record* const> records, Runtime::Timeout timeout) {
  Monitor::Lock lock = context->monitor.lock();
  return pipeline.wait(lock, records, Until::published, deadline_after(timeout));
}

bool Core::synchronize(Runtime::Timeout timeout) {
  Monitor::Lock lock = context->monitor.lock();
  if (!pipeline.wait_for_all(lock, deadline_after(timeout))) return false;
  lock.unlock();
  gradients.flush();
  context->device->drain();
  flush_trace();
  return true;
}

void Core::release(std::span<const PieceId> pieces,
                   std::span<const std::span<const std::byte>> weights, Stream stream) noexcept {
  const auto [lock, done] = end_of_use(weights, stream);
  cache.release(lock, pieces, done);
}

std::pair<Monitor::Lock, Event> Core::end_of_use(
    std::span<const std::span<const std::byte>> weights, Stream stream) noexcept {
  Device& device = *context->device;
  try {
    for (const auto weight : weights) device.note_compute_read(stream, weight);
    Monitor::Lock lock = context->monitor.lock();
    return {std::move(lock), device.record(stream)};
  } catch (...) {
    give_up();
    return {context->monitor.lock(), nullptr};
  }
}

// A queued update and a save have their own notes of what was blank. Only edits are shared.
void Core::clear(Record& record, Field field) {
  if (field == Field::remainder && record.edits) settled(record, Until::saved);
  Fields::clear(record, field);
}

void Core::read(Record& record, Field field, std::size_t first, std::span<std::byte> bytes) {
  if (field == Field::gradient) gradients.send_held();
  const bool is_state = field != Field::weight && field != Field::gradient;
  fields.read(settled(record, is_state ? Until::written : Until::published), field, first, bytes);
}

void Core::write(Record& record, Field field, std::size_t first, std::span<const std::byte> bytes) {
  reserve(settled(record, Until::saved), field);
  if (field == Field::gradient) gradients.send_held();
  const auto change = [&] { fields.write(record, field, first, bytes); };
  const bool is_part = bytes.size() < record.demand.bytes(field);
  field == Field::weight ? change_weight(record, is_part, change) : change();
  heap.handed_over(bytes.size());
}

void Core::read_master(Record& record, std::size_t first, std::span<float> masters) {
  fields.read_master(settled(record, Until::written), first, masters);
}

void Core::write_master(Record& record, std::size_t first, std::span<const float> masters) {
  reserve(settled(record, Until::saved), Field::remainder);
  change_weight(record, true, [&] { fields.write_master(record, first, masters); });
  record.gradient.applied = true;  // This is how an optimizer of the caller's own ends a sum.
  heap.handed_over(masters.size_bytes());
}

std::uint64_t Core::remainder_checksum(Record& record) {
  return fields.remainder_checksum(settled(record, Until::published));
}

void Core::restore_remainder(Record& record, std::span<const std::byte> bytes,
                             std::uint64_t checksum) {
  reserve(settled(record, Until::saved), Field::remainder);
  fields.restore_remainder(record, bytes, checksum);
}

void Core::change_weight(Record& record, bool keeps_values, const std::function<void()>& change) {
  store.prepare_to_leave_file(record);
  Monitor::Lock lock = context->monitor.lock();
  check_not_leased(lock, record, "write a weight");
  cache.invalidate(lock, record);
  lock.unlock();
  store.leave_file(record, keeps_values);
  change();
  lock.lock();
  record.changing = false;
}

Saving Core::save(const std::filesystem::path& folder, std::span<const NamedRecord> records,
                  std::vector<NamedBytes> others) {
  const std::span<std::byte> memory = transfer_memory();
  std::vector<FilePlan> plan =
      take_snapshot(context->monitor.lock(), store, records, std::move(others));
  return saver_.start(folder, std::move(plan), memory);
}

void Core::load(const CheckpointFiles& checkpoint, std::span<const NamedRecord> records,
                const std::function<bool()>& cancelled) {
  const auto record_of = [&](RecordId id) -> Record& { return store.at(id); };
  Restorer restorer(*context, record_of, checkpoint, records, *files, transfer_memory());
  std::vector<Demand> demands = store.demands();
  restorer.add_demands(demands);
  const Plan plan = plan_for(demands, budgets);
  restorer.verify([&] { return cancelled && cancelled(); });
  // This leaves the pipeline and the device idle, with nothing leased.
  change_plan(demands, plan);

  Monitor::Lock lock = context->monitor.lock();
  for (const NamedRecord& named : records) cache.invalidate(lock, store.at(named.record));
  lock.unlock();
  context->device->drain();
  restorer.write();
  lock.lock();
  for (const NamedRecord& named : records) store.at(named.record).changing = false;
}

std::span<std::byte> Core::transfer_memory() {
  saver_.wait();
  if (transfer_memory_.bytes().empty()) {
    if (store.size() == 0) make_plan({}, budgets);
    transfer_memory_ =
        Block(*context, Block::Kind::pinned, kTransferBlocks * context->chunk_elements);
  }
  return transfer_memory_.bytes();
}

void Core::flush_trace() {
  if (!context->tracer) return;
  if (auto why = context->tracer->flush()) context->ledger.note_once(std::move(*why));
}

Stats Core::stats() {
  const Ledger& ledger = context->ledger;
  Stats stats;
  stats.device = context->device->name();
  stats.instruction_set = name(context->workers.instruction_set());
  if (context->disk) stats.io_engine = context->disk->engine_name();
  stats.threads = context->workers.threads();

  for (const Record& record : store.records()) {
    stats.held_bytes[Tier::device][Field::weight] += record.mirror.bytes().size();
    for (const Home& home : record.homes.values) {
      const Tier tier = home.memory.on_device() ? Tier::device : Tier::host;
      stats.held_bytes[tier][home.field] += home.memory_bytes();
      stats.held_bytes[Tier::disk][home.field] += home.size_bytes - home.memory_bytes();
      if (home.origin.file) stats.in_files_bytes += home.size_bytes - home.memory_bytes();
    }
  }
  stats.staging_bytes = ledger.current_bytes;
  stats.staging_bytes[Tier::disk] += stats.in_files_bytes;
  for (const Field field : kFields) {
    for (const Tier tier : kTiers) stats.staging_bytes[tier] -= stats.held_bytes[tier][field];
    for (const Route route : kRoutes)
      stats.moved_bytes[route][field] = ledger.moved_bytes[route][field];
  }
  for (const Route route : kRoutes) {
    stats.moved_activation_bytes[route] = ledger.moved_activation_bytes[route];
  }
  stats.peak_bytes = ledger.peak_bytes;
  stats.budget_bytes[Tier::device] = budgets.device_bytes;
  stats.budget_bytes[Tier::host] = budgets.host_bytes;
  stats.steps = steps_;
  stats.micro_batches_together = most_turns_;
  stats.notes = ledger.notes;

  for (const Awaited awaited : kAwaited) {
    stats.awaited_seconds[awaited] = context->monitor.stall_seconds(awaited);
    stats.stall_seconds += stats.awaited_seconds[awaited];
  }
  stats.update_seconds = pipeline.update_seconds(context->monitor.lock());
  return stats;
}

}  // namespace tierflow
