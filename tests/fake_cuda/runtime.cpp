// The part of CUDA's runtime API that tierflow and PyTorch call.

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "card.h"

namespace fake_cuda {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t report(cudaError_t status) {
  if (status != cudaSuccess) last_error = status;
  return status;
}

/// Runs a call that needs a context on the current GPU.
template <typename Call>
cudaError_t in_context(const Call& call) {
  const cudaError_t status = enter(current_gpu());
  return report(status == cudaSuccess ? call() : status);
}

cudaError_t check_gpu(int gpu) {
  if (const cudaError_t status = availability(); status != cudaSuccess) return report(status);
  return report(gpu >= 0 && gpu < gpus() ? cudaSuccess : cudaErrorInvalidDevice);
}

/// A copy stays inside one allocation, and inside one pinned range if it starts in one.
bool can_copy(const void* address, std::size_t size_bytes) {
  if (is_on_device(address)) return owner(address, size_bytes).has_value();
  return !is_pinned(address, 1) || is_pinned(address, size_bytes);
}

cudaMemcpyKind direction(const void* to, const void* from) {
  if (is_on_device(to)) {
    return is_on_device(from) ? cudaMemcpyDeviceToDevice : cudaMemcpyHostToDevice;
  }
  return is_on_device(from) ? cudaMemcpyDeviceToHost : cudaMemcpyHostToHost;
}

struct Error {
  cudaError_t status;
  const char* name;
  const char* text;
};

Error describe(cudaError_t status) {
#define FAKE_CUDA_ERROR(status, text) \
  Error { status, #status, text }
  static constexpr std::array kErrors = {
      FAKE_CUDA_ERROR(cudaSuccess, "no error"),
      FAKE_CUDA_ERROR(cudaErrorInvalidValue, "invalid argument"),
      FAKE_CUDA_ERROR(cudaErrorMemoryAllocation, "out of memory"),
      FAKE_CUDA_ERROR(cudaErrorInsufficientDriver,
                      "CUDA driver version is insufficient for CUDA runtime version"),
      FAKE_CUDA_ERROR(cudaErrorNoDevice, "no CUDA-capable device is detected"),
      FAKE_CUDA_ERROR(cudaErrorInvalidDevice, "invalid device ordinal"),
      FAKE_CUDA_ERROR(cudaErrorNoKernelImageForDevice,
                      "no kernel image is available for execution on the device"),
      FAKE_CUDA_ERROR(cudaErrorInvalidResourceHandle, "invalid resource handle"),
      FAKE_CUDA_ERROR(cudaErrorIllegalAddress, "an illegal memory access was encountered"),
      FAKE_CUDA_ERROR(cudaErrorHostMemoryAlreadyRegistered,
                      "part or all of the requested memory range is already mapped"),
      FAKE_CUDA_ERROR(cudaErrorHostMemoryNotRegistered,
                      "pointer does not correspond to a registered memory region"),
      FAKE_CUDA_ERROR(cudaErrorNotSupported, "the stand-in GPU cannot run a compiled kernel"),
  };
#undef FAKE_CUDA_ERROR
  const auto* found = std::ranges::find(kErrors, status, &Error::status);
  return found == kErrors.end() ? Error{status, "cudaErrorUnknown", "unknown error"} : *found;
}

cudaDeviceProp properties(int gpu) {
  cudaDeviceProp card{};
  std::snprintf(card.name, sizeof(card.name), "Stand-in GPU");
  card.uuid.bytes[0] = static_cast<char>(gpu);
  card.pciBusID = gpu;
  card.major = capability() / 10;
  card.minor = capability() % 10;
  card.totalGlobalMem = total_bytes();
  card.multiProcessorCount = 132;
  card.warpSize = 32;
  card.maxThreadsPerBlock = 1024;
  card.maxThreadsPerMultiProcessor = 2048;
  return card;
}

}  // namespace

extern "C" {

// Errors

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t status) { return describe(status).name; }
const char* cudaGetErrorString(cudaError_t status) { return describe(status).text; }

// Devices

cudaError_t cudaDriverGetVersion(int* version) {
  *version = driver_version();
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  const cudaError_t status = availability();
  *count = status == cudaSuccess ? gpus() : 0;
  return report(status);
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = current_gpu();
  return has_context(*gpu) ? cudaSuccess : report(availability());
}

cudaError_t cudaSetDevice(int gpu) {
  const cudaError_t status = enter(gpu);
  if (status == cudaSuccess) current_gpu() = gpu;
  return report(status);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int gpu) {
  *card = properties(gpu);
  return check_gpu(gpu);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int gpu) {
  const cudaDeviceProp card = properties(gpu);
  *value = attribute == cudaDevAttrComputeCapabilityMajor   ? card.major
           : attribute == cudaDevAttrComputeCapabilityMinor ? card.minor
           : attribute == cudaDevAttrMultiProcessorCount    ? card.multiProcessorCount
                                                            : 0;
  return check_gpu(gpu);
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size_bytes, int gpu) {
  std::snprintf(text, size_bytes, "FFFF:%02X:00.0", gpu);
  return check_gpu(gpu);
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int gpu, int /*peer*/) {
  *can = 0;
  return check_gpu(gpu);
}

cudaError_t cudaDeviceSynchronize() {
  return in_context([] {
    wait_for(last_kernel_of_all());
    return cudaSuccess;
  });
}

// Memory

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return in_context([&] {
    *free = free_bytes(current_gpu());
    *total = total_bytes();
    return cudaSuccess;
  });
}

cudaError_t cudaMalloc(void** address, std::size_t size_bytes) {
  return in_context([&] { return allocate(address, size_bytes); });
}

cudaError_t cudaFree(void* address) {
  if (address == nullptr) return report(enter(current_gpu()));
  wait_for(last_kernel_of_all());
  return report(release(address));
}

cudaError_t cudaHostRegister(void* address, std::size_t size_bytes, unsigned /*flags*/) {
  return in_context([&] { return pin(address, size_bytes); });
}

cudaError_t cudaHostUnregister(void* address) { return report(unpin(address)); }

cudaError_t cudaHostAlloc(void** address, std::size_t size_bytes, unsigned /*flags*/) {
  return in_context([&] {
    size_bytes = std::max<std::size_t>(size_bytes, 1);
    if (posix_memalign(address, 512, size_bytes) != 0) return cudaErrorMemoryAllocation;
    const cudaError_t status = pin(*address, size_bytes);
    if (status != cudaSuccess) std::free(std::exchange(*address, nullptr));
    return status;
  });
}

cudaError_t cudaMallocHost(void** address, std::size_t size_bytes) {
  return cudaHostAlloc(address, size_bytes, 0);
}

cudaError_t cudaFreeHost(void* address) {
  if (address == nullptr) return cudaSuccess;
  const cudaError_t status = unpin(address);
  if (status == cudaSuccess) std::free(address);
  return report(status);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  if (const std::optional<int> gpu = owner(address, 1)) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = *gpu;
    attributes->devicePointer = const_cast<void*>(address);
  } else if (is_pinned(address, 1)) {
    attributes->type = cudaMemoryTypeHost;
    attributes->hostPointer = const_cast<void*>(address);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t size_bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return in_context([&] {
    if (size_bytes == 0) return cudaSuccess;
    if (!can_copy(to, size_bytes) || !can_copy(from, size_bytes) ||
        (kind != cudaMemcpyDefault && kind != direction(to, from))) {
      return cudaErrorInvalidValue;
    }
    // Only with pinned memory does the call return before the stream has reached the copy.
    const void* host_side = is_on_device(to) ? from : to;
    if (!is_on_device(host_side) && !is_pinned(host_side, 1)) wait_for(last_kernel(stream));
    std::memmove(on_host(to), on_host(from), size_bytes);
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t size_bytes, cudaMemcpyKind kind) {
  wait_for(last_kernel(nullptr));
  return cudaMemcpyAsync(to, from, size_bytes, kind, nullptr);
}

cudaError_t cudaMemset(void* to, int value, std::size_t size_bytes) {
  return in_context([&] {
    if (size_bytes == 0) return cudaSuccess;
    if (!owner(to, size_bytes)) return cudaErrorInvalidValue;
    std::memset(on_host(to), value, size_bytes);
    return cudaSuccess;
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t size_bytes, cudaStream_t /*stream*/) {
  return cudaMemset(to, value, size_bytes);
}

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return in_context([&] {
    *stream = new CUstream_st{current_gpu()};
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*rank*/) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamGetPriority(cudaStream_t /*stream*/, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  wait_for(last_kernel(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  follow(stream, event->last_kernel);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*nodes*/,
                                     const cudaGraphEdgeData** /*edges*/, std::size_t* /*count*/) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return in_context([&] {
    *event = new CUevent_st{current_gpu(), (flags & cudaEventDisableTiming) == 0};
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->gpu != gpu_of(stream)) return report(cudaErrorInvalidResourceHandle);
  event->last_kernel = last_kernel(stream);
  event->recorded = std::chrono::steady_clock::now();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t /*event*/) { return cudaSuccess; }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  wait_for(event->last_kernel);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->timed || !end->timed || !start->recorded || !end->recorded) {
    return report(cudaErrorInvalidResourceHandle);
  }
  *milliseconds =
      std::chrono::duration<float, std::milli>(*end->recorded - *start->recorded).count();
  return cudaSuccess;
}

// Compiled kernels. Left to the real runtime, they would do nothing and we would not see its error.

cudaError_t cudaLaunchKernel(const void* /*kernel*/, dim3 /*blocks*/, dim3 /*threads*/,
                             void** /*arguments*/, std::size_t /*shared_bytes*/,
                             cudaStream_t /*stream*/) {
  return report(cudaErrorNotSupported);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* /*config*/, const void* /*kernel*/,
                                void** /*arguments*/) {
  return report(cudaErrorNotSupported);
}

cudaError_t __cudaLaunchKernel(cudaKernel_t /*kernel*/, dim3 /*blocks*/, dim3 /*threads*/,
                               void** /*arguments*/, std::size_t /*shared_bytes*/,
                               cudaStream_t /*stream*/) {
  return report(cudaErrorNotSupported);
}

}  // extern "C"

}  // namespace fake_cuda
