#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace tierflow {

/// The hardware that rates belong to. It has no host name, so that a profile serves every container
/// of a host and every like host of a cluster.
struct Machine {
  std::string processor;
  int cores = 0;  ///< Logical ones, those that this process may not use included.
  std::uint64_t memory_bytes = 0;
  std::string gpu;  ///< The first GPU's model, or empty.
};

/// Reads `proc/` under `root`. Starts no device.
Machine read_machine(const std::filesystem::path& root = "/");

/// Such as "AMD EPYC, 2 cores, 23.5 GiB of RAM, no GPU".
std::string describe(const Machine& machine);

/// The size of RAM may differ a little, since it changes with the kernel.
bool same_hardware(const Machine& left, const Machine& right);

struct NumaNode {
  int id = 0;
  std::vector<int> cores;
};

/// The nodes that have cores, in order. Empty if the kernel lists none.
std::vector<NumaNode> read_numa_nodes(const std::filesystem::path& root = "/");

}  // namespace tierflow
