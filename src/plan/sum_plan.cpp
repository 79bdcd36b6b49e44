// Adds what accumulation asks for to a plan. None of it is needed, so it never makes a plan fail.
//
// Micro-batches that take turns need four kinds of room. The window must keep one block while the
// next arrives, and the slots must keep its gradients. What a waiting micro-batch has saved goes to
// RAM and disk if it is much. The rest of it stays with the caller, so the plan leaves that much of
// the budget unused. Where all this cannot be had, fewer micro-batches go together.

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>

#include "plan/stages.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

constexpr std::uint64_t kLeastPoolBytes = 64 * kKiB;
/// Those that are never held, and as many again, so that the next block can begin.
constexpr std::size_t kPassingSlots = 4;
constexpr int kMostAttempts = 6;
/// Groups of this size already save three quarters of the traffic.
constexpr std::size_t kAmpleTogether = 4;

std::uint64_t all_saved_bytes(const Turns& turns) {
  return std::reduce(turns.saved_bytes.begin(), turns.saved_bytes.end());
}

/// How one micro-batch's saved activations divide, for a pool of some size.
struct Saved {
  Saved(const Turns& turns, const Budgets& budgets) : waiting_bytes(turns.live_bytes) {
    const std::size_t part = activation_part_bytes(budgets);
    for (const std::uint64_t bytes : turns.saved_bytes) {
      if (budgets.activation_bytes == 0 || bytes < least_stash_bytes(part)) {
        waiting_bytes += bytes;
      } else {
        stashed_bytes += round_up(bytes, part);
      }
    }
  }

  std::uint64_t waiting_bytes;
  std::uint64_t stashed_bytes = 0;
};

/// For the blocks' weights, and for the sums of one block's gradients.
struct Room {
  std::size_t window_bytes;
  std::uint64_t sum_bytes;
  bool is_wide;  ///< Whether those are in fp32.
  bool holds_blocks = false;
};

class TurnPlanner {
 public:
  /// `has_idle_disk`: there is one, although `budgets` deny it.
  TurnPlanner(std::span<const Demand> demands, const Budgets& budgets, const Plan& plain,
              bool has_idle_disk = false)
      : has_idle_disk_(has_idle_disk),
        demands_(demands),
        budgets_(budgets),
        turns_(budgets.turns),
        plain_(plain),
        tier_(budgets.discrete ? Tier::device : Tier::host),
        budget_bytes_(budgets.discrete ? budgets.device_bytes : budgets.host_bytes),
        moved_bytes_(turns_.exchanged_bytes) {
    const Plan settled = settled_plan();
    for (std::size_t i = 0; i < demands.size(); ++i) {
      largest_bytes_ = std::max(largest_bytes_, demands[i].bytes(Field::weight));
      for (const Field field : {Field::weight, Field::gradient}) {
        moved_bytes_ += travelling_elements(settled, i, field) * demands[i].element_bytes[field];
      }
    }
  }

  [[nodiscard]] std::optional<Plan> best() const {
    if (moved_bytes_ == 0) return std::nullopt;
    for (std::size_t groups = 1;; groups += divide_up(groups, 3)) {
      const std::size_t together = divide_up(turns_.micro_batches, groups);
      if (together < 2) return std::nullopt;
      for (const bool stashes : {false, true}) {
        if (std::optional<Plan> plan = plan_for(together, stashes)) return plan;
      }
    }
  }

 private:
  /// After a step in the plain order, one rank sums on the device whatever has room there.
  [[nodiscard]] Plan settled_plan() const {
    if (!budgets_.discrete || turns_.exchanged_bytes > 0) return plain_;
    std::vector<Demand> demands(demands_.begin(), demands_.end());
    for (Demand& demand : demands) demand.highest = Residence::device;
    Budgets budgets = budgets_;
    budgets.accumulates = true;
    Plan plan = plain_;
    for (Placement& placement : plan.placements) placement.residence = Residence::host;
    plan_device(demands, budgets, plan);
    return plan;
  }

  /// Those that each micro-batch moves in the plain order.
  [[nodiscard]] std::size_t travelling_elements(const Plan& plan, std::size_t record,
                                                Field field) const {
    const Placement& placement = plan.placements[record];
    const std::size_t elements = demands_[record].elements;
    if (!budgets_.discrete) return elements - placement.memory_elements[field];
    const bool travels = placement.residence == Residence::host ||
                         (placement.residence == Residence::mirrored && field == Field::gradient);
    return travels ? elements : 0;
  }

  [[nodiscard]] std::uint64_t pool_bytes(std::size_t together) const {
    // Twice, for the padding of parts and for the slots that lead to the disk.
    const std::uint64_t wanted = 2 * together * all_saved_bytes(turns_);
    // The rest is for what the room displaces. Without a disk, a smaller pool means smaller groups.
    const std::uint64_t unused = spare(budgets_.host_bytes, plain_.bytes[Tier::host]);
    const std::uint64_t most =
        budgets_.has_disk ? std::max(unused / 2, budgets_.host_bytes / 16) : unused / 4 * 3;
    return std::max(round_down(std::min(wanted, most), kPageBytes), kLeastPoolBytes);
  }

  [[nodiscard]] std::optional<Plan> plan_for(std::size_t together, bool stashes) const {
    Budgets budgets = budgets_;
    if (stashes && budgets.activation_bytes == 0) {
      if (turns_.saved_bytes.empty()) return std::nullopt;
      budgets.activation_bytes = pool_bytes(together);
      const std::uint64_t mean_bytes = all_saved_bytes(turns_) / turns_.saved_bytes.size();
      budgets.most_part_bytes =
          std::clamp(std::bit_floor(mean_bytes), kPageBytes, budgets.most_part_bytes);
    }
    const Saved saved(turns_, budgets);
    const std::uint64_t waiting = (together - 1) * saved.waiting_bytes;
    if (waiting > budget_bytes_ / (stashes ? 3 : 8)) return std::nullopt;
    const ActivationPools pools = activation_host_pools(
        budgets.activation_bytes, activation_part_bytes(budgets), has_idle_disk_);
    const bool overflows = together * saved.stashed_bytes > pools.resident.bytes();
    if (overflows && !budgets.has_disk) return std::nullopt;
    // Activations that cost more traffic than the order saves.
    const bool are_extra = budgets_.activation_bytes == 0 && (budgets.discrete || overflows);
    if (are_extra && saved.stashed_bytes > moved_bytes_) return std::nullopt;

    budgets.aside_bytes[tier_] += waiting;
    for (const Room& room : rooms(together, budget_bytes_ - waiting)) {
      try {
        if (std::optional<Plan> plan = with_room(budgets, room)) {
          plan->turns.together = together;
          plan->turns.holds_blocks = room.holds_blocks;
          return plan;
        }
      } catch (const CapacityError&) {
        // Less room still keeps a part of the block.
      }
    }
    return std::nullopt;
  }

  /// The best first. Room for a block's weights and gradients saves traffic, so it comes before the
  /// room for the next block, which only hides it.
  [[nodiscard]] std::vector<Room> rooms(std::size_t together, std::uint64_t free_bytes) const {
    const bool is_wide =
        turns_.gather_window_bytes > 0 ? together > kPlainTerms : budgets_.long_sums;
    const std::uint64_t sums = (is_wide ? 2 : 1) * turns_.gradient_bytes;
    const std::uint64_t block = turns_.weight_bytes + turns_.tensors * kPageBytes;
    // The ring wastes up to one weight where it wraps.
    const std::uint64_t waste = std::min(largest_bytes_, block / 2);
    std::vector<Room> rooms;
    for (const std::uint64_t ahead : {block + waste, block, block / 2 + waste / 2, waste / 2}) {
      if (block + ahead + sums > free_bytes / 8 * 7) continue;
      rooms.push_back({round_down(block + ahead, kPageBytes), sums, is_wide, true});
    }
    for (const std::uint64_t most : {free_bytes / 3, free_bytes / 6}) {
      rooms.push_back(
          {round_down(std::min(2 * block, most), kPageBytes), std::min(sums, most), is_wide});
    }
    return rooms;
  }

  /// What is set aside shrinks the plan's own window and pools, so this may take a few attempts.
  [[nodiscard]] std::optional<Plan> with_room(const Budgets& budgets, const Room& room) const {
    std::uint64_t aside_bytes = 0;
    for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
      Budgets rest = budgets;
      rest.aside_bytes[tier_] += aside_bytes;
      Plan plan = place(demands_, rest);
      const std::uint64_t needed_bytes =
          turns_.gather_window_bytes > 0 ? enlarge_exchange(plan, room) : enlarge(plan, room);
      if (needed_bytes <= aside_bytes) return adds_tiles(plan) ? std::nullopt : std::optional(plan);
      aside_bytes = needed_bytes + (attempt * needed_bytes) / 16;
    }
    return std::nullopt;
  }

  [[nodiscard]] bool adds_tiles(const Plan& plan) const {
    const std::uint64_t ample = 2 * largest_bytes_;
    const std::uint64_t before = plain_.window_bytes > 0 ? plain_.window_bytes : ample;
    return plan.window_bytes > 0 && plan.window_bytes < std::min(before, ample);
  }

  [[nodiscard]] std::uint64_t cost(std::uint64_t bytes) const {
    return budgets_.discrete ? device_cost(bytes, budgets_.device_granule_bytes) : bytes;
  }

  // Both return what they have added.

  std::uint64_t enlarge(Plan& plan, const Room& room) const {
    Pool& pool = budgets_.discrete ? plan.gradient_pool : plan.write_pool;
    const std::uint64_t before = cost(plan.window_bytes) + cost(pool.bytes());
    if (plan.window_bytes > 0) plan.window_bytes = std::max(plan.window_bytes, room.window_bytes);
    if (pool.slots > 0) {
      // Each tensor's last slot is partly empty, and an adapter's only one nearly so.
      const std::size_t held = room.sum_bytes / pool.slot_bytes;
      const std::size_t cheap = budgets_.discrete ? budget_bytes_ / 8 / pool.slot_bytes : 0;
      const std::size_t padding =
          std::min((room.is_wide ? 2 : 1) * turns_.gradients, std::max(held, cheap));
      pool.slots = std::max(pool.slots, held + padding + kPassingSlots);
    }
    return cost(plan.window_bytes) + cost(pool.bytes()) - before;
  }

  std::uint64_t enlarge_exchange(Plan& plan, const Room& room) const {
    plan.turns.sum_bytes = room.sum_bytes + turns_.tensors * kWindowAlignmentBytes;
    plan.turns.gather_window_bytes = std::max(turns_.gather_window_bytes, room.window_bytes);
    return cost(plan.turns.sum_bytes) + cost(plan.turns.gather_window_bytes) -
           cost(turns_.gather_window_bytes);
  }

  bool has_idle_disk_;
  std::span<const Demand> demands_;
  const Budgets& budgets_;
  const Turns& turns_;
  const Plan& plain_;
  Tier tier_;  ///< The one that computes.
  std::uint64_t budget_bytes_;
  std::uint64_t moved_bytes_;
  std::uint64_t largest_bytes_ = 0;
};

Plan with_turns(std::span<const Demand> demands, const Budgets& budgets) {
  Plan plain = place(demands, budgets);
  if (budgets.turns.micro_batches < 2) return plain;
  if (budgets.discrete && budgets.has_disk && budgets.activation_bytes == 0 &&
      plain.bytes[Tier::disk] == 0) {
    // More groups then cost only copies to the device, while activations would wear the disk.
    Budgets in_ram = budgets;
    in_ram.has_disk = false;
    const std::optional<Plan> plan = TurnPlanner(demands, in_ram, plain, true).best();
    if (plan && plan->turns.together >= std::min(budgets.turns.micro_batches, kAmpleTogether)) {
      return *plan;
    }
  }
  return TurnPlanner(demands, budgets, plain).best().value_or(plain);
}

}  // namespace

bool Turns::add(const Turns& other) {
  const Turns before = *this;
  micro_batches = std::max(micro_batches, other.micro_batches);
  weight_bytes = std::max(weight_bytes, other.weight_bytes);
  gradient_bytes = std::max(gradient_bytes, other.gradient_bytes);
  tensors = std::max(tensors, other.tensors);
  gradients = std::max(gradients, other.gradients);
  if (all_saved_bytes(other) > all_saved_bytes(*this)) saved_bytes = other.saved_bytes;
  live_bytes = std::max(live_bytes, other.live_bytes);
  exchanged_bytes = other.exchanged_bytes;
  gather_window_bytes = other.gather_window_bytes;
  return *this != before;
}

void Turns::add_exchange(std::span<const Demand> wholes, std::size_t window_bytes) {
  for (const Demand& whole : wholes) {
    exchanged_bytes += whole.bytes(Field::weight) + whole.bytes(Field::gradient);
  }
  gather_window_bytes = window_bytes;
}

std::vector<Demand> with_carries(std::span<const Demand> demands) {
  std::vector<Demand> carried(demands.begin(), demands.end());
  const std::size_t each = element_bytes(DType::bf16);
  for (Demand& demand : carried) {
    if (demand.element_bytes[Field::gradient] == each) demand.element_bytes[Field::carry] = each;
  }
  return carried;
}

Plan make_plan(std::span<const Demand> demands, const Budgets& budgets) {
  if (!budgets.long_sums) return with_turns(demands, budgets);
  try {
    Plan plan = with_turns(with_carries(demands), budgets);
    plan.carries = true;
    return plan;
  } catch (const CapacityError&) {
    Budgets without = budgets;
    without.long_sums = false;
    return with_turns(demands, without);
  }
}

}  // namespace tierflow
