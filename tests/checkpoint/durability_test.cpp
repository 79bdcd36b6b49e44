#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <set>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/rig.h"

namespace tierflow::testing {
namespace {

/// Every byte of the state follows from the version.
struct Versions {
  explicit Versions(std::shared_ptr<FileSystem> files = std::make_shared<FileSystem>("auto"))
      : runtime(make_core(cpu_config(), {.files = std::move(files)})) {
    runtime.add(work.tensors);
  }

  static Bytes values(std::int64_t version) {
    return make_values(DType::bf16, 10 * kChunk, version);
  }

  void save(const fs::path& path, std::int64_t version) {
    runtime.write(0, Field::weight, 0, values(version));
    runtime.set_step_count(0, version);
    runtime.save(path, names_of(work)).get();
  }

  /// 0 if no checkpoint is at the path. Throws if what is there is not whole.
  std::int64_t load(const fs::path& path) {
    if (!is_checkpoint(path)) return 0;
    runtime.load(Checkpoint(path), names_of(work));
    const std::int64_t version = runtime.step_count(0);
    EXPECT_TRUE(read_all(runtime, 0, Field::weight, 20 * kChunk) == values(version));
    return version;
  }

  const Workload work = Workload::uniform(1, 10 * kChunk);
  Runtime runtime;
};

/// Knows what the disk is sure to hold. After each step, it shows `inspect` every state that a
/// power cut could leave: unsynced contents are lost, and so is any subset of the unsynced names.
class PowerCuts final : public QuickFiles {
 public:
  explicit PowerCuts(Path root) : root_(std::move(root)), nodes_(1) {}

  void make_folder(const Path& path) override {
    QuickFiles::make_folder(path);
    add(path, {});
  }
  OpenFile create(const Path& path, std::uint64_t size_bytes) override {
    OpenFile file = QuickFiles::create(path, size_bytes);
    add(path, {std::string(size_bytes, '\0')});
    return file;
  }
  void finish(OpenFile& file) override {
    QuickFiles::finish(file);
    nodes_[node_of(file.path())].contents = read_file(file.path());
    cut();
  }
  void remove(const Path& path) override {
    if (!fs::exists(path)) return;
    QuickFiles::remove(path);
    change({node_of(path.parent_path()), path.filename(), "", 0});
  }
  void sync_folder(const Path& path) override {
    const std::size_t folder = node_of(path);
    std::erase_if(unsynced_, [&](const Change& one) {
      if (one.folder == folder) apply(one, nodes_);
      return one.folder == folder;
    });
    cut();
  }

  void cut() {
    for (std::size_t kept = 0; kept < std::size_t{1} << unsynced_.size(); ++kept) {
      const TempFolder image;
      write_out(with(kept), 0, image.path());
      inspect(image.path());
    }
  }

  std::function<void(const Path&)> inspect;

 private:
  struct Node {
    std::optional<std::string> contents;  ///< None for a folder.
    std::map<std::string, std::size_t> names;
  };
  using Nodes = std::vector<Node>;
  struct Change {
    std::size_t folder;
    std::string old_name;
    std::string new_name;
    std::size_t node;
  };

  static void apply(const Change& change, Nodes& nodes) {
    nodes[change.folder].names.erase(change.old_name);
    if (!change.new_name.empty()) nodes[change.folder].names[change.new_name] = change.node;
  }

  static void write_out(const Nodes& nodes, std::size_t node, const Path& path) {
    if (nodes[node].contents) return write_file(path, *nodes[node].contents);
    fs::create_directory(path);
    for (const auto& [name, child] : nodes[node].names) write_out(nodes, child, path / name);
  }

  [[nodiscard]] Nodes with(std::size_t kept) const {
    Nodes nodes = nodes_;
    for (std::size_t i = 0; i < unsynced_.size(); ++i) {
      if ((kept >> i & 1) != 0) apply(unsynced_[i], nodes);
    }
    return nodes;
  }

  [[nodiscard]] std::size_t node_of(const Path& path) const {
    if (path == root_) return 0;
    return with(~std::size_t{0})[node_of(path.parent_path())].names.at(path.filename());
  }

  void add(const Path& path, Node node) {
    nodes_.push_back(std::move(node));
    change({node_of(path.parent_path()), "", path.filename(), nodes_.size() - 1});
  }

  void change(Change change) {
    unsynced_.push_back(std::move(change));
    cut();
  }

  Path root_;
  Nodes nodes_;
  std::vector<Change> unsynced_;
};

TEST(Durability, APowerCutAtAnyStepLeavesTheOldCheckpointOrTheNew) {
  const TempFolder folder;
  const auto disk = std::make_shared<PowerCuts>(fs::canonical(folder.path()));
  Versions writer(disk);
  Versions survivor(std::make_shared<QuickFiles>());
  for (std::int64_t version = 1; version <= 2; ++version) {
    std::set<std::int64_t> found;
    disk->inspect = [&](const fs::path& image) {
      found.insert(survivor.load(image / "runs/last"));
      survivor.save(image / "runs/last", 9);
      EXPECT_EQ(survivor.load(image / "runs/last"), 9);
      EXPECT_EQ(read_folder(image / "runs/last").size(), 3);
    };
    writer.save(folder.path() / "runs/last/", version);
    EXPECT_EQ(found, std::set({version - 1, version}));
    found.clear();
    disk->cut();
    EXPECT_EQ(found, std::set({version}));
  }
}

// The next test runs this one in a process of its own, and kills it.
TEST(Durability, DISABLED_SavesForEver) {
  constexpr int kReportsTo = 3;
  const fs::path path = fs::path(GTEST_FLAG_GET(flagfile)).replace_filename("last");
  Versions versions;
  for (std::int64_t version = versions.load(path); true; versions.save(path, ++version)) {
    ASSERT_EQ(write(kReportsTo, &version, sizeof version), sizeof version);
  }
}

TEST(Durability, AKillAtAnyMomentLosesNothing) {
  const TempFolder folder;
  const fs::path flags = folder.path() / "flags";
  write_file(flags,
             "--gtest_filter=Durability.DISABLED_SavesForEver\n--gtest_also_run_disabled_tests\n"
             "--gtest_brief=1\n");
  std::string program = "/proc/self/exe";
  std::string argument = concat("--gtest_flagfile=", flags.string());
  const std::array<char*, 3> arguments{program.data(), argument.data(), nullptr};
  Versions versions;
  std::mt19937_64 random(1);

  for (std::uint64_t round = 0; round < rounds("TIERFLOW_KILLS", 10); ++round) {
    if (random() % 4 == 0) fs::remove_all(folder.path() / "last");
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], 3);
    pid_t child = 0;
    ASSERT_EQ(posix_spawn(&child, program.c_str(), &actions, nullptr, arguments.data(), environ),
              0);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);

    std::int64_t promised = -1;
    ASSERT_EQ(read(ends[0], &promised, sizeof promised), sizeof promised);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 30000));
    kill(child, SIGKILL);
    int status = 0;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, SIGKILL);
    while (read(ends[0], &promised, sizeof promised) > 0) {
    }
    close(ends[0]);
    const std::int64_t found = versions.load(folder.path() / "last");
    ASSERT_TRUE(found == promised || found == promised + 1) << found << " after " << promised;
  }
}

TEST(Durability, OnlyACheckpointIsReplaced) {
  const TempFolder folder;
  const fs::path& path = folder.path();
  Versions versions(std::make_shared<QuickFiles>());
  write_file(path / "notes.txt", "mine");
  expect_error<CheckpointError>([&] { versions.save(path, 1); }, {"holds notes.txt"});
  expect_error<CheckpointError>([&] { versions.save(path / "notes.txt", 1); }, {"not a tierflow"});
  expect_error<CheckpointError>([&] { versions.save(path / "notes.txt/x", 1); }, {"notes.txt"});
  EXPECT_EQ(read_folder(path).size(), 1);

  versions.save(path / "last", 1);
  fs::rename(path / "notes.txt", path / "last/notes.txt");
  fs::create_directory_symlink("last", path / "link");
  write_file(path / "last" / format::kManifestName, "damaged");
  versions.save(path / "link", 2);
  EXPECT_EQ(versions.load(path / "last"), 2);
  EXPECT_EQ(read_file(path / "last/notes.txt"), "mine");

  write_file(path / "last" / format::kManifestName, R"({"version":2})");
  expect_error<CheckpointError>([&] { versions.save(path / "last", 3); }, {"later format"});
}

/// Stands for a process that is killed before one of its steps: none from then on happens.
class DyingFiles final : public QuickFiles {
 public:
  OpenFile create(const Path& path, std::uint64_t size_bytes) override {
    step(path);
    OpenFile file = QuickFiles::create(path, size_bytes);
    step(path);
    return file;
  }
  void remove(const Path& path) override {
    step(path);
    QuickFiles::remove(path);
  }
  void sync_folder(const Path& path) override { step(path); }

  int steps_left = 0;

 private:
  void step(const Path& path) {
    if (--steps_left < 0) throw_file_error("write", path, EIO);
  }
};

// The second save meets every state that the first can leave, the half-copied spare among them.
TEST(Durability, TwoSavesInARowThatAreCutShortLoseNothing) {
  const auto files = std::make_shared<DyingFiles>();
  Versions versions(files);
  const auto completes = [&](const fs::path& path, std::int64_t version, int steps) {
    files->steps_left = steps;
    try {
      versions.save(path, version);
    } catch (const CheckpointError&) {
      return false;
    }
    EXPECT_EQ(versions.load(path), version);
    return true;
  };
  constexpr int kAllSteps = 100;
  int spares = 0;
  bool first_done = false;
  for (int first = 0; !first_done; ++first) {
    bool second_done = false;
    for (int second = 0; !second_done; ++second) {
      const TempFolder folder;
      ASSERT_TRUE(completes(folder.path(), 1, kAllSteps));
      first_done = completes(folder.path(), 2, first);
      spares += fs::exists(folder.path() / format::kManifestName) ? 0 : 1;
      const std::int64_t between = versions.load(folder.path());
      ASSERT_TRUE(between == 1 || between == 2);
      second_done = completes(folder.path(), 3, second);
      const std::int64_t last = versions.load(folder.path());
      ASSERT_TRUE(last == between || last == 3) << first << ' ' << second;
    }
  }
  EXPECT_GT(spares, 0);
}

TEST(Durability, AFirstSaveThatWasCutShortIsNoCheckpointAndIsTakenOver) {
  const TempFolder folder;
  write_file(folder.path() / format::file_name(1, 0), "half");
  write_file(folder.path() / format::kSpareName, R"({"checksum":)");
  write_file(folder.path() / "tokenizer.json", "mine");
  EXPECT_FALSE(is_checkpoint(folder.path()));
  Versions versions(std::make_shared<QuickFiles>());
  versions.save(folder.path(), 1);
  EXPECT_EQ(versions.load(folder.path()), 1);
  EXPECT_EQ(read_file(folder.path() / "tokenizer.json"), "mine");
  EXPECT_EQ(read_folder(folder.path()).size(), 4);
}

TEST(Durability, TheEarlyCheckLeavesNothingAndNamesWhatFails) {
  const TempFolder folder;
  check_checkpoint_path(folder.path() / "not/yet");
  EXPECT_TRUE(fs::is_empty(folder.path()));
  write_file(folder.path() / "file", "mine");
  expect_error<CheckpointError>([&] { check_checkpoint_path(folder.path() / "file/run"); },
                                {"cannot be kept safely", "Not a directory"});
}

TEST(Durability, ASecondWriterIsRefusedAndAReaderKeepsWhatItOpened) {
  const TempFolder folder;
  Versions versions(std::make_shared<QuickFiles>());
  versions.save(folder.path(), 1);
  const Checkpoint opened(folder.path());
  {
    QuickFiles files;
    const CheckpointFolder other(files, folder.path());
    expect_error<CheckpointError>([&] { versions.save(folder.path(), 2); }, {"under way"});
  }
  versions.save(folder.path(), 3);
  versions.runtime.load(opened, names_of(versions.work));
  EXPECT_EQ(versions.runtime.step_count(0), 1);
}

}  // namespace
}  // namespace tierflow::testing
