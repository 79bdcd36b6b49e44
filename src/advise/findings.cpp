#include "advise/findings.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "runtime/settings.h"

namespace tierflow::advise {
namespace {

using enum Severity;

constexpr std::array<std::string_view, 15> kNetworkFileSystems{
    "9p",   "afs",    "beegfs", "ceph", "cifs", "fuse.gcsfuse", "fuse.sshfs", "fuse.glusterfs",
    "gpfs", "lustre", "nfs",    "nfs4", "smb3", "virtiofs",     "wekafs"};
constexpr std::uint64_t kLittleDiskBytes = 14'000'000'000;
constexpr const char* kUseLocalSsd =
    "pass a folder on a local SSD, with ext4 or XFS, as --nvme; `lsblk -o NAME,ROTA,MOUNTPOINT` "
    "lists the drives";

std::string for_shell(const std::filesystem::path& path) {
  std::string text = "'";
  for (const char letter : path.native()) text += letter == '\'' ? "'\\''" : std::string(1, letter);
  return text + "'";
}

Finding judge_build(const Survey& survey) {
  Finding finding{
      "build", ok,
      concat("tierflow ", survey.version, " by ", survey.compiler,
             survey.built_with_cuda ? ", with" : ", without", " CUDA; PyTorch ", survey.pytorch,
             survey.pytorch_has_cuda ? ", with" : ", without", " CUDA")};
  if (survey.gpus == 0 && survey.system.nvidia_driver.empty()) return finding;
  if (!survey.built_with_cuda) {
    finding.remedy = "to use the GPU, install tierflow again with nvcc on PATH";
  }
  if (!survey.pytorch_has_cuda) {
    finding.remedy += finding.remedy.empty() ? "to use the GPU, " : ", and ";
    finding.remedy += "install a PyTorch that has CUDA";
  }
  if (!finding.remedy.empty()) finding.severity = warning;
  return finding;
}

Finding judge_instruction_set(const Survey& survey) {
  if (survey.instruction_set != "baseline") return {"instruction set", ok, survey.instruction_set};
  return {"instruction set", warning, "baseline: Adam runs without AVX2, AVX-512 or NEON",
          "in a virtual machine, pass the host's processor through (QEMU: -cpu host); otherwise "
          "use a newer processor"};
}

Finding judge_driver(const Survey& survey) {
  const std::string& driver = survey.system.nvidia_driver;
  const std::string version = driver.empty() ? "NVIDIA" : "NVIDIA " + driver;
  if (survey.gpus > 0) return {"driver", ok, concat(version, ", ", survey.gpus, " GPU(s)")};
  if (driver.empty()) {
    return {"driver", note, "no NVIDIA driver is loaded, so training runs on the CPU",
            "if there is a GPU, install its driver; start a container with --gpus all"};
  }
  return {"driver", warning, concat(version, " is loaded, but ", survey.why_no_gpu),
          survey.built_with_cuda ? "check CUDA_VISIBLE_DEVICES, start a container with --gpus all, "
                                   "or update the driver"
                                 : "install tierflow again with nvcc on PATH"};
}

Finding judge_io_uring(const Survey& survey) {
  if (survey.io_engine == "io_uring") return {"io_uring", ok, "works"};
  std::string remedy = "use Linux 5.6 or later, and from 5.6 to 5.11 raise `ulimit -l`";
  if (survey.why_no_io_uring.find("TIERFLOW_IO_URING") != std::string::npos) {
    remedy = "install liburing's headers, and build tierflow with TIERFLOW_IO_URING=ON";
  } else if (survey.system.io_uring_disabled) {
    remedy = "sudo sysctl kernel.io_uring_disabled=0";
  } else if (survey.system.seccomp) {
    remedy =
        "allow io_uring_setup, io_uring_enter and io_uring_register in the container's seccomp "
        "profile";
  }
  return {"io_uring", survey.io_engine == "libaio" ? note : warning,
          concat("I/O runs on ", survey.io_engine, ": ", survey.why_no_io_uring), remedy};
}

Finding judge_locked_memory(const SystemFacts& system) {
  if (!system.lockable_bytes) return {"locked memory", ok, "no limit"};
  const std::string limit = "limited to " + format_size(*system.lockable_bytes);
  if (*system.lockable_bytes >= system.available_bytes) return {"locked memory", ok, limit};
  return {"locked memory", system.infiniband ? warning : note,
          limit + (system.infiniband ? ", which NCCL can run out of on this machine's InfiniBand"
                                     : "; only ranks that talk over InfiniBand need more"),
          "ulimit -l unlimited; start a container with --ulimit memlock=-1"};
}

Finding judge_memory(const SystemFacts& system) {
  const std::string room =
      concat(format_size(system.available_bytes), " available, so --host-memory defaults to ",
             format_size(default_host_bytes(system.available_bytes)));
  if (!system.cgroup_bytes) return {"memory", ok, "no cgroup limit; " + room};
  return {"memory", note,
          concat("the cgroup allows ", format_size(*system.cgroup_bytes), "; ", room),
          "for more, raise the limit (docker run --memory, or Slurm's --mem), or pass --nvme"};
}

Finding judge_cores(const Survey& survey) {
  const std::optional<double> quota = survey.system.cgroup_cores;
  if (!quota || std::ceil(*quota) >= survey.cores) {
    return {"cores", ok, concat(survey.cores, " for the optimizer")};
  }
  const double threads = std::ceil(*quota);
  return {"cores", warning,
          concat("the cgroup gives ", survey.cores, " cores the time of ", *quota,
                 ", so --threads defaults to ", threads, ", and PyTorch's threads are throttled"),
          concat("set OMP_NUM_THREADS=", threads, ", or raise the quota (docker run --cpus)")};
}

Finding judge_huge_pages(const SystemFacts& system) {
  if (system.huge_pages.empty()) {
    return {"huge pages", note, "the kernel shows no transparent huge pages",
            "use a kernel with CONFIG_TRANSPARENT_HUGEPAGE"};
  }
  if (system.huge_pages != "never") return {"huge pages", ok, system.huge_pages};
  return {"huge pages", warning, "never, which slows Adam, pinning and direct I/O",
          "echo madvise | sudo tee /sys/kernel/mm/transparent_hugepage/enabled"};
}

bool is_in_ram(const MountFacts& mount) {
  return mount.file_system == "tmpfs" || mount.file_system == "ramfs" ||
         mount.file_system == "devtmpfs" || mount.drive.starts_with("zram");
}

Finding judge_folder(const FolderFacts& folder) {
  const std::string path = for_shell(folder.path);
  if (!folder.refusal.empty()) {
    return {"swap folder", error, folder.refusal,
            concat("name a folder that you can write to, or make one: mkdir -p -- ", path)};
  }
  const MountFacts& mount = folder.mount;
  const std::string text = concat(path, ": ", mount.file_system, mount.drive.empty() ? "" : " on ",
                                  mount.drive, ", ", format_size(folder.free_bytes), " free");
  const auto finding = [&](Severity severity, const char* fault, const std::string& remedy) {
    return Finding{"swap folder", severity, concat(text, "; ", fault), remedy};
  };
  if (is_in_ram(mount)) return finding(warning, "it is in RAM, so it saves none", kUseLocalSsd);
  if (std::ranges::count(kNetworkFileSystems, mount.file_system) > 0) {
    return finding(warning, "it is a network or shared mount, which every step would cross",
                   kUseLocalSsd);
  }
  // Virtual drives claim to spin unless their host says otherwise.
  const bool is_virtual = mount.drive.starts_with("vd") || mount.drive.starts_with("xvd");
  if (mount.rotational && !is_virtual) {
    return finding(warning, "it is on a spinning disk", kUseLocalSsd);
  }
  if (folder.free_bytes < kLittleDiskBytes) {
    return finding(warning, "that is too little for a billion parameters",
                   "free some space, or add a folder on another drive to --nvme");
  }
  const std::string measure = "measure it: tierflow bench --nvme=" + path;
  if (mount.rotational) {
    return finding(note, "the virtual drive says that it spins, as many on SSDs do", measure);
  }
  if (mount.drive.empty()) return finding(note, "the drive behind it is not visible", measure);
  return {"swap folder", ok, text};
}

Finding judge_direct_io(const FolderFacts& folder) {
  if (folder.shortcomings.empty()) return {"direct I/O", ok, "works in " + for_shell(folder.path)};
  return {"direct I/O", warning, folder.shortcomings.front(), kUseLocalSsd};
}

}  // namespace

std::vector<Finding> diagnose(const Survey& survey) {
  std::vector findings{judge_build(survey),
                       judge_instruction_set(survey),
                       judge_cores(survey),
                       judge_driver(survey),
                       judge_memory(survey.system),
                       judge_locked_memory(survey.system),
                       judge_huge_pages(survey.system),
                       judge_io_uring(survey)};
  for (const FolderFacts& folder : survey.folders) {
    findings.push_back(judge_folder(folder));
    if (folder.refusal.empty() && !is_in_ram(folder.mount)) {
      findings.push_back(judge_direct_io(folder));
    }
  }
  if (survey.folders.empty()) {
    findings.push_back({"swap folder", note, "none was given, so direct I/O was not tried",
                        "pass the folders that you would train with as --nvme"});
  }
  return findings;
}

}  // namespace tierflow::advise
