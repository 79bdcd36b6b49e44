#pragma once

// Without a given budget, the runtime shares the card with the caller's activations, whose size it
// cannot know beforehand. So it starts with a quarter, and watches what the caller's allocator
// holds. After the first step it grows into all that this peak leaves, less a margin for longer
// batches and for other programs.
//
// An allocator that has run out cannot be made to try again, so memory must go back before that. A
// batch that is larger than all before it is expected to take more in proportion, and gets the room
// before its forward pass starts. The allocator is then watched during the pass, in case that was
// too little. Memory goes back only once half of the margin is used up, so that batches of
// changing length do not move records to and fro.

#include <cstdint>
#include <optional>

#include "tierflow/types.h"

namespace tierflow {

/// The budget for a run whose activations take `activation_bytes`, of the `shared_bytes` that other
/// programs leave.
std::uint64_t grown_device_bytes(std::uint64_t shared_bytes, std::uint64_t activation_bytes = 0);

/// Chooses a device budget from the caller's reports. It touches no device.
class DeviceBudget {
 public:
  struct Card {
    std::uint64_t budget_bytes = 0;
    std::uint64_t own_bytes = 0;
    std::uint64_t free_bytes = 0;
  };

  /// The budget to change to, after the caller has emptied its cache. It may be too small to work.
  [[nodiscard]] std::optional<std::uint64_t> review(const DeviceUse& use, const Card& card);
  /// The budget for a plan with new tensors or fields.
  [[nodiscard]] std::uint64_t for_more(const Card& card) const;
  /// Whether the pass under way may take more than any before it.
  [[nodiscard]] bool unsure() const;

  void tensors_added() { is_new_ = awaits_pass_ = true; }
  /// A plan in which no home could move up.
  void planned() { tried_bytes_ = least_own_bytes_ = 0; }
  /// What became of a budget from `review`.
  void changed(std::uint64_t wanted_bytes, const Card& card);
  void stepped();

 private:
  /// The size of a batch, for each kind of pass.
  struct Sizes {
    std::uint64_t training = 0;
    std::uint64_t inference = 0;
  };

  void observe(const DeviceUse& use);
  void ran_out(std::uint64_t left_bytes);
  void begin_pass(const DeviceUse& use, std::uint64_t shared_bytes);
  void end_passes();

  // From the passes that have ended.
  std::uint64_t peak_bytes_ = 0;
  Sizes largest_;
  int inference_passes_ = 0;
  bool has_learned_ = false;

  // From those under way.
  std::uint64_t seen_bytes_ = 0;
  std::uint64_t expected_bytes_ = 0;
  Sizes open_;

  std::optional<DeviceUse> last_;
  bool is_new_ = true;  ///< No report has come since tensors were added.
  bool awaits_pass_ =
      true;  ///< Nor has a pass begun, so the caller may still hold their originals.
  bool may_grow_ = false;
  std::uint64_t tried_bytes_ = 0;      ///< The budget that records last got to move up for.
  std::uint64_t least_own_bytes_ = 0;  ///< It has turned out that no less will do.
};

}  // namespace tierflow
