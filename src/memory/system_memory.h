#pragma once

#include <cstdint>
#include <filesystem>

namespace tierflow {

struct SystemMemory {
  std::uint64_t available_bytes = 0;       ///< Within every cgroup limit above this process.
  std::uint64_t host_available_bytes = 0;  ///< Whatever the cgroups say.
  std::uint64_t own_bytes = 0;             ///< Anonymous memory that this process holds already.
};

/// Reads `proc/` and `sys/` under `root`.
SystemMemory read_system_memory(const std::filesystem::path& root = "/");

}  // namespace tierflow
