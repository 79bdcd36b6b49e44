#include <atomic>

#include "checkpoint/faulty_engine.h"
#include "checkpoint/rig.h"
#include "nvme/faults.h"
#include "runtime/gated_engine.h"

namespace tierflow::testing {
namespace {

/// Two steps, a save that the third step overtakes, and the third step again from the checkpoint.
struct Story {
  explicit Story(std::uint64_t seed) : work(Workload::draw(seed)) {
    work.stashes = false;
    work.micro_batches = 1;
    Runtime runtime(make_core(cpu_config()));
    Workload unbroken = work;
    unbroken.set_up(runtime);
    for (int step = 0; step < 2; ++step) whole_step(runtime, unbroken);
    at_save = unbroken;
    saved = state_of(runtime, work);
    whole_step(runtime, unbroken);
    last = state_of(runtime, work);
  }

  /// Sets `durable` even if it then throws.
  void first_run(Runtime& runtime, const fs::path& path, bool& durable) const {
    Workload run = work;
    run.set_up(runtime);
    for (int step = 0; step < 2; ++step) whole_step(runtime, run);
    const Saving saving = runtime.save(path, names_of(work));
    whole_step(runtime, run);
    EXPECT_TRUE(state_of(runtime, work) == last);
    saving.get();
    durable = true;
  }

  void second_run(Runtime& runtime, const fs::path& path) const {
    Workload run = at_save;
    run.set_up(runtime);
    const Bytes before = state_of(runtime, work);
    try {
      runtime.load(Checkpoint(path), names_of(work));
    } catch (const CheckpointError&) {
      EXPECT_TRUE(state_of(runtime, work) == before);
      throw;
    }
    whole_step(runtime, run);
    EXPECT_TRUE(state_of(runtime, work) == last);
  }

  Workload work;
  Workload at_save;
  Bytes saved;
  Bytes last;
};

TEST(Resume, GivesTheBitsOfTheUnbrokenRunFromTheSameFilesInAnyPlacement) {
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    const Story story(seed);
    const TempFolder folder;
    for (const std::uint64_t i : {0, 1}) {
      const Config config = any_placement(story.work, folder, 3 * seed + i);
      Runtime runtime(make_core(config));
      bool durable = false;
      story.first_run(runtime, folder.path() / std::to_string(i), durable);
      EXPECT_LE(runtime.stats().peak_bytes[Tier::host], config.host_memory_bytes);
    }
    EXPECT_TRUE(read_folder(folder.path() / "0") == read_folder(folder.path() / "1"));
    Runtime runtime(make_core(any_placement(story.work, folder, 3 * seed + 2)));
    story.second_run(runtime, folder.path() / "0");
  }
}

/// Fails one in so many of its own steps and of the transfers.
class FaultyFiles final : public QuickFiles {
 public:
  FaultyFiles(std::uint64_t seed, unsigned fail_one_in) : random_(seed), one_in_(fail_one_in) {}

  std::unique_ptr<nvme::Engine> make_engine() override {
    return std::make_unique<FaultyEngine>(random_(), 4 * one_in_);
  }
  OpenFile create(const Path& path, std::uint64_t size_bytes) override {
    OpenFile file = QuickFiles::create(path, size_bytes);
    maybe_fail(path, ENOSPC);
    return file;
  }
  void finish(OpenFile& file) override {
    maybe_fail(file.path(), EIO);
    QuickFiles::finish(file);
  }
  void remove(const Path& path) override {
    maybe_fail(path, EIO);
    QuickFiles::remove(path);
  }
  void sync_folder(const Path& path) override { maybe_fail(path, EIO); }

 private:
  void maybe_fail(const Path& path, int error) {
    if (one_in_ != 0 && random_() % one_in_ == 0) throw_file_error("write", path, error);
  }

  std::mt19937_64 random_;
  unsigned one_in_;
};

std::shared_ptr<Core> faulty_core(const Workload& work, const TempFolder& swap,
                                  std::mt19937_64& random) {
  const Config config = any_placement(work, swap, random());
  const auto sometimes = [&](unsigned value) { return random() % 4 == 0 ? value : 0; };
  Parts parts{nullptr, std::make_unique<FaultyEngine>(random(), sometimes(600)),
              std::make_shared<FaultyFiles>(random(), sometimes(20))};
  if (config.device == "sim") {
    SimFaults faults{.refuse_pinning = sometimes(1) == 1};
    if (sometimes(1) == 1) faults.failed_operation = random() % 1500;
    if (sometimes(1) == 1) faults.refused_allocation = random() % 100;
    auto device = std::make_unique<SimDevice>(config.sim, cpu_adam::InstructionSet::baseline);
    device->set_faults(faults);
    parts.device = std::move(device);
  }
  return make_core(config, std::move(parts));
}

TEST(Resume, EveryScheduleOfFaultsEndsInTheRightBitsOrAClearError) {
  std::map<std::string, int> endings;
  const auto attempt = [&](const auto& run) {
    try {
      run();
      ++endings["right bits"];
    } catch (const Error& error) {
      const std::string message = error.what();
      constexpr std::array kCauses{"Input/output error", "No space left", "injected",
                                   "device_memory"};
      const auto cause = std::ranges::find_if(
          kCauses, [&](const char* text) { return message.find(text) != std::string::npos; });
      ASSERT_NE(cause, kCauses.end()) << message;
      ++endings[*cause];
    }
  };
  for (std::uint64_t seed = 0; seed < rounds("TIERFLOW_FAULT_SCHEDULES", 40); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const Story story(seed);
    const TempFolder folder;
    const fs::path path = folder.path() / "saved";
    bool durable = false;
    attempt([&] {
      Runtime runtime(faulty_core(story.work, folder, random));
      story.first_run(runtime, path, durable);
    });
    if (!durable && !is_checkpoint(path)) continue;
    ASSERT_TRUE(saved_state(path, story.work) == story.saved);
    attempt([&] {
      Runtime runtime(faulty_core(story.work, folder, random));
      story.second_run(runtime, path);
    });
    ASSERT_FALSE(HasFailure());
  }
  for (const auto& [ending, count] : endings) std::cout << count << " " << ending << "\n";
  EXPECT_GE(endings.size(), 4);
}

TEST(Resume, LeavingOutAnyOneWaitMakesARace) {
  const Workload work = Workload::uniform(2, 40 * kChunk);
  for (const Wait wait :
       {Wait::save_after_device, Wait::save_after_download, Wait::load_after_upload}) {
    const TempFolder folder;
    SimRig rig(sim_config(2 * work.whole_bytes()), {.dropped_wait = wait});
    Workload run = work;
    run.set_up(rig.runtime);
    run.train_step(rig.runtime);
    expect_error<DeviceError>(
        [&] {
          rig.runtime.save(folder.path(), names_of(work)).get();
          rig.runtime.load(Checkpoint(folder.path()), names_of(work));
        },
        {"race"});
  }
}

/// Its engine holds every write back, after so many.
class SlowFiles final : public QuickFiles {
 public:
  class Engine final : public nvme::Engine {
   public:
    explicit Engine(SlowFiles& files) : files_(files) {}
    void submit(nvme::Request request) override {
      if (files_.free_writes-- == 0) files_.gate.hold(nvme::Direction::write);
      files_.gate.submit(std::move(request));
    }
    [[nodiscard]] std::string_view name() const override { return "slow"; }

   private:
    SlowFiles& files_;
  };
  std::unique_ptr<nvme::Engine> make_engine() override { return std::make_unique<Engine>(*this); }

  GatedEngine gate;
  std::atomic<int> free_writes = 0;
};

// It hangs, and so fails, if anything waits for more of the save than it needs to.
TEST(Resume, DuringASaveAnUpdateWaitsOnlyForWhatIsNotYetRead) {
  const TempFolder folder;
  Workload work = Workload::uniform(4, 8 * kChunk);
  const auto files = std::make_shared<SlowFiles>();
  Runtime runtime(make_core(cpu_config(), {.files = files}));
  work.set_up(runtime);
  whole_step(runtime, work);
  const Bytes before = state_of(runtime, work);

  files->free_writes = 30;  // A record has 96 pages, and a write four.
  const Saving saving = runtime.save(folder.path(), names_of(work));
  whole_step(runtime, work);
  const RecordId first = 0;
  const RecordId last = 3;
  EXPECT_TRUE(runtime.wait({&first, 1}));
  files->gate.wait_until_held(1);
  EXPECT_FALSE(runtime.wait({&last, 1}, std::chrono::milliseconds(20)));
  files->gate.hold(std::nullopt);
  saving.get();
  EXPECT_TRUE(saved_state(folder.path(), work) == before);
}

TEST(Resume, StateIsSavedAndLoadedWithoutItsWeight) {
  const TempFolder folder;
  Workload work = Workload::uniform(1, 3 * kChunk);
  Runtime runtime(make_core(cpu_config()));
  work.set_up(runtime);
  whole_step(runtime, work);
  std::vector<NamedRecord> names = names_of(work);
  names[0].with_weight = false;
  runtime.save(folder.path(), names).get();
  EXPECT_FALSE(Checkpoint(folder.path()).tensors().contains(names[0].key));
  const auto read = [&](Field field, std::size_t each) {
    return read_all(runtime, 0, field, each * 3 * kChunk);
  };
  const Bytes saved_moment = read(Field::moment2, 4);

  whole_step(runtime, work);
  const auto later_master = std::pair(read(Field::weight, 2), read(Field::remainder, 2));
  runtime.load(Checkpoint(folder.path()), names);
  EXPECT_TRUE(read(Field::moment2, 4) == saved_moment);
  EXPECT_EQ(runtime.step_count(0), 1);
  EXPECT_TRUE(std::pair(read(Field::weight, 2), read(Field::remainder, 2)) == later_master);
}

TEST(Resume, AFullDiskLeavesTheOldCheckpointAndTrainingGoesOn) {
  const Story story(5);
  const TempFolder folder;
  Runtime runtime(make_core(cpu_config()));
  bool durable = false;
  story.first_run(runtime, folder.path(), durable);
  const auto before = read_folder(folder.path());
  {
    const FileSizeLimit limit(kPageBytes);
    expect_error<CheckpointError>([&] { runtime.save(folder.path(), names_of(story.work)).get(); },
                                  {"tierflow-2-", "too large"});
  }
  EXPECT_TRUE(read_folder(folder.path()) == before);
  runtime.save(folder.path(), names_of(story.work)).get();
  EXPECT_TRUE(saved_state(folder.path(), story.work) == story.last);
  EXPECT_EQ(read_folder(folder.path()).size(), before.size());
}

TEST(Resume, ARuntimeWhoseUpdateFailsHalfwayRefusesToSave) {
  const TempFolder folder;
  Workload work = Workload::uniform(4, 4 * kChunk);
  Config config = cpu_config();
  config.nvme = {folder.path()};
  config.host_memory_bytes = work.least_host_bytes();
  auto engine = std::make_unique<GatedEngine>();
  GatedEngine& gate = *engine;
  Runtime runtime(make_core(config, {.engine = std::move(engine)}));
  work.set_up(runtime);
  gate.hold(nvme::Direction::write);
  work.train_step(runtime);
  gate.wait_until_held(1);

  const Saving saving = runtime.save(folder.path() / "saved", names_of(work));
  gate.fail(nvme::Direction::write);
  gate.hold(std::nullopt);
  expect_error<CheckpointError>([&] { saving.get(); }, {"disk tier"});
  EXPECT_THROW(static_cast<void>(runtime.save(folder.path() / "saved", names_of(work))), IoError);
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

}  // namespace
}  // namespace tierflow::testing
