#include "plan/plan.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>

#include "base/rounding.h"
#include "base/text.h"
#include "plan/stages.h"
#include "tierflow/cpu_adam/arguments.h"
#include "tierflow/error.h"

namespace tierflow {

Plan place(std::span<const Demand> demands, const Budgets& budgets) {
  Plan plan;
  plan.activation_bytes = budgets.activation_bytes;
  plan.activation_part_bytes = activation_part_bytes(budgets);
  for (const Demand& demand : demands) {
    plan.placements.emplace_back().memory_elements.values.fill(demand.elements);
  }
  plan.device_budget_bytes = budgets.device_bytes;
  plan.activation_pool = activation_device_pool(budgets);
  if (budgets.discrete) plan_device(demands, budgets, plan);
  plan_host(demands, budgets, plan);
  return plan;
}

Plan make_plan_near(std::span<const Demand> demands, const Budgets& budgets,
                    std::uint64_t wanted_bytes) {
  const auto plan_with = [&](std::uint64_t bytes) -> std::optional<Plan> {
    Budgets other = budgets;
    other.device_bytes = bytes;
    try {
      return make_plan(demands, other);
    } catch (const CapacityError&) {
      return std::nullopt;
    }
  };
  std::uint64_t low = std::max(wanted_bytes, untiled_device_bytes(demands, budgets));
  if (low >= budgets.device_bytes) return make_plan(demands, budgets);
  if (std::optional<Plan> plan = plan_with(low)) return *std::move(plan);
  Plan best = make_plan(demands, budgets);
  while (best.device_budget_bytes - low > budgets.device_bytes / 64 + 1) {
    const std::uint64_t middle = std::midpoint(low, best.device_budget_bytes);
    if (std::optional<Plan> plan = plan_with(middle)) {
      best = *std::move(plan);
    } else {
      low = middle;
    }
  }
  return best;
}

std::size_t activation_part_bytes(const Budgets& budgets) {
  return std::clamp(std::bit_floor(budgets.activation_bytes / 256), kPageBytes,
                    budgets.most_part_bytes);
}

ActivationPools activation_host_pools(std::uint64_t host_bytes, std::size_t part_bytes,
                                      bool has_disk) {
  constexpr std::size_t kMostTransitSlots = 128;
  const std::size_t slots = host_bytes / part_bytes;
  const std::size_t transit = has_disk ? std::min(slots / 4, kMostTransitSlots) : 0;
  return {.resident = {slots - transit, part_bytes}, .transit = {transit, part_bytes}};
}

std::vector<std::span<std::byte>> Pool::cut(std::span<std::byte> memory) const {
  std::vector<std::span<std::byte>> parts(slots);
  for (std::size_t i = 0; i < slots; ++i) parts[i] = memory.subspan(i * slot_bytes, slot_bytes);
  return parts;
}

std::size_t ideal_chunk_elements(std::uint64_t host_bytes) {
  return std::clamp<std::uint64_t>(host_bytes / kBudgetBytesPerChunkElement,
                                   cpu_adam::kBlockElements, kMiB);
}

std::size_t default_chunk_elements(std::uint64_t host_bytes) {
  return std::bit_floor(ideal_chunk_elements(host_bytes));
}

std::uint64_t device_cost(std::uint64_t size_bytes, std::size_t granule_bytes) {
  const std::uint64_t aligned = round_up(size_bytes, kWindowAlignmentBytes);
  // The driver packs small allocations into shared granules.
  return aligned <= granule_bytes / 2 ? aligned : round_up(aligned, granule_bytes);
}

std::size_t most_small_elements(std::span<const Demand> demands) {
  std::size_t largest = 0;
  for (const Demand& demand : demands) largest = std::max(largest, demand.elements);
  return std::min(16 * kKiB, largest / 8);
}

std::vector<std::size_t> by_priority(std::span<const Demand> demands) {
  const std::size_t small_elements = most_small_elements(demands);
  std::vector<std::size_t> order(demands.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_partition(order.begin(), order.end(), [&](std::size_t index) {
    return demands[index].elements <= small_elements;
  });
  return order;
}

std::string suggest_size(const std::function<bool(std::uint64_t)>& enough) {
  std::uint64_t bytes = (std::uint64_t{1} << 62) - 1;
  for (std::uint64_t step = std::uint64_t{1} << 61; step > 0; step /= 2) {
    if (enough(bytes - step)) bytes -= step;
  }
  if (bytes > 64 * kGiB) return concat('"', divide_up(bytes, kGiB), "GiB\"");
  if (bytes > 16 * kMiB) return concat('"', divide_up(bytes, kMiB), "MiB\"");
  return concat('"', divide_up(bytes, kKiB), "KiB\"");
}

}  // namespace tierflow
