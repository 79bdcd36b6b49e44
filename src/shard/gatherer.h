#pragma once

#include <compare>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "shard/tensors.h"
#include "shard/wire.h"

namespace tierflow {

/// Puts whole weights together in a window of its own, on demand and ahead of use: from the other
/// ranks at stage 3, and from local records before it. All but `release` is for the current caller.
///
/// Each rank decides alone what its window holds. The ranks agree only on what is sent.
class Gatherer {
 public:
  /// Some stripes of a weight.
  struct Want {
    RecordId tensor = 0;
    std::uint32_t first_stripe = 0;
    std::uint32_t stripes = 0;
    auto operator<=>(const Want&) const = default;  // NOLINT(modernize-use-nullptr): not a pointer
  };

  Gatherer(Context& context, const Sharding& sharding, Channel& channel, Wire& wire,
           Tensors& tensors);

  [[nodiscard]] std::size_t window_bytes() const { return memory_.bytes().size(); }
  /// Empties the window. Throws `UsageError` if a weight is leased.
  void resize(std::size_t window_bytes);
  /// Finishes every transfer.
  void finish();

  /// As in `WeightCache`. `meet` has all ranks `serve` what `take_wants` gives.
  Grant acquire(std::span<const Slice> slices, Stream stream, const std::function<void()>& meet);
  void release(std::span<const PieceId> pieces, const Event& done);

  [[nodiscard]] std::vector<Want> take_wants() { return std::exchange(wants_, {}); }
  /// All ranks call, with the same wants.
  void serve(std::span<const Want> wants);

  /// Throws `UsageError` if the weight is leased.
  void check_unused(const Sharded& tensor, const char* action);
  /// The weight has changed.
  void invalidate(RecordId tensor);
  void begin_turn(std::size_t index, bool more) { policy_.order.begin_turn(index, more); }
  [[nodiscard]] bool is_in_use();
  void stepped() { policy_.order.stepped(); }

 private:
  struct Whole : Tenant {
    Want want;
    std::span<std::byte> memory;  ///< Empty unless it is in the window.
    bool started = false;         ///< Its bytes are there, or on their way.
    std::vector<Ranks::Ticket> tickets;
    Hazards hazards;

    [[nodiscard]] bool filling() const { return !started; }
  };

  Whole& intern(const Want& want);
  Whole& whole_for(const Slice& slice);
  void take_back();
  /// Marks those that are about to be used, and returns the missing ones if it is time to ask.
  std::vector<Whole*> look_ahead(bool asks_anyway);
  void vacate(Whole& whole);
  void finish(Whole& whole, Stream stream);
  void assemble(Whole& whole);
  [[noreturn]] void refuse(std::span<Whole* const> wholes);

  Context& context_;
  const Sharding& sharding_;
  Channel& channel_;
  Wire& wire_;
  Tensors& tensors_;
  Block memory_;
  std::deque<Whole> wholes_;
  WindowPolicy<Whole> policy_;
  std::map<Want, PieceId> ids_;
  std::vector<Want> wants_;

  std::mutex returning_;
  std::vector<std::pair<PieceId, Event>> returned_;  ///< Under `returning_`.
};

}  // namespace tierflow
