#include "plan/device_budget.h"

#include <algorithm>
#include <utility>

#include "base/rounding.h"

namespace tierflow {
namespace {

using Moment = DeviceUse::Moment;

/// A model that only runs forward may be a part of another's step, and a few passes show that too.
constexpr int kInferencePassesToLearn = 16;

std::uint64_t margin_of(std::uint64_t shared_bytes) { return shared_bytes / 10; }
std::uint64_t first_budget_of(std::uint64_t shared_bytes) { return shared_bytes / 4; }

}  // namespace

std::uint64_t grown_device_bytes(std::uint64_t shared_bytes, std::uint64_t activation_bytes) {
  return spare(shared_bytes, margin_of(shared_bytes) + activation_bytes + activation_bytes / 8);
}

std::optional<std::uint64_t> DeviceBudget::review(const DeviceUse& use, const Card& card) {
  const std::uint64_t shared_bytes = card.own_bytes + card.free_bytes + use.held_bytes;
  const bool begins = use.moment == Moment::training || use.moment == Moment::inference;
  const bool was_refused = last_ && use.refusals > last_->refusals;
  // Then what the allocator holds is left over from something else, and says nothing of a pass.
  const bool is_stale =
      (std::exchange(is_new_, false) && use.moment != Moment::step) || (begins && awaits_pass_);
  if (was_refused) {
    ran_out(shared_bytes - card.own_bytes);
  } else if (is_stale) {
    seen_bytes_ = 0;
  } else {
    observe(use);
  }
  last_ = use;
  if (begins) begin_pass(use, shared_bytes);
  if (was_refused) return 0;
  if (use.moment == Moment::step) stepped();

  std::uint64_t needed_bytes = std::max({peak_bytes_, seen_bytes_, expected_bytes_});
  const bool is_tight = card.own_bytes + needed_bytes + margin_of(shared_bytes) / 2 > shared_bytes;
  if (is_tight && card.own_bytes > least_own_bytes_) {
    // Nothing says how much further this pass will go.
    if (use.moment == Moment::within && needed_bytes == seen_bytes_) needed_bytes *= 2;
    return grown_device_bytes(shared_bytes, needed_bytes);
  }
  const std::uint64_t grown_bytes = grown_device_bytes(shared_bytes, needed_bytes);
  const std::uint64_t step_bytes = shared_bytes / 32;
  if (std::exchange(may_grow_, false) && grown_bytes > tried_bytes_ + step_bytes) {
    return std::max(grown_bytes, card.own_bytes);
  }
  if (!is_stale) return std::nullopt;
  const std::uint64_t first_bytes = first_budget_of(shared_bytes);
  return !has_learned_ && first_bytes > card.budget_bytes + step_bytes ? first_bytes
                                                                       : card.budget_bytes;
}

std::uint64_t DeviceBudget::for_more(const Card& card) const {
  if (!has_learned_) return first_budget_of(card.own_bytes + card.free_bytes);
  return card.budget_bytes;
}

bool DeviceBudget::unsure() const {
  return !has_learned_ || open_.training > largest_.training ||
         open_.inference > largest_.inference || (open_.training == 0 && open_.inference == 0);
}

void DeviceBudget::changed(std::uint64_t wanted_bytes, const Card& card) {
  if (has_learned_) tried_bytes_ = wanted_bytes;
  least_own_bytes_ = card.own_bytes > wanted_bytes ? card.own_bytes : 0;
}

void DeviceBudget::stepped() {
  has_learned_ = true;
  end_passes();
}

void DeviceBudget::observe(const DeviceUse& use) {
  // The cache shows the peak with its gaps, but may have gone on growing while there was room.
  seen_bytes_ = std::max(seen_bytes_, std::min(use.held_bytes, use.peak_bytes / 4 * 5));
  if (last_ && use.peak_bytes != last_->peak_bytes) {
    seen_bytes_ = std::max(seen_bytes_, use.peak_bytes);
  }
}

void DeviceBudget::ran_out(std::uint64_t left_bytes) {
  // If the runtime had not grown, the batch was too large for the card, and a smaller will follow.
  peak_bytes_ = has_learned_ ? std::max(peak_bytes_, left_bytes) : 0;
  if (!has_learned_) largest_ = {};
  has_learned_ = may_grow_ = false;
  seen_bytes_ = expected_bytes_ = tried_bytes_ = 0;
  inference_passes_ = 0;
  open_ = {};
}

void DeviceBudget::begin_pass(const DeviceUse& use, std::uint64_t shared_bytes) {
  awaits_pass_ = false;
  // A training pass keeps its activations while others run, so only a step ends it.
  if (open_.training == 0 && open_.inference > 0) {
    if (!has_learned_) has_learned_ = ++inference_passes_ >= kInferencePassesToLearn;
    end_passes();
  }
  const bool trains = use.moment == Moment::training;
  const std::uint64_t size = std::max<std::uint64_t>(use.batch_size, 1);
  std::uint64_t& open = trains ? open_.training : open_.inference;
  open = std::max(open, size);

  const std::uint64_t known =
      trains || largest_.inference == 0 ? largest_.training : largest_.inference;
  if (known == 0 && trains && has_learned_) {
    expected_bytes_ = shared_bytes / 5 * 3;  // Which leaves about the first budget.
  } else if (known > 0 && size > known) {
    const double bytes =
        static_cast<double>(peak_bytes_) * static_cast<double>(size) / static_cast<double>(known);
    expected_bytes_ =
        std::max(expected_bytes_,
                 static_cast<std::uint64_t>(std::min(bytes, static_cast<double>(shared_bytes))));
  }
}

void DeviceBudget::end_passes() {
  peak_bytes_ = std::max(peak_bytes_, seen_bytes_);
  largest_ = {std::max(largest_.training, open_.training),
              std::max(largest_.inference, open_.inference)};
  seen_bytes_ = expected_bytes_ = 0;
  open_ = {};
  may_grow_ = has_learned_;
}

}  // namespace tierflow
