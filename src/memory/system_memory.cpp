#include "memory/system_memory.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "base/rounding.h"
#include "memory/cgroups.h"
#include "memory/number_file.h"
#include "tierflow/config.h"
#include "tierflow/error.h"

namespace tierflow {

SystemMemory read_system_memory(const std::filesystem::path& root) {
  SystemMemory memory;
  memory.host_available_bytes =
      read_number(root / "proc/meminfo", "MemAvailable:").value_or(0) * kKiB;
  // A virtual machine may be given its RAM only as it uses it.
  if (const char* stated = secure_getenv("TIERFLOW_RAM")) {
    const std::uint64_t total_bytes =
        read_number(root / "proc/meminfo", "MemTotal:").value_or(0) * kKiB;
    try {
      memory.host_available_bytes =
          spare(parse_size(stated), spare(total_bytes, memory.host_available_bytes));
    } catch (const ConfigError& error) {
      throw ConfigError(std::string("TIERFLOW_RAM=") + error.what());
    }
  }
  memory.own_bytes = read_number(root / "proc/self/status", "RssAnon:").value_or(0) * kKiB;
  memory.available_bytes = memory.host_available_bytes;
  for (const MemoryLimit& limit : read_memory_limits(root)) {
    memory.available_bytes = std::min(memory.available_bytes, limit.room_bytes);
  }
  return memory;
}

}  // namespace tierflow
