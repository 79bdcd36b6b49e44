#include "advise/rank_plan.h"

#include <algorithm>
#include <cmath>

#include "base/rounding.h"
#include "base/text.h"
#include "device/backends.h"
#include "memory/system_memory.h"
#include "plan/device_budget.h"
#include "plan/stages.h"
#include "runtime/arguments.h"
#include "runtime/settings.h"
#include "tierflow/error.h"

namespace tierflow::advise {
namespace {

/// Each is a record, which takes time to plan, and in a run some hundred bytes beside the budgets.
constexpr std::uint64_t kMostStripes = std::uint64_t{1} << 20;

void cut_among_ranks(const Scenario& scenario, Budgets& budgets, RankPlan& rank) {
  // The ranks cut their tensors for the budget that they start with: half of what is free.
  Budgets first = budgets;
  if (!scenario.config.device_memory_bytes) first.device_bytes = budgets.device_bytes / 9 * 5;
  const Sharding& sharding = rank.sharding.emplace(
      Sharding{0, scenario.ranks, scenario.stage, budgets.discrete, sharding_budget_bytes(first)});
  std::uint64_t stripes = 0;
  for (const Demand& whole : rank.wholes) {
    stripes += whole.elements * sizeof(float) / sharding.bucket_bytes();
  }
  if (stripes > kMostStripes) {
    throw CapacityError(concat("these budgets would cut the model into ", stripes,
                               " stripes, and at most ", kMostStripes, " are planned; raise ",
                               budgets.discrete ? "device_memory and " : "", "host_memory"));
  }
  rank.gather_window_bytes = sharding.gather_window_bytes(rank.wholes);
  budgets.aside_bytes =
      sharding.aside_bytes(rank.gather_window_bytes, budgets.device_granule_bytes);
}

/// A record that the plan for the weights alone keeps off the device does not move there later.
void settle_weights(const Model& model, const Budgets& budgets, RankPlan& rank) {
  std::vector<Demand> loaded = rank.records;
  for (std::size_t tensor = 0; tensor < model.tensors.size(); ++tensor) {
    const Demand at_first = demand_of(model.tensors[tensor]);
    for (std::size_t i = rank.first_record[tensor]; i < rank.first_record[tensor + 1]; ++i) {
      for (const Field field : kFields) {
        if (at_first.element_bytes[field] == 0) loaded[i].element_bytes[field] = 0;
      }
    }
  }
  Plan plan;
  plan.placements.resize(loaded.size());
  plan_device(loaded, budgets, plan);
  for (std::size_t i = 0; i < loaded.size(); ++i) {
    rank.records[i].highest = std::max(plan.placements[i].residence, Residence::mirrored);
  }
}

/// A layer is one turn, and so is each weight outside the layers.
Turns turns_of(const Model& model, const Scenario& scenario, const RankPlan& rank) {
  Turns turns{.micro_batches = std::min<std::size_t>(scenario.batches, kMostTogether),
              .live_bytes = scenario.live_bytes};
  Turns turn;
  int last_layer = -1;
  std::size_t layers = 0;
  for (const WeightUse& use : model.uses) {
    if (use.layer < 0 || use.layer != last_layer) {
      turn = {};
      layers += use.layer < 0 ? 0 : 1;
    }
    last_layer = use.layer;
    turn.weight_bytes += rank.wholes[use.tensor].bytes(Field::weight);
    turn.gradient_bytes += rank.wholes[use.tensor].bytes(Field::gradient);
    ++turn.tensors;
    turn.gradients += rank.wholes[use.tensor].trained() ? 1 : 0;
    turns.add(turn);
  }
  const std::size_t saved = std::max<std::size_t>(layers * (scenario.recompute ? 1 : 16), 1);
  if (scenario.saved_bytes > 0) turns.saved_bytes.assign(saved, scenario.saved_bytes / saved);
  if (rank.sharding) turns.add_exchange(rank.wholes, rank.gather_window_bytes);
  return turns;
}

/// Only its tensors, without their names.
Model resized(const Model& model, double parameters) {
  const double factor = parameters / static_cast<double>(model.parameters());
  const double depth = std::cbrt(factor);
  // A larger model repeats tensors. Their sizes make up the rest.
  const auto count = static_cast<std::size_t>(
      std::ceil(std::max(depth, 1.0) * static_cast<double>(model.tensors.size())));
  Model result;
  for (std::size_t i = 0; i < count; ++i) {
    result.tensors.push_back(model.tensors[i % model.tensors.size()]);
    result.tensors.back().name = {};
    if (model.frozen.contains(i % model.tensors.size())) result.frozen.insert(i);
    result.moments[i] = model.moments_of(i % model.tensors.size());
  }
  const double growth = parameters / static_cast<double>(result.parameters());
  for (TensorSpec& tensor : result.tensors) {
    // Whole blocks stay whole, or int8 moments would be charged as bf16.
    const bool has_blocks =
        tensor.moment_type == MomentType::int8 && tensor.elements % kMomentBlockElements == 0;
    tensor.elements =
        round_up(static_cast<std::size_t>(std::ceil(static_cast<double>(tensor.elements) * growth)),
                 has_blocks ? kMomentBlockElements : 1);
  }
  return result;
}

}  // namespace

std::uint64_t RankPlan::disk_bytes(std::size_t record, Field field) const {
  const Demand& demand = records[record];
  return (demand.elements - plan.placements[record].memory_elements[field]) *
         demand.element_bytes[field];
}

PerTier<PerField<std::uint64_t>> RankPlan::held_bytes() const {
  PerTier<PerField<std::uint64_t>> held;
  for (std::size_t i = 0; i < records.size(); ++i) {
    const Residence residence = plan.placements[i].residence;
    if (has_mirror(residence)) {
      held[Tier::device][Field::weight] += records[i].bytes(Field::weight);
    }
    for (const Field field : kFields) {
      held[lives_on_device(residence, field) ? Tier::device : Tier::host][field] +=
          records[i].bytes(field) - disk_bytes(i, field);
      held[Tier::disk][field] += disk_bytes(i, field);
    }
  }
  return held;
}

Budgets budgets_of(const Scenario& scenario) {
  const Config& config = scenario.config;
  Budgets budgets;
  budgets.host_bytes = config.host_memory_bytes.value_or(
      default_host_bytes(read_system_memory().available_bytes) / scenario.ranks_per_host);
  budgets.activation_bytes = config.activation_memory_bytes;
  budgets.chunk_follows_budget = !config.chunk_elements;
  budgets.chunk_elements =
      config.chunk_elements.value_or(default_chunk_elements(budgets.host_bytes));
  budgets.discrete = scenario.discrete();
  if (!budgets.discrete) return budgets;

  if (config.device != "sim" && config.device_memory_bytes) {
    budgets.device_granule_bytes = kCudaGranuleBytes;
    budgets.device_bytes = *config.device_memory_bytes;
    return budgets;
  }
  try {
    const auto device = make_device(config, cpu_adam::InstructionSet::baseline);
    budgets.device_granule_bytes = device->granule_bytes();
    budgets.device_bytes =
        config.device_memory_bytes.value_or(grown_device_bytes(device->free_bytes()));
  } catch (const ConfigError&) {
    throw ConfigError("this machine lacks that GPU; pass device_memory to plan for it");
  }
  return budgets;
}

RankPlan plan_rank(const Model& model, const Scenario& scenario, Budgets budgets) {
  budgets.has_disk = scenario.disk_bytes != 0;
  RankPlan rank;
  for (std::size_t i = 0; i < model.tensors.size(); ++i) {
    const TensorSpec& tensor = model.tensors[i];
    const std::vector<Field> fields = fields_for(model.moments_of(i));
    rank.wholes.push_back(model.frozen.contains(i) ? demand_of(tensor) : demand_of(tensor, fields));
  }
  if (scenario.ranks > 1) cut_among_ranks(scenario, budgets, rank);
  for (const Demand& whole : rank.wholes) {
    rank.first_record.push_back(rank.records.size());
    for (Demand& part : rank.sharding ? rank.sharding->demands({&whole, 1}) : std::vector{whole}) {
      rank.records.push_back(std::move(part));
    }
  }
  rank.first_record.push_back(rank.records.size());
  budgets.long_sums = scenario.batches > kPlainTerms;
  if (scenario.takes_turns) budgets.turns = turns_of(model, scenario, rank);
  const std::vector<Demand> unsettled = rank.records;
  if (budgets.discrete && scenario.config.device_memory_bytes) settle_weights(model, budgets, rank);
  rank.plan = make_plan(rank.records, budgets);
  // In the plain order a run plans again after its first step, and homes move up too.
  if (scenario.batches > 1 && scenario.ranks == 1 && rank.plan.turns.together == 1) {
    budgets.accumulates = true;
    rank.records = unsettled;
    rank.plan = make_plan(rank.records, budgets);
  }
  if (rank.plan.carries) rank.records = with_carries(rank.records);
  rank.gather_window_bytes =
      std::max(rank.gather_window_bytes, rank.plan.turns.gather_window_bytes);

  if (const std::uint64_t needed = rank.plan.bytes[Tier::disk];
      needed > scenario.disk_bytes.value_or(needed)) {
    throw CapacityError(concat("disk tier: ", format_size(needed), " are needed, and there are ",
                               format_size(*scenario.disk_bytes),
                               "; add a drive or raise host_memory"));
  }
  return rank;
}

std::uint64_t largest_model(const Model& model, const Scenario& scenario, const Budgets& budgets) {
  const auto fits = [&](double parameters) {
    try {
      plan_rank(resized(model, parameters), scenario, budgets);
      return true;
    } catch (const CapacityError&) {
      return false;
    }
  };
  // With AdamW, a parameter takes at least 8 bytes whatever its types. No weight takes less than 2.
  const double least_bytes = model.frozen.empty() && model.moments.empty() ? 8 : 2;
  const double room_bytes = static_cast<double>(budgets.device_bytes + budgets.host_bytes) +
                            static_cast<double>(scenario.disk_bytes.value_or(UINT64_MAX));
  double high =
      std::min(room_bytes * scenario.ranks / least_bytes, static_cast<double>(kMostParameters));
  if (high == kMostParameters && fits(high)) return kMostParameters;
  double low = high / 2;
  for (; low >= 1 && !fits(low); low /= 2) high = low;
  if (low < 1) return 0;
  while (high > 1.005 * low) {
    const double middle = std::sqrt(low * high);
    (fits(middle) ? low : high) = middle;
  }
  return static_cast<std::uint64_t>(low);
}

}  // namespace tierflow::advise
