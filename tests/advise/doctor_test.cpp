#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>

#include "advise/findings.h"
#include "nvme/temp_folder.h"

namespace tierflow::advise {
namespace {

/// A machine made of the files that the kernel would show.
class Doctor : public ::testing::Test {
 protected:
  void write(const std::filesystem::path& path, const std::string& text) const {
    std::filesystem::create_directories((root_.path() / path).parent_path());
    std::ofstream(root_.path() / path) << text << '\n';
  }

  void add_drive(const std::string& name, const std::string& number, bool spins) const {
    write("sys/devices/" + name + "/queue/rotational", spins ? "1" : "0");
    write("sys/devices/" + name + "/part/partition", "1");
    std::filesystem::create_directories(root_.path() / "sys/dev/block");
    std::filesystem::create_symlink("../../devices/" + name + "/part",
                                    root_.path() / "sys/dev/block" / number);
  }

  Finding on(const std::string& topic) {
    survey_.system = read_system_facts(root_.path());
    const std::vector<Finding> findings = diagnose(survey_);
    for (const Finding& one : findings) {
      EXPECT_EQ(one.remedy.empty(), one.severity == Severity::ok) << one.text;
    }
    return findings.at(std::ranges::find(findings, topic, &Finding::topic) - findings.begin());
  }

  Finding on_folder(const std::filesystem::path& path) {
    survey_.folders = {
        {path, {}, {}, std::uint64_t{1} << 40, read_mount_facts(path, root_.path())}};
    return on("swap folder");
  }

  static void expect(const Finding& finding, Severity severity, const std::string& words) {
    EXPECT_EQ(name(finding.severity), name(severity)) << finding.text;
    EXPECT_NE((finding.text + finding.remedy).find(words), std::string::npos)
        << finding.text << finding.remedy;
  }

  testing::TempFolder root_;
  Survey survey_;
};

TEST_F(Doctor, TellsWhatIsBehindAFolder) {
  write("proc/self/mountinfo",
        "1 0 259:1 / / rw shared:1 - ext4 /dev/nvme0n1p1 rw\n"
        "2 1 8:1 / /mnt/old\\040disk rw - xfs /dev/sda1 rw\n"
        "3 1 254:1 / /mnt/guest rw - ext4 /dev/vda1 rw\n"
        "4 1 0:40 / /mnt/team rw - nfs4 server:/team rw\n"
        "5 1 259:1 / /tmp rw - ext4 /dev/nvme0n1p1 rw\n"
        "6 5 0:41 / /tmp rw - tmpfs tmpfs rw");
  add_drive("nvme0n1", "259:1", false);
  add_drive("sda", "8:1", true);
  add_drive("vda", "254:1", true);
  expect(on_folder("/tmp2"), Severity::ok, "ext4 on nvme0n1");
  expect(on_folder("/tmp/swap"), Severity::warning, "in RAM");
  expect(on_folder("/mnt/team"), Severity::warning, "network");
  expect(on_folder("/mnt/old disk/swap"), Severity::warning, "spinning");
  expect(on_folder("/mnt/guest/it's"), Severity::note, R"('/mnt/guest/it'\''s')");
  survey_.folders[0].shortcomings = {"refuses direct I/O"};
  expect(on("direct I/O"), Severity::warning, "refuses");
}

TEST_F(Doctor, FindsTheLowestCgroupLimits) {
  survey_.cores = 16;
  write("proc/self/cgroup", "0::/job/step");
  write("sys/fs/cgroup/job/step/memory.max", "max");
  write("sys/fs/cgroup/job/step/cpu.max", "max 100000");
  expect(on("memory"), Severity::ok, "no cgroup limit");
  expect(on("cores"), Severity::ok, "16");
  write("sys/fs/cgroup/job/memory.max", "8589934592");
  write("sys/fs/cgroup/job/cpu.max", "250000 100000");
  expect(on("memory"), Severity::note, "8.0 GiB");
  expect(on("cores"), Severity::warning, "OMP_NUM_THREADS=3");

  write("proc/self/cgroup", "5:memory:/old\n3:cpu,cpuacct:/old");
  write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "9223372036854771712");
  write("sys/fs/cgroup/cpu,cpuacct/old/cpu.cfs_quota_us", "400000");
  write("sys/fs/cgroup/cpu,cpuacct/old/cpu.cfs_period_us", "100000");
  expect(on("memory"), Severity::ok, "no cgroup limit");
  expect(on("cores"), Severity::warning, "OMP_NUM_THREADS=4");
}

TEST_F(Doctor, NamesTheKernelSettingToChange) {
  write("sys/kernel/mm/transparent_hugepage/enabled", "always madvise [never]");
  expect(on("huge pages"), Severity::warning, "echo madvise");

  write("proc/meminfo", "MemAvailable: 1000000 kB");
  write("proc/self/limits", "Max locked memory         65536     unlimited     bytes");
  expect(on("locked memory"), Severity::note, "64.0 KiB");
  write("sys/class/infiniband/mlx5_0", "");
  expect(on("locked memory"), Severity::warning, "ulimit -l");

  survey_.io_engine = "libaio";
  write("proc/self/status", "Seccomp:\t2");
  expect(on("io_uring"), Severity::note, "seccomp");
  write("proc/sys/kernel/io_uring_disabled", "2");
  expect(on("io_uring"), Severity::note, "sysctl");
}

TEST_F(Doctor, WarnsOfAGpuThatCannotBeUsed) {
  expect(on("build"), Severity::ok, "without CUDA");
  write("sys/module/nvidia/version", "550.54");
  expect(on("build"), Severity::warning, "nvcc");
  expect(on("driver"), Severity::warning, "550.54");
  survey_.built_with_cuda = true;
  survey_.gpus = 2;
  expect(on("build"), Severity::warning, "install a PyTorch");
  expect(on("driver"), Severity::ok, "2 GPU");
}

}  // namespace
}  // namespace tierflow::advise
