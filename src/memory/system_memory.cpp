#include "memory/system_memory.h"

#include <algorithm>

#include "base/rounding.h"
#include "memory/cgroups.h"
#include "memory/number_file.h"

namespace tierflow {

SystemMemory read_system_memory(const std::filesystem::path& root) {
  SystemMemory memory;
  memory.host_available_bytes =
      read_number(root / "proc/meminfo", "MemAvailable:").value_or(0) * kKiB;
  memory.own_bytes = read_number(root / "proc/self/status", "RssAnon:").value_or(0) * kKiB;
  memory.available_bytes = memory.host_available_bytes;
  for (const MemoryLimit& limit : read_memory_limits(root)) {
    memory.available_bytes = std::min(memory.available_bytes, limit.room_bytes);
  }
  return memory;
}

}  // namespace tierflow
