#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "memory/cgroups.h"
#include "shard/channel.h"
#include "tierflow/config.h"

namespace tierflow {

/// What a rank tells the others of its surroundings, as checksums where they are only compared.
struct Surroundings {
  std::uint64_t host = 0;
  std::uint64_t cores = 0;
  std::uint64_t folders = 0;
  int core_count = 1;
  std::uint64_t available_bytes = 0;  ///< On the host, whatever the cgroups say.
  std::uint64_t own_bytes = 0;
  std::uint64_t given_bytes = 0;  ///< Its `host_memory`, or 0 if that is left open.
  std::vector<MemoryLimit> memory_limits;
  std::vector<CoreLimit> core_limits;
};

struct HostShare {
  Config config;
  std::string note;  ///< Why a given budget was lowered, if it was.
};

/// Fills in what `config` leaves open, so that the ranks of a host divide its RAM, and those under
/// the same limit, with the same cores or with the same folders divide these. Budgets whose sum
/// does not fit are lowered in proportion. Each rank gets a trace of its own. A pure function.
HostShare divide_host(Config config, std::span<const Surroundings> ranks, int rank);

/// The cores near a PCI device. Reads `sys/` under `root`. None if the system does not say.
std::vector<int> cores_near(const std::string& bus_address,
                            const std::filesystem::path& root = "/");

/// All ranks call. Unless `config` sets `threads`, the calling thread and those that it starts move
/// to the cores near the GPU, so that their memory lies there too. Then `divide_host`.
HostShare share_host(const Config& config, Channel& channel);

}  // namespace tierflow
