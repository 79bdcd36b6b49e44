// tierflow's kernels for the stand-in: the CPU's, which give the same bits.

#include "tierflow/kernels/kernels.h"

#include "arithmetic/tasks.h"
#include "card.h"
#include "tierflow/cpu_adam/cpu_adam.h"

// The real runtime defines this too. If the linker says so, then tierflow has begun to call a CUDA
// function or a kernel that the stand-in lacks, and the real one was about to take its place.
extern "C" void __cudaRegisterFatBinaryEnd(void** /*binary*/) {}

namespace tierflow::kernels {
namespace {

/// Turns spans of device memory into ones that the host can read. False if one is anything else.
template <typename... Spans>
bool reach(Spans&... spans) {
  const auto one = [](auto& span) {
    if (span.empty()) return true;
    if (fake_cuda::owner(span.data(), span.size_bytes()) != fake_cuda::current_gpu()) return false;
    span = {fake_cuda::on_host(span.data()), span.size()};
    return true;
  };
  return (one(spans) && ...);
}

cpu_adam::InstructionSet fastest() { return cpu_adam::supported_instruction_sets().front(); }

}  // namespace

cudaError_t load() {
  return fake_cuda::capability() < 75 ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}

cudaError_t update(const cpu_adam::Update& arguments, cudaStream_t stream) {
  cpu_adam::prepare(arguments);  // It refuses bad arguments before a launch, as the real one does.
  if (const cudaError_t status = fake_cuda::launch(stream); status != cudaSuccess) return status;
  cpu_adam::Update host = arguments;
  if (!reach(host.weight, host.remainder, host.moment1, host.moment2, host.gradient)) {
    return cudaErrorIllegalAddress;
  }
  cpu_adam::update(fastest(), host);
  return cudaSuccess;
}

cudaError_t accumulate(const cpu_adam::Accumulation& arguments, cpu_adam::Summary* summary,
                       cudaStream_t stream) {
  cpu_adam::prepare(arguments);  // It refuses bad arguments before a launch, as the real one does.
  if (const cudaError_t status = fake_cuda::launch(stream); status != cudaSuccess) return status;
  cpu_adam::Accumulation host = arguments;
  std::span<cpu_adam::Summary> total(summary, 1);
  if (!reach(host.total, host.incoming, host.remainder, total)) return cudaErrorIllegalAddress;
  total.front().merge(cpu_adam::accumulate(fastest(), host));
  return cudaSuccess;
}

}  // namespace tierflow::kernels
