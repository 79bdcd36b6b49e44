#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>

#include <array>
#include <bit>
#include <cctype>
#include <deque>
#include <mutex>
#include <type_traits>
#include <vector>

#include "base/monitor.h"
#include "base/rounding.h"
#include "base/text.h"
#include "device/backends.h"
#include "tierflow/error.h"
#include "tierflow/kernels/kernels.h"

namespace tierflow {
namespace {

constexpr int kOldestCapability = 75;

cudaStream_t native(Stream stream) { return std::bit_cast<cudaStream_t>(stream); }

/// Also resets the thread's last error, which a later kernel launch would report as its own.
std::string describe(cudaError_t status) {
  cudaGetLastError();
  return concat(cudaGetErrorName(status), ": ", cudaGetErrorString(status));
}

/// The driver is not linked, so that the program also loads without one.
template <typename Function>
Function* from_driver(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* found = library == nullptr ? nullptr : dlsym(library, name);
  if (found == nullptr) throw ConfigError(concat("the NVIDIA driver lacks ", name));
  return reinterpret_cast<Function*>(found);
}

struct Driver {
  decltype(&cuDeviceGet) get_device = from_driver<decltype(cuDeviceGet)>("cuDeviceGet");
  decltype(&cuDevicePrimaryCtxRetain) retain =
      from_driver<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
  decltype(&cuCtxPushCurrent) push = from_driver<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent_v2");
  decltype(&cuCtxPopCurrent) pop = from_driver<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent_v2");
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

/// The context that PyTorch uses too. It lasts as long as the process.
CUcontext primary_context(int index) {
  CUdevice gpu = 0;
  CUcontext context = nullptr;
  CUresult status = driver().get_device(&gpu, index);
  if (status == CUDA_SUCCESS) status = driver().retain(&context, gpu);
  if (status == CUDA_SUCCESS) return context;
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    throw ConfigError(
        concat("cuda:", index, " is full; nvidia-smi lists the programs that use it"));
  }
  throw ConfigError(concat("cuda:", index, " cannot be started (driver error ", status,
                           "); nvidia-smi shows its state and who uses it"));
}

/// Makes a GPU current for one call. The thread may be PyTorch's, whose choice must survive. Going
/// back with `cudaSetDevice` would make a context on GPU 0 for a thread that has chosen none.
class CurrentGpu {
 public:
  explicit CurrentGpu(CUcontext context) : entered_(driver().push(context) == CUDA_SUCCESS) {}
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the driver is loaded by now.
  ~CurrentGpu() {
    CUcontext left = nullptr;
    if (entered_) driver().pop(&left);
  }

  [[nodiscard]] bool entered() const { return entered_; }

 private:
  bool entered_;
};

struct CudaEvent : EventState {
  cudaEvent_t handle = nullptr;
};

struct DestroyStream {
  CUcontext context;
  void operator()(cudaStream_t stream) const {
    const CurrentGpu current(context);
    cudaStreamDestroy(stream);
  }
};
using OwnedStream = std::unique_ptr<std::remove_pointer_t<cudaStream_t>, DestroyStream>;

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : index_(index), context_(primary_context(index)) {
    check_kernels();
    upload_ = create_stream();
    download_ = create_stream();
  }
  // NOLINTNEXTLINE(bugprone-exception-escape): the driver is loaded by now.
  ~CudaDevice() override {
    const CurrentGpu current(context_);
    for (const CudaEvent& event : events_) cudaEventDestroy(event.handle);
  }

  std::string name() const override { return concat("cuda:", index_); }
  bool discrete() const override { return true; }
  std::size_t granule_bytes() const override { return kCudaGranuleBytes; }

  std::uint64_t free_bytes() override {
    std::size_t free = 0;
    std::size_t total = 0;
    call("reading the free memory", [&] { return cudaMemGetInfo(&free, &total); });
    return free;
  }

  std::span<std::byte> allocate(std::size_t size_bytes) override {
    void* memory = nullptr;
    const cudaError_t status = attempt([&] { return cudaMalloc(&memory, size_bytes); });
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      throw CapacityError(concat("device tier: ", name(), " refused ", format_size(size_bytes),
                                 " with ", format_size(free_bytes()),
                                 " free; lower device_memory"));
    }
    check("allocating", status);
    return {static_cast<std::byte*>(memory), size_bytes};
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): the driver is loaded by now.
  void free(std::span<std::byte> memory) noexcept override {
    attempt([&] { return cudaFree(memory.data()); });
  }

  bool pin(std::span<std::byte> memory) override {
    const cudaError_t status = attempt(
        [&] { return cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterDefault); });
    cudaGetLastError();
    return status == cudaSuccess;
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): the driver is loaded by now.
  void unpin(std::span<std::byte> memory) noexcept override {
    attempt([&] { return cudaHostUnregister(memory.data()); });
  }

  Stream upload_stream() const override { return std::bit_cast<Stream>(upload_.get()); }
  Stream download_stream() const override { return std::bit_cast<Stream>(download_.get()); }

  void start_upload(std::span<std::byte> to, std::span<const std::byte> from) override {
    call("an upload", [&] {
      return cudaMemcpyAsync(to.data(), from.data(), from.size(), cudaMemcpyHostToDevice,
                             upload_.get());
    });
  }

  void start_download(std::span<std::byte> to, std::span<const std::byte> from) override {
    call("a download", [&] {
      return cudaMemcpyAsync(to.data(), from.data(), from.size(), cudaMemcpyDeviceToHost,
                             download_.get());
    });
  }

  void zero(Stream stream, std::span<std::byte> memory) override {
    call("zeroing",
         [&] { return cudaMemsetAsync(memory.data(), 0, memory.size(), native(stream)); });
  }

  void copy_in(Stream stream, std::span<std::byte> to, std::span<const std::byte> from) override {
    call("a copy", [&] {
      return cudaMemcpyAsync(to.data(), from.data(), from.size(), cudaMemcpyDeviceToDevice,
                             native(stream));
    });
  }

  void copy_out(Stream stream, std::span<std::byte> to, std::span<const std::byte> from) override {
    copy_in(stream, to, from);
  }

  void accumulate(Stream stream, const cpu_adam::Accumulation& arguments,
                  cpu_adam::Summary* summary) override {
    call("accumulating a gradient",
         [&] { return kernels::accumulate(arguments, summary, native(stream)); });
  }

  void update(Stream stream, const cpu_adam::Update& arguments) override {
    call("the optimizer kernel", [&] { return kernels::update(arguments, native(stream)); });
  }

  Event record(Stream stream) override {
    // A stream wait captures the event when it is enqueued, so an event that nobody refers to may
    // be recorded again while earlier waits are pending.
    const std::shared_ptr<CudaEvent> event(take_event(), [this](CudaEvent* unused) {
      const std::lock_guard lock(mutex_);
      idle_events_.push_back(unused);
    });
    event->stream = stream;
    call("recording an event", [&] { return cudaEventRecord(event->handle, native(stream)); });
    return event;
  }

  void wait(Stream stream, const EventState& event, Wait /*why*/) override {
    call("a stream wait", [&] { return cudaStreamWaitEvent(native(stream), handle(event), 0); });
  }

  void synchronize(const EventState& event, Wait /*why*/) override {
    call("earlier work on the GPU", [&] { return cudaEventSynchronize(handle(event)); });
  }

  void drain() override { call("earlier work on the GPU", cudaDeviceSynchronize); }

  Stamp stamp(Stream stream) override {
    const std::lock_guard lock(anchoring_);
    // CUDA gives differences, in single precision, so the point that they start from moves along.
    if (!anchor_ || seconds_since(anchor_time_) > kAnchorSeconds) {
      if (!idle_) idle_ = create_stream();
      anchor_ = timed_event(idle_.get());
      call("reading the clock", [&] { return cudaEventSynchronize(anchor_.get()); });
      anchor_time_ = Clock::now();
    }
    return [context = context_, event = timed_event(native(stream)), anchor = anchor_,
            start = anchor_time_]() -> std::optional<Clock::time_point> {
      const CurrentGpu current(context);
      float milliseconds = 0;
      if (cudaEventElapsedTime(&milliseconds, anchor.get(), event.get()) != cudaSuccess) {
        cudaGetLastError();
        return std::nullopt;
      }
      return start + std::chrono::duration_cast<Clock::duration>(
                         std::chrono::duration<double, std::milli>(milliseconds));
    };
  }

  void push_range(const std::string& name) override { nvtxRangePushA(name.c_str()); }
  void pop_range() override { nvtxRangePop(); }

 private:
  using TimedEvent = std::shared_ptr<std::remove_pointer_t<cudaEvent_t>>;
  static constexpr double kAnchorSeconds = 10;

  void check_kernels() const {
    const cudaError_t status = attempt(kernels::load);
    if (status == cudaSuccess) return;
    if (status == cudaErrorMemoryAllocation) {
      throw ConfigError(concat("cuda:", index_, " is full (", describe(status), ")"));
    }
    int major = 0;
    int minor = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index_);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index_);
    const char* remedy = status == cudaErrorUnsupportedPtxVersion ? "update the driver"
                         : major * 10 + minor < kOldestCapability
                             ? "it is too old, since they need 7.5 or later"
                             : "build tierflow again with CUDAARCHS=native";
    throw ConfigError(concat("cuda:", index_, " has compute capability ", major, '.', minor,
                             " and cannot run tierflow's kernels (", describe(status), "); ",
                             remedy));
  }

  TimedEvent timed_event(cudaStream_t stream) {
    cudaEvent_t created = nullptr;
    call("creating an event", [&] { return cudaEventCreate(&created); });
    TimedEvent event(created, [context = context_](cudaEvent_t unused) {
      const CurrentGpu current(context);
      cudaEventDestroy(unused);
    });
    call("recording an event", [&] { return cudaEventRecord(created, stream); });
    return event;
  }

  static cudaEvent_t handle(const EventState& event) {
    return static_cast<const CudaEvent&>(event).handle;
  }

  template <typename Call>
  cudaError_t attempt(const Call& function) const {
    const CurrentGpu current(context_);
    return current.entered() ? function() : cudaErrorDeviceUninitialized;
  }

  void check(const char* what, cudaError_t status) const {
    if (status == cudaSuccess) return;
    throw DeviceError(concat("cuda:", index_, ": ", what, " failed (", describe(status),
                             "); run again with CUDA_LAUNCH_BLOCKING=1 to find its source"));
  }

  template <typename Call>
  void call(const char* what, const Call& function) const {
    check(what, attempt(function));
  }

  /// Non-blocking, or it would take turns with PyTorch's default stream.
  OwnedStream create_stream() const {
    cudaStream_t stream = nullptr;
    call("creating a stream",
         [&] { return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking); });
    return {stream, {context_}};
  }

  CudaEvent* take_event() {
    const std::lock_guard lock(mutex_);
    if (!idle_events_.empty()) {
      CudaEvent* event = idle_events_.back();
      idle_events_.pop_back();
      return event;
    }
    CudaEvent event;
    // A spinning waiter would take a core from the optimizer.
    call("creating an event", [&] {
      return cudaEventCreateWithFlags(&event.handle,
                                      cudaEventBlockingSync | cudaEventDisableTiming);
    });
    return &events_.emplace_back(event);
  }

  int index_;
  CUcontext context_;
  OwnedStream upload_;
  OwnedStream download_;
  std::mutex mutex_;
  std::deque<CudaEvent> events_;
  std::vector<CudaEvent*> idle_events_;

  std::mutex anchoring_;
  OwnedStream idle_;
  TimedEvent anchor_;
  Clock::time_point anchor_time_;
};

}  // namespace

CudaProbe probe_cuda() {
  int gpus = 0;
  const cudaError_t status = cudaGetDeviceCount(&gpus);
  if (status == cudaSuccess) return {gpus, "no GPU was found"};
  if (int version = 0; status == cudaErrorInsufficientDriver &&
                       cudaDriverGetVersion(&version) == cudaSuccess && version > 0) {
    cudaGetLastError();
    return {
        0,
        concat("the NVIDIA driver is too old: it supports CUDA ", version / 1000, ".",
               version % 1000 / 10, ", and tierflow was built for CUDA ", CUDART_VERSION / 1000),
        true};
  }
  return {0, concat("no GPU with a driver for CUDA ", CUDART_VERSION / 1000, " was found (",
                    describe(status), ")")};
}

std::string cuda_bus_address(int index) {
  std::array<char, 32> text{};
  if (cudaDeviceGetPCIBusId(text.data(), text.size(), index) != cudaSuccess) cudaGetLastError();
  for (char& letter : text) letter = static_cast<char>(std::tolower(letter));
  return text.data();
}

std::unique_ptr<Device> make_cuda_device(int index) { return std::make_unique<CudaDevice>(index); }

}  // namespace tierflow
