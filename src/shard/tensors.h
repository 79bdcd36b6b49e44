#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "plan/shard_plan.h"
#include "runtime/core.h"

namespace tierflow {

/// A stripe, and the local record of each side that this rank holds.
struct HeldStripe : Stripe {
  EnumArray<Side, std::optional<RecordId>, kSides.size()> records;
};

/// What a gradient has been through. Each rank clears and scales its own shards, so ranks whose
/// histories differ hold shards of different gradients.
struct GradientHistory {
  std::uint64_t arrivals = 0;  ///< Stripes from any rank, since it was cleared.
  double factor = 1;           ///< The product of its scalings, since then or since its last step.
};

/// A tensor of all ranks. As a record it has no memory: it says what is reserved, blank, scaled and
/// counted for the tensor as a whole, which is the same on each rank.
struct Sharded : Record {
  std::vector<HeldStripe> stripes;
  bool backlog = false;  ///< This rank holds gradients for others.
  GradientHistory history;

  /// The indices of the stripes that a range of elements touches.
  [[nodiscard]] Range stripes_of(Range elements) const;
};

/// The tensors, and the local records that hold this rank's share. Belongs to the current caller.
/// No call waits for another rank.
class Tensors {
 public:
  Tensors(const std::shared_ptr<Core>& core, const Sharding& sharding)
      : local(core), core_(*core), sharding_(sharding) {}

  /// Throws `UsageError` if there is no such tensor, or this rank has removed it.
  [[nodiscard]] Sharded& at(RecordId id);
  [[nodiscard]] Sharded& operator[](RecordId id) { return tensors_.at(id); }
  [[nodiscard]] std::size_t size() const { return tensors_.size(); }
  /// What the whole tensors need at present.
  [[nodiscard]] std::vector<Demand> demands() const;

  /// All or nothing.
  void add(std::span<const TensorSpec> specs);
  /// Undoes `add`.
  void keep_first(std::size_t count);
  /// Those that this rank has removed, and whose memory is still held.
  [[nodiscard]] std::vector<RecordId> unused() const;
  void free(std::span<const RecordId> ids);

  /// Makes room for this rank's share of `wholes`. All or nothing.
  void make_room(std::span<const Demand> wholes);
  /// Notes that there is room for them.
  void settle(std::span<const Demand> wholes);
  /// Both, for one field.
  void reserve(Sharded& tensor, Field field);

  /// Runs `body` on each of the tensor's local records that may hold the field, in the core's turn.
  void for_each_local(const Sharded& tensor, Field field, const std::function<void(Record&)>& body);

  /// The same for those that this rank owns.
  void for_each_own(const Sharded& tensor, const std::function<void(Record&)>& body);

  /// Copies a local weight to device memory, in the order of the upload stream.
  void copy_weight(RecordId record, std::span<std::byte> to);

  Runtime local;

 private:
  Core& core_;
  const Sharding& sharding_;
  std::deque<Sharded> tensors_;
};

}  // namespace tierflow
