#include <cmath>
#include <cstring>
#include <limits>

#include "base/rounding.h"
#include "nvme/temp_folder.h"
#include "runtime/workload.h"

namespace tierflow::testing {
namespace {

constexpr std::size_t kElements = 6 * kChunk + 9;
using Floats = std::vector<float>;

/// Record 0 is bf16, 1 is fp16 and 2 is fp32, with fp32 gradients, in each kind of place.
class Api : public ::testing::TestWithParam<std::string> {
 protected:
  Api() {
    runtime_.add(std::vector<TensorSpec>{
        {"b", kElements, DType::bf16}, {"h", kElements, DType::fp16}, {"f", kElements}});
    runtime_.reserve(std::vector<Reservation>{{0}, {1}, {2}});
  }

  Config config() {
    if (GetParam() == "device") return sim_config(16 * kMiB);
    if (GetParam() == "streamed") return sim_config(160 * kKiB);
    Config config = cpu_config();
    if (GetParam() == "disk") {
      config.nvme = {folder_.path()};
      config.host_memory_bytes = 800 * kKiB;
    }
    return config;
  }

  Floats floats(RecordId id, Field field) {
    Floats values(kElements);
    runtime_.read(id, field, 0, std::as_writable_bytes(std::span(values)));
    return values;
  }
  Floats masters(RecordId id) {
    Floats values(kElements);
    runtime_.read_master(id, values);
    return values;
  }
  Bytes halves(RecordId id, Field field) { return read_all(runtime_, id, field, 2 * kElements); }
  void add_gradient(RecordId id, float value) {
    const Floats values(kElements, value);
    runtime_.accumulate(id, DType::fp32, std::as_bytes(std::span(values)));
  }
  void step(RecordId id, const Hyperparameters& hyper = {}) {
    const Group group{hyper, {id}};
    runtime_.step({&group, 1});
  }

  TempFolder folder_;
  Runtime runtime_{config()};
};

TEST_P(Api, TheFirstAdamStepMovesEachWeightByTheLearningRate) {
  add_gradient(2, 3);
  step(2, {.lr = 0.5});
  for (const float weight : floats(2, Field::weight)) ASSERT_NEAR(weight, -0.5, 1e-6);
  for (const float moment : floats(2, Field::moment1)) ASSERT_NEAR(moment, 0.3, 1e-6);
  EXPECT_EQ(runtime_.step_count(2), 1);
  EXPECT_EQ(runtime_.step_count(0), 0);
}

TEST_P(Api, AScaleReachesTheNormReadsLaterSumsAndTheUpdate) {
  add_gradient(2, 4);
  runtime_.scale_gradient(2, -0.5);
  EXPECT_DOUBLE_EQ(runtime_.gradient_info(2).norm, 2 * std::sqrt(kElements));
  EXPECT_EQ(floats(2, Field::gradient), Floats(kElements, -2));
  add_gradient(2, 5);
  runtime_.scale_gradient(2, 2);
  EXPECT_EQ(runtime_.gradient_info(2).max_magnitude, 6);
  step(2, {.rule = Rule::sgd, .lr = 1});
  EXPECT_EQ(floats(2, Field::weight), Floats(kElements, -6));
  EXPECT_EQ(floats(2, Field::gradient), Floats(kElements, 6));
}

TEST_P(Api, APartialWriteKeepsTheScaledRestAndRenewsTheSummary) {
  add_gradient(2, 4);
  runtime_.scale_gradient(2, 0.25);
  const float infinity = std::numeric_limits<float>::infinity();
  runtime_.write(2, Field::gradient, 5, std::as_bytes(std::span(&infinity, 1)));
  Floats expected(kElements, 1);
  expected[5] = infinity;
  EXPECT_EQ(floats(2, Field::gradient), expected);
  EXPECT_FALSE(runtime_.gradient_info(2).finite);
  runtime_.clear(2, Field::gradient);
  EXPECT_EQ(runtime_.gradient_info(2).norm, 0);
  step(2, {.rule = Rule::sgd, .lr = 1});
  EXPECT_EQ(floats(2, Field::weight), Floats(kElements, 0));
}

TEST_P(Api, UnalignedWritesToStateChangeTheirRangeAlone) {
  Floats expected(kElements);
  for (const std::size_t first : {std::size_t{1}, 2 * kChunk - 7, kElements - 2000}) {
    const Floats part(2000, static_cast<float>(first));
    runtime_.write(2, Field::moment2, first, std::as_bytes(std::span(part)));
    std::ranges::copy(part, &expected[first]);
    EXPECT_EQ(floats(2, Field::moment2), expected);
  }
}

TEST_P(Api, AWriteResetsTheMasterOnlyWhereTheWeightChanges) {
  const Floats master(kElements, 1.0001F);
  runtime_.write_master(1, master);
  Bytes weight = halves(1, Field::weight);
  const std::uint16_t two = 0x4000;
  std::memcpy(&weight[2 * (kElements - 1)], &two, 2);
  runtime_.write(1, Field::weight, 0, weight);
  Floats expected = master;
  expected.back() = 2;
  EXPECT_EQ(floats(1, Field::remainder), expected);
  runtime_.clear(1, Field::remainder);
  EXPECT_EQ(floats(1, Field::remainder).front(), 1);
}

TEST_P(Api, OldValuesBringTheirMastersBackUntilTheNextUpdate) {
  for (const RecordId id : {0, 1}) {
    const DType type = id == 0 ? DType::bf16 : DType::fp16;
    const Floats before(kElements, 1.0001F);
    runtime_.write_master(id, before);
    const Bytes weight = halves(id, Field::weight);
    const Bytes other = make_values(type, kElements, 1);
    runtime_.write(id, Field::weight, 0, other);
    Floats swapped(kElements);
    Bytes rest(kElements * remainder_bytes(type));
    cpu_adam::reset_remainder(type, other, rest);
    cpu_adam::join_master(type, other, rest, std::as_writable_bytes(std::span(swapped)));
    std::ranges::replace(swapped, 1.0F, 1.0001F);
    EXPECT_EQ(masters(id), swapped);

    const TempFolder saved;
    runtime_.save(saved.path() / "c", std::vector<NamedRecord>{{"w", id, {kElements}}}).get();
    Floats in_file(kElements);
    Checkpoint(saved.path() / "c").read("w", std::as_writable_bytes(std::span(in_file)));
    EXPECT_EQ(in_file, swapped);

    runtime_.write(id, Field::weight, 77, std::span(weight).subspan(std::size_t{2} * 77));
    runtime_.write(id, Field::weight, 0, std::span(weight).first(std::size_t{2} * 77));
    step(id, {.lr = 0});
    EXPECT_EQ(masters(id), before);

    runtime_.write(id, Field::weight, 0, other);
    step(id, {.lr = 0});
    EXPECT_EQ(masters(id), swapped);
    runtime_.write(id, Field::weight, 0, weight);
    for (float& master : swapped) master = master == 1.0001F ? master : 1;
    EXPECT_EQ(masters(id), swapped);
  }
}

TEST_P(Api, ARangeOfMastersIsReadAndWrittenAlone) {
  for (const RecordId id : {0, 1, 2}) {
    runtime_.write_master(id, kChunk - 1, Floats(3, 1.0001F));
    Floats around(5);
    runtime_.read_master(id, kChunk - 2, around);
    EXPECT_EQ(around, (Floats{0, 1.0001F, 1.0001F, 1.0001F, 0}));
    EXPECT_THROW(runtime_.read_master(id, kElements - 4, around), UsageError);
  }
}

TEST_P(Api, StateOfAnOutsideOptimizerHasOneField) {
  const RecordId id = runtime_.add({{{.name = "s", .elements = kElements, .state_only = true}}})[0];
  const Floats values(kElements, 3);
  runtime_.write(id, Field::moment1, 0, std::as_bytes(std::span(values)));
  EXPECT_EQ(floats(id, Field::moment1), values);
  EXPECT_THROW(floats(id, Field::weight), UsageError);
  EXPECT_THROW(step(id), UsageError);
  EXPECT_THROW(add_gradient(id, 1), UsageError);
  EXPECT_THROW(static_cast<void>(runtime_.acquire({&id, 1})), UsageError);
}

TEST_P(Api, MomentsOfAnotherTypeStartAfresh) {
  add_gradient(2, 3);
  step(2);
  runtime_.set_moment_type(std::vector<RecordId>{2}, MomentType::bf16);
  EXPECT_EQ(floats(2, Field::moment1), Floats(kElements, 0));
  step(2, {.rule = Rule::lion, .beta2 = 0.5});
  EXPECT_EQ(floats(2, Field::moment1), Floats(kElements, 1.5));
  std::uint64_t held_bytes = 0;
  for (const Tier tier : kTiers) held_bytes += runtime_.stats().held_bytes[tier][Field::moment1];
  EXPECT_EQ(held_bytes, kElements * (4 + 4 + 2));
}

TEST_P(Api, ARemainderIsRestoredBeforeOrAfterItsWeightAndDroppedWithoutIt) {
  runtime_.write_master(0, Floats(kElements, 1.001F));
  const Bytes weight = halves(0, Field::weight);
  const Bytes remainder = halves(0, Field::remainder);
  const std::uint64_t checksum = runtime_.remainder_checksum(0);
  const auto write_weight = [&] { runtime_.write(0, Field::weight, 0, weight); };
  const auto restore = [&] { runtime_.restore_remainder(0, remainder, checksum); };
  const auto after = [&](const auto&... loads) {
    runtime_.write_master(0, Floats(kElements, 7));
    (loads(), ...);
    step(0, {.lr = 0});
    return halves(0, Field::remainder);
  };
  EXPECT_TRUE(after(write_weight, restore) == remainder);
  EXPECT_TRUE(after(restore, write_weight) == remainder);
  const std::size_t notes = runtime_.stats().notes.size();
  EXPECT_TRUE(after(restore) == Bytes(remainder.size()));
  EXPECT_EQ(runtime_.stats().notes.size(), notes + 1);
}

TEST_P(Api, MisuseIsRefusedAndChangesNothing) {
  const RecordId id = 2;
  Bytes bytes(8);
  {
    const Lease lease = runtime_.acquire({&id, 1});
    expect_error<UsageError>([&] { step(id); }, {"f is in use"});
    EXPECT_THROW(runtime_.write(id, Field::weight, 0, bytes), UsageError);
    EXPECT_THROW(runtime_.add(std::vector<TensorSpec>{{"new", 1}}), UsageError);
  }
  const Group twice{{}, {id, id}};
  EXPECT_THROW(runtime_.step({&twice, 1}), UsageError);
  EXPECT_THROW(step(3), UsageError);
  EXPECT_THROW(runtime_.read(id, Field::weight, kElements - 1, bytes), UsageError);
  EXPECT_THROW(runtime_.read(id, Field::remainder, 0, bytes), UsageError);
  EXPECT_THROW(runtime_.accumulate(id, DType::fp32, bytes), UsageError);
  EXPECT_THROW(runtime_.clear(id, Field::weight), UsageError);
  EXPECT_EQ(runtime_.step_count(id), 0);
  step(id);
  EXPECT_EQ(runtime_.step_count(id), 1);
}

INSTANTIATE_TEST_SUITE_P(All, Api, ::testing::Values("ram", "disk", "streamed", "device"),
                         [](const auto& info) { return info.param; });

TEST(Lease, OutlivesItsRuntime) {
  auto runtime = std::make_unique<Runtime>(sim_config(kMiB));
  const Lease lease = runtime->acquire(runtime->add(std::vector<TensorSpec>{{"w", 4}}));
  runtime.reset();
  EXPECT_TRUE(std::ranges::equal(lease[0], Bytes(16)));
}

TEST(Settings, TheUpdateLeavesACoreToLaunchKernels) {
  EXPECT_EQ(default_threads(16, "sim"), 15);
  EXPECT_EQ(default_threads(2, "sim"), 2);
  EXPECT_EQ(default_threads(16, "cpu"), 16);
}

}  // namespace
}  // namespace tierflow::testing
