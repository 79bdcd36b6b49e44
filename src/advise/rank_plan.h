#pragma once

#include <optional>
#include <vector>

#include "advise/scenario.h"
#include "plan/shard_plan.h"

namespace tierflow::advise {

/// What the planner decides for the first rank, whose shards are the largest.
struct RankPlan {
  std::vector<Demand> wholes;  ///< One for each tensor of the model.
  std::optional<Sharding> sharding;
  std::size_t gather_window_bytes = 0;
  std::vector<Demand> records;
  std::vector<std::size_t> first_record;  ///< For each tensor, and then the number of records.
  Plan plan;

  /// The part of a record's field that is on disk.
  [[nodiscard]] std::uint64_t disk_bytes(std::size_t record, Field field) const;
  /// As `Stats` counts them.
  [[nodiscard]] PerTier<PerField<std::uint64_t>> held_bytes() const;
};

/// Throws `ConfigError` if the scenario leaves a budget to a GPU that this machine lacks.
Budgets budgets_of(const Scenario& scenario);

/// Plans as a run does: for the weights, and then for training. Throws `CapacityError`.
RankPlan plan_rank(const Model& model, const Scenario& scenario, Budgets budgets);

/// The most parameters that fit, to within 1%, as `model` grows or shrinks in depth and width
/// alike. 0 if none do, and at most `kMostParameters`.
std::uint64_t largest_model(const Model& model, const Scenario& scenario, const Budgets& budgets);

inline constexpr std::uint64_t kMostParameters = 10'000'000'000'000;

}  // namespace tierflow::advise
