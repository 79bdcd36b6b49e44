#include "advise/timing.h"

#include <algorithm>
#include <numeric>

namespace tierflow::advise {
namespace {

/// What AdamW reads and writes for one bf16 parameter, as a profile measures it.
constexpr double kMeasuredAdamBytes = 26;

double total_of(const PerField<std::uint64_t>& bytes) {
  return static_cast<double>(
      std::accumulate(bytes.values.begin(), bytes.values.end(), std::uint64_t{0}));
}

}  // namespace

Resource StepTime::bottleneck() const {
  return *std::ranges::max_element(kResources, {},
                                   [&](Resource resource) { return limiting_seconds[resource]; });
}

StepClock::StepClock(const Model& model, const Scenario& scenario, const RankPlan& rank,
                     const Traffic& traffic, const Rates& rates)
    : traffic_(traffic),
      discrete_(scenario.discrete()),
      step_blocks_(rank.sharding && scenario.stage < 3) {
  for (const Rate rate : kRates) {
    rates_[rate] = rates[rate].value / (rates[rate].is_of_host ? scenario.ranks_per_host : 1);
  }
  const double flop_seconds = 1 / (rates_[Rate::matmul] * rates_[Rate::efficiency]);
  const double byte_seconds = 1 / rates_[Rate::memory];

  const auto add_op = [&](double token_flops, double weight_bytes, bool in_layer, bool trained) {
    const double again = scenario.recompute && in_layer ? 1 : 0;
    forward_token_seconds_ += token_flops * flop_seconds;
    backward_token_seconds_ += ((trained ? 2 : 1) + again) * token_flops * flop_seconds;
    forward_fixed_seconds_ += weight_bytes * byte_seconds;
    backward_fixed_seconds_ += (1 + again) * weight_bytes * byte_seconds;
  };
  // Two products, in each of which a token meets half of its sequence on average.
  add_op(2 * model.attention_width * static_cast<double>(scenario.sequence_tokens), 0, true, true);
  for (const WeightUse& use : model.uses) {
    if (use.share == 0) continue;
    const Demand& whole = rank.wholes[use.tensor];
    const double token_flops = 2 * use.share * static_cast<double>(whole.elements);
    add_op(token_flops, static_cast<double>(whole.bytes(Field::weight)), use.layer >= 0,
           whole.trained());
    last_op_token_seconds_ = token_flops * flop_seconds;
  }
  // A gradient is written, read again, and accumulated.
  for (const Demand& whole : rank.wholes) {
    if (!whole.trained()) continue;
    backward_fixed_seconds_ +=
        static_cast<double>(2 * whole.bytes(Field::weight) + whole.bytes(Field::gradient)) *
        byte_seconds;
  }

  for (std::size_t i = 0; i < rank.records.size(); ++i) {
    const Demand& record = rank.records[i];
    if (!record.owned || !record.trained()) continue;
    double bytes = 0;
    for (const Field field : kFields) {
      if (field == Field::carry) continue;
      bytes += static_cast<double>(record.bytes(field)) * (field == Field::gradient ? 1 : 2);
    }
    if (rank.plan.placements[i].residence == Residence::device) {
      device_update_seconds_ += bytes * byte_seconds;
    } else {
      // Wider fields take longer. Narrower ones have to be converted, and are no quicker.
      host_update_seconds_ +=
          std::max(static_cast<double>(record.elements), bytes / kMeasuredAdamBytes) /
          rates_[Rate::adam];
    }
  }
}

StepTime StepClock::time(std::uint64_t batch_tokens, std::uint64_t batches) const {
  const auto tokens = static_cast<double>(batch_tokens);
  const std::uint64_t groups = traffic_.groups(batches);
  const double together = static_cast<double>(batches) / static_cast<double>(groups);
  const double forward = together * (forward_fixed_seconds_ + tokens * forward_token_seconds_);
  const double backward = together * (backward_fixed_seconds_ + tokens * backward_token_seconds_);
  // Activations leave in forward and return in backward. Only the sum over the fields counts here.
  const auto with_activations = [&](Moved moved, std::array<Route, 2> routes) {
    for (const Route route : routes) {
      moved[route][Field::weight] += traffic_.activation_bytes[route] * batches / groups;
    }
    return moved;
  };
  constexpr std::array kOut{Route::download, Route::disk_write};
  constexpr std::array kBack{Route::upload, Route::disk_read};

  StepTime step;
  Moved first = with_activations(traffic_.first_forward, kOut);
  if (step_blocks_) {
    add_pass(step, traffic_.update, device_update_seconds_, host_update_seconds_, 1);
    add_pass(step, first, forward, 0, 1);
  } else {
    add(first, traffic_.update);
    // The last weight is updated last, so its op has nothing to run beside.
    const double last_op = together * tokens * last_op_token_seconds_;
    add_pass(step, first, device_update_seconds_ + forward - last_op, host_update_seconds_, 1);
    add_pass(step, {}, last_op, 0, 1);
  }
  add_pass(step, with_activations(traffic_.later_forward, kOut), forward, 0, groups - 1);
  for (const Traffic::Repeat& pass : traffic_.backward_passes(batches)) {
    add_pass(step, with_activations(pass.moved, kBack), backward, 0, pass.times);
  }
  return step;
}

void StepClock::add_pass(StepTime& step, const Moved& moved, double compute_seconds,
                         double adam_seconds, std::uint64_t times) const {
  const double read = total_of(moved[Route::disk_read]);
  const double written = total_of(moved[Route::disk_write]);
  const double paired = std::min(read, written);
  PerResource<double> busy;
  busy[Resource::compute] = compute_seconds;
  busy[Resource::adam] = adam_seconds;
  busy[Resource::upload] = total_of(moved[Route::upload]) / rates_[Rate::upload];
  busy[Resource::download] = total_of(moved[Route::download]) / rates_[Rate::download];
  busy[Resource::disk] = 2 * paired / rates_[Rate::disk_mixed] +
                         (read - paired) / rates_[Rate::disk_read] +
                         (written - paired) / rates_[Rate::disk_write];
  busy[Resource::send] = total_of(moved[Route::send]) / rates_[Rate::send];

  const Resource busiest =
      *std::ranges::max_element(kResources, {}, [&](Resource one) { return busy[one]; });
  const bool cores_limit = !discrete_ && compute_seconds + adam_seconds >= busy[busiest];
  for (const Resource resource : kResources) {
    const double seconds = static_cast<double>(times) * busy[resource];
    step.busy_seconds[resource] += seconds;
    if (cores_limit ? resource <= Resource::adam : resource == busiest) {
      step.limiting_seconds[resource] += seconds;
      step.seconds += seconds;
    }
  }
}

}  // namespace tierflow::advise
