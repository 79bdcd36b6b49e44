#include "runtime/core.h"

#include <utility>

#include "base/rounding.h"
#include "base/text.h"
#include "checkpoint/restorer.h"
#include "optim/device_update.h"
#include "runtime/arguments.h"

namespace tierflow {
namespace {

using Until = Pipeline::Until;

Pipeline::Deadline deadline_after(Runtime::Timeout timeout) {
  constexpr std::chrono::years kAsGoodAsForever{100};
  return timeout > kAsGoodAsForever ? Pipeline::kNever : Clock::now() + timeout;
}

void check_not_leased(const Monitor::Lock& /*lock*/, const Record& record, const char* action) {
  if (record.leases == 0) return;
  throw UsageError(concat("cannot ", action, " while ", record.demand.name,
                          " is in use; release its lease first"));
}

}  // namespace

Core::Core(const Config& config, Parts parts)
    : files(parts.files ? parts.files : std::make_shared<FileSystem>(config.io_engine)),
      context(make_context(config, std::move(parts))),
      budgets(make_budgets(config, *context)),
      heap(budgets.host_bytes),
      activations(*context, budgets),
      store(*context),
      fields(*context, store.io()),
      gradients(*context, store),
      cache(*context, store),
      pipeline(*context),
      saver_(*context, pipeline, *files) {
  compute_tracer = context->tracer.get();
  context->chunk_elements = budgets.chunk_elements;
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

void Core::change_plan(const std::vector<Demand>& demands, const Plan& plan) {
  saver_.wait();
  {
    Monitor::Lock lock = context->monitor.lock();
    for (const Record& record : store.records()) check_not_leased(lock, record, "plan again");
    pipeline.wait_for_all(lock);
  }
  cache.pause();
  gradients.flush();
  gradients.fetch_summaries();
  context->device->drain();
  for (Record& record : store.records()) {
    for (Home& home : record.homes.values) home.hazards = {};
  }

  const std::vector<Demand> before = store.demands();
  try {
    rearrange(demands, plan);
  } catch (const CapacityError& refusal) {
    try {
      rearrange(before, plan_);
    } catch (const CapacityError&) {
      throw Error(concat(refusal.what(), "; the memory held before could not be taken again"));
    }
    throw;
  }
  plan_ = plan;
}

void Core::rearrange(const std::vector<Demand>& demands, const Plan& plan) {
  cache.detach();
  gradients.detach();
  pipeline.detach();
  store.apply(demands, plan);
  pipeline.attach(plan);
  gradients.attach(plan);
  cache.attach(plan);
}

std::vector<RecordId> Core::add(std::span<const TensorSpec> specs) {
  std::vector<Demand> demands = store.demands();
  std::vector<RecordId> ids;
  for (const TensorSpec& spec : specs) {
    ids.push_back(static_cast<RecordId>(demands.size()));
    demands.push_back(demand_of(spec));
  }
  change_plan(demands, make_plan(demands, budgets));
  for (std::size_t i = 0; i < ids.size(); ++i) set_types(store.at(ids[i]), specs[i]);
  return ids;
}

void Core::expect(std::span<const TensorSpec> specs, std::span<const Field> wanted) {
  std::vector<Demand> demands = store.demands();
  for (const TensorSpec& spec : specs) demands.push_back(demand_of(spec, wanted));
  expect(demands, budgets);
}

void Core::expect(std::span<const Demand> demands, const Budgets& within) {
  const std::uint64_t disk_bytes = make_plan(demands, within).bytes[Tier::disk];
  if (Disk* disk = context->disk.get()) disk->reserve(spare(disk_bytes, disk->used_bytes()));
}

void Core::remove(std::span<const RecordId> records) {
  // The others stay where they are, so that this cannot run out of room.
  std::vector<Demand> demands = store.demands();
  for (const RecordId id : records) demands[store.at(id).id].element_bytes = {};
  try {
    change_plan(demands, Plan(plan_));
  } catch (const CapacityError& refusal) {
    // Their values are gone, so this must not pass for a call that changed nothing.
    throw Error(concat(refusal.what(), "; the memory held before could not be taken again"));
  }
  const Monitor::Lock lock = context->monitor.lock();
  for (const RecordId id : records) {
    Record& record = store.records()[id];
    record.removed = true;
    record.demand.elements = 0;
    record.residence = plan_.placements[id].residence = Residence::device;
  }
}

void Core::reserve(std::span<const Reservation> reservations) {
  std::vector<Demand> demands;
  for (const Reservation& reservation : reservations) {
    const Record& record = store.at(reservation.record);
    for (const Field field : fields_for(reservation.moments)) {
      if (record.demand.element_bytes[field] == record.bytes_each(field)) continue;
      if (demands.empty()) demands = store.demands();
      demands[record.id].element_bytes[field] = record.bytes_each(field);
    }
  }
  if (!demands.empty()) change_plan(demands, make_plan(demands, budgets));
}

void Core::reserve(Record& record, Field field) {
  if (record.demand.element_bytes[field] == record.bytes_each(field)) return;
  std::vector<Demand> demands = store.demands();
  demands[record.id].element_bytes[field] = record.bytes_each(field);
  change_plan(demands, make_plan(demands, budgets));
}

Record& Core::settled(Record& record, Until until) {
  Monitor::Lock lock = context->monitor.lock();
  pipeline.wait(lock, std::array{&record}, until);
  return record;
}

Grant Core::acquire(std::span<const Slice> slices, Stream stream) {
  std::vector<Record*> records;
  std::vector<WeightCache::Request> requests;
  for (const Slice& slice : slices) {
    Record& record = *records.emplace_back(&store.at(slice.record));
    const std::size_t each = element_bytes(record.dtype);
    fields.realize(record, Field::weight);
    requests.push_back({&record, slice.first_element * each, slice.elements * each});
  }
  Monitor::Lock lock = context->monitor.lock();
  pipeline.wait(lock, records, Until::published);
  return cache.acquire(lock, requests, stream);
}

void Core::accumulate(Record& record, DType dtype, std::span<const std::byte> bytes,
                      Stream stream) {
  reserve(settled(record, Until::published), Field::gradient);
  gradients.accumulate(record, dtype, bytes, stream);
  if (!context->device->discrete()) heap.handed_over(bytes.size());
}

GradientInfo Core::gradient_info(Record& record) {
  return gradients.info(settled(record, Until::published));
}

void Core::scale_gradient(Record& record, double factor) {
  reserve(settled(record, Until::published), Field::gradient);
  fields.scale_gradient(record, factor);
}

void Core::update(std::span<const Group> groups, Stream stream, bool ends_step) {
  std::vector<const Hyperparameters*> hyper_of(store.size());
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

  Monitor::Lock lock = context->monitor.lock();
  for (const Record* record : records) check_not_leased(lock, *record, "step");
  pipeline.wait(lock, records, Until::written);
  for (Record* record : records) {
    if (record->residence == Residence::device) {
      pipeline.wait(lock, {&record, 1}, Until::saved);
    }
    const Home& gradient = record->homes[Field::gradient];
    context->monitor.stall(lock, Awaited::gradients, [&] { return gradient.pending_writes == 0; });
  }
  lock.unlock();
  for (Record* record : records) {
    fields.realize(*record, Field::weight);
    fields.drop_unmatched_remainder(*record);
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

// A queued update has its own note of what was blank, so there is nothing to wait for.
void Core::clear(Record& record, Field field) { Fields::clear(record, field); }

void Core::read(Record& record, Field field, std::size_t first, std::span<std::byte> bytes) {
  const bool is_state = field != Field::weight && field != Field::gradient;
  fields.read(settled(record, is_state ? Until::written : Until::published), field, first, bytes);
}

void Core::write(Record& record, Field field, std::size_t first, std::span<const std::byte> bytes) {
  reserve(settled(record, Until::saved), field);
  const auto change = [&] { fields.write(record, field, first, bytes); };
  field == Field::weight ? change_weight(record, change) : change();
  heap.handed_over(bytes.size());
}

void Core::read_master(Record& record, std::span<float> masters) {
  fields.read_master(settled(record, Until::written), masters);
}

void Core::write_master(Record& record, std::span<const float> masters) {
  reserve(settled(record, Until::saved), Field::remainder);
  change_weight(record, [&] { fields.write_master(record, masters); });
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

void Core::change_weight(Record& record, const std::function<void()>& change) {
  Monitor::Lock lock = context->monitor.lock();
  check_not_leased(lock, record, "write a weight");
  cache.invalidate(lock, record);
  lock.unlock();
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
  const Plan plan = make_plan(demands, budgets);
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
    }
  }
  stats.staging_bytes = ledger.current_bytes;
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
  stats.notes = ledger.notes;

  for (const Awaited awaited : kAwaited) {
    stats.awaited_seconds[awaited] = context->monitor.stall_seconds(awaited);
    stats.stall_seconds += stats.awaited_seconds[awaited];
  }
  stats.update_seconds = pipeline.update_seconds(context->monitor.lock());
  return stats;
}

}  // namespace tierflow
