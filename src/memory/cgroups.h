#pragma once

// The limits that cgroups of version 1 or 2 put on this process. Each function reads `proc/` and
// `sys/` under `root`.

#include <cstdint>
#include <filesystem>
#include <vector>

namespace tierflow {

struct MemoryLimit {
  /// The same for the processes of a host that live under one limit, in whichever container.
  std::uint64_t group = 0;
  std::uint64_t limit_bytes = 0;
  std::uint64_t room_bytes = 0;  ///< The page cache counts as room, since it gives way.
};

struct CoreLimit {
  std::uint64_t group = 0;
  double cores = 0;  ///< The quota of CPU time.
};

/// Those of the process's own group and of the groups above it.
std::vector<MemoryLimit> read_memory_limits(const std::filesystem::path& root = "/");
std::vector<CoreLimit> read_core_limits(const std::filesystem::path& root = "/");

/// The cores that the calling thread may run on, or as many as the quotas pay for, rounded up.
int usable_cores(const std::filesystem::path& root = "/");

}  // namespace tierflow
