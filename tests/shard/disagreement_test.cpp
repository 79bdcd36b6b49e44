#include "runtime/gated_engine.h"
#include "shard/host_share.h"
#include "shard/rig.h"

namespace tierflow::testing {
namespace {

const Workload kLayers = Workload::uniform(4, 8 * kChunk);

Config small_rank() {
  Config config = cpu_config();
  config.host_memory_bytes = 4 * kMiB;
  return config;
}

/// Runs `body` on two ranks that have trained for a step.
void after_a_step(const std::function<void(ShardedRuntime&, Workload&, int)>& body) {
  ThreadRanks::run(2, [&](const SharedRanks& ranks) {
    const auto runtime = start_rank(small_rank(), ranks, 3);
    Workload work = kLayers;
    work.set_up(*runtime);
    work.train_step(*runtime);
    body(*runtime, work, ranks->rank());
  });
}

TEST(Disagreement, OtherStagesDevicesAndSettingsAreRefusedOnAllRanks) {
  ThreadRanks::run(2, [](const SharedRanks& ranks) {
    const bool is_odd = ranks->rank() == 1;
    expect_error<ConfigError>([&] { start_rank(small_rank(), ranks, is_odd ? 2 : 3); }, {"stage"});
    expect_error<ConfigError>(
        [&] { start_rank(is_odd ? sim_config(kMiB) : small_rank(), ranks, 3); },
        {"kind of device"});
    Config config = small_rank();
    if (is_odd) config.nvme = {"/no/such/folder"};
    expect_error<ConfigError>([&] { start_rank(config, ranks, 3); }, {"/no/such/folder"});
  });
}

TEST(Disagreement, CallsThatDifferAreRefusedAndChangeNothing) {
  after_a_step([](ShardedRuntime& runtime, Workload& work, int rank) {
    const Bytes before = state_of(runtime, work);
    const TensorSpec added{"head", 100, rank == 0 ? DType::bf16 : DType::fp16};
    expect_error<UsageError>([&] { runtime.add({&added, 1}); }, {"head", "BF16", "rank 1", " F16"});
    const Group slower{{.lr = rank == 0 ? 0.5 : 0.25}, {0}};
    expect_error<UsageError>([&] { runtime.step({&slower, 1}); }, {"lr=0.5", "lr=0.25"});
    const Group other{{}, {static_cast<RecordId>(rank)}};
    expect_error<UsageError>([&] { runtime.step({&other, 1}); }, {"layer0", "layer1"});
    expect_error<UsageError>(
        [&] {
          rank == 0 ? runtime.clear(2, Field::moment1) : runtime.step({&other, 1});
        },
        {"clear the moment1 of layer2", "wants to step"});

    const Group same{{}, {0}};
    runtime.accumulate(0, DType::bf16, make_values(DType::bf16, 8 * kChunk, 0));
    runtime.scale_gradient(0, 1 + rank);
    expect_error<UsageError>([&] { runtime.step({&same, 1}); }, {"scaled", "layer0"});
    EXPECT_TRUE(state_of(runtime, work) == before);
    runtime.synchronize();
  });
}

/// Each rank has then changed its own shard of all ranks' gradients, and no other.
TEST(Disagreement, AGradientThatOneRankClearedOrScaledBetweenPassesIsRefused) {
  after_a_step([](ShardedRuntime& runtime, Workload& work, int rank) {
    const Bytes before = state_of(runtime, work);
    const Group group{{}, {0}};
    const auto step_with = [&](const std::function<void()>& between_passes) {
      runtime.clear(0, Field::gradient);
      for (const int pass : {0, 1}) {
        runtime.accumulate(0, DType::bf16, make_values(DType::bf16, 8 * kChunk, pass));
        runtime.end_backward();
        if (pass == 0) between_passes();
      }
      runtime.step({&group, 1});
    };
    const auto clear_on_one = [&] {
      if (rank == 1) runtime.clear(0, Field::gradient);
    };
    expect_error<UsageError>([&] { step_with(clear_on_one); }, {"zeroed", "layer0"});
    expect_error<UsageError>([&] { step_with([&] { runtime.scale_gradient(0, 1 + rank); }); },
                             {"scaled", "layer0"});
    EXPECT_TRUE(state_of(runtime, work) == before);
    step_with([&] { runtime.scale_gradient(0, 2); });
    runtime.synchronize();
  });
}

TEST(Disagreement, RoomThatOneRankMadeForAGradientKeepsTheRanksInStep) {
  ThreadRanks::run(2, [](const SharedRanks& ranks) {
    const auto runtime = start_rank(small_rank(), ranks, 1);
    runtime->add({{{"written", 16}, {"stepped", 16}}});
    const std::vector<float> ones(16, 1);
    const auto keep_and_drop = [&](RecordId id) {
      runtime->defer_reduction(true);
      if (ranks->rank() == 0) runtime->accumulate(id, DType::fp32, std::as_bytes(std::span(ones)));
      runtime->end_backward();
      runtime->defer_reduction(false);
      runtime->clear(id, Field::gradient);
    };
    keep_and_drop(0);
    runtime->write(0, Field::gradient, 0, std::as_bytes(std::span(ones)));
    EXPECT_EQ(runtime->gradient_info(0).norm, 4);
    keep_and_drop(1);
    const Group group{{.rule = Rule::sgd, .lr = 1}, {0, 1}};
    runtime->step({&group, 1});
    std::vector<float> weight(16);
    runtime->read_master(0, weight);
    EXPECT_EQ(weight, std::vector<float>(16, -1));
    runtime->synchronize();
  });
}

TEST(Disagreement, ABudgetTooSmallOnOneRankIsRefusedOnAll) {
  ThreadRanks::run(2, [](const SharedRanks& ranks) {
    Config config = small_rank();
    if (ranks->rank() == 0) config.host_memory_bytes = 64 * kMiB;
    const auto runtime = start_rank(config, ranks, 3);
    const TensorSpec huge{"huge", 4 * kMiB};
    expect_error<CapacityError>([&] { runtime->add({&huge, 1}); }, {"host_memory"});
    Workload work = kLayers;
    work.clip = false;
    Runtime alone(cpu_config());
    EXPECT_TRUE(Workload(work).run(*runtime) == Workload(work).run(alone));
  });
}

TEST(Disagreement, ARankThatSkipsBackwardEndsAll) {
  after_a_step([](ShardedRuntime& runtime, Workload& work, int rank) {
    expect_error<RankError>([&] { rank == 0 ? work.train_step(runtime) : runtime.step({}); },
                            {"out of step", "rank 1 wants to step"});
    expect_error<RankError>([&] { runtime.synchronize(); }, {"out of step"});
  });
}

TEST(Disagreement, ARankThatIsGoneEndsTheOthers) {
  after_a_step([](ShardedRuntime& runtime, Workload& work, int rank) {
    if (rank == 0) expect_error<RankError>([&] { work.train_step(runtime); }, {"rank 1 is gone"});
  });
}

TEST(Disagreement, ADiskThatFailsOnOneRankIsNamedOnAll) {
  const TempFolder swap;
  for (const int stage : {1, 2, 3}) {
    ThreadRanks::run(3, [&](const SharedRanks& ranks) {
      auto engine = std::make_unique<GatedEngine>();
      GatedEngine& gate = *engine;
      Workload work = Workload::uniform(16, 8 * kChunk);
      Config config = cpu_config();
      config.nvme = {swap.path()};
      config.host_memory_bytes = 1200 * kKiB;
      const auto runtime = start_rank(config, ranks, stage, {nullptr, std::move(engine)});
      work.set_up(*runtime);
      const auto train = [&] {
        for (int step = 0; step < 3; ++step) work.train_step(*runtime);
      };
      if (ranks->rank() != 1) return expect_error<RankError>(train, {"rank 1 failed", "layer"});
      gate.fail(nvme::Direction::write);
      expect_error<IoError>(train, {"layer"});
    });
  }
}

class FullFiles final : public QuickFiles {
 public:
  void finish(OpenFile& file) override {
    if (full) throw_file_error("write", file.path(), ENOSPC);
    QuickFiles::finish(file);
  }

  bool full = false;
};

TEST(Disagreement, ASaveOrLoadThatFailsOnOneRankChangesNothing) {
  const TempFolder folder;
  ThreadRanks::run(2, [&](const SharedRanks& ranks) {
    const auto files = std::make_shared<FullFiles>();
    const auto runtime = start_rank(small_rank(), ranks, 2, {nullptr, nullptr, files});
    Workload work = kLayers;
    work.set_up(*runtime);
    work.train_step(*runtime);
    runtime->save(folder.path(), names_of(work)).get();
    const auto saved = read_folder(folder.path());

    work.train_step(*runtime);
    const Bytes state = state_of(*runtime, work);
    files->full = ranks->rank() == 1;
    expect_error<CheckpointError>([&] { runtime->save(folder.path(), names_of(work)).get(); },
                                  {"No space left"});
    runtime->synchronize();
    EXPECT_TRUE(read_folder(folder.path()) == saved);

    runtime->synchronize();
    if (ranks->rank() == 0) {
      auto [name, bytes] = *saved.begin();
      bytes.back() ^= 1;
      write_file(folder.path() / name, bytes);
    }
    runtime->synchronize();
    expect_error<CheckpointError>([&] { runtime->load(Checkpoint(folder.path()), names_of(work)); },
                                  {"damaged"});
    EXPECT_TRUE(state_of(*runtime, work) == state);
    runtime->synchronize();
  });
}

TEST(HostShare, TheRanksOfAHostDivideWhatIsLeftOpen) {
  const Surroundings here{1, 1, 1, 16, 64 * kGiB};
  std::array ranks{here, Surroundings{2, 1, 1, 16, 64 * kGiB}, here,
                   Surroundings{1, 2, 2, 6, 64 * kGiB}};
  const Config open{.nvme = {"a", "b", "c", "d"}};
  const Config third = divide_host(open, ranks, 2).config;
  EXPECT_EQ(third.host_memory_bytes, 16 * kGiB);
  EXPECT_EQ(third.threads, 8);
  EXPECT_EQ(third.nvme, (std::vector<fs::path>{"c", "d"}));
  EXPECT_EQ(divide_host(open, ranks, 1).config.host_memory_bytes, 48 * kGiB);
  EXPECT_EQ(divide_host(open, ranks, 3).config.threads, 6);
  EXPECT_EQ(divide_host(open, ranks, 3).config.nvme, open.nvme);

  ranks[2].given_bytes = 5;
  const Config given =
      divide_host({.host_memory_bytes = 5, .nvme = {"a"}, .threads = 3}, ranks, 2).config;
  EXPECT_EQ(given.host_memory_bytes, 5);
  EXPECT_EQ(given.threads, 3);
  EXPECT_EQ(given.nvme.size(), 1);
}

TEST(HostShare, ALimitIsDividedOnlyAmongTheRanksUnderIt) {
  const auto inside = [](std::uint64_t container) {
    Surroundings one{1, 1, 1, 96, 512 * kGiB};
    one.memory_limits = {{container, 20 * kGiB, 16 * kGiB}};
    one.core_limits = {{container, 7.5}};
    return one;
  };
  const std::array ranks{inside(7), inside(8), inside(8)};
  EXPECT_EQ(divide_host({}, ranks, 0).config.host_memory_bytes, 12 * kGiB);
  EXPECT_EQ(divide_host({}, ranks, 0).config.threads, 8);
  EXPECT_EQ(divide_host({}, ranks, 1).config.host_memory_bytes, 6 * kGiB);
  EXPECT_EQ(divide_host({}, ranks, 1).config.threads, 4);
}

TEST(HostShare, GivenBudgetsMustFitTogether) {
  const auto asking = [](std::uint64_t host, std::uint64_t bytes) {
    return Surroundings{host, 1, 1, 16, 62 * kGiB, kGiB, bytes};
  };
  const std::array ranks{asking(1, 60 * kGiB), asking(1, 20 * kGiB), asking(2, 60 * kGiB)};
  const auto share = [&](int rank) {
    return divide_host({.host_memory_bytes = ranks[rank].given_bytes}, ranks, rank);
  };
  EXPECT_EQ(share(0).config.host_memory_bytes, 48 * kGiB);
  EXPECT_EQ(share(1).config.host_memory_bytes, 16 * kGiB);
  EXPECT_NE(share(1).note.find("64.0 GiB to give to the 2 ranks"), std::string::npos);
  EXPECT_EQ(share(2).config.host_memory_bytes, 60 * kGiB);
  EXPECT_TRUE(share(2).note.empty());
}

TEST(HostShare, TheCoresNearAGpuComeFromTheSystem) {
  const TempFolder root;
  const fs::path device = root.path() / "sys/bus/pci/devices/0000:3b:00.0";
  fs::create_directories(device);
  write_file(device / "local_cpulist", "0-2,8,10-11\n");
  EXPECT_EQ(cores_near("0000:3b:00.0", root.path()), (std::vector{0, 1, 2, 8, 10, 11}));
  EXPECT_TRUE(cores_near("0000:af:00.0", root.path()).empty());
}

}  // namespace
}  // namespace tierflow::testing
