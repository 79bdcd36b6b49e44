#include <gtest/gtest.h>

#include <fstream>

#include "base/rounding.h"
#include "memory/cgroups.h"
#include "memory/system_memory.h"
#include "nvme/temp_folder.h"
#include "tierflow/config.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

TEST(Size, ReadsWhatPeopleType) {
  EXPECT_EQ(parse_size("48GB"), 48'000'000'000);
  EXPECT_EQ(parse_size("48e9"), 48'000'000'000);
  for (const char* text : {"48 GiB", "48g", "48G", " 48gib ", "48Gi", "49152 MiB"}) {
    EXPECT_EQ(parse_size(text), 48 * kGiB) << text;
  }
  EXPECT_EQ(parse_size("1.5k"), 1536);
  EXPECT_EQ(parse_size("0"), 0);
}

TEST(Size, RefusesAllElse) {
  for (const char* text :
       {"12 bananas", "", "GiB", "-1", "nan", "inf", "1e30", "1,5GB", "4 GiBs"}) {
    EXPECT_THROW(parse_size(text), ConfigError) << text;
  }
}

TEST(Size, PrintsBinaryUnits) {
  EXPECT_EQ(format_size(12), "12 B");
  EXPECT_EQ(format_size(3 * kGiB / 2), "1.5 GiB");
}

class SystemMemoryTest : public ::testing::Test {
 protected:
  SystemMemoryTest() { put("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"); }

  void put(const char* name, const char* text) const {
    std::filesystem::create_directories((root_.path() / name).parent_path());
    std::ofstream(root_.path() / name) << text;
  }
  [[nodiscard]] std::uint64_t available() const {
    return read_system_memory(root_.path()).available_bytes;
  }

  testing::TempFolder root_;
};

TEST_F(SystemMemoryTest, WithoutCgroupsIsWhatTheKernelSays) { EXPECT_EQ(available(), 8000 * kKiB); }

TEST_F(SystemMemoryTest, TakesTheStatedSizeLessWhatIsInUse) {
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs
  setenv("TIERFLOW_RAM", "1GiB", 1);
  EXPECT_EQ(available(), kGiB - 1000 * kKiB);
  setenv("TIERFLOW_RAM", "plenty", 1);
  EXPECT_THROW(read_system_memory(root_.path()), ConfigError);
  unsetenv("TIERFLOW_RAM");
  // NOLINTEND(concurrency-mt-unsafe)
}

TEST_F(SystemMemoryTest, RespectsAParentsLimitAndCountsPageCacheAsFree) {
  put("proc/self/cgroup", "0::/jobs/one\n");
  put("sys/fs/cgroup/jobs/one/memory.max", "max\n");
  put("sys/fs/cgroup/jobs/memory.max", "5000\n");
  put("sys/fs/cgroup/jobs/memory.current", "3000\n");
  put("sys/fs/cgroup/jobs/memory.stat", "anon 2000\ninactive_file 600\nactive_file 400\n");
  EXPECT_EQ(available(), 3000);
}

TEST_F(SystemMemoryTest, ReadsVersion1InsideAContainer) {
  put("proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  EXPECT_EQ(available(), 6000);
  put("sys/fs/cgroup/memory/memory.stat",
      "hierarchical_memory_limit 4000\ntotal_active_file 200\n");
  EXPECT_EQ(available(), 3200);
}

TEST_F(SystemMemoryTest, StaysBelowThePointWhereTheKernelThrottles) {
  put("proc/self/cgroup", "0::/\n");
  put("sys/fs/cgroup/memory.max", "9000\n");
  put("sys/fs/cgroup/memory.high", "5000\n");
  put("sys/fs/cgroup/memory.current", "1000\n");
  EXPECT_EQ(available(), 4000);
}

TEST_F(SystemMemoryTest, LimitsAreKnownByTheirGroupUnderAnyPath) {
  put("sys/fs/cgroup/a/memory.max", "5000\n");
  put("sys/fs/cgroup/b/memory.max", "5000\n");
  std::filesystem::create_directory_symlink("a", root_.path() / "sys/fs/cgroup/also-a");
  const auto group_of = [&](const char* line) {
    put("proc/self/cgroup", line);
    return read_memory_limits(root_.path()).at(0).group;
  };
  EXPECT_EQ(group_of("0::/a\n"), group_of("0::/also-a/step\n"));
  EXPECT_NE(group_of("0::/a\n"), group_of("0::/b\n"));
}

TEST_F(SystemMemoryTest, ACpuQuotaBoundsTheCores) {
  const int cores = usable_cores(root_.path());
  put("proc/self/cgroup", "0::/job\n");
  put("sys/fs/cgroup/job/cpu.max", "max 100000\n");
  EXPECT_EQ(usable_cores(root_.path()), cores);
  put("sys/fs/cgroup/cpu.max", "50000 100000\n");
  EXPECT_EQ(usable_cores(root_.path()), 1);
}

}  // namespace
}  // namespace tierflow
