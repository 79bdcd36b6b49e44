#pragma once

#include <cstdint>
#include <vector>

#include "advise/rank_plan.h"

namespace tierflow::advise {

/// As `Stats::moved_bytes` counts them.
using Moved = PerRoute<PerField<std::uint64_t>>;

void add(Moved& total, const Moved& more, std::uint64_t times = 1);

/// What one rank moves in a step after the first, by pass. The first batch differs, since it
/// follows an update and finds no gradient, and so does the last in stage 1, which sends them.
/// Batches that take turns move what one does, so a pass is that of a whole group.
struct Traffic {
  std::size_t together = 1;
  PerRoute<std::uint64_t> activation_bytes;  ///< Of each batch.
  Moved carry_out;                           ///< What a long sum adds to a backward pass.
  Moved carry_in;
  Moved update;
  Moved first_forward;
  Moved later_forward;
  Moved only_backward;  ///< In a step of one batch.
  Moved first_backward;
  Moved middle_backward;
  Moved last_backward;

  struct Repeat {
    Moved moved;
    std::uint64_t times;
  };
  [[nodiscard]] std::uint64_t groups(std::uint64_t batches) const;
  [[nodiscard]] std::vector<Repeat> backward_passes(std::uint64_t batches) const;
  [[nodiscard]] Moved step(std::uint64_t batches) const;
};

/// Follows the model's uses through the windows. A pure function.
Traffic count_traffic(const Model& model, const Scenario& scenario, const RankPlan& rank);

}  // namespace tierflow::advise
