#pragma once

// The two halves of `make_plan`.

#include <functional>

#include "base/rounding.h"
#include "plan/plan.h"

namespace tierflow {

/// Enough for tiles of a few rows.
inline constexpr std::uint64_t kLeastWindowBytes = 64 * kKiB;
inline constexpr std::uint64_t kBudgetBytesPerChunkElement = 512;

/// `default_chunk_elements`, before it is rounded down to a power of two.
std::size_t ideal_chunk_elements(std::uint64_t host_bytes);

/// `make_plan`, for the demands as they are.
Plan place(std::span<const Demand> demands, const Budgets& budgets);

/// Sets residences, the window and the gradient pool.
void plan_device(std::span<const Demand> demands, const Budgets& budgets, Plan& plan);

/// A device budget with which no op runs in tiles, and not much more than the least.
std::uint64_t untiled_device_bytes(std::span<const Demand> demands, const Budgets& budgets);

/// Divides the records that are not on the device between RAM and disk, and sets the host's pools.
void plan_host(std::span<const Demand> demands, const Budgets& budgets, Plan& plan);

/// Records of up to this size count as small.
std::size_t most_small_elements(std::span<const Demand> demands);

/// Indices in the order in which records get the faster tier: small ones, whose transfers are all
/// latency and padding, then first layers, which the next forward pass waits for.
std::vector<std::size_t> by_priority(std::span<const Demand> demands);

/// The least size that is `enough`, rounded up as a user would type it.
std::string suggest_size(const std::function<bool(std::uint64_t)>& enough);

}  // namespace tierflow
