// The GPU's schedule, proven on `sim`.

#include <thread>

#include "nvme/temp_folder.h"
#include "runtime/workload.h"

namespace tierflow::testing {
namespace {

/// Budgets from the least that work to more than everything needs.
Config draw_config(const Workload& work, std::uint64_t seed, const TempFolder& folder) {
  constexpr std::array kShares{0.0, 0.03, 0.1, 0.2, 0.4, 0.7, 1.1};
  const auto share = [&](std::uint64_t index) {
    return static_cast<std::uint64_t>(kShares[index % kShares.size()] *
                                      static_cast<double>(work.whole_bytes()));
  };
  Config config = sim_config(work.least_device_bytes() + share(seed), seed);
  config.activation_memory_bytes = work.stashes ? kActivationBytes : 0;
  if (seed % 2 == 0) {
    config.nvme = {folder.path()};
    config.host_memory_bytes =
        work.least_host_bytes_on_disk(true) + config.activation_memory_bytes + share(seed / 2 % 5);
  }
  return config;
}

TEST(Schedule, SimGivesTheBitsOfTheCpuDevice) {
  const std::uint64_t schedules = rounds("TIERFLOW_SCHEDULES", 56);
  const TempFolder folder;
  for (std::uint64_t seed = 0; seed < schedules; ++seed) {
    SCOPED_TRACE(seed);
    const Workload work = Workload::draw(seed);
    Runtime cpu(cpu_config());
    Runtime sim(draw_config(work, seed, folder));
    Workload apart = work;
    apart.updates_apart = seed % 3 == 0;
    ASSERT_TRUE(apart.run(sim) == Workload(work).run(cpu));
    ASSERT_EQ(sim.stats().steps, cpu.stats().steps);
    const Stats stats = sim.stats();
    for (const Tier tier : {Tier::device, Tier::host}) {
      ASSERT_LE(stats.peak_bytes[tier], stats.budget_bytes[tier]) << name(tier);
    }
  }
}

TEST(Schedule, LeavingOutAnyOneWaitMakesARace) {
  const TempFolder folder;
  // The tests of checkpoints and of ranks take those that follow.
  for (int label = 0; label < static_cast<int>(Wait::save_after_device); ++label) {
    std::string verdict;
    for (std::uint64_t seed = 0; seed < 1000 && verdict.empty(); ++seed) {
      Workload work = Workload::draw(seed);
      work.streams = 2;
      work.irregular = true;
      Config config = draw_config(work, seed, folder);
      config.sim.max_delay_seconds = 0;
      SimRig rig(config, {.dropped_wait = static_cast<Wait>(label)});
      try {
        work.run(rig.runtime);
      } catch (const DeviceError& error) {
        verdict = error.what();
      }
    }
    EXPECT_NE(verdict.find("race"), std::string::npos) << "wait " << label << ": " << verdict;
  }
}

/// 16 equal layers, past the first steps.
struct Steady {
  static constexpr std::size_t kLayerElements = 16 * kChunk;
  static constexpr std::uint64_t kParameters = 16 * kLayerElements;

  explicit Steady(double device_bytes_per_parameter)
      : rig(sim_config(static_cast<std::uint64_t>(device_bytes_per_parameter * kParameters))) {
    work.set_up(rig.runtime);
    for (int step = 0; step < 2; ++step) work.train_step(rig.runtime);
  }

  std::uint64_t moved(Route route) { return total(rig.runtime.stats().moved_bytes[route]); }

  /// From the end of one forward pass's uploads to the same point some steps later.
  double link_bytes_per_parameter_and_step() {
    constexpr int kSteps = 3;
    const auto link_bytes = [&] {
      for (RecordId id = 0; id < 16; ++id) static_cast<void>(rig.runtime.acquire({&id, 1}));
      return moved(Route::upload) + moved(Route::download);
    };
    const std::uint64_t before = link_bytes();
    for (int step = 0; step < kSteps; ++step) work.train_step(rig.runtime);
    return static_cast<double>(link_bytes() - before) / kSteps / kParameters;
  }

  Workload work = Workload::uniform(16, kLayerElements);
  SimRig rig;
};

TEST(Schedule, ResidentWeightsCostFourLinkBytes) {
  Steady steady(2.3);
  const Stats stats = steady.rig.runtime.stats();
  ASSERT_EQ(stats.held_bytes[Tier::device][Field::weight], 2 * Steady::kParameters);
  ASSERT_EQ(stats.held_bytes[Tier::device][Field::moment1], 0);
  EXPECT_EQ(steady.link_bytes_per_parameter_and_step(), 4);
}

TEST(Schedule, StreamedWeightsCostAtMostSix) {
  Steady steady(0.5);
  ASSERT_EQ(steady.rig.runtime.stats().held_bytes[Tier::device][Field::weight], 0);
  const std::uint64_t before = steady.moved(Route::upload) + steady.moved(Route::download);
  constexpr int kSteps = 8;
  for (int step = 0; step < kSteps; ++step) steady.work.train_step(steady.rig.runtime);
  const std::uint64_t bytes = steady.moved(Route::upload) + steady.moved(Route::download) - before;
  EXPECT_GT(bytes, Steady::kParameters * 5 * kSteps);
  EXPECT_LE(bytes, Steady::kParameters * 6 * kSteps);
}

TEST(Schedule, AModelThatFitsMovesNothingAndOneThatNearlyFitsLittle) {
  EXPECT_EQ(Steady(15).link_bytes_per_parameter_and_step(), 0);
  EXPECT_EQ(Steady(13.9).link_bytes_per_parameter_and_step(), 4.0 / 16);
}

TEST(Schedule, ASteadyStepNeitherAllocatesNorDrains) {
  for (const double share : {0.5, 5.0, 15.0}) {
    Steady steady(share);
    const SimCounters before = steady.rig.device->counters();
    steady.work.micro_batches = 2;
    steady.work.train_step(steady.rig.runtime);
    EXPECT_EQ(steady.rig.device->counters().allocations, before.allocations);
    EXPECT_EQ(steady.rig.device->counters().drains, before.drains);
  }
}

TEST(Schedule, ThreadsThatShareAStreamReleaseInOrder) {
  Workload work = Workload::uniform(16, kChunk);
  Config config = sim_config(work.least_device_bytes() + 16 * kChunk);
  config.sim.max_delay_seconds = 0;
  Runtime runtime(config);
  work.set_up(runtime);
  const auto forward = [&] {
    for (RecordId use = 0; use < 400; ++use) {
      const Lease lease = runtime.acquire(std::array{use % 16});
      ASSERT_TRUE(std::ranges::equal(lease[0], make_values(DType::bf16, kChunk, use % 16)));
    }
  };
  std::vector<std::future<void>> threads(3);
  for (auto& thread : threads) thread = std::async(std::launch::async, forward);
  for (auto& thread : threads) EXPECT_NO_THROW(thread.get());
}

/// Hangs, and so fails, if the condition never holds.
template <typename Condition>
void wait_until(const Condition& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

// A lease is an op that is running. What happens while the test holds one happens during compute.
TEST(Schedule, CopiesAndAdamRunDuringCompute) {
  Steady steady(1);
  Runtime& runtime = steady.rig.runtime;
  runtime.synchronize();
  const RecordId first = 0;
  const RecordId last = 15;
  const Bytes values = make_values(DType::bf16, Steady::kLayerElements, 1);
  const Bytes old_weight = read_all(runtime, last, Field::weight, values.size());
  const Lease running = runtime.acquire({&first, 1});

  const std::uint64_t downloaded = steady.moved(Route::download);
  runtime.accumulate(last, DType::bf16, values);
  EXPECT_EQ(steady.moved(Route::download), downloaded + values.size());

  const Group group{steady.work.hyper, {last}};
  runtime.step({&group, 1});
  wait_until([&] { return runtime.wait({&last, 1}, std::chrono::milliseconds(0)); });
  EXPECT_FALSE(read_all(runtime, last, Field::weight, values.size()) == old_weight);
}

TEST(Schedule, TheNextWeightsArriveBeforeTheyAreAskedFor) {
  Steady steady(0.5);
  const std::uint64_t layer_bytes = 2 * Steady::kLayerElements;
  for (RecordId id = 0; id < 8; ++id) {
    const Lease running = steady.rig.runtime.acquire({&id, 1});
    // Two steps, less the three layers that backward found in the window.
    const std::uint64_t earlier_layers = 2ULL * (32 - 3);
    wait_until(
        [&] { return steady.moved(Route::upload) >= (earlier_layers + id + 2) * layer_bytes; });
  }
}

}  // namespace
}  // namespace tierflow::testing
