#include "store/use_order.h"

#include <algorithm>
#include <utility>

namespace tierflow {

void UseOrder::begin_turn(std::size_t index, bool more_follow) {
  is_later_turn_ = index > 0;
  is_in_round_ = is_later_turn_ || more_follow;
  if (!is_later_turn_) round_.clear();
}

void UseOrder::used(PieceId piece) {
  if (is_in_round_) {
    if (std::ranges::find(round_, piece) == round_.end()) {
      round_.push_back(piece);
    } else if (is_later_turn_) {
      return;
    }
  }
  if (history_.size() >= kMostEntries) forget_first(kMostEntries / 2);
  const PieceId previous = history_.empty() ? kStep : history_.back();
  history_.push_back(piece);

  const auto [pair, is_new] =
      after_pair_.try_emplace(std::uint64_t{previous} << 32 | piece, history_.size());
  if (cursor_ && history_[*cursor_] == piece) {
    ++*cursor_;
  } else {
    cursor_ = is_new ? std::nullopt : std::optional(pair->second);
  }
  pair->second = history_.size();
}

void UseOrder::stepped() {
  // Several optimizers may step in a row.
  if (history_.empty() || history_.back() == kStep) return;
  history_.push_back(kStep);
  const std::size_t step_entries = history_.size() - after_step_;
  cursor_ = std::exchange(after_step_, history_.size());
  if (history_.size() > 2 * kRememberedSteps * step_entries) {
    forget_first(history_.size() - kRememberedSteps * step_entries);
  }
}

void UseOrder::forget_first(std::size_t entries) {
  history_.erase(history_.begin(), history_.begin() + static_cast<std::ptrdiff_t>(entries));
  std::erase_if(after_pair_, [&](const auto& pair) { return pair.second < entries; });
  for (auto& [pair, index] : after_pair_) index -= entries;
  cursor_ = cursor_ >= entries ? std::optional(*cursor_ - entries) : std::nullopt;
  after_step_ -= std::min(after_step_, entries);
}

std::span<const PieceId> UseOrder::coming(std::size_t most) const {
  if (!cursor_) return {};
  std::span<const PieceId> rest = std::span(history_).subspan(*cursor_);
  rest = rest.first(std::min(most, rest.size()));
  return {rest.begin(), std::ranges::find(rest, kStep)};
}

std::span<const PieceId> UseOrder::next_step() const {
  if (after_step_ == history_.size()) return coming(kMostEntries);
  return std::span(history_).subspan(after_step_);
}

}  // namespace tierflow
