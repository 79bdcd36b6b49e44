#include <algorithm>
#include <bit>

#include "base/rounding.h"
#include "base/text.h"
#include "plan/stages.h"
#include "tierflow/config.h"
#include "tierflow/cpu_adam/arguments.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

constexpr Pool kLeastPool{2, cpu_adam::kBlockElements * sizeof(float)};
/// About one layer of a 7B model, so that backward never waits for a slot.
constexpr std::uint64_t kMostPoolBytes = 512 * kMiB;
/// Larger windows hide no more latency, and a resident weight saves an upload.
constexpr std::uint64_t kAmpleWindowBytes = kGiB;

/// The largest allocation that costs no more than `bytes`.
std::uint64_t affordable(std::uint64_t bytes, std::size_t granule) {
  if (bytes >= granule) return round_down(bytes, std::max(granule, kWindowAlignmentBytes));
  return round_down(std::min<std::uint64_t>(bytes, granule / 2), kWindowAlignmentBytes);
}

std::uint64_t pool_charge(std::uint64_t wanted_bytes) {
  return std::clamp(wanted_bytes, kLeastPool.bytes(), kMostPoolBytes);
}

/// Slots of a power of two, and so of whole summary blocks.
Pool make_pool(std::uint64_t charge_bytes, std::size_t granule) {
  const std::uint64_t bytes = affordable(charge_bytes, granule);
  const std::uint64_t slot_bytes = std::max(std::bit_floor(bytes) / 32, kLeastPool.slot_bytes);
  return {bytes / slot_bytes, slot_bytes};
}

std::uint64_t activation_charge(const Budgets& budgets) {
  if (budgets.activation_bytes == 0 || !budgets.discrete) return 0;
  return pool_charge(std::min(budgets.activation_bytes, budgets.device_bytes / 16));
}

/// Raises one record to a residence.
struct Claim {
  std::size_t record;
  Residence residence;
  std::uint64_t bytes;
};

/// Claims are granted in order until one does not fit, and pools are charged as on the host, so a
/// larger budget never takes anything off the device.
class DevicePlanner {
 public:
  DevicePlanner(std::span<const Demand> demands, const Budgets& budgets)
      : demands_(demands), budgets_(budgets) {
    const std::size_t small_elements = most_small_elements(demands);
    std::vector<Claim> gradients;
    std::vector<Claim> later;
    for (const std::size_t i : by_priority(demands)) {
      const Demand& demand = demands[i];
      const std::uint64_t weight = cost(demand, Field::weight);
      std::uint64_t rest = cost(demand, Field::gradient) + cost(demand, Field::carry);
      for (const Field field : kStateFields) rest += cost(demand, field);
      largest_bytes_ = std::max(largest_bytes_, weight);
      whole_bytes_ += weight + rest;
      if (demand.trained()) summary_bytes_ += kSummaryBytes;
      all_may_move_ &= demand.highest == Residence::device;

      claims_.push_back({i, Residence::mirrored, weight});
      const bool may_move = demand.highest == Residence::device;
      if (may_move && (rest == 0 || demand.elements <= small_elements)) {
        claims_.push_back({i, Residence::device, rest});
        continue;
      }
      // With k micro-batches, a byte of a gradient saves 2(k - 1) on the link, and one of state
      // 0.4.
      if (budgets.accumulates && demand.trained() && demand.highest >= Residence::summed) {
        gradients.push_back(
            {i, Residence::summed, cost(demand, Field::gradient) + cost(demand, Field::carry)});
        rest -= gradients.back().bytes;
      }
      if (may_move) later.push_back({i, Residence::device, rest});
    }
    for (const Claim& claim : claims_) windowless_bytes_ += claim.bytes;
    claims_.insert(claims_.end(), gradients.begin(), gradients.end());
    claims_.insert(claims_.end(), later.begin(), later.end());
  }

  void fill(Plan& plan) const {
    const std::size_t granule = budgets_.device_granule_bytes;
    if (!fits(budgets_)) refuse();
    std::uint64_t room = budgets_.device_bytes - fixed_bytes(budgets_);

    if (summary_bytes_ > 0 && !all_fits(budgets_)) {
      // A model that nearly fits sends few gradients, and should not lose records to the pool.
      const std::uint64_t traffic = all_may_move_ ? (whole_bytes_ - room) / 4 : whole_bytes_;
      const std::uint64_t charge = pool_charge(
          std::min({budgets_.device_bytes / 16, traffic, spare(room, 2 * largest_bytes_)}));
      plan.gradient_pool = make_pool(charge, granule);
      room -= charge;
    }
    if (windowless_bytes_ > room) {
      const std::uint64_t charge = std::min(
          room, std::max({3 * largest_bytes_, op_bytes(), std::min(room / 4, kAmpleWindowBytes)}));
      plan.window_bytes = affordable(charge, granule);
      room -= charge;
    }
    for (const Claim& claim : claims_) {
      if (claim.bytes > room) break;
      room -= claim.bytes;
      plan.placements[claim.record].residence = claim.residence;
    }
    plan.bytes[Tier::device] = budgets_.device_bytes - room;
  }

  [[nodiscard]] std::uint64_t untiled_bytes() const {
    const std::uint64_t window_bytes = std::max(2 * largest_bytes_, op_bytes()) +
                                       budgets_.device_granule_bytes + kLeastWindowBytes;
    // Each of the two pools takes at most a sixteenth of the budget, or else its least size.
    return (summary_bytes_ + budgets_.aside_bytes[Tier::device] + 2 * kLeastPool.bytes() +
            window_bytes) /
               7 * 8 +
           8;
  }

 private:
  /// An op on many more weights than that works on copies if it must.
  [[nodiscard]] std::uint64_t op_bytes() const {
    if (budgets_.op_bytes == 0) return 0;
    return std::min(budgets_.op_bytes, 8 * largest_bytes_) + budgets_.device_granule_bytes;
  }

  [[nodiscard]] std::uint64_t cost(const Demand& demand, Field field) const {
    return device_cost(demand.bytes(field), budgets_.device_granule_bytes);
  }

  [[nodiscard]] std::uint64_t fixed_bytes(const Budgets& budgets) const {
    return summary_bytes_ + activation_charge(budgets) + budgets.aside_bytes[Tier::device];
  }

  [[nodiscard]] bool all_fits(const Budgets& budgets) const {
    return all_may_move_ && fixed_bytes(budgets) + whole_bytes_ <= budgets.device_bytes;
  }

  [[nodiscard]] bool holds(const Budgets& budgets, std::uint64_t window_bytes) const {
    const std::uint64_t pool_bytes = summary_bytes_ > 0 ? kLeastPool.bytes() : 0;
    return all_fits(budgets) ||
           fixed_bytes(budgets) + pool_bytes + window_bytes <= budgets.device_bytes;
  }

  [[nodiscard]] bool fits(const Budgets& budgets) const {
    return holds(budgets, std::min(largest_bytes_, kLeastWindowBytes));
  }

  [[noreturn]] void refuse() const {
    const auto least_for = [&](std::uint64_t window_bytes) {
      return suggest_size([&](std::uint64_t bytes) {
        Budgets other = budgets_;
        other.device_bytes = bytes;
        return holds(other, window_bytes);
      });
    };
    const Demand& largest = *std::ranges::max_element(
        demands_, {}, [](const Demand& demand) { return demand.bytes(Field::weight); });
    throw CapacityError(concat(
        "device tier: the ", format_size(budgets_.device_bytes),
        " of device_memory cannot hold a window; raise it to at least ",
        least_for(std::min(largest_bytes_, kLeastWindowBytes)), ". To stream the largest weight (",
        largest.name, ", ", format_size(largest.bytes(Field::weight)),
        ") whole, with copies that overlap, raise it to ", least_for(2 * largest_bytes_)));
  }

  std::span<const Demand> demands_;
  const Budgets& budgets_;
  std::vector<Claim> claims_;
  std::uint64_t largest_bytes_ = 0;
  std::uint64_t whole_bytes_ = 0;
  std::uint64_t windowless_bytes_ = 0;  ///< What it takes for no weight to stream.
  std::uint64_t summary_bytes_ = 0;
  bool all_may_move_ = true;
};

}  // namespace

Pool activation_device_pool(const Budgets& budgets) {
  const std::uint64_t charge = activation_charge(budgets);
  if (charge == 0) return {};
  // A part takes a slot of its own, however large that is.
  const Pool pool = make_pool(charge, budgets.device_granule_bytes);
  const std::size_t slot_bytes = std::min(pool.slot_bytes, activation_part_bytes(budgets));
  return {pool.bytes() / slot_bytes, slot_bytes};
}

std::uint64_t untiled_device_bytes(std::span<const Demand> demands, const Budgets& budgets) {
  return DevicePlanner(demands, budgets).untiled_bytes();
}

void plan_device(std::span<const Demand> demands, const Budgets& budgets, Plan& plan) {
  if (!demands.empty()) DevicePlanner(demands, budgets).fill(plan);
}

}  // namespace tierflow
