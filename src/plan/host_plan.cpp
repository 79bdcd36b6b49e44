#include <algorithm>
#include <numeric>
#include <optional>

#include "base/rounding.h"
#include "base/text.h"
#include "plan/stages.h"
#include "tierflow/config.h"
#include "tierflow/cpu_adam/arguments.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

using cpu_adam::kBlockElements;

/// What RAM goes to, in order. In a step, a byte of a trained weight saves four on disk, and a byte
/// of the others two; gradients save more when they accumulate. `base` is the frozen weights, if
/// they outweigh the trained ones. Those are then adapters, which should not wear the disk.
enum class Part : std::uint8_t { weight, gradient, state, base, nothing };
constexpr std::array kParts{Part::weight, Part::gradient, Part::state, Part::base};

constexpr Part own_part(Field field) {
  if (field == Field::weight) return Part::weight;
  return field == Field::gradient || field == Field::carry ? Part::gradient : Part::state;
}

/// One being read, one in the optimizer, one being written.
constexpr std::size_t kLeastStagingSlots = 3;
constexpr std::size_t kLeastTransitSlots = 2;
constexpr std::size_t kMostSlots = 16;
/// A tenth of a second of a fast disk.
constexpr std::uint64_t kAmpleHostWindowBytes = 256 * kMiB;

/// The records whose home is the host, in the order in which they get RAM.
struct Needs {
  Needs(std::span<const Demand> all, const Plan& plan) : demands(all), placements(plan.placements) {
    std::uint64_t trained_bytes = 0;
    std::uint64_t frozen_bytes = 0;
    for (const Demand& demand : demands) {
      (demand.trained() ? trained_bytes : frozen_bytes) += demand.bytes(Field::weight);
    }
    has_base = trained_bytes > 0 && frozen_bytes > trained_bytes;
    for (const std::size_t i : by_priority(demands)) {
      if (plan.placements[i].residence == Residence::device) continue;
      records.push_back(i);
      for (const Part part : kParts) bytes[part] += part_bytes(i, part, demands[i].elements);
      largest_bytes =
          std::max(largest_bytes, round_up(demands[i].bytes(Field::weight), kPageBytes));
    }
    std::stable_partition(records.begin(), records.end(),
                          [&](std::size_t i) { return demands[i].trained(); });
  }

  [[nodiscard]] Part part_of(std::size_t record, Field field) const {
    return has_base && field == Field::weight && !demands[record].trained() ? Part::base
                                                                            : own_part(field);
  }

  [[nodiscard]] std::uint64_t weight_bytes() const {
    return bytes[Part::weight] + bytes[Part::base];
  }
  [[nodiscard]] std::uint64_t largest_op_bytes() const {
    return largest_bytes / 4 * 5 + kPageBytes;
  }

  [[nodiscard]] bool is_on_device(std::size_t record, Field field) const {
    return lives_on_device(placements[record].residence, field);
  }

  [[nodiscard]] std::uint64_t part_bytes(std::size_t record, Part part,
                                         std::size_t elements) const {
    std::uint64_t sum = 0;
    for (const Field field : kFields) {
      if (part_of(record, field) != part || is_on_device(record, field)) continue;
      sum += round_up(elements * demands[record].element_bytes[field], kPageBytes);
    }
    return sum;
  }

  /// For the fields from `spilled` on, and those on the device.
  [[nodiscard]] std::uint64_t staging_slot_bytes(Part spilled, std::size_t chunk) const {
    std::uint64_t most = 0;
    for (const std::size_t i : records) {
      if (!demands[i].trained()) continue;
      std::size_t each = 0;
      for (const Field field : kFields) {
        if (field == Field::carry) continue;  // An update does not use it.
        if (part_of(i, field) < spilled && !is_on_device(i, field)) continue;
        each += demands[i].element_bytes[field];
      }
      most = std::max(most, each * std::min(chunk, round_up(demands[i].elements, kBlockElements)));
    }
    return most;
  }

  std::span<const Demand> demands;
  std::span<const Placement> placements;
  std::vector<std::size_t> records;
  EnumArray<Part, std::uint64_t, kParts.size()> bytes;
  std::uint64_t largest_bytes = 0;
  bool has_base = false;
};

/// A plan in which the parts before `spilled` are in RAM, and those after it on disk.
///
/// Each pool is charged an amount that grows smoothly and no faster than the budget, whatever whole
/// slots it then gets. So the room for fields never shrinks as the budget grows.
class Layout {
 public:
  Layout(const Needs& needs, const Budgets& budgets, Part spilled)
      : needs_(needs), spilled_(spilled), chunk_(budgets.chunk_elements) {
    std::uint64_t budget_bytes = budgets.host_bytes;
    charged_chunk_ = chunk_;
    if (budgets.chunk_follows_budget) {
      budget_bytes = round_down(budget_bytes, kBudgetBytesPerChunkElement);
      charged_chunk_ = ideal_chunk_elements(budget_bytes);
    }
    staging_ = needs.staging_slot_bytes(spilled, charged_chunk_);
    has_write_pool_ = spilled <= Part::gradient && needs.bytes[Part::gradient] > 0;
    const bool base_streams = spilled != Part::nothing && needs.bytes[Part::base] > 0;
    has_read_pool_ = (spilled == Part::weight || base_streams) && budgets.discrete;
    if ((spilled == Part::weight || base_streams) && !budgets.discrete) {
      least_window_ = std::min(needs.largest_bytes, kLeastWindowBytes);
    }
    if (least_window_ > 0 && spilled != Part::weight) {
      // Adapters must not crowd the base's ops into tiles, nor those ops push adapters to the disk.
      const std::uint64_t others = budgets.activation_bytes + budgets.aside_bytes[Tier::host];
      least_window_ = std::max(least_window_,
                               std::min(needs.largest_op_bytes(), spare(budget_bytes, others) / 2));
    }

    fixed_bytes_ = round_up(budgets.activation_bytes, kPageBytes) + least_window_ +
                   kLeastStagingSlots * staging_ + kTransferBlocks * charged_chunk_ +
                   budgets.aside_bytes[Tier::host];
    const std::size_t transit_pools = (has_write_pool_ ? 1 : 0) + (has_read_pool_ ? 1 : 0);
    fixed_bytes_ +=
        (kScratchBuffers + transit_pools * kLeastTransitSlots) * charged_chunk_ * sizeof(float);
    for (const Part part : kParts) fixed_bytes_ += part < spilled ? needs.bytes[part] : 0;
    fits_ = fixed_bytes_ <= budget_bytes;
    room_ = spare(budget_bytes, fixed_bytes_);
  }

  [[nodiscard]] bool fits() const { return fits_; }

  void fill(Plan& plan) {
    plan.bytes[Tier::host] = fixed_bytes_;
    plan.bytes[Tier::host] += room_;
    size_pools(plan);
    if (spilled_ != Part::nothing) place_fields(plan);
    plan.bytes[Tier::host] -= room_;
  }

 private:
  std::uint64_t take(std::uint64_t bytes) {
    bytes = std::min(bytes, room_);
    room_ -= bytes;
    return bytes;
  }

  Pool pool(std::size_t least_slots, std::uint64_t charged_slot_bytes, std::uint64_t slot_bytes,
            std::uint64_t most_extra_bytes) {
    if (slot_bytes == 0) return {};
    const std::uint64_t bytes =
        least_slots * charged_slot_bytes +
        take(std::min(most_extra_bytes, (kMostSlots - least_slots) * charged_slot_bytes));
    return {std::min(bytes / slot_bytes, kMostSlots), slot_bytes};
  }

  Pool transit_pool() {
    return pool(kLeastTransitSlots, charged_chunk_ * sizeof(float), chunk_ * sizeof(float),
                room_ / 16);
  }

  void size_pools(Plan& plan) {
    // Room for the largest op comes first, since tiles change its rounding.
    std::uint64_t window = least_window_;
    if (window > 0) window += take(needs_.largest_op_bytes() - window);

    // A deep queue pays only when many chunks pass through it.
    const std::uint64_t extra_staging =
        spilled_ == Part::state
            ? spare(spare(needs_.bytes[Part::state], room_) / 2, kLeastStagingSlots * staging_)
            : room_ / 16;
    plan.staging_pool = pool(kLeastStagingSlots, staging_,
                             needs_.staging_slot_bytes(spilled_, chunk_), extra_staging);
    if (has_write_pool_) plan.write_pool = transit_pool();
    if (has_read_pool_) plan.read_pool = transit_pool();
    if (window > 0) {
      const std::uint64_t ample =
          std::max(2 * needs_.largest_bytes + kPageBytes,
                   std::min(needs_.weight_bytes() / 8, kAmpleHostWindowBytes));
      window += take(std::min(room_ / 4, spare(ample, window)));
      plan.window_bytes = round_down(window, kPageBytes);
    }
  }

  void place_fields(Plan& plan) {
    bool full = false;
    for (const std::size_t i : needs_.records) {
      const Demand& demand = needs_.demands[i];
      std::size_t kept = full ? 0 : demand.elements;
      if (needs_.part_bytes(i, spilled_, kept) > room_) {
        kept = room_ / needs_.part_bytes(i, spilled_, kBlockElements) * kBlockElements;
        full = true;
      }
      room_ -= needs_.part_bytes(i, spilled_, kept);
      for (const Field field : kFields) {
        const Part part = needs_.part_of(i, field);
        if (part < spilled_ || needs_.is_on_device(i, field)) continue;
        const std::size_t elements = part == spilled_ ? kept : 0;
        plan.placements[i].memory_elements[field] = elements;
        // A field's place on disk spans all of it, so that its split can move later.
        if (elements < demand.elements && !(field == Field::weight && demand.stays_in_file())) {
          plan.bytes[Tier::disk] += round_up(demand.bytes(field), kPageBytes);
        }
      }
    }
  }

  const Needs& needs_;
  Part spilled_;
  std::size_t chunk_;
  std::size_t charged_chunk_ = 0;
  std::uint64_t staging_ = 0;  ///< What a staging slot is charged.
  bool has_write_pool_ = false;
  bool has_read_pool_ = false;
  std::uint64_t least_window_ = 0;
  std::uint64_t fixed_bytes_ = 0;
  bool fits_ = false;
  std::uint64_t room_ = 0;
};

std::optional<Layout> best_layout(const Needs& needs, const Budgets& budgets) {
  for (const Part spilled :
       {Part::nothing, Part::base, Part::state, Part::gradient, Part::weight}) {
    if (Layout layout(needs, budgets, spilled); layout.fits()) return layout;
    if (!budgets.has_disk) break;
  }
  return std::nullopt;
}

std::string least_budget(const Needs& needs, Budgets budgets, bool has_disk) {
  budgets.has_disk = has_disk;
  return suggest_size([&](std::uint64_t bytes) {
    budgets.host_bytes = bytes;
    if (budgets.chunk_follows_budget) budgets.chunk_elements = default_chunk_elements(bytes);
    return best_layout(needs, budgets).has_value();
  });
}

[[noreturn]] void refuse(const Needs& needs, const Budgets& budgets) {
  std::string message = "host tier: ";
  const auto mention = [&](std::uint64_t bytes, const char* what) {
    if (bytes > 0) message += concat(format_size(bytes), " of ", what, ", ");
  };
  if (!budgets.has_disk) {
    mention(needs.weight_bytes(), "weights");
    mention(needs.bytes[Part::gradient], "gradients");
    mention(needs.bytes[Part::state], "optimizer state");
  }
  mention(budgets.activation_bytes, "activation_memory");
  mention(budgets.aside_bytes[Tier::host], "buffers for other ranks");
  if (message.ends_with(", ")) message.replace(message.size() - 2, 2, " and ");
  message +=
      concat("staging buffers do not fit in the ", format_size(budgets.host_bytes),
             " of host_memory; raise it to ", least_budget(needs, budgets, budgets.has_disk));
  if (!budgets.has_disk) {
    const auto& parts = needs.bytes.values;
    message += concat(", or pass nvme= with up to ",
                      format_size(std::accumulate(parts.begin(), parts.end(), std::uint64_t{0})),
                      " free and a host_memory of at least ", least_budget(needs, budgets, true));
  }
  throw CapacityError(message);
}

}  // namespace

void plan_host(std::span<const Demand> demands, const Budgets& budgets, Plan& plan) {
  const Needs needs(demands, plan);
  std::optional<Layout> layout = best_layout(needs, budgets);
  if (!layout) refuse(needs, budgets);
  layout->fill(plan);
}

}  // namespace tierflow
