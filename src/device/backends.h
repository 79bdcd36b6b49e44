#pragma once

#include <memory>
#include <string>

#include "device/device.h"

namespace tierflow {

std::unique_ptr<Device> make_cpu_device(cpu_adam::InstructionSet set, int threads);

inline constexpr std::size_t kCudaGranuleBytes = std::size_t{2} << 20;

struct CudaProbe {
  int gpus = 0;
  std::string why_none;
  bool driver_is_old = false;  ///< False also where there is no driver.
};
CudaProbe probe_cuda();
std::string cuda_bus_address(int index);
std::unique_ptr<Device> make_cuda_device(int index);

}  // namespace tierflow
