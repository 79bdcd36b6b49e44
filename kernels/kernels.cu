// Runs the grids on a GPU.

#include "grid/accumulate_grid.h"
#include "grid/update_grid.h"
#include "tierflow/kernels/kernels.h"

namespace tierflow::kernels {
namespace {

struct CudaBlock {
  TIERFLOW_DEVICE std::size_t index() const { return blockIdx.x; }

  template <class First, class... Rest>
  TIERFLOW_DEVICE void run(First first, Rest... rest) const {
    first(threadIdx.x);
    ((__syncthreads(), rest(threadIdx.x)), ...);
  }

  TIERFLOW_DEVICE void atomic_add(std::uint64_t& target, std::uint64_t amount) const {
    atomicAdd(reinterpret_cast<unsigned long long*>(&target), amount);
  }
  TIERFLOW_DEVICE void atomic_max(std::uint32_t& target, std::uint32_t value) const {
    atomicMax(&target, value);
  }
};

template <class Grid>
__global__ __launch_bounds__(kThreads) void run_grid(const Grid grid) {
  __shared__ typename Grid::Shared shared;
  grid(CudaBlock(), shared);
}

__global__ void do_nothing() {}

struct Launch {
  cudaStream_t stream;

  template <class Grid>
  cudaError_t operator()(Grid grid) const {
    if (grid.blocks() == 0) return cudaSuccess;
    // Not `<<<>>>` with `cudaGetLastError`, which could report and clear another call's error.
    void* parameters[] = {&grid};
    return cudaLaunchKernel(run_grid<Grid>, dim3(grid.blocks()), dim3(kThreads), parameters, 0,
                            stream);
  }
};

}  // namespace

cudaError_t load() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, do_nothing);
}

cudaError_t update(const cpu_adam::Update& arguments, cudaStream_t stream) {
  return launch_update(cpu_adam::prepare(arguments), Launch{stream});
}

cudaError_t accumulate(const cpu_adam::Accumulation& arguments, cpu_adam::Summary* summary,
                       cudaStream_t stream) {
  return launch_accumulate(cpu_adam::prepare(arguments), summary, Launch{stream});
}

}  // namespace tierflow::kernels
