#include "memory/cgroups.h"

#include <sched.h>
#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <string>

#include "base/rounding.h"
#include "memory/number_file.h"

namespace tierflow {
namespace {

namespace fs = std::filesystem;

/// Version 1 writes "no limit" as nearly 2^63.
constexpr std::uint64_t kNoLimitBytes = std::uint64_t{1} << 62;

struct Cgroup {
  fs::path folder;
  std::uint64_t id;  ///< The folder's inode, which unlike its path is the same in every container.
};

/// The process's groups and those above them, innermost first, as far as it can see them.
std::vector<Cgroup> visible_cgroups(const fs::path& root) {
  std::vector<Cgroup> found;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(groups, id, ':') &&
                                           std::getline(groups, controllers, ':') &&
                                           std::getline(groups, group);) {
    for (fs::path path = fs::path(group).relative_path();; path = path.parent_path()) {
      const fs::path folder = root / "sys/fs/cgroup" / controllers / path;
      if (struct stat status{}; stat(folder.c_str(), &status) == 0) {
        found.push_back({folder, status.st_ino});
      }
      if (path.empty()) break;
    }
  }
  return found;
}

std::uint64_t used_bytes(const fs::path& folder) {
  const auto usage = read_number(folder / "memory.current");
  const std::string prefix = usage ? "" : "total_";
  const fs::path stat = folder / "memory.stat";
  return spare(usage.value_or(read_number(folder / "memory.usage_in_bytes").value_or(0)),
               read_number(stat, prefix + "active_file").value_or(0) +
                   read_number(stat, prefix + "inactive_file").value_or(0));
}

}  // namespace

std::vector<MemoryLimit> read_memory_limits(const fs::path& root) {
  std::vector<MemoryLimit> limits;
  std::uint64_t lowest = kNoLimitBytes;
  const auto add = [&](std::uint64_t group, const fs::path& folder, std::uint64_t limit) {
    if (limit >= kNoLimitBytes) return;
    limits.push_back({group, limit, spare(limit, used_bytes(folder))});
    lowest = std::min(lowest, limit);
  };
  const std::vector<Cgroup> groups = visible_cgroups(root);
  for (const Cgroup& group : groups) {
    // Above memory.high the kernel does not kill, but it throttles until training all but stops.
    std::uint64_t limit = kNoLimitBytes;
    for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      limit = std::min(limit, read_number(group.folder / name).value_or(limit));
    }
    add(group.id, group.folder, limit);
  }
  // Version 1 also tells the limit of a group that a container cannot see, such as its pod's. Which
  // group that is stays unknown, so all that report the same limit are taken to share it.
  for (const Cgroup& group : groups) {
    const auto limit = read_number(group.folder / "memory.stat", "hierarchical_memory_limit");
    if (limit && *limit < lowest) add(*limit, group.folder, *limit);
  }
  return limits;
}

std::vector<CoreLimit> read_core_limits(const fs::path& root) {
  std::vector<CoreLimit> limits;
  for (const Cgroup& group : visible_cgroups(root)) {
    double quota = 0;  // "max" and -1 mean that there is none.
    double period = 0;
    std::ifstream(group.folder / "cpu.max") >> quota >> period;
    std::ifstream(group.folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group.folder / "cpu.cfs_period_us") >> period;
    if (quota > 0 && period > 0) limits.push_back({group.id, quota / period});
  }
  return limits;
}

int usable_cores(const fs::path& root) {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  // The call fails on a machine with more cores than the set has bits.
  double cores =
      sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
  for (const CoreLimit& limit : read_core_limits(root)) cores = std::min(cores, limit.cores);
  return static_cast<int>(std::ceil(cores));
}

}  // namespace tierflow
