#pragma once

// Where a write changes a 16-bit weight, the master has to become the new value. But the old values
// often come back before the next update, as when an average is swapped in for evaluation, and then
// the old masters should too. So a write leaves the remainder alone and only marks the elements
// that it changes, one bit each. Whoever reads the remainder resets the marked elements in that
// copy, and the next update does so for good.
//
// Each block of elements also has a drift: the sum of a hash of each element's new bits and index,
// less that of its old ones. It returns to zero when the block's old values do, and then the
// block's marks no longer count. Blocks are those of a summary, so no placement or sharding cuts
// one.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "store/block.h"

namespace tierflow {

struct Record;

/// The changes to a weight since its remainder was written. Belongs to the current caller, but a
/// save's thread may call the const methods. Calls block.
class Edits {
 public:
  /// The marks go to RAM if they fit in `host_budget_bytes` or there is no disk. Throws
  /// `CapacityError`.
  Edits(Context& context, const Record& record, std::uint64_t host_budget_bytes);
  Edits(const Edits&) = delete;
  Edits& operator=(const Edits&) = delete;
  ~Edits();

  /// Both are the weight from the element `first` on.
  void note(std::size_t first, std::span<const std::byte> before, std::span<const std::byte> after);
  /// Whether no block that the range touches differs from what the remainder was written for.
  [[nodiscard]] bool undone(std::size_t first, std::size_t count) const;
  /// Makes a copy of the remainder complete the present weight. Both start at the element `first`.
  void reset_marked(std::size_t first, std::span<const std::byte> weight,
                    std::span<std::byte> remainder) const;

 private:
  class Marks;

  Context& context_;
  const Record& record_;
  std::vector<std::uint64_t> drifts_;
  Block memory_;  ///< Empty if the marks are on disk.
  std::uint64_t disk_offset_bytes_ = 0;
};

}  // namespace tierflow
