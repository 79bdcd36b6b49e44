// Makes room for accumulation: for long sums, and for micro-batches that take turns.

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "runtime/core.h"

namespace tierflow {

void Core::prepare_long_sums() {
  if (budgets.long_sums || sums_are_refused_ || any_leased()) return;
  budgets.long_sums = true;
  plan_for_sums();
}

TurnPlan Core::plan_turns(Turns turns) {
  // A step may ask several times, and its last group may be a smaller one.
  if (std::exchange(step_of_turns_, steps_) != steps_) most_turns_ = 1;
  if (any_leased()) return {};
  if (!sums_are_refused_ && budgets.turns.add(turns)) {
    budgets.long_sums |= turns.micro_batches > kPlainTerms;
    plan_for_sums();
  }
  // Turns move a gradient once, so it gains nothing from living on the device.
  if (plan_.turns.together > 1) accumulates_ = false;
  return {std::min(plan_.turns.together, turns.micro_batches), plan_.activation_bytes > 0,
          plan_.turns.holds_blocks};
}

void Core::plan_for_sums() {
  const std::vector<Demand> demands = store.demands();
  try {
    const Plan plan = plan_for(demands, budgets);
    const bool is_plain = std::max(plan.turns.together, plan_.turns.together) == 1;
    if (!is_plain || plan.carries != plan_.carries) change_plan(demands, plan);
  } catch (const CapacityError& refusal) {
    context->ledger.note_once(concat("no room could be made for accumulation: ", refusal.what()));
  }
}

bool Core::give_up_room_for_sums(const Plan& plan) {
  if (plan.turns.together > 1) {
    budgets.turns = {};
  } else if (plan.carries) {
    budgets.long_sums = false;
  } else {
    return false;
  }
  sums_are_refused_ = true;
  context->ledger.note_once("the device or the disk is too full to make room for accumulation");
  return true;
}

void Core::begin_turn(std::size_t index, bool more_follow) {
  if (index == 0) gradients.send_held();
  gradients.hold(more_follow);
  activations.begin_turn(index);
  most_turns_ = std::max(most_turns_, index + 1);
  if (context->tracer) context->tracer->turn(index);
  const Monitor::Lock lock = context->monitor.lock();
  cache.begin_turn(lock, index, more_follow);
}

}  // namespace tierflow
