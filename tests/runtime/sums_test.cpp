// Long sums of gradients, and micro-batches that take turns.

#include <cmath>

#include "shard/rig.h"

namespace tierflow::testing {
namespace {

std::vector<float> as_floats(DType type, const Bytes& values) {
  std::vector<float> wide(values.size() / element_bytes(type));
  static_cast<void>(
      cpu_adam::accumulate(cpu_adam::InstructionSet::baseline,
                           {DType::fp32, type, std::as_writable_bytes(std::span(wide)), values}));
  return wide;
}

/// Each tensor is a block, whose gradient arrives while its lease is held.
struct SumLoop {
  [[nodiscard]] Bytes term(RecordId id, std::size_t batch) const {
    return make_values(work.tensors[id].dtype, work.tensors[id].elements, 1000 * batch + id);
  }

  std::size_t plan(Runtime& runtime) const {
    MicroBatches batches{.count = count};
    for (RecordId id = 0; id < work.tensors.size(); ++id) batches.turns.push_back({id});
    return runtime.plan_turns(batches).together;
  }

  void pass(Runtime& runtime, std::size_t first, std::size_t size) const {
    const auto blocks = static_cast<RecordId>(work.tensors.size());
    for (RecordId place = 0; place < 2 * blocks; ++place) {
      const RecordId id = place < blocks ? place : 2 * blocks - 1 - place;
      for (std::size_t turn = 0; turn < size; ++turn) {
        const Stream stream{turn % work.streams};
        if (size > 1) runtime.begin_turn(turn, turn + 1 < size);
        const Lease lease = runtime.acquire({&id, 1}, stream);
        if (place < blocks || (skips && (id + first + turn) % 3 == 0)) continue;
        runtime.accumulate(id, work.tensors[id].dtype, term(id, first + turn), stream);
      }
    }
    runtime.begin_turn(0, false);
  }

  /// The gradients of a step, which it also takes.
  std::vector<Bytes> step(Runtime& runtime, std::size_t together) const {
    for (std::size_t first = 0; first < count; first += together) {
      pass(runtime, first, std::min(together, count - first));
    }
    Group group{work.hyper};
    std::vector<Bytes> gradients;
    for (RecordId id = 0; id < work.tensors.size(); ++id) {
      const TensorSpec& tensor = work.tensors[id];
      const std::size_t size_bytes = tensor.elements * element_bytes(tensor.gradient_dtype);
      if (reads) gradients.push_back(read_all(runtime, id, Field::gradient, size_bytes));
      group.records.push_back(id);
    }
    runtime.step({&group, 1});
    for (const RecordId id : group.records) runtime.clear(id, Field::gradient);
    return gradients;
  }

  /// Of the first tensor, against the exact sum.
  [[nodiscard]] double error(const std::vector<Bytes>& gradients) const {
    const std::vector<float> found = as_floats(DType::bf16, gradients[0]);
    std::vector<double> exact(found.size());
    for (std::size_t batch = 0; batch < count; ++batch) {
      const std::vector<float> one = as_floats(DType::bf16, term(0, batch));
      for (std::size_t i = 0; i < one.size(); ++i) exact[i] += one[i];
    }
    double wrong = 0;
    double all = 0;
    for (std::size_t i = 0; i < found.size(); ++i) {
      wrong += std::pow(found[i] - exact[i], 2);
      all += std::pow(exact[i], 2);
    }
    return std::sqrt(wrong / all);
  }

  Workload work;
  std::size_t count = 1;
  bool skips = false;  ///< Some micro-batches give a block no gradient.
  bool reads = true;
};

TEST(Sums, AThousandTermsStayExactAndEightTakeNoRoom) {
  SumLoop loop{Workload::uniform(2, 1000), kPlainTerms};
  Runtime runtime(cpu_config());
  loop.work.set_up(runtime);
  for (int step = 0; step < 2; ++step) EXPECT_LT(loop.error(loop.step(runtime, 1)), 0.005);
  EXPECT_EQ(runtime.stats().held_bytes[Tier::host][Field::carry], 0);
  loop.count = 1024;
  for (int step = 0; step < 2; ++step) EXPECT_LT(loop.error(loop.step(runtime, 1)), 0.002);
  EXPECT_TRUE(runtime.stats().notes.empty());
  expect_error<UsageError>([&] { runtime.clear(0, Field::carry); }, {"carry"});
}

TEST(Sums, AnyPlacementAndOrderGiveTheSameBits) {
  const TempFolder swap;
  PerTier<int> carried;
  int planned = 0;
  for (std::uint64_t seed = 0; seed < rounds("TIERFLOW_SCHEDULES", 36); ++seed) {
    SCOPED_TRACE(seed);
    // Turns pay only for many blocks, in a budget that holds few of them.
    const bool is_deep = seed % 2 == 0;
    SumLoop loop{is_deep ? Workload::uniform(16, 2 * kChunk) : Workload::draw(seed),
                 2 + seed % 5 * 3, seed % 4 == 1};
    loop.work.pairs = loop.work.stashes = false;
    loop.work.tensors[0].dtype = loop.work.tensors[0].gradient_dtype = DType::bf16;
    std::mt19937_64 random(seed);
    const auto extra = [&] {
      return (2 * loop.work.whole_bytes()) >> (is_deep ? 4 : random() % 6);
    };
    const bool discrete = seed % 3 != 0;
    Config config =
        discrete ? sim_config(loop.work.least_device_bytes() + extra(), seed) : cpu_config();
    config.sim.max_delay_seconds = 5e-6;
    config.nvme = {swap.path()};
    config.host_memory_bytes = loop.work.least_host_bytes_on_disk(discrete) + extra() / 2;
    Runtime runtime(config);
    Runtime in_ram(cpu_config());
    loop.work.set_up(runtime);
    loop.work.set_up(in_ram);

    const std::vector<Bytes> expected = loop.step(in_ram, 1);
    ASSERT_TRUE(loop.step(runtime, 1) == expected);
    // Turns need no plan to be right.
    ASSERT_TRUE(loop.step(runtime, 1 + random() % loop.count) == expected);
    planned += loop.plan(runtime) > 1 ? 1 : 0;
    ASSERT_TRUE(loop.step(runtime, loop.count) == expected);
    const Stats stats = runtime.stats();
    for (const Tier tier : kTiers)
      carried[tier] += stats.held_bytes[tier][Field::carry] > 0 ? 1 : 0;
    ASSERT_LE(stats.peak_bytes[Tier::host], stats.budget_bytes[Tier::host]);
    ASSERT_LE(stats.peak_bytes[Tier::device], stats.budget_bytes[Tier::device]);
  }
  for (const Tier tier : kTiers) EXPECT_GT(carried[tier], 0) << name(tier);
  EXPECT_GT(planned, 5);
}

TEST(Sums, AJobWithoutRoomForCarriesGoesOn) {
  SumLoop loop{Workload::uniform(8, 4 * kChunk), 12};
  Config config = cpu_config();
  config.host_memory_bytes = loop.work.whole_bytes() + 40 * kChunk;
  Runtime runtime(config);
  loop.work.set_up(runtime);
  EXPECT_LT(loop.error(loop.step(runtime, 1)), 0.01);
  const Stats stats = runtime.stats();
  EXPECT_EQ(stats.held_bytes[Tier::host][Field::carry], 0);
  ASSERT_EQ(stats.notes.size(), 1);
  EXPECT_NE(stats.notes[0].find("host_memory"), std::string::npos);
}

TEST(Sums, CarriesGiveWayToWhatIsAddedLater) {
  SumLoop loop{Workload::uniform(8, 4 * kChunk), 12};
  Config config = cpu_config();
  config.host_memory_bytes = loop.work.whole_bytes() + (40 + 64) * kChunk;
  Runtime runtime(config);
  loop.work.set_up(runtime);
  loop.step(runtime, 1);
  EXPECT_GT(runtime.stats().held_bytes[Tier::host][Field::carry], 0);
  runtime.add(std::array{TensorSpec{"late", 16 * kChunk}});
  EXPECT_EQ(runtime.stats().held_bytes[Tier::host][Field::carry], 0);
}

TEST(Sums, TurnsMoveWhatOneMicroBatchDoes) {
  const TempFolder swap;
  for (const bool discrete : {false, true}) {
    SumLoop loop{Workload::uniform(48, 8 * kChunk), kPlainTerms, false, false};
    Config config = discrete ? sim_config(640 * kKiB) : cpu_config();
    config.sim.max_delay_seconds = 0;
    config.nvme = {swap.path()};
    config.host_memory_bytes = kMiB;
    Runtime runtime(config);
    loop.work.set_up(runtime);
    ASSERT_EQ(loop.plan(runtime), loop.count);
    loop.step(runtime, loop.count);
    runtime.synchronize();
    const auto before = runtime.stats().moved_bytes;
    loop.pass(runtime, 0, loop.count);
    const Stats stats = runtime.stats();
    const auto moved = [&](Route route, Field field) {
      return static_cast<double>(stats.moved_bytes[route][field] - before[route][field]) /
             (kChunk * 48 * 8);
    };
    EXPECT_EQ(stats.micro_batches_together, loop.count);
    EXPECT_LE(moved(discrete ? Route::upload : Route::disk_read, Field::weight), 4);
    EXPECT_EQ(moved(Route::upload, Field::gradient) + moved(Route::disk_read, Field::gradient), 0);
    EXPECT_EQ(moved(Route::download, Field::gradient), discrete ? 2 : 0);
  }
}

TEST(Sums, ActivationsGetRoomOrSplitTheStep) {
  const std::vector<Demand> demands(64, Demand{"layer", 1 << 20, {{2, 2, 2, 4, 4}}});
  Budgets budgets{.host_bytes = 2 * kGiB,
                  .discrete = true,
                  .device_bytes = 48 * kMiB,
                  .chunk_elements = kChunk};
  budgets.turns = {16, 2 * kMiB, 2 * kMiB, 1, 1, std::vector<std::uint64_t>(64, 4 * kKiB)};
  Plan plan = make_plan(demands, budgets);
  EXPECT_EQ(plan.turns.together, 16);
  EXPECT_EQ(plan.activation_bytes, 0);

  budgets.turns.saved_bytes.assign(64, kMiB / 4);
  plan = make_plan(demands, budgets);
  EXPECT_EQ(plan.turns.together, 16);
  EXPECT_GE(plan.activation_bytes, 256 * kMiB);

  budgets.host_bytes = kGiB + 64 * kMiB;
  plan = make_plan(demands, budgets);
  EXPECT_GT(plan.turns.together, 1);
  EXPECT_LE(plan.turns.together * 16 * kMiB, plan.activation_bytes);
  EXPECT_LT(plan.turns.together, 16);
  EXPECT_LE(plan.bytes[Tier::host], budgets.host_bytes);
  budgets.has_disk = true;
  plan = make_plan(demands, budgets);
  const Pool resident =
      activation_host_pools(plan.activation_bytes, plan.activation_part_bytes, true).resident;
  EXPECT_GE(plan.turns.together, 4);
  EXPECT_LE(plan.turns.together * 16 * kMiB, resident.bytes()) << "spares the disk";
  budgets.host_bytes = 960 * kMiB;
  EXPECT_EQ(make_plan(demands, budgets).turns.together, 16);

  budgets.device_bytes = 2 * kGiB;
  EXPECT_EQ(make_plan(demands, budgets).turns.together, 1) << "nothing streams";
}

TEST(Sums, SeveralRanksSumExactlyAndSendOnce) {
  const TempFolder swap;
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    ThreadRanks::run(2, [&](const SharedRanks& ranks) {
      SumLoop loop{Workload::uniform(6, 2 * kChunk), 1};
      loop.work.streams = 2;
      const int stage = 1 + static_cast<int>(seed / 2);
      const auto runtime = start_rank(rank_placement(loop.work, swap, seed, *ranks), ranks, stage);
      loop.work.set_up(*runtime);
      const auto sent = [&] { return runtime->stats().moved_bytes[Route::send][Field::gradient]; };
      loop.step(*runtime, 1);
      const std::uint64_t once = sent();
      loop.count = 40;
      const std::size_t together = loop.plan(*runtime);
      ASSERT_EQ(together, loop.count) << seed;
      EXPECT_LT(loop.error(loop.step(*runtime, together)), 0.002) << seed;
      EXPECT_EQ(sent(), 2 * once) << seed;
      EXPECT_LT(loop.error(loop.step(*runtime, 1)), 0.003) << seed;
    });
  }
}

}  // namespace
}  // namespace tierflow::testing
