#include "plan/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "base/rounding.h"
#include "tierflow/config.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

Demand trained_bf16(std::size_t elements) { return {"w", elements, {{2, 2, 2, 4, 4}}}; }

Budgets host_only(std::uint64_t bytes, bool has_disk) {
  return {.host_bytes = bytes,
          .has_disk = has_disk,
          .chunk_elements = default_chunk_elements(bytes),
          .chunk_follows_budget = true};
}

Budgets with_device(std::uint64_t bytes) {
  Budgets budgets = host_only(1024 * kGiB, false);
  budgets.discrete = true;
  budgets.device_bytes = bytes;
  budgets.device_granule_bytes = 2 * kMiB;
  return budgets;
}

std::size_t count(const Plan& plan, Residence residence) {
  return std::ranges::count(plan.placements, residence, &Placement::residence);
}

/// The last size in quotes of the refusal's message.
std::uint64_t suggested_bytes(std::span<const Demand> demands, const Budgets& budgets) {
  try {
    make_plan(demands, budgets);
  } catch (const CapacityError& error) {
    const std::string text = error.what();
    const std::size_t end = text.rfind('"');
    const std::size_t begin = text.rfind('"', end - 1) + 1;
    return parse_size(text.substr(begin, end - begin));
  }
  return 0;
}

TEST(Plan, UsesTheDiskOnlyForWhatRamCannotHoldAndLastLayersFirst) {
  const std::vector demands(10, trained_bf16(10 * kMiB));
  EXPECT_EQ(make_plan(demands, host_only(2 * kGiB, true)).bytes[Tier::disk], 0);

  const Plan plan = make_plan(demands, host_only(kGiB, true));
  EXPECT_EQ(plan.placements.front().memory_elements[Field::moment1], 10 * kMiB);
  EXPECT_EQ(plan.placements.back().memory_elements[Field::moment1], 0);
  EXPECT_EQ(plan.placements.back().memory_elements[Field::gradient], 10 * kMiB);
  EXPECT_GT(plan.bytes[Tier::host], kGiB - 16 * kMiB);
}

TEST(Plan, RamGoesToTrainedWeightsThenFrozenOnesThenGradients) {
  std::vector demands(20, trained_bf16(50 * kMiB));
  std::fill_n(demands.begin(), 10, Demand{"frozen", 50 * kMiB, {{2}}});
  const auto in_ram = [&](std::uint64_t mebibytes, std::size_t record, Field field) {
    return make_plan(demands, host_only(mebibytes * kMiB, true))
        .placements[record]
        .memory_elements[field];
  };
  EXPECT_EQ(in_ram(1024, 10, Field::weight), 50 * kMiB);
  EXPECT_EQ(in_ram(1024, 0, Field::weight), 0);
  EXPECT_EQ(in_ram(1800, 0, Field::weight), 50 * kMiB);
  EXPECT_EQ(in_ram(1800, 10, Field::gradient), 0);
  EXPECT_EQ(in_ram(2600, 10, Field::gradient), 50 * kMiB);
  EXPECT_EQ(in_ram(2600, 10, Field::moment1), 0);
}

TEST(Plan, AdaptersGetRamBeforeTheirBaseAndAFileSparesTheSwapSpace) {
  std::vector demands(40, Demand{.name = "base", .elements = 50 * kMiB, .element_bytes = {{1}}});
  demands.resize(50, trained_bf16(kMiB));
  for (const bool in_file : {false, true}) {
    for (Demand& demand : demands) demand.in_file = in_file;
    const Plan plan = make_plan(demands, host_only(512 * kMiB, true));
    EXPECT_EQ(plan.placements.back().memory_elements[Field::moment2], kMiB);
    EXPECT_EQ(plan.placements.front().memory_elements[Field::weight], 50 * kMiB);
    EXPECT_GT(plan.window_bytes, 50 * kMiB);
    EXPECT_EQ(plan.bytes[Tier::disk] == 0, in_file);
  }
}

/// Bytes over the link and to and from the disk, in a step without accumulation.
std::pair<std::uint64_t, std::uint64_t> traffic(std::span<const Demand> demands, const Plan& plan) {
  std::uint64_t link = 0;
  std::uint64_t disk = 0;
  for (std::size_t i = 0; i < demands.size(); ++i) {
    const Demand& demand = demands[i];
    const Placement& placement = plan.placements[i];
    if (placement.residence == Residence::device) continue;
    const std::size_t updates = demand.trained() ? 1 : 0;
    const std::size_t fetches = placement.residence == Residence::host ? 2 : updates;
    link += fetches * demand.bytes(Field::weight) + demand.bytes(Field::gradient);
    for (const Field field : kFields) {
      disk += (demand.elements - placement.memory_elements[field]) * demand.element_bytes[field] *
              (field == Field::weight ? fetches + 2 * updates : 2);
    }
  }
  return {link, disk};
}

/// What a runtime allocates for the plan.
PerTier<std::uint64_t> allocated(std::span<const Demand> demands, const Budgets& budgets,
                                 const Plan& plan) {
  const auto on_device = [&](std::uint64_t size) {
    return device_cost(size, budgets.device_granule_bytes);
  };
  PerTier<std::uint64_t> bytes;
  bytes[Tier::host] = kScratchBuffers * budgets.chunk_elements * 4 + budgets.activation_bytes +
                      plan.staging_pool.bytes() + plan.read_pool.bytes() + plan.write_pool.bytes() +
                      (budgets.discrete ? 0 : plan.window_bytes);
  bytes[Tier::device] = on_device(plan.window_bytes) + on_device(plan.gradient_pool.bytes()) +
                        on_device(activation_device_pool(budgets).bytes());
  for (std::size_t i = 0; i < demands.size(); ++i) {
    const Placement& placement = plan.placements[i];
    bytes[Tier::device] += demands[i].trained() ? kSummaryBytes : 0;
    if (has_mirror(placement.residence)) {
      bytes[Tier::device] += on_device(demands[i].bytes(Field::weight));
    }
    for (const Field field : kFields) {
      const std::size_t size = placement.memory_elements[field] * demands[i].element_bytes[field];
      const bool is_up = lives_on_device(placement.residence, field);
      bytes[is_up ? Tier::device : Tier::host] +=
          is_up ? on_device(size) : round_up(size, kPageBytes);
    }
  }
  if (!budgets.discrete) bytes[Tier::device] = 0;
  return bytes;
}

TEST(Plan, MoreMemoryNeverGivesMoreTrafficAndNoBudgetIsPassed) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const unsigned bits = 14 + seed % 15;
    std::vector<Demand> demands(1 + random() % 12);
    for (Demand& demand : demands) {
      demand = trained_bf16(random() >> (64 - bits + (random() % 3 == 0 ? 8 : 0)));
      if (random() % 4 < (seed % 5 < 2 ? 3U : 1U)) demand.element_bytes = {{2}};
    }
    const Tier varied = seed % 3 == 0 ? Tier::device : Tier::host;
    std::uint64_t least = UINT64_MAX;
    for (std::uint64_t bytes = 256 * kKiB; bytes < 256ULL << bits;
         bytes += 1 + random() % (bytes / 8)) {
      Budgets budgets = varied == Tier::device ? with_device(bytes) : host_only(bytes, true);
      if (seed % 3 == 1) {
        budgets.discrete = true;
        budgets.device_bytes = 256 * kKiB + (2ULL << bits);
      }
      budgets.activation_bytes = seed % 4 == 0 ? 64 * kKiB : 0;
      budgets.accumulates = seed % 2 == 1;
      if (least == UINT64_MAX && suggested_bytes(demands, budgets) != 0) continue;
      const Plan plan = make_plan(demands, budgets);
      const auto [link, disk] = traffic(demands, plan);
      ASSERT_LE(varied == Tier::device ? link : disk, least) << bytes;
      least = varied == Tier::device ? link : disk;
      const PerTier<std::uint64_t> held = allocated(demands, budgets, plan);
      ASSERT_LE(held[Tier::host], budgets.host_bytes);
      ASSERT_LE(held[Tier::device], budgets.device_bytes);
    }
    EXPECT_EQ(least, 0);
  }
}

TEST(Plan, SpareDeviceMemoryKeepsWeightsAndThenWholeRecords) {
  const std::vector demands(100, trained_bf16(16 * kMiB));
  const Plan streaming = make_plan(demands, with_device(kGiB));
  EXPECT_GT(streaming.window_bytes, 0);
  EXPECT_GT(count(streaming, Residence::host), 0);
  EXPECT_EQ(count(streaming, Residence::device), 0);

  const Plan resident = make_plan(demands, with_device(8 * kGiB));
  EXPECT_EQ(resident.window_bytes, 0);
  EXPECT_EQ(count(resident, Residence::host), 0);
  EXPECT_EQ(resident.placements.front().residence, Residence::device);
  EXPECT_EQ(resident.placements.back().residence, Residence::mirrored);

  const std::uint64_t whole_bytes = 100 * (kMiB * 16 * 14 + kSummaryBytes);
  const Plan fitting = make_plan(demands, with_device(whole_bytes));
  EXPECT_EQ(count(fitting, Residence::device), 100);
  EXPECT_EQ(fitting.gradient_pool.bytes(), 0);
  EXPECT_EQ(count(make_plan(demands, with_device(whole_bytes - 1)), Residence::device), 99);
}

TEST(Plan, WithMicroBatchesGradientsComeBeforeState) {
  const std::vector demands(100, trained_bf16(16 * kMiB));
  Budgets budgets = with_device(8 * kGiB);
  budgets.accumulates = true;
  const Plan plan = make_plan(demands, budgets);
  EXPECT_EQ(count(plan, Residence::device) + count(plan, Residence::summed), 100);
  EXPECT_EQ(plan.placements.front().residence, Residence::device);
  EXPECT_EQ(plan.placements.back().residence, Residence::summed);
}

TEST(Plan, APartOfAnActivationFillsItsSlot) {
  Budgets budgets = with_device(40 * kGiB);
  budgets.activation_bytes = 16 * kGiB;
  const Pool pool = activation_device_pool(budgets);
  EXPECT_EQ(pool.slot_bytes, activation_part_bytes(budgets));
  EXPECT_EQ(pool.bytes(), 512 * kMiB);
}

TEST(Plan, StaysWithinAnyBudgetOrNamesOneThatWillDo) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const auto log_uniform = [&](unsigned bits) { return random() >> (63 - random() % bits); };
    std::vector<Demand> demands(1 + random() % 20);
    for (Demand& demand : demands) demand = trained_bf16(log_uniform(26));

    Budgets host = host_only(log_uniform(32), random() % 2 == 0);
    if (const std::uint64_t bytes = suggested_bytes(demands, host)) host = host_only(bytes, true);
    EXPECT_LE(make_plan(demands, host).bytes[Tier::host], host.host_bytes);

    Budgets device = with_device(log_uniform(32));
    if (const std::uint64_t bytes = suggested_bytes(demands, device)) device = with_device(bytes);
    if (seed % 2 == 0) device.device_granule_bytes = 256;
    EXPECT_LE(make_plan(demands, device).bytes[Tier::device], device.device_bytes);
  }
}

}  // namespace
}  // namespace tierflow
