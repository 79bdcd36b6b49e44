#include "card.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

namespace fake_cuda {
namespace {

constexpr std::size_t kPageBytes = std::size_t{2} << 20;
constexpr int kOldestCapability = 75;

struct Range {
  std::size_t size_bytes = 0;
  int gpu = 0;
};
using Ranges = std::map<std::uintptr_t, Range>;

struct Card {
  std::atomic<bool> has_context = false;
  std::atomic<std::uint64_t> used_bytes = 0;
  CUstream_st default_stream;
};

struct Machine {
  std::mutex mutex;
  std::array<Card, kMostGpus> cards;
  Ranges allocated;
  Ranges pinned;
  std::atomic<std::uint64_t> pinned_bytes = 0;
  std::atomic<std::uint64_t> kernels = 0;
  std::uint64_t awaited_kernel = 0;
  std::atomic<std::uint64_t> synchronisations = 0;
};

/// Never destroyed, because PyTorch frees memory while the process exits.
Machine& machine() {
  static auto* const instance = new Machine;
  return *instance;
}

thread_local bool launches_kernels = false;

std::uint64_t setting(const char* name, std::uint64_t otherwise) {
  const char* text = std::getenv(name);
  if (text == nullptr) return otherwise;
  char* unit = nullptr;
  std::uint64_t value = std::strtoull(text, &unit, 10);
  for (const std::string_view known : {"", "KiB", "MiB", "GiB"}) {
    if (unit != text && known == unit) return value;
    value <<= 10;
  }
  std::fprintf(stderr, "fake-cuda: %s=%s is not a whole number, or one of KiB, MiB or GiB\n", name,
               text);
  std::_Exit(2);
}

const Range* find(const Ranges& ranges, const void* address, std::size_t size_bytes) {
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  auto found = ranges.upper_bound(start);
  if (found == ranges.begin()) return nullptr;
  --found;
  return start + size_bytes <= found->first + found->second.size_bytes ? &found->second : nullptr;
}

/// The driver gives a large allocation whole pages, and packs small ones together.
std::size_t charged_bytes(std::size_t size_bytes) {
  const std::size_t unit = size_bytes > kPageBytes / 2 ? kPageBytes : 512;
  return (size_bytes + unit - 1) / unit * unit;
}

bool is_default(cudaStream_t stream) {
  return stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

CUstream_st& state_of(cudaStream_t stream) {
  return is_default(stream) ? machine().cards.at(current_gpu()).default_stream : *stream;
}

}  // namespace

int gpus() {
  auto count = static_cast<int>(std::min<std::uint64_t>(setting("FAKE_GPUS", 1), kMostGpus));
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    const std::string_view list = visible;
    if (list.empty() || list.starts_with('-')) return 0;
    count = std::min(count, 1 + static_cast<int>(std::count(list.begin(), list.end(), ',')));
  }
  return count;
}

std::uint64_t total_bytes() { return setting("FAKE_GPU_BYTES", std::uint64_t{4} << 30); }
int capability() { return static_cast<int>(setting("FAKE_GPU_CAPABILITY", 90)); }
int driver_version() { return static_cast<int>(setting("FAKE_GPU_DRIVER", CUDART_VERSION)); }

cudaError_t availability() {
  if (driver_version() / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  return gpus() == 0 ? cudaErrorNoDevice : cudaSuccess;
}

int& current_gpu() {
  thread_local int gpu = 0;
  return gpu;
}

cudaError_t enter(int gpu) {
  if (has_context(gpu)) return cudaSuccess;
  if (const cudaError_t status = availability(); status != cudaSuccess) return status;
  if (gpu < 0 || gpu >= gpus()) return cudaErrorInvalidDevice;
  if (free_bytes(gpu) == 0) return cudaErrorMemoryAllocation;
  machine().cards.at(gpu).has_context = true;
  return cudaSuccess;
}

bool has_context(int gpu) {
  return gpu >= 0 && gpu < kMostGpus && machine().cards.at(gpu).has_context;
}

std::uint64_t free_bytes(int gpu) {
  const std::uint64_t total = total_bytes();
  return total -
         std::min(total, setting("FAKE_GPU_TAKEN_BYTES", 0) + machine().cards.at(gpu).used_bytes);
}

cudaError_t allocate(void** address, std::size_t size_bytes) {
  *address = nullptr;
  if (size_bytes == 0) return cudaSuccess;
  const int gpu = current_gpu();
  const std::lock_guard lock(machine().mutex);
  if (size_bytes > total_bytes() || charged_bytes(size_bytes) > free_bytes(gpu)) {
    return cudaErrorMemoryAllocation;
  }
  void* memory =
      mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return cudaErrorMemoryAllocation;
  madvise(memory, size_bytes, MADV_HUGEPAGE);
  std::memset(memory, 0xff, size_bytes);  // NaN in every format, to show a read before a write.
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(memory) | kDeviceBit;
  machine().allocated[start] = {size_bytes, gpu};
  machine().cards.at(gpu).used_bytes += charged_bytes(size_bytes);
  *address = reinterpret_cast<void*>(start);
  return cudaSuccess;
}

cudaError_t release(void* address) {
  const std::lock_guard lock(machine().mutex);
  const auto entry = machine().allocated.extract(reinterpret_cast<std::uintptr_t>(address));
  if (entry.empty()) return cudaErrorInvalidValue;
  munmap(on_host(address), entry.mapped().size_bytes);
  machine().cards.at(entry.mapped().gpu).used_bytes -= charged_bytes(entry.mapped().size_bytes);
  return cudaSuccess;
}

std::optional<int> owner(const void* address, std::size_t size_bytes) {
  const std::lock_guard lock(machine().mutex);
  const Range* range = find(machine().allocated, address, size_bytes);
  return range == nullptr ? std::nullopt : std::optional(range->gpu);
}

cudaError_t pin(const void* address, std::size_t size_bytes) {
  if (size_bytes == 0 || is_on_device(address)) return cudaErrorInvalidValue;
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  const std::lock_guard lock(machine().mutex);
  Ranges& pinned = machine().pinned;
  if (find(pinned, address, 1) != nullptr ||
      pinned.lower_bound(start) != pinned.lower_bound(start + size_bytes)) {
    return cudaErrorHostMemoryAlreadyRegistered;
  }
  if (machine().pinned_bytes + size_bytes >
      setting("FAKE_GPU_PINNABLE_BYTES", std::numeric_limits<std::uint64_t>::max())) {
    return cudaErrorMemoryAllocation;
  }
  pinned[start] = {size_bytes};
  machine().pinned_bytes += size_bytes;
  return cudaSuccess;
}

cudaError_t unpin(const void* address) {
  const std::lock_guard lock(machine().mutex);
  const auto entry = machine().pinned.extract(reinterpret_cast<std::uintptr_t>(address));
  if (entry.empty()) return cudaErrorHostMemoryNotRegistered;
  machine().pinned_bytes -= entry.mapped().size_bytes;
  return cudaSuccess;
}

bool is_pinned(const void* address, std::size_t size_bytes) {
  const std::lock_guard lock(machine().mutex);
  return find(machine().pinned, address, size_bytes) != nullptr;
}

int gpu_of(cudaStream_t stream) { return is_default(stream) ? current_gpu() : stream->gpu; }

std::uint64_t last_kernel(cudaStream_t stream) {
  const std::lock_guard lock(machine().mutex);
  return state_of(stream).last_kernel;
}

std::uint64_t last_kernel_of_all() { return machine().kernels; }

void follow(cudaStream_t stream, std::uint64_t kernel) {
  const std::lock_guard lock(machine().mutex);
  std::uint64_t& last = state_of(stream).last_kernel;
  last = std::max(last, kernel);
}

cudaError_t launch(cudaStream_t stream) {
  if (const cudaError_t status = enter(current_gpu()); status != cudaSuccess) return status;
  if (gpu_of(stream) != current_gpu()) return cudaErrorInvalidResourceHandle;
  if (capability() < kOldestCapability) return cudaErrorNoKernelImageForDevice;
  launches_kernels = true;
  follow(stream, ++machine().kernels);
  return cudaSuccess;
}

void wait_for(std::uint64_t kernel) {
  // A thread that launches nothing may wait as it likes: the card does not run dry for it.
  if (!launches_kernels) return;
  const std::lock_guard lock(machine().mutex);
  if (kernel <= machine().awaited_kernel) return;
  machine().awaited_kernel = kernel;
  ++machine().synchronisations;
}

// For the Python module fake_gpu.
extern "C" {

std::uint64_t fake_gpu_synchronisations() { return machine().synchronisations; }
std::uint64_t fake_gpu_kernels() { return machine().kernels; }
std::uint64_t fake_gpu_used_bytes(int gpu) { return machine().cards.at(gpu).used_bytes; }
std::uint64_t fake_gpu_pinned_bytes() { return machine().pinned_bytes; }
bool fake_gpu_has_context(int gpu) { return has_context(gpu); }
void fake_gpu_wait() { wait_for(last_kernel_of_all()); }

cudaError_t fake_gpu_launch(int gpu, cudaStream_t stream) {
  const int before = std::exchange(current_gpu(), gpu);
  const cudaError_t status = launch(stream);
  current_gpu() = before;
  return status;
}

}  // extern "C"

}  // namespace fake_cuda
