#pragma once

// CUDA kernels with the bits of `cpu_adam`. Every span and pointer is device memory. Each call
// enqueues on `stream` (of the current device), allocates nothing, and returns the launch's status.
// Spans need only their element's alignment, and are fastest at multiples of 16 bytes. Sizes that
// disagree throw `std::invalid_argument`. Any thread may call.

#include <cuda_runtime_api.h>

#include "tierflow/cpu_adam/arguments.h"

namespace tierflow::kernels {

/// Launches nothing. Fails if the current device or its driver cannot run these kernels.
[[nodiscard]] cudaError_t load();

[[nodiscard]] cudaError_t update(const cpu_adam::Update& arguments, cudaStream_t stream);

/// Merges the summary of the new total into `*summary`.
[[nodiscard]] cudaError_t accumulate(const cpu_adam::Accumulation& arguments,
                                     cpu_adam::Summary* summary, cudaStream_t stream);

}  // namespace tierflow::kernels
