#include "plan/shard_plan.h"

#include <algorithm>

#include "base/rounding.h"
#include "tierflow/cpu_adam/arguments.h"

namespace tierflow {
namespace {

constexpr std::uint64_t kBucketsInBudget = 64;
/// Large enough to hide the latency of a collective.
constexpr std::uint64_t kAmpleHostBucketBytes = 16 * kMiB;
constexpr std::uint64_t kAmpleDeviceBucketBytes = 64 * kMiB;
/// A tile takes a quarter of the window, and the stripes at its two ends another.
constexpr std::uint64_t kLeastWindowStripes = 8;
/// Keeps the kernels' loads aligned.
constexpr std::size_t kPartAlignmentElements = 8;

}  // namespace

Range Range::overlap(const Range& other) const {
  const std::size_t from = std::max(first, other.first);
  return {from, spare(std::min(end(), other.end()), from)};
}

Range Stripe::of(Side side, int rank) const {
  const std::size_t own = range.first + std::min(rank * part_elements, range.count);
  const std::size_t after = std::min(own + part_elements, range.end());
  if (side == Side::before) return {range.first, own - range.first};
  return side == Side::own ? Range{own, after - own} : Range{after, range.end() - after};
}

bool Sharding::holds(Side side, Field field) const {
  return side == Side::own || (field == Field::weight && stage < 3) ||
         (field == Field::gradient && stage < 2);
}

std::size_t Sharding::cell_bytes() const {
  constexpr std::size_t kBlockBytes = cpu_adam::kBlockElements * sizeof(float);
  const std::uint64_t bucket = std::min(least_budget_bytes / kBucketsInBudget,
                                        discrete ? kAmpleDeviceBucketBytes : kAmpleHostBucketBytes);
  return std::max(round_down(bucket / ranks, kBlockBytes), kBlockBytes);
}

std::vector<Stripe> Sharding::cut(std::size_t elements) const {
  std::vector<Stripe> stripes;
  for (std::size_t first = 0; first < elements; first = stripes.back().range.end()) {
    const std::size_t rest = elements - first;
    std::size_t part =
        std::min(round_down(rest / ranks, cpu_adam::kBlockElements), cell_bytes() / sizeof(float));
    // A tensor of whole blocks may have int8 moments.
    const bool is_blocks = elements % kMomentBlockElements == 0;
    if (part == 0) {
      part = round_up(divide_up(rest, ranks),
                      is_blocks ? kMomentBlockElements : kPartAlignmentElements);
    }
    stripes.push_back({{first, std::min(rest, ranks * part)}, part});
  }
  return stripes;
}

Demand Sharding::demand(const Demand& whole, const Stripe& stripe, Side side) const {
  const bool has_copy = whole.element_bytes[Field::weight] > 0 && holds(side, Field::weight);
  Demand result{whole.name, side == Side::own || has_copy ? stripe.of(side, rank).count : 0};
  result.owned = side == Side::own;
  result.in_file = whole.in_file;
  for (const Field field : kFields) {
    if (holds(side, field)) result.element_bytes[field] = whole.element_bytes[field];
  }
  return result;
}

std::vector<Demand> Sharding::demands(std::span<const Demand> wholes) const {
  std::vector<Demand> result;
  for (const Demand& whole : wholes) {
    for (const Stripe& stripe : cut(whole.elements)) {
      for (const Side side : kSides) {
        if (Demand part = demand(whole, stripe, side); part.elements > 0) {
          result.push_back(std::move(part));
        }
      }
    }
  }
  return result;
}

std::size_t Sharding::gather_window_bytes(std::span<const Demand> wholes) const {
  std::uint64_t all = 0;
  std::uint64_t largest = 0;
  std::uint64_t largest_stripe = 0;
  for (const Demand& whole : wholes) {
    const std::size_t each = whole.element_bytes[Field::weight];
    std::uint64_t bytes = 0;
    for (const Stripe& stripe : cut(whole.elements)) {
      bytes += ranks * stripe.part_elements * each;
      largest_stripe = std::max(largest_stripe, ranks * stripe.part_elements * each);
    }
    bytes = round_up(bytes, kWindowAlignmentBytes);
    all += bytes;
    largest = std::max(largest, bytes);
  }
  const std::uint64_t ample = std::max(3 * largest, 4 * bucket_bytes());
  const std::uint64_t wanted =
      std::max(kLeastWindowStripes * largest_stripe, std::min(least_budget_bytes / 3, ample));
  return round_up(std::min(all, wanted), kPageBytes);
}

PerTier<std::uint64_t> Sharding::aside_bytes(std::size_t window_bytes,
                                             std::size_t granule_bytes) const {
  PerTier<std::uint64_t> bytes;
  if (discrete) {
    bytes[Tier::device] =
        device_cost(window_bytes, granule_bytes) + device_cost(wire_bytes(*this), granule_bytes);
  } else {
    bytes[Tier::host] = window_bytes + wire_bytes(*this);
  }
  bytes[Tier::host] += cell_bytes();
  return bytes;
}

std::uint64_t sharding_budget_bytes(const Budgets& budgets) {
  return budgets.discrete ? std::min(budgets.device_bytes, 8 * budgets.host_bytes)
                          : budgets.host_bytes;
}

std::size_t wire_bytes(const Sharding& sharding) {
  return kBuckets * sharding.bucket_bytes() + sharding.cell_bytes() + kPageBytes;
}

}  // namespace tierflow
