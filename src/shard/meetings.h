#pragma once

// A collective works only if every rank starts the same one at the same place in its sequence. But
// ranks need not take the same path through a model: one may skip a layer, use other experts, or
// fill its bucket of gradients sooner. So no rank starts a transfer on its own. It comes to a
// meeting, which is a series of rounds of small messages.
//
// In a round, each rank says at which point of the step it stands, and what it wants. All ranks now
// have the same list, so all start the same transfers in the same order, also for wants that are
// not their own. The ranks at the earliest point then leave. The others stay for the next round,
// because those that left are behind them and may yet ask for their shards. That is why each pass
// ends with a meeting, and why a rank that is done cannot simply go on.

#include <optional>
#include <string>

#include "shard/reducer.h"
#include "shard/values.h"

namespace tierflow {

/// Where a rank stands, in the order in which it gets there in a step.
enum class Point : std::uint8_t {
  fetch,    ///< It needs something from the others.
  forward,  ///< The end of a forward pass.
  synchronize,
  bucket,       ///< Its bucket of gradients is full.
  micro_batch,  ///< The end of a backward pass that is not the step's last.
  backward,     ///< The end of the last.
  call,         ///< A call that all ranks make alike.
};

/// Gives ranks that take different paths one order of collectives. Belongs to the current caller.
class Meetings {
 public:
  Meetings(Core& core, Channel& channel, Gatherer& gatherer, Reducer& reducer, Values& values)
      : core_(core), channel_(channel), gatherer_(gatherer), reducer_(reducer), values_(values) {}

  /// Returns once no rank is before `point`.
  void meet(Point point) { meet({point}, {}); }
  /// Returns once all ranks make a call. Throws `UsageError` on all, unless their subjects are
  /// equal. A subject's first line names the call.
  void call(const std::string& subject);
  /// Has the others serve a read of this rank's.
  void read(const Source& source, Range elements, const Values::Visit& visit);

 private:
  struct Read {
    Source source;
    Range elements;  ///< Empty for none.
  };
  struct Stand {
    Point point = Point::fetch;
    Read read;
    std::uint64_t subject_checksum = 0;
    std::array<char, 80> title{};
  };

  /// Returns the stands of the last round.
  std::vector<Stand> meet(const Stand& mine, const Values::Visit& visit);
  void serve(std::span<const Stand> stands, std::span<const std::vector<Gatherer::Want>> wants,
             const Values::Visit& visit);
  void check_in_step(std::span<const Stand> stands);
  [[noreturn]] void refuse(const std::string& subject, int other);

  Core& core_;
  Channel& channel_;
  Gatherer& gatherer_;
  Reducer& reducer_;
  Values& values_;
};

}  // namespace tierflow
