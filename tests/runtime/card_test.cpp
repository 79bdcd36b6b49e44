// A budget that follows the card, and gradients that are summed on the device.

#include "nvme/temp_folder.h"
#include "runtime/workload.h"

namespace tierflow::testing {
namespace {

using Moment = DeviceUse::Moment;

void report(Runtime& runtime, const DeviceUse& use) {
  if (runtime.review(use).rebalance) runtime.rebalance();
}

/// A trainer whose allocator takes from the same card, and keeps what it has taken.
class SharedCard : public ::testing::Test {
 protected:
  static constexpr std::uint64_t kCardBytes = 4 * kMiB;
  static constexpr std::uint64_t kBytesInABatch = 128 * kKiB;

  static Config config() {
    Config config = sim_config(0);
    config.device_memory_bytes.reset();
    config.sim = {.max_delay_seconds = 0, .memory_bytes = kCardBytes};
    return config;
  }

  SharedCard() : rig_(config()) { tell(Moment::within); }
  ~SharedCard() override { empty_cache(); }

  void tell(Moment moment, std::uint64_t batch_size = 0) {
    use_.moment = moment;
    use_.batch_size = batch_size;
    if (!rig_.runtime.review(use_).rebalance) return;
    ++rebalances_;
    if (moment != Moment::within) empty_cache();
    rig_.runtime.rebalance();
  }
  /// Throws `CapacityError` as an allocator runs out.
  void hold(std::uint64_t bytes) {
    if (bytes <= use_.held_bytes) return;
    cache_.push_back(rig_.device->allocate(bytes - use_.held_bytes));
    use_.held_bytes = bytes;
    use_.peak_bytes = std::max(use_.peak_bytes, bytes);
  }
  void empty_cache() {
    for (const auto memory : std::exchange(cache_, {})) rig_.device->free(memory);
    use_.held_bytes = 0;
  }
  void step(std::uint64_t batch_size) {
    tell(Moment::training, batch_size);
    hold(batch_size * kBytesInABatch);
    train();
  }
  void train() {
    work_.before_step = [&](Runtime& /*runtime*/) { tell(Moment::step); };
    work_.train_step(rig_.runtime);
    ++steps_;
  }
  double share() {
    const Stats stats = rig_.runtime.stats();
    return static_cast<double>(total(stats.held_bytes[Tier::device]) +
                               stats.staging_bytes[Tier::device]) /
           kCardBytes;
  }
  void expect_the_plain_bits() {
    Workload plain = model();
    Runtime cpu(cpu_config());
    plain.set_up(cpu);
    for (int i = 0; i < steps_; ++i) plain.train_step(cpu);
    EXPECT_EQ(work_.seen, plain.seen);
  }
  static Workload model() { return Workload::uniform(24, 4 * kChunk); }

  SimRig rig_;
  Workload work_ = model();
  DeviceUse use_;
  std::vector<std::span<std::byte>> cache_;
  int rebalances_ = 0;
  int steps_ = 0;
};

TEST_F(SharedCard, StartsLowGrowsAndGivesBackBeforeALongerBatch) {
  work_.set_up(rig_.runtime);
  EXPECT_LE(share(), 0.25);
  step(4);
  EXPECT_GT(share(), 0.7);
  EXPECT_LT(share(), 0.9 - 4.0 * kBytesInABatch / kCardBytes);

  const int before = rebalances_;
  for (const std::uint64_t batch_size : {4, 2, 5, 3, 5}) step(batch_size);
  EXPECT_EQ(rebalances_, before);

  step(20);
  step(4);
  EXPECT_LT(share(), 0.25);
  expect_the_plain_bits();
}

TEST_F(SharedCard, GivesBackDuringAPassThatNothingAnnounced) {
  work_.set_up(rig_.runtime);
  step(1);
  for (std::uint64_t layer = 1; layer <= 24; ++layer) {
    tell(Moment::within);
    hold(layer * kBytesInABatch);
  }
  train();
  expect_the_plain_bits();
}

TEST_F(SharedCard, NeverGivesBackSoMuchThatAnOpNeedsTiles) {
  work_.set_up(rig_.runtime);
  const std::vector<RecordId> five{3, 4, 5, 6, 7};
  static_cast<void>(rig_.runtime.acquire(five));
  step(1);
  tell(Moment::training, 1000);
  EXPECT_LT(share(), 0.1);
  EXPECT_NO_THROW(static_cast<void>(rig_.runtime.acquire(five)));

  const int before = rebalances_;
  tell(Moment::within);
  EXPECT_EQ(rebalances_, before);
}

TEST_F(SharedCard, YieldsToAnotherProgramAndGrowsAgainAfterIt) {
  work_.set_up(rig_.runtime);
  step(1);
  const double grown = share();
  std::vector<std::span<std::byte>> other;
  for (int i = 0; i < 8; ++i) {
    other.push_back(rig_.device->allocate(kCardBytes / 32));
    step(1);
  }
  EXPECT_LT(share(), grown - 0.15);
  for (const auto memory : other) rig_.device->free(memory);
  step(1);
  EXPECT_EQ(share(), grown);
  expect_the_plain_bits();
}

TEST_F(SharedCard, LeavesMoreAfterTheCallerHasRunOutAndWaitsForLeases) {
  work_.set_up(rig_.runtime);
  step(1);
  const double grown = share();
  ++use_.refusals;
  {
    const Lease lease = rig_.runtime.acquire(std::array<RecordId, 1>{0});
    tell(Moment::within);
    EXPECT_EQ(share(), grown);
  }
  tell(Moment::within);
  EXPECT_LT(share(), 0.1);
  step(1);
  EXPECT_GT(share(), 0.5);
  EXPECT_LT(share(), grown - 0.1);
  expect_the_plain_bits();
}

TEST_F(SharedCard, AModelThatOnlyRunsForwardGrowsTooAndMakesRoomForTraining) {
  work_.set_up(rig_.runtime);
  for (int pass = 0; pass < 20; ++pass) tell(Moment::inference, 1);
  EXPECT_GT(share(), 0.8);
  step(20);
}

TEST_F(SharedCard, AFullCardIsNamed) {
  hold(kCardBytes - 8 * kKiB);
  expect_error<CapacityError>([&] { work_.set_up(rig_.runtime); }, {"sim is full", "8.0 KiB"});
}

TEST(Card, StartsHigherWhereTheHostCannotHoldTheRest) {
  Workload work = Workload::uniform(16, 4 * kChunk);
  Config config = sim_config(0);
  config.device_memory_bytes.reset();
  config.sim.memory_bytes = work.whole_bytes();
  config.host_memory_bytes = work.whole_bytes() / 2;
  Runtime runtime(config);
  report(runtime, {});
  work.set_up(runtime);
  EXPECT_GT(runtime.stats().budget_bytes[Tier::device], work.whole_bytes() / 2);
  EXPECT_LT(runtime.stats().budget_bytes[Tier::device], work.whole_bytes() / 4 * 3);
}

TEST(Card, SummedGradientsCrossTheLinkOnceWithinAGivenBudget) {
  Workload work = Workload::uniform(16, 4 * kChunk);
  constexpr std::uint64_t kParameters = 64 * kChunk;
  constexpr std::uint64_t kBudgetBytes = 9 * kParameters / 2;
  work.micro_batches = 4;
  work.before_step = [](Runtime& runtime) { report(runtime, {Moment::step}); };
  Runtime runtime(sim_config(kBudgetBytes));
  work.set_up(runtime);
  const auto step = [&] {
    work.train_step(runtime);
    runtime.synchronize();
    return runtime.stats();
  };
  const Stats first = step();
  const Stats second = step();
  EXPECT_EQ(second.held_bytes[Tier::device][Field::gradient], 2 * kParameters);
  EXPECT_EQ(second.held_bytes[Tier::host][Field::moment1], 4 * kParameters);
  EXPECT_EQ(second.moved_bytes[Route::upload][Field::gradient],
            first.moved_bytes[Route::upload][Field::gradient]);
  EXPECT_EQ(second.moved_bytes[Route::download][Field::gradient] -
                first.moved_bytes[Route::download][Field::gradient],
            2 * kParameters);
  EXPECT_LE(second.peak_bytes[Tier::device], kBudgetBytes);
}

TEST(Card, RecordsMoveUpAndDownAtAnyTimeWithTheSameBits) {
  const TempFolder folder;
  for (std::uint64_t seed = 0; seed < rounds("TIERFLOW_SCHEDULES", 24); ++seed) {
    SCOPED_TRACE(seed);
    Workload work = Workload::draw(seed);
    Runtime cpu(cpu_config());
    const Bytes expected = Workload(work).run(cpu);

    Config config = sim_config(0, seed);
    config.device_memory_bytes.reset();
    config.sim.memory_bytes = 2 * work.least_device_bytes() + 128 * kKiB + work.whole_bytes();
    config.activation_memory_bytes = work.stashes ? kActivationBytes : 0;
    if (seed % 2 == 0) {
      config.nvme = {folder.path()};
      config.host_memory_bytes = work.least_host_bytes_on_disk(true) +
                                 config.activation_memory_bytes +
                                 work.whole_bytes() * (seed % 5) / 8;
    }
    std::mt19937_64 random(seed);
    DeviceUse use;
    work.before_use = work.before_step = [&](Runtime& runtime) {
      if (random() % 8 != 0) return;
      use.moment = random() % 2 == 0 ? Moment::step : Moment::training;
      use.batch_size += random() % 2 == 0 ? use.batch_size / 2 + 1 : 0;
      use.peak_bytes = config.sim.memory_bytes / 2 + random() % 2;
      report(runtime, use);
    };
    Runtime sim(config);
    report(sim, use);
    ASSERT_TRUE(work.run(sim) == expected);
    ASSERT_LE(sim.stats().peak_bytes[Tier::host], sim.stats().budget_bytes[Tier::host]);
  }
}

}  // namespace
}  // namespace tierflow::testing
