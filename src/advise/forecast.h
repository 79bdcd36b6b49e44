#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "advise/timing.h"

namespace tierflow::advise {

/// Of one rank.
struct StepForecast {
  PerTier<PerField<std::uint64_t>> held_bytes;
  PerTier<std::uint64_t> total_bytes;  ///< With staging and padding.
  Moved moved_bytes;
  StepTime time;
  PerRoute<std::uint64_t> moved_activation_bytes;  ///< Those that wait for their turn.
  std::size_t micro_batches_together = 1;
  double least_seconds = 0;  ///< With rates that are better than these, and with worse ones.
  double most_seconds = 0;
  double tokens_per_second = 0;  ///< Of all ranks.
  double disk_write_bytes_per_day = 0;
  /// The least that hide the offload, each with the other as in the scenario. Empty if none does.
  std::optional<std::uint64_t> hiding_batch_tokens;
  std::optional<std::uint64_t> hiding_batches;
  std::vector<std::pair<Rate, Figure>> rates;  ///< Those that the time rests on.
};

/// All that `tierflow plan` prints.
struct Forecast {
  Budgets budgets;
  std::optional<StepForecast> step;  ///< Empty if the model does not fit.
  std::string refusal;               ///< Then why.
  std::uint64_t largest_without_disk = 0;
  std::optional<std::uint64_t> largest_with_disk;  ///< Empty unless the disk has a size.
  std::vector<std::string> notes;
};

/// Takes none of the memory that it plans. Throws `ConfigError`.
Forecast make_forecast(const Model& model, const Scenario& scenario,
                       const std::optional<std::filesystem::path>& profile_path,
                       const GivenRates& given_rates);

}  // namespace tierflow::advise
