#include "advise/survey.h"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <system_error>

#include "device/backends.h"
#include "memory/cgroups.h"
#include "memory/system_memory.h"
#include "tierflow/cpu_adam/workers.h"
#include "tierflow/nvme/swap_file.h"

namespace tierflow::advise {
namespace {

namespace fs = std::filesystem;

/// The rest of the first line that starts with `key`.
std::string line_after(const fs::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return line.substr(key.size());
  }
  return {};
}

/// Nothing for "max", "unlimited" and -1.
std::optional<double> positive_number(const std::string& text) {
  double number = 0;
  std::istringstream(text) >> number;
  return number > 0 ? std::optional(number) : std::nullopt;
}

void read_cgroup_limits(const fs::path& root, SystemFacts& facts) {
  for (const MemoryLimit& one : read_memory_limits(root)) {
    facts.cgroup_bytes = std::min(facts.cgroup_bytes.value_or(one.limit_bytes), one.limit_bytes);
  }
  for (const CoreLimit& one : read_core_limits(root)) {
    facts.cgroup_cores = std::min(facts.cgroup_cores.value_or(one.cores), one.cores);
  }
}

/// mountinfo writes a space, a tab, a newline and a backslash in octal.
fs::path unescaped(std::string text) {
  for (std::size_t at = 0; (at = text.find('\\', at)) != std::string::npos; ++at) {
    text.replace(at, 4, 1, static_cast<char>(std::stoi(text.substr(at + 1, 3), nullptr, 8)));
  }
  return text;
}

FolderFacts survey_folder(const fs::path& path) {
  FolderFacts facts{path};
  try {
    facts.shortcomings = nvme::SwapFile({path}, nvme::make_engine("threads", 1).engine).notes();
    facts.free_bytes = fs::space(path).available;
    facts.mount = read_mount_facts(fs::canonical(path));
  } catch (const std::system_error& error) {
    facts.refusal = error.what();
  }
  return facts;
}

}  // namespace

SystemFacts read_system_facts(const fs::path& root) {
  SystemFacts facts;
  facts.available_bytes = read_system_memory(root).available_bytes;
  read_cgroup_limits(root, facts);
  std::istringstream locked(line_after(root / "proc/self/limits", "Max locked memory"));
  if (std::uint64_t bytes = 0; locked >> bytes) facts.lockable_bytes = bytes;

  std::istringstream modes(line_after(root / "sys/kernel/mm/transparent_hugepage/enabled"));
  for (std::string mode; modes >> mode;) {
    if (mode.starts_with('[')) facts.huge_pages = mode.substr(1, mode.size() - 2);
  }
  facts.nvidia_driver = line_after(root / "sys/module/nvidia/version");
  std::error_code absent;
  facts.infiniband = !fs::is_empty(root / "sys/class/infiniband", absent) && !absent;
  facts.io_uring_disabled =
      positive_number(line_after(root / "proc/sys/kernel/io_uring_disabled")).has_value();
  facts.seccomp = positive_number(line_after(root / "proc/self/status", "Seccomp:")).has_value();
  return facts;
}

MountFacts read_mount_facts(const fs::path& folder, const fs::path& root) {
  MountFacts facts;
  std::string number;
  std::string source;
  std::size_t longest = 0;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::istringstream words(line);
    std::string word;
    std::string its_number;
    words >> word >> word >> its_number >> word >> word;
    const fs::path point = unescaped(word);
    // Of two mounts on one point, the later hides the earlier.
    if (point.native().size() < longest ||
        std::mismatch(point.begin(), point.end(), folder.begin(), folder.end()).first !=
            point.end()) {
      continue;
    }
    longest = point.native().size();
    number = its_number;
    while (words >> word && word != "-") {
    }
    words >> facts.file_system >> source;
  }
  if (longest == 0) return facts;

  std::error_code absent;
  fs::path drive = fs::canonical(root / "sys/dev/block" / number, absent);
  // btrfs has a number of its own, which is no drive's.
  if (absent && source.starts_with("/dev/")) {
    drive = fs::canonical(root / "sys/class/block" / fs::path(source).filename(), absent);
  }
  if (absent) return facts;
  if (fs::exists(drive / "partition", absent)) drive = drive.parent_path();
  facts.drive = drive.filename();
  facts.rotational = line_after(drive / "queue/rotational") == "1";
  return facts;
}

Survey survey_machine(const std::vector<fs::path>& folders) {
  Survey survey{TIERFLOW_VERSION, TIERFLOW_COMPILER, TIERFLOW_BUILT_WITH_CUDA != 0};
  const cpu_adam::InstructionSet set = cpu_adam::supported_instruction_sets().front();
  survey.instruction_set = name(set);
  survey.cores = cpu_adam::Workers(set, 0).threads();
  const CudaProbe cuda = probe_cuda();
  survey.gpus = cuda.gpus;
  survey.why_no_gpu = cuda.why_none;
  const nvme::EngineChoice choice = nvme::make_engine("auto", 1);
  survey.io_engine = choice.engine->name();
  survey.why_no_io_uring = choice.fallback_reason;
  survey.system = read_system_facts();
  for (const fs::path& folder : folders) survey.folders.push_back(survey_folder(folder));
  return survey;
}

}  // namespace tierflow::advise
