#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "store/piece_id.h"

namespace tierflow {

/// Guesses the coming uses of weights by following the history from an earlier, matching point.
/// Not thread-safe.
class UseOrder {
 public:
  void used(PieceId piece);
  /// Marks an optimizer step. What followed the previous one is expected again.
  void stepped();
  /// As `Runtime::begin_turn`. The history of a round is that of one micro-batch, so it serves for
  /// any number of them.
  void begin_turn(std::size_t index, bool more_follow);

  /// Those used so far in a round of several turns.
  [[nodiscard]] std::span<const PieceId> round() const { return round_; }
  [[nodiscard]] bool is_in_round() const { return is_in_round_; }

  /// Ends before the next expected step, which would make a prefetch stale. Valid until a change.
  [[nodiscard]] std::span<const PieceId> coming(std::size_t most) const;
  /// The uses that are expected after the end of this step, or of the one that has just ended.
  [[nodiscard]] std::span<const PieceId> next_step() const;

 private:
  static constexpr PieceId kStep = UINT32_MAX;
  static constexpr std::size_t kMostEntries = std::size_t{1} << 20;
  static constexpr std::size_t kRememberedSteps = 8;

  void forget_first(std::size_t entries);

  std::vector<PieceId> history_;
  /// For two consecutive uses, the index after their last occurrence.
  std::unordered_map<std::uint64_t, std::size_t> after_pair_;
  std::optional<std::size_t> cursor_;  ///< The index of the use that is expected next.
  std::size_t after_step_ = 0;
  std::vector<PieceId> round_;
  bool is_in_round_ = false;
  bool is_later_turn_ = false;
};

}  // namespace tierflow
