#pragma once

// A training run that has not happened, on a machine that may be another.

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "tierflow/runtime.h"

namespace tierflow::advise {

/// One op of the forward pass that takes a weight.
struct WeightUse {
  std::size_t tensor = 0;
  /// The share of its elements that each token is multiplied with: 1 in a dense layer, less among
  /// experts, and 0 for a lookup, whose backward pass does not need the weight.
  double share = 1;
  int layer = -1;  ///< Neighbours with the same number from 0 up are recomputed together.
};

/// Every tensor that is not frozen is trained.
struct Model {
  std::vector<TensorSpec> tensors;
  std::vector<WeightUse> uses;   ///< In the order of the forward pass.
  double attention_width = 0;    ///< Heads times their size, summed over the layers.
  std::set<std::size_t> frozen;  ///< Of the tensors, by number.
  /// How many tensors of state of its own size the optimizer keeps for a tensor, where that is not
  /// AdamW's two.
  std::map<std::size_t, int> moments;

  [[nodiscard]] int moments_of(std::size_t tensor) const {
    return moments.contains(tensor) ? moments.at(tensor) : moment_count({});
  }
  [[nodiscard]] std::uint64_t parameters() const {
    std::uint64_t count = 0;
    for (const TensorSpec& tensor : tensors) count += tensor.elements;
    return count;
  }
};

/// Sizes and tokens are those of one rank.
struct Scenario {
  /// Of this, the device, the budgets and the chunk count. A budget that is left open comes from
  /// this machine. One that is given is taken as it is.
  Config config;
  std::optional<std::uint64_t> disk_bytes;  ///< Empty for as much as it takes.
  int ranks = 1;
  int ranks_per_host = 1;
  int stage = 3;
  std::uint64_t batch_tokens = 0;  ///< In one forward pass.
  std::uint64_t sequence_tokens = 0;
  std::uint64_t batches = 1;  ///< In one step.
  bool recompute = false;
  /// Whether `accumulate` runs the batches, and then what each keeps while it waits for its turn:
  /// the activations that are saved for backward, and all else.
  bool takes_turns = false;
  std::uint64_t saved_bytes = 0;
  std::uint64_t live_bytes = 0;

  [[nodiscard]] bool discrete() const { return config.device != "cpu"; }
};

}  // namespace tierflow::advise
