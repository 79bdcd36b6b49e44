#include "profile/profile.h"

#include <fstream>
#include <sstream>

#include "nvme/temp_folder.h"
#include "profile/text_file.h"
#include "profile/training_io.h"
#include "runtime/workload.h"

namespace tierflow::testing {
namespace {

class ProfileFile : public ::testing::Test {
 protected:
  ProfileFile() { write_profile(profile, path); }

  /// The file's text with the first `from` replaced.
  [[nodiscard]] std::string edited(const std::string& from, const std::string& to) const {
    std::ostringstream stream;
    stream << std::ifstream(path).rdbuf();
    std::string text = stream.str();
    return text.replace(text.find(from), from.size(), to);
  }

  [[nodiscard]] Config config() const { return {.nvme = {folder.path()}, .profile = path}; }

  TempFolder folder;
  std::filesystem::path path = folder.path() / "machine.json";
  Profile profile{.machine = read_machine(),
                  .ram_bytes_per_second = 41.5e9,
                  .disk_mixed_bytes_per_second = 2e9,
                  .io = IoSettings{"threads", 4096, 3},
                  .folders = {folder.path()}};
};

TEST_F(ProfileFile, ComesBackAsItWasWrittenEvenAfterAWindowsEditor) {
  std::string saved = "\xEF\xBB\xBF";
  for (const char letter : edited("", "")) saved += letter == '\n' ? "\r\n" : std::string{letter};
  for (const std::string& text : {edited("", ""), saved}) {
    write_text(path, text);
    const Profile read = read_profile(path);
    EXPECT_EQ(describe(read.machine), describe(profile.machine));
    EXPECT_EQ(read.ram_bytes_per_second, 41.5e9);
    EXPECT_EQ(read.disk_mixed_bytes_per_second, 2e9);
    EXPECT_EQ(read.upload_bytes_per_second, std::nullopt);
    EXPECT_EQ(read.io, profile.io);
    EXPECT_EQ(read.folders, profile.folders);
  }
}

TEST_F(ProfileFile, DamageIsNamed) {
  const std::vector<std::pair<std::string, const char*>> cases = {
      {"", "is empty"},
      {edited("", "").substr(0, 100), "stops being JSON"},
      {std::string("\xFF\xFE{\0}\0", 6), "not UTF-8"},
      {"[1]", "not a machine profile"},
      {std::string(30000, '[') + std::string(30000, ']'), "not a machine profile"},
      {std::string(70000, ' '), "more than 64.0 KiB"},
      {edited("profile\": 1", "profile\": 2"), "later version"},
      {edited("41500000000.0", "-1"), "ram_bytes_per_second"},
      {edited("41500000000.0", "\"fast\""), "ram_bytes_per_second"},
      {edited("41500000000.0", "1e999"), "too large"},
      {edited("\"depth\": 3", "\"depth\": 0"), "depth"},
      {edited("\"depth\"", "\"dept\""), "depth is missing"},
      {edited("block_bytes\": 4096", "block_bytes\": 5000"), "multiple of 4096"},
      {edited("\"threads\"", "\"spdk\""), "spdk"},
  };
  for (const auto& [text, word] : cases) {
    write_text(path, text);
    expect_error<ConfigError>([&] { check({.profile = path}); }, {"machine.json", word});
  }
  expect_error<ConfigError>([&] { read_profile(folder.path() / "none"); }, {"No such file"});
  expect_error<ConfigError>([&] { read_profile(folder.path()); }, {"Is a directory"});
}

TEST_F(ProfileFile, TrainingRefusesOneFromAnotherMachine) {
  profile.machine.memory_bytes += profile.machine.memory_bytes / 100;
  EXPECT_EQ(other_machine(profile), "");
  profile.machine.processor = "Z80";
  write_profile(profile, path);
  expect_error<ConfigError>([&] { const Runtime runtime(config()); },
                            {"machine.json", "another machine", "Z80"});
}

TEST_F(ProfileFile, GivesTrainingItsSettingsUnlessAnEngineIsNamed) {
  Config settings = config();
  EXPECT_EQ(training_io(settings).settings, profile.io);
  EXPECT_TRUE(training_io(settings).notes.empty());
  settings.io_engine = "libaio";
  EXPECT_EQ(training_io(settings).settings, (IoSettings{"libaio", 4096, 3}));
}

TEST_F(ProfileFile, SaysWhenItDoesNotCoverTheFolder) {
  profile.folders = {"/proc"};
  write_profile(profile, path);
  EXPECT_NE(training_io(config()).notes.at(0).find("another file system"), std::string::npos);
  profile.io.reset();
  write_profile(profile, path);
  EXPECT_EQ(training_io(config()).settings, IoSettings());
  EXPECT_NE(training_io(config()).notes.at(0).find("measured no disk"), std::string::npos);
}

TEST_F(ProfileFile, ItsBlockBoundsTheRequestsOfTheDiskTier) {
  struct CountingEngine final : nvme::Engine {
    explicit CountingEngine(int& count) : requests(count) {}
    void submit(nvme::Request request) override {
      ++requests;
      inner->submit(std::move(request));
    }
    [[nodiscard]] std::string_view name() const override { return "counting"; }

    int& requests;
    std::unique_ptr<nvme::Engine> inner = nvme::make_engine("threads", 1).engine;
  };
  int requests = 0;
  Ledger ledger;
  const Mapping buffer(8 * kPageBytes);
  Disk disk(config(), std::make_unique<CountingEngine>(requests), ledger);
  disk.run({.offset_bytes = disk.allocate(buffer.bytes().size()), .buffer = buffer.bytes()});
  EXPECT_EQ(requests, 8);
  EXPECT_EQ(Disk(config(), nullptr, ledger).engine_name(), "threads");
}

TEST(MachineFacts, ComeFromProcAndSys) {
  const TempFolder root;
  const auto put = [&](const char* name, const char* text) {
    create_directories((root.path() / name).parent_path());
    write_text(root.path() / name, text);
  };
  put("proc/cpuinfo", "processor\t: 0\nmodel\t\t: 17\nmodel name\t: Some: CPU\nprocessor\t: 1\n");
  put("proc/meminfo", "MemTotal:    2097152 kB\n");
  put("proc/driver/nvidia/gpus/0000:3b:00.0/information", "Model: \t\t NVIDIA H100\n");
  for (const char* name :
       {"node0/cpu0", "node0/cpulist", "node1/meminfo", "node10/cpu12", "node10/cpu2", "online"}) {
    put((std::string("sys/devices/system/node/") + name).c_str(), "");
  }
  EXPECT_EQ(describe(read_machine(root.path())), "Some: CPU, 2 cores, 2.0 GiB of RAM, NVIDIA H100");
  const std::vector<NumaNode> nodes = read_numa_nodes(root.path());
  ASSERT_EQ(nodes.size(), 2);
  EXPECT_EQ(nodes[1].id, 10);
  EXPECT_EQ(nodes[1].cores, (std::vector{2, 12}));
}

}  // namespace
}  // namespace tierflow::testing
