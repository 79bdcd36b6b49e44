// The part of CUDA's driver API that tierflow and PyTorch call.

#include <cuda.h>

#include <array>
#include <utility>

#include "card.h"

namespace fake_cuda {
namespace {

std::array<char, kMostGpus> contexts;  // Only their addresses count.
thread_local std::array<int, 16> pushed_over;
thread_local std::size_t pushes = 0;

}  // namespace

extern "C" {

CUresult cuInit(unsigned /*flags*/) {
  return availability() == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned* flags, int* active) {
  *flags = 0;
  *active = has_context(gpu) ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static int any = 0;
  *context = has_context(current_gpu()) ? reinterpret_cast<CUcontext>(&any) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* gpu, int index) {
  *gpu = index;
  return index >= 0 && index < gpus() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice gpu) {
  *context = reinterpret_cast<CUcontext>(&contexts.at(gpu));
  return static_cast<CUresult>(enter(gpu));  // The two APIs number their errors alike.
}

CUresult cuCtxPushCurrent(CUcontext context) {
  const auto gpu = static_cast<int>(reinterpret_cast<char*>(context) - contexts.data());
  pushed_over.at(pushes++) = std::exchange(current_gpu(), gpu);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&contexts.at(current_gpu()));
  current_gpu() = pushed_over.at(--pushes);
  return CUDA_SUCCESS;
}

}  // extern "C"

}  // namespace fake_cuda
