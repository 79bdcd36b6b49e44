#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tierflow/types.h"

namespace tierflow {

struct Stats {
  std::string device;
  std::string instruction_set;
  std::string io_engine;  ///< Empty without a swap folder.
  int threads = 0;

  PerTier<PerField<std::uint64_t>> held_bytes;
  PerTier<std::uint64_t> staging_bytes;  ///< The window, pools, activations and padding.
  PerTier<std::uint64_t> peak_bytes;     ///< The most ever held, staging included.
  PerTier<std::uint64_t> budget_bytes;   ///< 0 for the disk, which has no budget.
  /// Of the weights on disk, those that are read from the model's own files. They take no swap
  /// space, so the disk's peak leaves them out.
  std::uint64_t in_files_bytes = 0;
  PerRoute<PerField<std::uint64_t>> moved_bytes;
  PerRoute<std::uint64_t> moved_activation_bytes;

  std::uint64_t steps = 0;
  std::size_t micro_batches_together = 1;  ///< The most in one round since the last `plan_turns`.
  double stall_seconds = 0;  ///< Callers' time spent waiting for updates, the disk and ranks.
  PerAwaited<double> awaited_seconds;  ///< The same, by what was awaited.
  double update_seconds = 0;           ///< Time spent in the CPU optimizer kernel.

  std::vector<std::string> notes;  ///< Each fallback taken, with its reason.
};

}  // namespace tierflow
