#include "device/sim_device.h"

#include <atomic>
#include <cstring>
#include <iterator>
#include <new>

#include "base/text.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

constexpr std::byte kPoison{0xff};  // NaN in every type

struct SimEvent : EventState {
  SimStreams::Position position;
  RaceChecker::Clock clock;
};

const SimEvent& as_sim(const EventState& event) { return static_cast<const SimEvent&>(event); }

void set_bytes(std::span<std::byte> memory, std::byte value) {
  std::memset(memory.data(), std::to_integer<int>(value), memory.size());
}

bool within_one(const std::map<const std::byte*, std::size_t>& ranges,
                std::span<const std::byte> memory) {
  const auto after = ranges.upper_bound(memory.data());
  if (after == ranges.begin()) return false;
  const auto& [begin, size] = *std::prev(after);
  return std::less_equal<>()(memory.data() + memory.size(), begin + size);
}

}  // namespace

SimDevice::SimDevice(const SimConfig& config, cpu_adam::InstructionSet set)
    : capacity_bytes_(config.memory_bytes), set_(set), streams_(config) {}

void SimDevice::set_faults(const SimFaults& faults) {
  const Lock lock(mutex_);
  faults_ = faults;
}

SimCounters SimDevice::counters() {
  const Lock lock(mutex_);
  return counters_;
}

std::uint64_t SimDevice::free_bytes() { return capacity_bytes_ - counters().allocated_bytes; }

std::span<std::byte> SimDevice::allocate(std::size_t size_bytes) {
  const Lock lock = enter();
  const std::uint64_t room = capacity_bytes_ - counters_.allocated_bytes;
  if (faults_.refused_allocation == counters_.allocations++ || size_bytes > room) {
    throw CapacityError(concat("device tier: sim refused ", format_size(size_bytes), " with ",
                               format_size(room), " free; lower device_memory"));
  }
  void* address = ::operator new (size_bytes, std::align_val_t{kAlignmentBytes});
  const std::span memory(static_cast<std::byte*>(address), size_bytes);
  set_bytes(memory, kPoison);
  allocated_.emplace(memory.data(), size_bytes);
  counters_.allocated_bytes += size_bytes;
  return memory;
}

void SimDevice::free(std::span<std::byte> memory) noexcept {
  retire(allocated_, memory);
  const Lock lock(mutex_);
  counters_.allocated_bytes -= memory.size();
  ::operator delete (memory.data(), std::align_val_t{kAlignmentBytes});
}

bool SimDevice::pin(std::span<std::byte> host_memory) {
  const Lock lock = enter();
  ++counters_.allocations;
  if (faults_.refuse_pinning) return false;
  pinned_.emplace(host_memory.data(), host_memory.size());
  return true;
}

void SimDevice::unpin(std::span<std::byte> host_memory) noexcept { retire(pinned_, host_memory); }

void SimDevice::start_upload(std::span<std::byte> to, std::span<const std::byte> from) {
  const Lock lock = enter();
  const std::size_t lane = begin(kUpload);
  dma_access(lane, from, Access::read, "an upload");
  device_access(lane, to.first(from.size()), Access::write, "an upload");
  streams_.enqueue(
      lane, [=] { std::memcpy(to.data(), from.data(), from.size()); }, from.size());
}

void SimDevice::start_download(std::span<std::byte> to, std::span<const std::byte> from) {
  const Lock lock = enter();
  const std::size_t lane = begin(kDownload);
  device_access(lane, from, Access::read, "a download");
  dma_access(lane, to.first(from.size()), Access::write, "a download");
  streams_.enqueue(
      lane, [=] { std::memcpy(to.data(), from.data(), from.size()); }, from.size());
}

void SimDevice::zero(Stream stream, std::span<std::byte> memory) {
  fill(stream, memory, std::byte{}, "zeroing");
}

void SimDevice::copy_in(Stream stream, std::span<std::byte> to, std::span<const std::byte> from) {
  const Lock lock = enter();
  const std::size_t lane = begin(stream);
  device_access(lane, to.first(from.size()), Access::write, "a copy");
  streams_.enqueue(lane, [to, values = std::vector(from.begin(), from.end())] {
    std::memcpy(to.data(), values.data(), values.size());
  });
}

void SimDevice::copy_out(Stream stream, std::span<std::byte> to, std::span<const std::byte> from) {
  note_compute_read(stream, from);
  std::memcpy(to.data(), from.data(), from.size());
}

void SimDevice::accumulate(Stream stream, const cpu_adam::Accumulation& arguments,
                           cpu_adam::Summary* summary) {
  const Lock lock = enter();
  const std::size_t lane = begin(stream);
  device_access(lane, arguments.total, Access::write, "an accumulation");
  device_access(lane, arguments.remainder, Access::write, "an accumulation");
  device_access(lane, std::as_bytes(std::span(summary, 1)), Access::write, "a summary");
  // The caller frees `incoming` on return, as a stream-ordered allocator would let it.
  streams_.enqueue(lane,
                   [set = set_, arguments, summary,
                    incoming = std::vector(arguments.incoming.begin(), arguments.incoming.end())] {
                     cpu_adam::Accumulation late = arguments;
                     late.incoming = incoming;
                     summary->merge(cpu_adam::accumulate(set, late));
                   });
}

void SimDevice::update(Stream stream, const cpu_adam::Update& arguments) {
  const Lock lock = enter();
  const std::size_t lane = begin(stream);
  device_access(lane, arguments.gradient, Access::read, "an update");
  for (const auto field :
       {arguments.weight, arguments.remainder, arguments.moment1, arguments.moment2}) {
    device_access(lane, field, Access::write, "an update");
  }
  streams_.enqueue(lane, [set = set_, arguments] { cpu_adam::update(set, arguments); });
}

Event SimDevice::record(Stream stream) {
  const Lock lock = enter();
  const std::size_t lane = begin(stream);
  return std::make_shared<SimEvent>(
      SimEvent{{stream}, streams_.end_of(lane), checker_.clock(lane)});
}

void SimDevice::wait(Stream stream, const EventState& event, Wait why) {
  const Lock lock = enter();
  const std::size_t lane = begin(stream);
  if (faults_.dropped_wait != why) checker_.stream_waited(lane, as_sim(event).clock);
  streams_.enqueue_wait(lane, as_sim(event).position);
}

void SimDevice::synchronize(const EventState& event, Wait why) {
  Lock lock = enter();
  lock.unlock();
  streams_.block_until(as_sim(event).position);
  lock = enter();
  if (faults_.dropped_wait != why) checker_.host_waited(as_sim(event).clock);
}

void SimDevice::drain() {
  const Lock lock(mutex_);
  ++counters_.drains;
  streams_.block_until_idle();
  for (const auto& [stream, lane] : lanes_) checker_.host_waited(checker_.clock(lane));
  if (error_) std::rethrow_exception(error_);
}

Stamp SimDevice::stamp(Stream stream) {
  using Time = std::chrono::steady_clock::time_point;
  const auto time = std::make_shared<std::atomic<Time>>(Time());
  const Lock lock = enter();
  streams_.enqueue(begin(stream), [time] { *time = Time::clock::now(); });
  return [time] { return time->load() == Time() ? std::nullopt : std::optional(time->load()); };
}

void SimDevice::note_host_access(std::span<const std::byte> memory, Access access) {
  const Lock lock = enter();
  idle_on_race([&] { checker_.host_access(memory, access, "a thread"); });
}

void SimDevice::note_compute_read(Stream stream, std::span<const std::byte> memory) {
  Lock lock = enter();
  const std::size_t lane = begin(stream);
  device_access(lane, memory, Access::read, "compute");
  lock.unlock();
  streams_.block_until(streams_.end_of(lane));
}

void SimDevice::note_discarded(Stream stream, std::span<std::byte> memory) {
  fill(stream, memory, kPoison, "a release");
}

SimDevice::Lock SimDevice::enter() {
  Lock lock(mutex_);
  if (error_) std::rethrow_exception(error_);
  return lock;
}

std::size_t SimDevice::begin(Stream stream) {
  if (faults_.failed_operation == counters_.operations++) {
    streams_.block_until_idle();  // Nothing runs on a device that has stopped.
    error_ = std::make_exception_ptr(DeviceError("sim: an injected fault stopped the device"));
    std::rethrow_exception(error_);
  }
  const auto [entry, is_new] = lanes_.try_emplace(stream);
  if (is_new) {
    std::string label = concat("compute stream ", static_cast<std::uintptr_t>(stream));
    if (stream == kUpload) label = "the upload stream";
    if (stream == kDownload) label = "the download stream";
    entry->second = checker_.add_stream(label);
    streams_.add_stream();
  }
  checker_.enqueue(entry->second);
  return entry->second;
}

void SimDevice::device_access(std::size_t lane, std::span<const std::byte> memory, Access kind,
                              const char* what) {
  if (!memory.empty() && !within_one(allocated_, memory)) {
    throw DeviceError(concat("sim: ", what, " reaches outside device memory"));
  }
  idle_on_race([&] { checker_.access(lane, memory, kind, what); });
}

void SimDevice::dma_access(std::size_t lane, std::span<const std::byte> memory, Access kind,
                           const char* what) {
  if (!faults_.refuse_pinning && !within_one(pinned_, memory)) {
    throw DeviceError(concat("sim: ", what, " does not lie within one pinned range"));
  }
  idle_on_race([&] { checker_.access(lane, memory, kind, what); });
}

void SimDevice::idle_on_race(const std::function<void()>& check) {
  try {
    check();
  } catch (const DeviceError&) {
    streams_.block_until_idle();
    throw;
  }
}

void SimDevice::fill(Stream stream, std::span<std::byte> memory, std::byte value,
                     const char* what) {
  const Lock lock = enter();
  const std::size_t lane = begin(stream);
  device_access(lane, memory, Access::write, what);
  streams_.enqueue(lane, [=] { set_bytes(memory, value); });
}

void SimDevice::retire(Ranges& ranges, std::span<std::byte> memory) noexcept {
  const Lock lock(mutex_);
  try {
    checker_.host_access(memory, Access::write, "freeing");
  } catch (const DeviceError&) {
    if (!error_) error_ = std::current_exception();
    streams_.block_until_idle();
  }
  ranges.erase(memory.data());
}

}  // namespace tierflow
