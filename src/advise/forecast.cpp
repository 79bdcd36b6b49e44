#include "advise/forecast.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "tierflow/error.h"

namespace tierflow::advise {
namespace {

constexpr int kMostRanks = 4096;
constexpr std::uint64_t kMostBatchTokens = std::uint64_t{1} << 24;
constexpr std::uint64_t kMostBatches = std::uint64_t{1} << 14;
constexpr double kSecondsInDay = 86400;

void check_within(const char* what, std::uint64_t value, std::uint64_t most) {
  if (value >= 1 && value <= most) return;
  throw ConfigError(concat("a plan takes from 1 to ", most, " ", what, ", not ", value));
}

void check_scenario(const Model& model, const Scenario& scenario) {
  check_within("parameters", model.parameters(), kMostParameters);
  check_within("ranks", scenario.ranks, kMostRanks);
  check_within("ranks on a host", scenario.ranks_per_host, scenario.ranks);
  check_within("as its stage", scenario.stage, 3);
  check_within("tokens in a batch", scenario.batch_tokens, kMostBatchTokens);
  check_within("batches in a step", scenario.batches, kMostBatches);
  for (const WeightUse& use : model.uses) {
    check_within("as the number of a tensor", use.tensor + 1, model.tensors.size());
  }
}

/// The least count up to `most`, a power of two, that is `enough`. It is sought from below, since
/// many batches may lack the room for turns that a few have.
template <typename Enough>
std::optional<std::uint64_t> least_count(std::uint64_t most, const Enough& enough) {
  std::uint64_t count = 1;
  for (; !enough(count); count *= 2) {
    if (count == most) return std::nullopt;
  }
  for (std::uint64_t step = count / 4; step > 0; step /= 2) {
    if (enough(count - step)) count -= step;
  }
  return count;
}

Resource resource_of(Rate rate) {
  using enum Resource;
  return PerRate<Resource>{
      {compute, compute, compute, adam, upload, download, disk, disk, disk, send}}[rate];
}

/// Each rate times `known`, or times `assumed` if it is only that.
Rates scaled(Rates rates, double known, double assumed) {
  for (const Rate rate : kRates) {
    if (rate == Rate::efficiency) continue;  // It counts through `matmul`.
    rates[rate].value *= rates[rate].origin == Origin::assumed ? assumed : known;
  }
  return rates;
}

/// The plan follows the number of batches, but only up to the most that go together.
std::optional<std::uint64_t> hiding_batches(const Model& model, const Scenario& scenario,
                                            const Budgets& budgets, const RankPlan& rank,
                                            const Rates& rates) {
  std::map<std::uint64_t, StepClock> clocks;
  return least_count(kMostBatches, [&](std::uint64_t batches) {
    Scenario other = scenario;
    other.batches = std::min<std::uint64_t>(batches, kMostTogether);
    if (!scenario.takes_turns && batches > 1)
      other.batches = batches > kPlainTerms ? kMostTogether : 2;
    if (!clocks.contains(other.batches)) {
      RankPlan plan = rank;
      try {
        plan = plan_rank(model, other, budgets);
      } catch (const CapacityError&) {
        // A run would keep the plan that it has.
      }
      clocks.emplace(other.batches,
                     StepClock(model, other, plan, count_traffic(model, other, plan), rates));
    }
    return clocks.at(other.batches).time(scenario.batch_tokens, batches).hides_offload();
  });
}

StepForecast forecast_step(const Model& model, const Scenario& scenario, const Budgets& budgets,
                           const RankPlan& rank, const Rates& rates) {
  const Traffic traffic = count_traffic(model, scenario, rank);
  const StepClock clock(model, scenario, rank, traffic, rates);
  StepForecast step{rank.held_bytes(), rank.plan.bytes, traffic.step(scenario.batches),
                    clock.time(scenario.batch_tokens, scenario.batches)};
  step.micro_batches_together = traffic.together;
  for (const Route route : kRoutes) {
    step.moved_activation_bytes[route] = scenario.batches * traffic.activation_bytes[route];
  }
  const auto seconds_at = [&](const Rates& others) {
    return StepClock(model, scenario, rank, traffic, others)
        .time(scenario.batch_tokens, scenario.batches)
        .seconds;
  };
  step.least_seconds = seconds_at(scaled(rates, 1.25, 1.25));
  step.most_seconds = seconds_at(scaled(rates, 0.6, 0.5));
  step.tokens_per_second =
      static_cast<double>(scenario.batch_tokens * scenario.batches * scenario.ranks) /
      step.time.seconds;
  std::uint64_t written = step.moved_activation_bytes[Route::disk_write];
  for (const std::uint64_t bytes : step.moved_bytes[Route::disk_write].values) written += bytes;
  step.disk_write_bytes_per_day = static_cast<double>(written) * kSecondsInDay / step.time.seconds;
  step.hiding_batch_tokens = least_count(kMostBatchTokens, [&](std::uint64_t tokens) {
    return clock.time(tokens, scenario.batches).hides_offload();
  });
  step.hiding_batches = hiding_batches(model, scenario, budgets, rank, rates);
  for (const Rate rate : kRates) {
    if (step.time.busy_seconds[resource_of(rate)] > 0) step.rates.emplace_back(rate, rates[rate]);
  }
  return step;
}

void note_tiles(const RankPlan& rank, bool discrete, std::vector<std::string>& notes) {
  for (std::size_t i = 0; i < rank.wholes.size(); ++i) {
    const bool streams =
        rank.sharding || (discrete ? rank.plan.placements[i].residence == Residence::host
                                   : rank.disk_bytes(i, Field::weight) > 0);
    const std::size_t window = rank.sharding ? rank.gather_window_bytes : rank.plan.window_bytes;
    if (!streams || rank.wholes[i].bytes(Field::weight) <= window) continue;
    notes.push_back(concat(rank.wholes[i].name, " does not fit in the window of ",
                           format_size(window),
                           ", so its ops run in tiles, which cost more than "
                           "is counted here; raise ",
                           discrete ? "device" : "host", "_memory"));
    return;
  }
}

}  // namespace

Forecast make_forecast(const Model& model, const Scenario& scenario,
                       const std::optional<std::filesystem::path>& profile_path,
                       const GivenRates& given_rates) {
  check_scenario(model, scenario);
  Forecast forecast{budgets_of(scenario)};
  const Profile profile = profile_path ? read_profile(*profile_path) : Profile();
  if (const std::string other = profile_path ? other_machine(profile) : ""; !other.empty()) {
    forecast.notes.push_back(concat("the profile ", *profile_path, " ", other));
  }
  const DType dtype = std::ranges::max_element(model.tensors, {}, &TensorSpec::elements)->dtype;
  const Rates rates = choose_rates(scenario, dtype, profile, given_rates);

  try {
    const RankPlan rank = plan_rank(model, scenario, forecast.budgets);
    forecast.step = forecast_step(model, scenario, forecast.budgets, rank, rates);
    note_tiles(rank, scenario.discrete(), forecast.notes);
  } catch (const CapacityError& refusal) {
    forecast.refusal = refusal.what();
  }
  if (scenario.discrete() && !scenario.config.device_memory_bytes) {
    forecast.notes.emplace_back(
        "the device's budget is the most that a run grows to; its activations come off that, so "
        "pass device_memory to plan for less");
  }
  if (forecast.budgets.activation_bytes > 0 &&
      !(forecast.step && forecast.step->micro_batches_together > 1)) {
    forecast.notes.emplace_back("activation_memory is set aside, but its traffic is not counted");
  }

  Scenario bare = scenario;  // Accumulation takes only the room that is left.
  bare.batches = std::min<std::uint64_t>(scenario.batches, 2);
  bare.takes_turns = false;
  Scenario diskless = bare;
  diskless.disk_bytes = 0;
  forecast.largest_without_disk = largest_model(model, diskless, forecast.budgets);
  if (scenario.disk_bytes > 0) {
    forecast.largest_with_disk = largest_model(model, bare, forecast.budgets);
  }
  return forecast;
}

}  // namespace tierflow::advise
