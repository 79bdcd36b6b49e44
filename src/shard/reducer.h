#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "shard/tensors.h"
#include "shard/wire.h"

namespace tierflow {

/// Sends each part of a gradient to its owner, in buckets, while backward goes on. The owner adds
/// the parts in fp32, in the order of ranks. Belongs to the current caller.
///
/// Each rank fills its bucket in its own order, and tells the others what lies where.
class Reducer {
 public:
  /// A stripe's parts, each at this offset in its owner's cell.
  struct Entry {
    RecordId tensor = 0;
    std::uint32_t stripe = 0;
    std::uint64_t offset_bytes = 0;
  };
  using Entries = std::vector<Entry>;

  /// `meet` has all ranks `send` what they have `pending`.
  Reducer(Core& core, const Sharding& sharding, Channel& channel, Wire& wire, Tensors& tensors,
          std::function<void()> meet)
      : core_(core),
        device_(*core.context->device),
        sharding_(sharding),
        channel_(channel),
        wire_(wire),
        tensors_(tensors),
        meet_(std::move(meet)) {}

  /// With `may_keep`, a rank that holds whole gradients sends nothing yet.
  void accumulate(Sharded& tensor, DType dtype, std::span<const std::byte> values, Stream stream,
                  bool may_keep);
  /// While set, gradients are summed on this rank, as far as there is room, and not yet sent.
  void hold(bool more_follow) { holding_ = more_follow; }
  void make_room_for_sums(const TurnRoom& room);
  /// Passes on the sums that no last term has.
  void send_sums();
  /// Puts all that was kept into buckets.
  void send_backlog();

  [[nodiscard]] const Entries& pending() const { return pending_; }
  /// All ranks call, with each one's entries.
  void send(std::vector<Entries> all);
  /// Adds what is on its way to this rank.
  void complete();

  /// All ranks call, with nothing pending. Afterwards each knows every changed gradient's norm.
  void share_summaries();
  void changed(Sharded& tensor) { changed_.insert(tensor.id); }
  /// The tensors that any rank has sent a gradient for since the last call.
  [[nodiscard]] std::vector<RecordId> take_arrivals();

  void clear(Sharded& tensor);

 private:
  using Fill = std::function<void(const HeldStripe& stripe, int owner, std::span<std::byte> to)>;

  struct Flight {
    Ranks::Ticket ticket;
    Wire::Bucket from;
    std::vector<Entries> entries;
  };

  /// The gradients of micro-batches that take turns.
  struct Sum {
    DType dtype;
    std::span<std::byte> values;
    Stream stream;
    bool may_keep;
  };

  void pass_on(Sharded& tensor, DType dtype, std::span<const std::byte> values, Stream stream,
               bool may_keep);
  void send_sum(Sharded& tensor);
  /// `fill` writes each part that is not empty, in the order of `stream`.
  void push(const Sharded& tensor, Stream stream, const Fill& fill);
  void send_backlog(Sharded& tensor);
  void add_to_own(RecordId own, DType dtype, std::span<const std::byte> values, Stream stream);
  void add_arrived(const Flight& flight);
  void touch(Sharded& tensor);

  Core& core_;
  Device& device_;
  const Sharding& sharding_;
  Channel& channel_;
  Wire& wire_;
  Tensors& tensors_;
  std::function<void()> meet_;

  Wire::Bucket filling_ = Wire::Bucket::gradients0;
  Entries pending_;
  std::size_t used_bytes_ = 0;
  Event free_;  ///< The end of the last use of that bucket.
  Event cast_;  ///< The last use of the sums, or of the summary that they share with casts.
  std::optional<Flight> flight_;
  std::set<RecordId> changed_;
  std::set<RecordId> arrivals_;

  bool holding_ = false;
  bool sums_are_wide_ = false;
  Block sum_memory_;
  std::size_t used_sum_bytes_ = 0;
  std::map<RecordId, Sum> sums_;
};

}  // namespace tierflow
