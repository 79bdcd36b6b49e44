#include "profile/machine.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>

#include "base/rounding.h"
#include "base/text.h"
#include "tierflow/config.h"

namespace tierflow {
namespace {

/// What follows the colon on each line that has `key` before it.
std::vector<std::string> values_of(const std::filesystem::path& path, std::string_view key) {
  std::vector<std::string> values;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(key)) continue;
    const std::size_t colon = line.find_first_not_of(" \t", key.size());
    if (colon == std::string::npos || line[colon] != ':') continue;
    values.push_back(line.substr(std::min(line.find_first_not_of(" \t", colon + 1), line.size())));
  }
  return values;
}

std::string first_value_of(const std::filesystem::path& path, std::string_view key) {
  const std::vector<std::string> values = values_of(path, key);
  return values.empty() ? std::string() : values.front();
}

/// The numbers of a folder's entries that are named as `prefix` and a number.
std::set<int> numbered_entries(const std::filesystem::path& folder, std::string_view prefix) {
  std::set<int> numbers;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder, absent)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(prefix) && name.size() > prefix.size() &&
        name.find_first_not_of("0123456789", prefix.size()) == std::string::npos) {
      numbers.insert(std::stoi(name.substr(prefix.size())));
    }
  }
  return numbers;
}

}  // namespace

Machine read_machine(const std::filesystem::path& root) {
  Machine machine;
  const std::filesystem::path processors = root / "proc/cpuinfo";
  machine.processor = first_value_of(processors, "model name");
  if (machine.processor.empty()) {
    machine.processor = concat("Arm part ", first_value_of(processors, "CPU part"));
  }
  machine.cores = static_cast<int>(values_of(processors, "processor").size());
  const std::string memory_kib = first_value_of(root / "proc/meminfo", "MemTotal");
  machine.memory_bytes = std::strtoull(memory_kib.c_str(), nullptr, 10) * kKiB;

  std::error_code absent;
  const std::set<std::filesystem::path> gpus(
      std::filesystem::directory_iterator(root / "proc/driver/nvidia/gpus", absent), {});
  if (!gpus.empty()) machine.gpu = first_value_of(*gpus.begin() / "information", "Model");
  return machine;
}

std::string describe(const Machine& machine) {
  return concat(machine.processor, ", ", machine.cores, machine.cores == 1 ? " core, " : " cores, ",
                format_size(machine.memory_bytes), " of RAM, ",
                machine.gpu.empty() ? "no GPU" : machine.gpu);
}

bool same_hardware(const Machine& left, const Machine& right) {
  const auto [less, more] = std::minmax(left.memory_bytes, right.memory_bytes);
  return left.processor == right.processor && left.cores == right.cores && left.gpu == right.gpu &&
         more - less <= more / 20;
}

std::vector<NumaNode> read_numa_nodes(const std::filesystem::path& root) {
  std::vector<NumaNode> nodes;
  const std::filesystem::path folder = root / "sys/devices/system/node";
  for (const int id : numbered_entries(folder, "node")) {
    const std::set<int> cores = numbered_entries(folder / concat("node", id), "cpu");
    if (!cores.empty()) nodes.push_back({id, {cores.begin(), cores.end()}});
  }
  return nodes;
}

}  // namespace tierflow
