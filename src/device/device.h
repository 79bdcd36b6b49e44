#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "tierflow/config.h"
#include "tierflow/cpu_adam/arguments.h"
#include "tierflow/cpu_adam/cpu_adam.h"
#include "tierflow/types.h"

namespace tierflow {

/// A point in a stream. Each device derives its own.
struct EventState {
  Stream stream{};
};

/// Null means "already complete". Must not outlive its device.
using Event = std::shared_ptr<const EventState>;

/// Every place where the scheduler waits for an event. The `sim` device can leave one out, and a
/// test shows for each that a race follows.
enum class Wait : std::uint8_t {
  use_after_upload,
  use_after_device_update,
  eviction_after_use,
  refresh_after_use,
  accumulate_after_slot,
  old_gradient_after_slot,
  old_gradient_after_download,
  accumulate_after_old_gradient,
  accumulate_after_accumulate,
  accumulate_after_device_update,
  download_after_accumulate,
  device_update_after_use,
  device_update_after_accumulate,
  device_update_after_device_update,
  host_update_after_download,
  host_update_after_upload,
  summary_after_accumulate,
  host_access_after_device,
  host_access_after_copy,
  host_refill_after_copy,
  host_summary_after_copy,
  weight_read_after_upload,
  disk_after_copy,
  stash_after_slot,
  stash_after_restore,
  download_after_stash,
  restore_after_slot,
  restore_after_stash,
  restore_after_upload,
  save_after_device,
  save_after_download,
  load_after_upload,
  use_after_gather,
  gather_after_use,
  send_after_fill,
  fill_after_send,
  cast_after_cast,
  relay_after_gather,
  host_after_relay,
  host_after_put,
  prefetch_throttle,  ///< The only one that is about speed and not about order.
};

/// The time at which a stream reached a point, or nothing until it has. Never blocks or throws.
using Stamp = std::function<std::optional<std::chrono::steady_clock::time_point>()>;

enum class Access : std::uint8_t { read, write };

/// Memory, streams and kernels, with no scheduling. Any thread may call. Calls that take a stream
/// enqueue and return. Failures throw `DeviceError`, except where stated.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  /// False if the device computes on host memory, where it lies.
  [[nodiscard]] virtual bool discrete() const = 0;
  [[nodiscard]] virtual std::uint64_t free_bytes() = 0;
  /// Large allocations take a multiple of this.
  [[nodiscard]] virtual std::size_t granule_bytes() const = 0;

  /// Aligned to 256 bytes. Throws `CapacityError` when the device is full.
  [[nodiscard]] virtual std::span<std::byte> allocate(std::size_t size_bytes) = 0;
  /// No enqueued work may still use the memory, here and in `unpin`.
  virtual void free(std::span<std::byte> memory) noexcept = 0;
  /// Returns false if the system refuses. Copies then still work, but slowly.
  [[nodiscard]] virtual bool pin(std::span<std::byte> host_memory) = 0;
  virtual void unpin(std::span<std::byte> host_memory) noexcept = 0;

  [[nodiscard]] virtual Stream upload_stream() const = 0;
  [[nodiscard]] virtual Stream download_stream() const = 0;

  /// Host memory must lie within one `pin`.
  void upload(std::span<std::byte> to, std::span<const std::byte> from) {
    copy(Route::upload, to, from);
  }
  void download(std::span<std::byte> to, std::span<const std::byte> from) {
    copy(Route::download, to, from);
  }
  virtual void zero(Stream stream, std::span<std::byte> memory) = 0;
  /// Copy within the device, from and to memory of the caller's, which it uses on `stream`.
  virtual void copy_in(Stream stream, std::span<std::byte> to, std::span<const std::byte> from) = 0;
  virtual void copy_out(Stream stream, std::span<std::byte> to,
                        std::span<const std::byte> from) = 0;
  /// Merges into `summary`, which is device memory. Only work that the caller orders after this on
  /// `stream` may reuse `arguments.incoming`.
  virtual void accumulate(Stream stream, const cpu_adam::Accumulation& arguments,
                          cpu_adam::Summary* summary) = 0;
  virtual void update(Stream stream, const cpu_adam::Update& arguments) = 0;

  [[nodiscard]] virtual Event record(Stream stream) = 0;
  virtual void wait(Stream stream, const EventState& event, Wait why) = 0;
  /// Blocks the calling thread.
  virtual void synchronize(const EventState& event, Wait why) = 0;
  /// Blocks until every stream is idle. Never part of a steady step.
  virtual void drain() = 0;

  // These tell `sim` of accesses that it cannot see. Other devices have nothing to do.
  virtual void note_host_access(std::span<const std::byte> /*memory*/, Access /*access*/) {}
  virtual void note_compute_read(Stream /*stream*/, std::span<const std::byte> /*memory*/) {}
  virtual void note_discarded(Stream /*stream*/, std::span<std::byte> /*memory*/) {}

  // For traces.
  [[nodiscard]] virtual Stamp stamp(Stream stream) = 0;
  /// A range of the calling thread's, for the vendor's profiler.
  virtual void push_range(const std::string& /*name*/) {}
  virtual void pop_range() {}
  /// Hears of each upload and download. Set while no other thread uses the device.
  std::function<void(Route, Stamp start, Stamp end, std::size_t size_bytes)> on_copy;

 private:
  void copy(Route route, std::span<std::byte> to, std::span<const std::byte> from);
  virtual void start_upload(std::span<std::byte> to, std::span<const std::byte> from) = 0;
  virtual void start_download(std::span<std::byte> to, std::span<const std::byte> from) = 0;
};

/// Turns "auto" and "cuda" into a device's full name. Throws `ConfigError` if it is not there.
std::string resolve_device(const std::string& name);

/// Why "auto" must train on the CPU, or nothing. It starts the GPU `index`. Without an index, only
/// a driver that is too old counts, since a machine need not have a GPU.
std::string gpu_trouble(std::optional<int> index);

/// The PCI address of a GPU, such as "0000:3b:00.0". Empty for other devices.
std::string bus_address(const std::string& name);

std::unique_ptr<Device> make_device(const Config& config, cpu_adam::InstructionSet set);

}  // namespace tierflow
