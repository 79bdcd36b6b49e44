#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tierflow/types.h"

namespace tierflow {

/// The fields that only the optimizer uses.
inline constexpr std::array kStateFields{Field::remainder, Field::moment1, Field::moment2};

/// The fields of a rule's first `count` moments.
inline std::span<const Field> moment_fields(int count) {
  return std::span(kStateFields).subspan(1, count);
}

/// From the least on the device to the most.
enum class Residence : std::uint8_t {
  host,      ///< Lives on the host and the disk. A discrete device gets it through the window.
  mirrored,  ///< The same, but the device keeps a copy of the weight.
  summed,    ///< And the gradient lives on the device, so that micro-batches add to it there.
  device,    ///< All fields live on the device, which also updates them.
};

constexpr bool has_mirror(Residence residence) {
  return residence == Residence::mirrored || residence == Residence::summed;
}

/// Whether the field's home is the device.
constexpr bool lives_on_device(Residence residence, Field field) {
  return residence == Residence::device ||
         (residence == Residence::summed && (field == Field::gradient || field == Field::carry));
}

/// What one record needs.
struct Demand {
  std::string name;
  std::size_t elements = 0;
  PerField<std::size_t> element_bytes;  ///< 0 for a field that it does not have.
  /// Adding and reserving move no home up, so that they never need room in two tiers beyond what
  /// the new plan holds. At least `mirrored`.
  Residence highest = Residence::device;
  bool owned = true;     ///< In a sharded plan, false for a copy of what another rank updates.
  bool in_file = false;  ///< The weight lies in a model's file, which is never written.

  [[nodiscard]] std::uint64_t bytes(Field field) const { return elements * element_bytes[field]; }
  [[nodiscard]] bool trained() const { return element_bytes[Field::gradient] != 0; }
  /// Whether the weight needs no swap space.
  [[nodiscard]] bool stays_in_file() const {
    return in_file && !trained() && element_bytes[Field::remainder] == 0;
  }
  bool operator==(const Demand&) const = default;
};

/// What micro-batches need to take turns, a block at a time.
struct Turns {
  std::size_t micro_batches = 0;
  // The most that one turn uses.
  std::uint64_t weight_bytes = 0;
  std::uint64_t gradient_bytes = 0;
  std::size_t tensors = 0;
  std::size_t gradients = 0;  ///< Of those tensors, the trained ones.
  // As in `MicroBatches`.
  std::vector<std::uint64_t> saved_bytes;
  std::uint64_t live_bytes = 0;
  // With several ranks: what one micro-batch exchanges, and the window that a plan leaves aside.
  std::uint64_t exchanged_bytes = 0;
  std::size_t gather_window_bytes = 0;

  /// Grows to cover `other` too. False if it did already.
  bool add(const Turns& other);
  void add_exchange(std::span<const Demand> wholes, std::size_t window_bytes);
  bool operator==(const Turns&) const = default;
};

/// What a plan grants them, beside a larger window and more slots.
struct TurnRoom {
  std::size_t together = 1;
  bool holds_blocks = false;
  // With several ranks. The second is for the sums of a block's gradients.
  std::size_t gather_window_bytes = 0;
  std::size_t sum_bytes = 0;
};

struct Budgets {
  std::uint64_t host_bytes = 0;
  bool has_disk = false;
  bool long_sums = false;  ///< Whether 16-bit gradients get carries, if there is room.
  Turns turns;
  std::size_t most_part_bytes = std::size_t{4} << 20;  ///< Of an activation.
  bool discrete = false;                               ///< Whether there is a device tier at all.
  std::uint64_t device_bytes = 0;
  std::size_t device_granule_bytes = 256;
  std::size_t chunk_elements = 0;
  bool chunk_follows_budget = false;   ///< Whether it is `default_chunk_elements`.
  std::uint64_t activation_bytes = 0;  ///< The part of `host_bytes` for saved activations.
  PerTier<std::uint64_t> aside_bytes;  ///< The part of each budget for exchanges between ranks.
  bool accumulates = false;            ///< Whether a step has several micro-batches.
  std::uint64_t op_bytes = 0;          ///< The weights that one op is known to take together.
};

struct Placement {
  Residence residence = Residence::host;
  /// For each field, the leading elements that are in memory: all, or whole summary blocks. The
  /// rest is on disk.
  PerField<std::size_t> memory_elements;
};

/// Equal slots cut from one allocation.
struct Pool {
  std::size_t slots = 0;
  std::size_t slot_bytes = 0;

  [[nodiscard]] std::size_t bytes() const { return slots * slot_bytes; }
  [[nodiscard]] std::vector<std::span<std::byte>> cut(std::span<std::byte> memory) const;
};

struct Plan {
  bool carries = false;  ///< Whether it is for `with_carries` of the demands.
  TurnRoom turns;
  std::uint64_t activation_bytes = 0;  ///< That of the budgets, or else what turns need.
  std::size_t activation_part_bytes = 0;

  std::vector<Placement> placements;  ///< One for each demand.
  std::size_t window_bytes = 0;       ///< Weights that stream. In RAM, without a discrete device.
  Pool gradient_pool;                 ///< Device: gradients on their way to the host.
  Pool staging_pool;                  ///< Host: chunks between other tiers and the optimizer.
  Pool read_pool;                     ///< Host: weights between the disk and a discrete device.
  Pool write_pool;                    ///< Host: gradients between the device and the disk.
  Pool activation_pool;               ///< Device: activations on their way to and from the host.
  std::uint64_t device_budget_bytes = 0;  ///< The one that it was made for.
  PerTier<std::uint64_t> bytes;           ///< At most this much is held, padding included.
};

/// Places every record, or throws `CapacityError` with a budget that would do. A pure function.
/// A larger budget never gives a plan with more traffic to the tier below it.
Plan make_plan(std::span<const Demand> demands, const Budgets& budgets);

/// The same with a device budget of `wanted_bytes`, or as much more as it takes for no op to run in
/// tiles and for the host to hold the rest. `budgets.device_bytes` is the most.
Plan make_plan_near(std::span<const Demand> demands, const Budgets& budgets,
                    std::uint64_t wanted_bytes);

/// The unit in which activations move.
std::size_t activation_part_bytes(const Budgets& budgets);
Pool activation_device_pool(const Budgets& budgets);

/// How their RAM divides.
struct ActivationPools {
  Pool resident;
  Pool transit;  ///< Through which they pass to and from the disk.
};
ActivationPools activation_host_pools(std::uint64_t host_bytes, std::size_t part_bytes,
                                      bool has_disk);

/// A smaller activation would waste most of its part.
constexpr std::size_t least_stash_bytes(std::size_t part_bytes) { return part_bytes / 4; }

std::vector<Demand> with_carries(std::span<const Demand> demands);

/// Small budgets get small chunks, so that staging stays a few percent of them.
std::size_t default_chunk_elements(std::uint64_t host_bytes);

/// What an allocation takes from the device.
std::uint64_t device_cost(std::uint64_t size_bytes, std::size_t granule_bytes);

/// The most micro-batches that take turns. Each needs a thread.
inline constexpr std::size_t kMostTogether = 64;
/// A bf16 sum of up to this many terms is within 0.5% without a carry.
inline constexpr std::size_t kPlainTerms = 8;
/// Host buffers for copies outside the update: this many, each of one fp32 chunk.
inline constexpr std::size_t kScratchBuffers = 3;
/// Host buffers for a save or a load: this many, each of one byte for each element of a chunk.
inline constexpr std::size_t kTransferBlocks = 16;
/// Device bytes for each gradient's summary.
inline constexpr std::size_t kSummaryBytes = 512;
/// Weights in the window are aligned as PyTorch aligns tensors, so that cuBLAS picks the same
/// kernels.
inline constexpr std::size_t kWindowAlignmentBytes = 512;

}  // namespace tierflow
