#include "optim/gradient_buffers.h"

#include <algorithm>
#include <utility>

#include "base/rounding.h"

namespace tierflow {
namespace {

/// A part of a gradient and of its carry are open together.
constexpr std::size_t kOpenSlots = 2;

Disk::Transfer slot_transfer(nvme::Direction direction, const Home& home,
                             const GradientBuffers::Part& part, const DiskQueue::Slot& slot) {
  return home.transfer(direction, part.first_byte,
                       slot.memory.first(round_up(part.size_bytes, kPageBytes)));
}

}  // namespace

void GradientBuffers::resize(const Pool& device_pool, const Pool& disk_pool) {
  device_slots_.clear();
  device_memory_ = {};
  device_memory_ = Block(context_, Block::Kind::device, device_pool.bytes());
  device_slot_bytes_ = device_pool.slot_bytes;
  for (const auto memory : device_pool.cut(device_memory_.bytes())) {
    device_slots_.push_back({memory});
  }
  queue_.resize(disk_pool);
  most_held_ = spare((context_.device->discrete() ? device_pool : disk_pool).slots, kOpenSlots);
}

bool GradientBuffers::is_in_place(const Home& home, std::size_t first_byte) const {
  return home.memory.on_device() ||
         (!context_.device->discrete() && first_byte < home.memory_bytes());
}

std::vector<GradientBuffers::Part> GradientBuffers::cut(Record& record, bool with_carry) {
  const std::array both{&record.homes[Field::gradient], &record.homes[Field::carry]};
  const std::span<Home* const> homes = std::span(both).first(with_carry ? 2 : 1);
  for (const Home* home : homes) {
    if (home->memory_bytes() == home->size_bytes) continue;
    Monitor::Lock lock = context_.monitor.lock();
    context_.monitor.stall(lock, Awaited::gradients, [&] { return home->pending_writes == 0; });
  }

  // A carry lies as its gradient does.
  const Home& total = *homes.front();
  std::vector<Part> parts;
  for (std::size_t first = 0; first < total.size_bytes; first += parts.back().size_bytes) {
    const bool on_disk = first >= total.memory_bytes();
    std::size_t size = (on_disk ? total.size_bytes : total.memory_bytes()) - first;
    if (!is_in_place(total, first)) {
      size = std::min(size, context_.device->discrete() ? device_slot_bytes_ : queue_.slot_bytes());
    }
    parts.push_back({first, size});
    for (const Home* home : homes) {
      if (!on_disk || home->blank || held_.contains({record.id, home->field, first})) continue;
      for (std::size_t done = 0; done < size; done += queue_.slot_bytes()) {
        reads_.push_back({home, {first + done, std::min(queue_.slot_bytes(), size - done)}});
      }
    }
  }
  read_ahead();
  return parts;
}

std::size_t GradientBuffers::free_disk_slots() const {
  return queue_.slots() - (context_.device->discrete() ? 0 : held_.size());
}

void GradientBuffers::read_ahead() {
  // Half of the slots read the old sum, while the others write the new one.
  const std::size_t most = std::min(free_disk_slots() / 2, spare(free_disk_slots(), kOpenSlots));
  while (started_reads_ < std::min(most, reads_.size())) {
    DiskQueue::Slot* slot = queue_.try_take();
    if (slot == nullptr) return;
    start(reads_[started_reads_], *slot);
  }
}

void GradientBuffers::start(Read& read, DiskQueue::Slot& slot) {
  read.slot = &slot;
  ++started_reads_;
  queue_.read(slot, slot_transfer(nvme::Direction::read, *read.home, read.part, slot));
}

DiskQueue::Slot& GradientBuffers::next_read() {
  if (started_reads_ == 0) start(reads_.front(), queue_.take());
  DiskQueue::Slot& slot = *reads_.front().slot;
  reads_.pop_front();
  --started_reads_;
  read_ahead();
  queue_.await(slot);
  return slot;
}

GradientBuffers::Buffer GradientBuffers::open(Record& record, Home& home, std::size_t first_byte,
                                              std::size_t size_bytes, Stream stream) {
  Device& device = *context_.device;
  if (auto held = held_.extract({record.id, home.field, first_byte})) return held.mapped();
  Buffer buffer{&record, &home, first_byte};
  if (is_in_place(home, first_byte)) {
    home.hazards.wait_for_reads(device, stream, Wait::accumulate_after_device_update);
    buffer.memory = home.memory.bytes().subspan(first_byte, size_bytes);
    return buffer;
  }
  if (!device.discrete()) {
    buffer.disk_slot = home.blank ? &queue_.take() : &next_read();
    buffer.memory = buffer.disk_slot->memory.first(size_bytes);
    return buffer;
  }

  const DeviceSlot slot = std::move(device_slots_.front());
  device_slots_.pop_front();
  buffer.device_slot = slot.memory;
  buffer.memory = slot.memory.first(size_bytes);
  if (home.blank) {
    wait_for(device, stream, slot.free, Wait::accumulate_after_slot);
    return buffer;
  }
  const Stream up = device.upload_stream();
  wait_for(device, up, slot.free, Wait::old_gradient_after_slot);
  upload(buffer);
  wait_for(device, stream, device.record(up), Wait::accumulate_after_old_gradient);
  return buffer;
}

void GradientBuffers::upload(const Buffer& buffer) {
  Device& device = *context_.device;
  const Home& home = *buffer.home;
  const std::size_t size_bytes = buffer.memory.size();
  context_.ledger.moved(Route::upload, home.field, size_bytes);
  if (buffer.first_byte < home.memory_bytes()) {
    home.hazards.wait_for_write(device, device.upload_stream(), Wait::old_gradient_after_download);
    device.upload(buffer.memory, home.memory.bytes().subspan(buffer.first_byte, size_bytes));
    return;
  }
  for (std::size_t done = 0; done < size_bytes; done += queue_.slot_bytes()) {
    const std::size_t count = std::min(queue_.slot_bytes(), size_bytes - done);
    DiskQueue::Slot& slot = next_read();
    device.upload(buffer.memory.subspan(done, count), slot.memory.first(count));
    queue_.give_back(slot, device.record(device.upload_stream()));
  }
}

void GradientBuffers::close(const Buffer& buffer, bool hold) {
  if (buffer.disk_slot == nullptr && buffer.device_slot.empty()) {
    buffer.home->hazards.after_write(buffer.record->gradient.accumulated);
    return;
  }
  // On `cpu`, reads that have started hold slots of the same kind.
  const std::size_t in_use = held_.size() + (buffer.disk_slot != nullptr ? started_reads_ : 0);
  if (hold && in_use < most_held_) {
    held_.emplace(Key{buffer.record->id, buffer.home->field, buffer.first_byte}, buffer);
  } else {
    send(buffer);
  }
}

void GradientBuffers::send(const Buffer& buffer) {
  Home& home = *buffer.home;
  if (buffer.disk_slot == nullptr) {
    device_slots_.push_back({buffer.device_slot, download(buffer)});
    return;
  }
  const Part part{buffer.first_byte, buffer.memory.size()};
  queue_.write(*buffer.disk_slot, nullptr,
               slot_transfer(nvme::Direction::write, home, part, *buffer.disk_slot),
               home.pending_writes);
}

Event GradientBuffers::download(const Buffer& buffer) {
  Device& device = *context_.device;
  const Stream down = device.download_stream();
  Home& home = *buffer.home;
  const std::size_t size_bytes = buffer.memory.size();
  context_.ledger.moved(Route::download, home.field, size_bytes);
  wait_for(device, down, buffer.record->gradient.accumulated, Wait::download_after_accumulate);
  Event done;
  if (buffer.first_byte < home.memory_bytes()) {
    device.download(home.memory.bytes().subspan(buffer.first_byte, size_bytes), buffer.memory);
    done = device.record(down);
    buffer.home->hazards.after_write(done);
    return done;
  }
  for (std::size_t first = 0; first < size_bytes; first += queue_.slot_bytes()) {
    const Part part{buffer.first_byte + first, std::min(queue_.slot_bytes(), size_bytes - first)};
    DiskQueue::Slot& slot = queue_.take();
    device.download(slot.memory.first(part.size_bytes),
                    buffer.memory.subspan(first, part.size_bytes));
    done = device.record(down);
    queue_.write(slot, done, slot_transfer(nvme::Direction::write, home, part, slot),
                 home.pending_writes);
  }
  return done;
}

void GradientBuffers::send_held() {
  for (const auto& [key, buffer] : std::exchange(held_, {})) send(buffer);
}

void GradientBuffers::flush() {
  send_held();
  queue_.flush();
}

}  // namespace tierflow
