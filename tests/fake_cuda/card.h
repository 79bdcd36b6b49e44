#pragma once

// The state of the stand-in GPUs. Any thread may call.
//
// All work happens at once, on the calling thread, so the stand-in finds no races: `sim` does that.
// Device memory is host memory whose addresses have `kDeviceBit` set, so host code that reads
// through a device pointer crashes, as it does with a real card.

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>

// A real card would still be busy with the kernels up to `last_kernel`, counted over all streams.
struct CUstream_st {
  int gpu = 0;
  std::uint64_t last_kernel = 0;
};

struct CUevent_st {
  int gpu = 0;
  bool timed = false;
  std::uint64_t last_kernel = 0;
  std::optional<std::chrono::steady_clock::time_point> recorded;
};

namespace fake_cuda {

inline constexpr std::uintptr_t kDeviceBit = std::uintptr_t{1} << 52;
inline constexpr int kMostGpus = 16;

/// Each is read from the environment when it is asked for, so a test may change it.
int gpus();
std::uint64_t total_bytes();
int capability();      ///< 90 for 9.0.
int driver_version();  ///< 13000 for CUDA 13.0.

/// Why there is no GPU to use, if there is none.
cudaError_t availability();
int& current_gpu();  ///< The calling thread's.
/// Gives the GPU a context, as most calls into the real runtime do.
cudaError_t enter(int gpu);
bool has_context(int gpu);

std::uint64_t free_bytes(int gpu);
cudaError_t allocate(void** address, std::size_t size_bytes);
cudaError_t release(void* address);
/// The GPU that has the whole range in one allocation.
std::optional<int> owner(const void* address, std::size_t size_bytes);

cudaError_t pin(const void* address, std::size_t size_bytes);
cudaError_t unpin(const void* address);
bool is_pinned(const void* address, std::size_t size_bytes);

inline bool is_on_device(const void* address) {
  return (reinterpret_cast<std::uintptr_t>(address) & kDeviceBit) != 0;
}

template <typename T>
T* on_host(T* address) {
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(address) & ~kDeviceBit);
}

/// The GPU of a stream, which for a default stream is the current one.
int gpu_of(cudaStream_t stream);
std::uint64_t last_kernel(cudaStream_t stream);
std::uint64_t last_kernel_of_all();
void follow(cudaStream_t stream, std::uint64_t kernel);
/// Notes that a kernel has run, unless the card would refuse it.
cudaError_t launch(cudaStream_t stream);
/// Notes that the calling thread would wait for a real card to finish that kernel.
void wait_for(std::uint64_t kernel);

}  // namespace fake_cuda
