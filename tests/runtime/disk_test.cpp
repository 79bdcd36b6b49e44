// Weights, gradients and activations on disk.

#include <thread>

#include "base/rounding.h"
#include "nvme/temp_folder.h"
#include "runtime/gated_engine.h"
#include "runtime/workload.h"

namespace tierflow::testing {
namespace {

using nvme::Direction;

class OnDisk : public ::testing::TestWithParam<std::string> {
 protected:
  static constexpr std::size_t kLayerElements = 8 * kChunk;
  static constexpr std::size_t kLayerBytes = 2 * kLayerElements;
  static constexpr std::size_t kLayers = 24;

  ~OnDisk() override {
    if (gate_ != nullptr) gate_->hold(std::nullopt);
  }

  Config config(const Workload& work, std::uint64_t spare_bytes = 0) {
    const bool discrete = GetParam() == "sim";
    Config config =
        discrete ? sim_config(work.least_device_bytes() + 2 * kLayerBytes) : cpu_config();
    config.nvme = {folder_.path()};
    config.activation_memory_bytes = work.stashes ? kActivationBytes : 0;
    config.host_memory_bytes =
        work.least_host_bytes_on_disk(discrete) + config.activation_memory_bytes + spare_bytes;
    return config;
  }

  Runtime& start(std::uint64_t spare_bytes = 0) {
    auto engine = std::make_unique<GatedEngine>();
    gate_ = engine.get();
    return runtime_.emplace(
        std::make_shared<Core>(config(work_, spare_bytes), Parts{nullptr, std::move(engine)}));
  }

  static std::uint64_t moved(Runtime& runtime, Route route, Field field) {
    return runtime.stats().moved_bytes[route][field];
  }

  TempFolder folder_;
  Workload work_ = Workload::uniform(kLayers, kLayerElements);
  GatedEngine* gate_ = nullptr;
  std::optional<Runtime> runtime_;
};

TEST_P(OnDisk, AnyBudgetGivesTheBitsOfTheRunInRam) {
  PerField<int> partly_on_disk;
  for (unsigned seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    Workload work = Workload::draw(seed);
    work.pairs = false;
    Runtime runtime(config(work, work.whole_bytes() * (seed % 6) * (seed % 6) / 64));
    Runtime in_ram(cpu_config());
    ASSERT_TRUE(Workload(work).run(runtime) == Workload(work).run(in_ram));
    const Stats stats = runtime.stats();
    ASSERT_LE(stats.peak_bytes[Tier::host], stats.budget_bytes[Tier::host]);
    for (const Field field : kFields) {
      if (stats.held_bytes[Tier::disk][field] > 0 && stats.held_bytes[Tier::host][field] > 0) {
        ++partly_on_disk[field];
      }
    }
  }
  for (const Field field : kOpenFields) EXPECT_GT(partly_on_disk[field], 0) << name(field);
}

TEST_P(OnDisk, AStepMovesAtMostThirtyTwoBytesAParameter) {
  work_.recompute = false;
  Runtime& runtime = start();
  work_.set_up(runtime);
  const auto bytes_after_a_step = [&] {
    work_.train_step(runtime);
    runtime.synchronize();
    const Stats stats = runtime.stats();
    return total(stats.moved_bytes[Route::disk_read]) + total(stats.moved_bytes[Route::disk_write]);
  };
  const std::uint64_t before = bytes_after_a_step();
  ASSERT_EQ(total(runtime.stats().held_bytes[Tier::host]), 0);
  for (int step = 0; step < 7; ++step) bytes_after_a_step();
  const std::uint64_t each = (bytes_after_a_step() - before) / 8;
  EXPECT_GT(each, 31 * kLayers * kLayerElements);
  EXPECT_LE(each, 32 * kLayers * kLayerElements);
}

TEST_P(OnDisk, AFrozenWeightIsWrittenOnceAndASliceFetchesItsPagesAlone) {
  Runtime& runtime = start();
  const Bytes values = make_values(DType::bf16, 64 * kLayerElements, 1);
  const RecordId id =
      runtime.add(std::vector<TensorSpec>{{"w", values.size() / 2, DType::bf16}})[0];
  runtime.write(id, Field::weight, 0, values);
  const std::uint64_t on_disk_bytes = total(runtime.stats().held_bytes[Tier::disk]);
  EXPECT_THROW(static_cast<void>(runtime.acquire({&id, 1})), CapacityError);

  const Slice slice{id, 60 * kLayerElements + 1, runtime.tile_bytes() / 2};
  EXPECT_TRUE(
      std::ranges::equal(runtime.acquire_slices({&slice, 1})[0],
                         std::span(values).subspan(2 * slice.first_element, 2 * slice.elements)));
  EXPECT_LE(moved(runtime, Route::disk_read, Field::weight), runtime.tile_bytes() + 2 * kPageBytes);
  EXPECT_EQ(total(runtime.stats().moved_bytes[Route::disk_write]), on_disk_bytes);
  EXPECT_EQ(runtime.stats().held_bytes[Tier::disk][Field::weight], on_disk_bytes);
}

// Each hangs, and so fails, if the transfer waits for the caller or the caller for the transfer.
TEST_P(OnDisk, TheNextWeightIsReadAheadAndAGradientIsWrittenBehind) {
  Runtime& runtime = start(GetParam() == "cpu" ? 6 * kLayerBytes : 0);
  work_.tensors.push_back({"last", 2 * kChunk, DType::bf16, DType::bf16});
  work_.set_up(runtime);
  const auto use = [&](RecordId id) { static_cast<void>(runtime.acquire({&id, 1})); };
  for (RecordId id = 0; id < kLayers; ++id) use(id);
  const std::uint64_t before = moved(runtime, Route::disk_read, Field::weight);
  const RecordId running = 13;
  use(running - 1);
  const Lease lease = runtime.acquire({&running, 1});
  while (moved(runtime, Route::disk_read, Field::weight) < before + 3 * kLayerBytes) {
    std::this_thread::yield();
  }

  gate_->hold(Direction::write);
  runtime.accumulate(kLayers, DType::bf16, make_values(DType::bf16, 2 * kChunk, 1));
  gate_->wait_until_held(1);
}

TEST_P(OnDisk, TheSpaceOfARemovedRecordIsUsedAgainAndReadsAsZeros) {
  Runtime& runtime = start();
  work_.set_up(runtime);
  work_.train_step(runtime);
  const std::uint64_t file_bytes = runtime.stats().peak_bytes[Tier::disk];
  runtime.remove(std::vector<RecordId>{20, 21});
  expect_error<UsageError>([&] { read_all(runtime, 20, Field::weight, 2); },
                           {"layer20", "released"});

  const std::vector<RecordId> added = runtime.add(std::span(work_.tensors).first(2));
  runtime.write(added[1], Field::weight, 1, Bytes(2));
  for (const RecordId id : added) {
    EXPECT_TRUE(std::ranges::equal(runtime.acquire({&id, 1})[0], Bytes(kLayerBytes)));
  }
  EXPECT_EQ(runtime.stats().peak_bytes[Tier::disk], file_bytes);
}

TEST_P(OnDisk, AFailedTransferAtAnyStageIsRaisedAndNothingHangs) {
  work_.stashes = true;
  work_.micro_batches = 2;
  for (const Direction direction : {Direction::read, Direction::write}) {
    Runtime& runtime = start();
    work_.set_up(runtime);
    gate_->fail(direction);
    expect_error<IoError>([&] { work_.train_step(runtime); }, {"disk tier"});
    EXPECT_THROW(runtime.synchronize(), IoError);
  }
}

TEST_P(OnDisk, ActivationsFillRamThenTheDiskAndAreReadAheadInReverse) {
  work_.stashes = true;
  Runtime& runtime = start();
  const auto values = [](std::uint64_t seed) { return make_values(DType::fp32, kChunk, seed); };
  const auto moved_bytes = [&](Route route) {
    return runtime.stats().moved_activation_bytes[route];
  };
  constexpr std::size_t kBytes = kChunk * sizeof(float);
  constexpr std::size_t kInRam = kActivationBytes * 3 / 4 / kBytes;
  std::vector<StashId> stashes;
  stashes.reserve(kInRam + 4);
  for (std::size_t i = 0; i < kInRam + 4; ++i) stashes.push_back(runtime.stash(values(i)).value());
  gate_->wait_until_finished(4 * kBytes);  // What is still being written is not read ahead.

  Bytes restored(kBytes);
  for (std::size_t i = stashes.size(); i-- > 0;) {
    runtime.restore(stashes[i], restored);
    EXPECT_TRUE(restored == values(i));
    runtime.drop(stashes[i]);
    if (i == stashes.size() - 1) {
      EXPECT_GT(moved_bytes(Route::disk_read), kBytes);
    }
  }
  EXPECT_EQ(moved_bytes(Route::disk_write), 4 * kBytes);
  EXPECT_EQ(moved_bytes(Route::disk_read), 4 * kBytes);
  EXPECT_THROW(runtime.restore(stashes[0], restored), UsageError);
}

INSTANTIATE_TEST_SUITE_P(All, OnDisk, ::testing::Values("cpu", "sim"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace tierflow::testing
