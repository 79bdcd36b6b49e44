#include "optim/pipeline.h"

#include <algorithm>
#include <cstring>

#include "base/rounding.h"

namespace tierflow {
namespace {

using nvme::Direction;

/// Some 0.5 ms of work: long against the cost of a parallel loop, short against a disk transfer.
constexpr std::size_t kBatchElementsPerThread = 512 * kKiB;

/// The leading elements that the workers can use where they lie.
std::size_t memory_elements(const Record& record, Field field) {
  if (record.homes[field].memory.on_device()) return 0;
  return record.memory(field).size() / record.demand.element_bytes[field];
}

}  // namespace

Pipeline::Pipeline(Context& context) : context_(context), background_(context.monitor) {
  background_.start([this](Lock& lock) { return work(lock); });
}

void Pipeline::detach() {
  const Lock lock = context_.monitor.lock();
  free_slots_.clear();
  staging_ = {};
}

void Pipeline::attach(const Plan& plan) {
  const bool downloads =
      std::ranges::count(plan.placements, Residence::summed, &Placement::residence) > 0;
  const Lock lock = context_.monitor.lock();
  staging_ = Block(context_, downloads ? Block::Kind::pinned : Block::Kind::host,
                   plan.staging_pool.bytes());
  free_slots_ = plan.staging_pool.cut(staging_.bytes());
}

void Pipeline::enqueue(const Lock& lock, const UpdateJob& job) {
  const Record& record = *job.record;
  const std::size_t elements = record.demand.elements;
  std::size_t split = elements;
  for (const Field field : kFields) {
    if (job.uses[field]) split = std::min(split, memory_elements(record, field));
  }
  job_of_[record.id] = jobs_.insert(
      jobs_.end(), {job, record.homes[Field::weight].hazards, record.homes[Field::gradient].hazards,
                    split, 0, split, elements, elements});
  line_up(std::prev(jobs_.end()));
  background_.wake(lock);
}

void Pipeline::line_up(Jobs::iterator progress) {
  ++looks_;
  const auto stand = [&](Line& line, Place& place, bool has_work) {
    if (has_work == place.has_value()) return;
    if (place) {
      line.erase(*place);
      place.reset();
    } else {
      place = line.insert(progress->awaited ? line.begin() : line.end(), progress);
    }
  };
  const std::size_t end = open_elements(*progress);
  stand(to_read_, progress->in_to_read, progress->next_on_disk < end);
  stand(to_compute_, progress->in_to_compute,
        progress->next_in_memory < std::min(progress->split, end));
}

void Pipeline::move_to_front(Jobs::iterator progress) {
  progress->awaited = true;
  if (const Place at = progress->in_to_read) to_read_.splice(to_read_.begin(), to_read_, *at);
  if (const Place at = progress->in_to_compute) {
    to_compute_.splice(to_compute_.begin(), to_compute_, *at);
  }
}

bool Pipeline::wait(Lock& lock, std::span<Record* const> records, Until until, Deadline deadline) {
  const auto pending = [&](const Record* record) {
    ++looks_;
    const auto entry = job_of_.find(record->id);
    return entry != job_of_.end() && (until != Until::published || entry->second->unpublished > 0);
  };
  const auto busy = [&](const Record* record) {
    return pending(record) || (until == Until::saved && held_from_.contains(record->id));
  };
  for (auto record = records.rbegin(); record != records.rend(); ++record) {
    if (pending(*record)) move_to_front(job_of_.at((*record)->id));
  }
  // Only the caller, who is waiting here, could make a record busy again.
  auto first_busy = records.begin();
  const auto done = [&] {
    first_busy = std::find_if(first_busy, records.end(), busy);
    return first_busy == records.end();
  };
  return context_.monitor.stall(lock, holds_up(records), done, deadline);
}

Awaited Pipeline::holds_up(std::span<Record* const> records) const {
  const auto is_held = [&](const Record* record) { return held_from_.contains(record->id); };
  return std::ranges::any_of(records, is_held) ? Awaited::save : Awaited::update;
}

bool Pipeline::wait_for_all(Lock& lock, Deadline deadline) {
  return context_.monitor.stall(
      lock, held_from_.empty() ? Awaited::update : Awaited::save,
      [&] { return jobs_.empty() && held_from_.empty(); }, deadline);
}

void Pipeline::hold(const Lock& /*lock*/, const Record& record) {
  held_from_[record.id] = 0;
  if (const auto entry = job_of_.find(record.id); entry != job_of_.end()) {
    entry->second->before_hold = true;
  }
}

bool Pipeline::may_read_held(const Lock& /*lock*/, const Record& record) const {
  const auto entry = job_of_.find(record.id);
  return entry == job_of_.end() || !entry->second->before_hold;
}

void Pipeline::release(const Lock& lock, const Record& record, std::size_t end_element) {
  if (end_element < record.demand.elements) {
    held_from_[record.id] = round_down(end_element, context_.chunk_elements);
  } else {
    held_from_.erase(record.id);
    context_.monitor.changed.notify_all();
  }
  if (const auto entry = job_of_.find(record.id); entry != job_of_.end()) {
    line_up(entry->second);
    background_.wake(lock);
  }
}

void Pipeline::release_all(const Lock& lock) {
  held_from_.clear();
  for (auto progress = jobs_.begin(); progress != jobs_.end(); ++progress) line_up(progress);
  context_.monitor.changed.notify_all();
  background_.wake(lock);
}

std::size_t Pipeline::open_elements(const Progress& progress) const {
  const Record& record = *progress.job.record;
  const auto held = held_from_.find(record.id);
  return held == held_from_.end() || progress.before_hold ? record.demand.elements : held->second;
}

bool Pipeline::work(Lock& lock) {
  start_reads(lock);
  std::list<Chunk> batch = take_batch();
  if (batch.empty()) return false;
  lock.unlock();
  start_downloads();
  const double seconds = compute(batch);
  lock.lock();
  update_seconds_ += seconds;
  write_back(lock, batch);
  return true;
}

Pipeline::Chunk Pipeline::cut(Jobs::iterator progress, std::size_t first, std::size_t most,
                              std::span<std::byte> slot) {
  const UpdateJob& job = progress->job;
  const Record& record = *job.record;
  Chunk chunk{progress, first, std::min(most, record.demand.elements - first), {}, {}, slot};
  for (const Field field : kFields) {
    if (!job.uses[field]) continue;
    const std::size_t in_memory = spare(memory_elements(record, field), first);
    chunk.in_slot[field] = in_memory == 0;
    if (in_memory > 0) chunk.count = std::min(chunk.count, in_memory);
  }
  for (const Field field : kFields) {
    if (!job.uses[field]) continue;
    const std::size_t each = record.demand.element_bytes[field];
    if (chunk.in_slot[field]) {
      chunk.fields[field] = slot.first(chunk.count * each);
      slot = slot.subspan(round_up(chunk.count * each, kPageBytes));
    } else {
      chunk.fields[field] = record.memory(field).subspan(first * each, chunk.count * each);
    }
  }
  return chunk;
}

void Pipeline::start_reads(const Lock& lock) {
  while (!to_read_.empty() && !free_slots_.empty()) {
    const Jobs::iterator progress = to_read_.front();
    const std::size_t most =
        std::min(context_.chunk_elements, open_elements(*progress) - progress->next_on_disk);
    in_transfer_.push_back(cut(progress, progress->next_on_disk, most, free_slots_.back()));
    free_slots_.pop_back();
    progress->next_on_disk += in_transfer_.back().count;
    line_up(progress);
    start_transfers(lock, std::prev(in_transfer_.end()), Direction::read);
  }
}

void Pipeline::start_transfers(const Lock& lock, std::list<Chunk>::iterator chunk,
                               Direction direction) {
  const UpdateJob& job = chunk->progress->job;
  for (const Field field : kFields) {
    const bool needed = direction == Direction::read ? !job.blank[field] : field != Field::gradient;
    if (!chunk->in_slot[field] || !needed) continue;
    if (job.record->homes[field].memory.on_device()) {
      to_download_.emplace_back(&*chunk, field);
      continue;
    }
    const std::span<std::byte> values = chunk->fields[field];
    const Disk::Transfer transfer = job.record->homes[field].transfer(
        direction, chunk->first * job.record->demand.element_bytes[field],
        {values.data(), round_up(values.size(), kPageBytes)});
    background_.transfer(
        lock, [&](auto done) { context_.disk->submit(transfer, std::move(done)); },
        [this, chunk, direction](const Lock& /*held*/) {
          if (--chunk->transfers == 0) transfers_ended(chunk, direction);
        });
    ++chunk->transfers;
  }
  if (chunk->transfers == 0) transfers_ended(chunk, direction);
}

void Pipeline::start_downloads() {
  Device& device = *context_.device;
  for (const auto& [chunk, field] : std::exchange(to_download_, {})) {
    const Record& record = *chunk->progress->job.record;
    const std::span<std::byte> to = chunk->fields[field];
    chunk->progress->gradient_hazards.wait_for_write(device, device.download_stream(),
                                                     Wait::download_after_accumulate);
    device.download(to, record.memory(field).subspan(
                            chunk->first * record.demand.element_bytes[field], to.size()));
    chunk->downloaded = device.record(device.download_stream());
    context_.ledger.moved(Route::download, field, to.size());
  }
}

void Pipeline::transfers_ended(std::list<Chunk>::iterator chunk, Direction direction) {
  if (direction == Direction::read) {
    staged_.splice(staged_.end(), in_transfer_, chunk);
    return;
  }
  free_slots_.push_back(chunk->slot);
  if (chunk->in_slot[Field::weight]) publish(*chunk);
  retire(*chunk);
  in_transfer_.erase(chunk);
}

std::list<Pipeline::Chunk> Pipeline::take_batch() {
  std::list<Chunk> batch;
  std::size_t room = kBatchElementsPerThread * context_.workers.threads();
  if (staging_.bytes().empty()) room *= 4;  // No disk is waiting for its next request.
  // Staged chunks go first: the disk is the slower party, and it waits for their slots.
  while (!staged_.empty() && room > 0) {
    room = spare(room, staged_.front().count);
    batch.splice(batch.end(), staged_, staged_.begin());
  }
  while (!to_compute_.empty() && room > 0) {
    const Jobs::iterator progress = to_compute_.front();
    const std::size_t end = std::min(progress->split, open_elements(*progress));
    const std::size_t count = std::min<std::size_t>(round_up(room, cpu_adam::kBlockElements),
                                                    end - progress->next_in_memory);
    batch.push_back(cut(progress, progress->next_in_memory, count, {}));
    progress->next_in_memory += count;
    line_up(progress);
    room = spare(room, count);
  }
  return batch;
}

double Pipeline::compute(const std::list<Chunk>& batch) {
  Device& device = *context_.device;
  std::vector<cpu_adam::Update> updates;
  std::vector<std::pair<const Chunk*, Field>> blanks;
  for (const Chunk& chunk : batch) {
    const Progress& progress = *chunk.progress;
    progress.gradient_hazards.settle(device, Access::write, Wait::host_update_after_download);
    block_on(device, chunk.downloaded, Wait::host_update_after_download);
    progress.weight_hazards.settle(device, Access::write, Wait::host_update_after_upload);
    device.note_host_access(chunk.fields[Field::gradient], Access::read);
    device.note_host_access(chunk.fields[Field::weight], Access::write);
    updates.push_back(progress.job.with(chunk.fields, chunk.first));
    for (const Field field : kFields) {
      if (progress.job.blank[field]) blanks.emplace_back(&chunk, field);
    }
  }

  const Tracer::Scope traced(context_.tracer.get(), Lane::adam,
                             batch.front().progress->job.record->demand.name);
  const Clock::time_point start = Clock::now();
  context_.workers.for_each(blanks.size(), [&](std::size_t i) {
    const auto& [chunk, field] = blanks[i];
    if (field == Field::remainder) {
      cpu_adam::reset_remainder(chunk->progress->job.arguments.weight_type,
                                chunk->fields[Field::weight], chunk->fields[field]);
    } else {
      std::memset(chunk->fields[field].data(), 0, chunk->fields[field].size());
    }
  });
  context_.workers.update(updates);
  return seconds_since(start);
}

void Pipeline::write_back(const Lock& lock, std::list<Chunk>& batch) {
  while (!batch.empty()) {
    const auto chunk = batch.begin();
    if (!chunk->in_slot[Field::weight]) publish(*chunk);
    if (chunk->slot.empty()) {
      retire(*chunk);
      batch.pop_front();
    } else {
      in_transfer_.splice(in_transfer_.end(), batch, chunk);
      start_transfers(lock, chunk, Direction::write);
    }
  }
}

void Pipeline::publish(const Chunk& chunk) {
  chunk.progress->unpublished -= chunk.count;
  if (chunk.progress->unpublished > 0) return;
  chunk.progress->job.record->changing = false;
  context_.monitor.changed.notify_all();
}

void Pipeline::retire(const Chunk& chunk) {
  chunk.progress->unwritten -= chunk.count;
  if (chunk.progress->unwritten > 0) return;
  job_of_.erase(chunk.progress->job.record->id);
  jobs_.erase(chunk.progress);
  context_.monitor.changed.notify_all();
}

}  // namespace tierflow
