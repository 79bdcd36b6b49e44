// The part of CUDA's driver API that PyTorch calls.

#include <cuda.h>

#include "card.h"

namespace fake_cuda {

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

}  // extern "C"

}  // namespace fake_cuda
