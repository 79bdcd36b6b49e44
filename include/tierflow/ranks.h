#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tierflow/runtime.h"

// `docs/ranks.md` describes the stages.

namespace tierflow {

/// One rank's end of the collectives, for one runtime. All ranks make the same calls in the same
/// order, `finish` apart, and never two at once. A call throws if a rank is gone or stays away too
/// long.
class Ranks {
 public:
  /// A transfer that has been started.
  enum class Ticket : std::uint64_t {};

  virtual ~Ranks() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Host memory. Fills `all` with each rank's `mine`, in the order of ranks. Blocks, but not for
  /// the transfers under way.
  virtual void share(std::span<const std::byte> mine, std::span<std::byte> all) = 0;

  // These take device memory that is cut into one equal cell for each rank. They start after the
  // work on `stream`, and hold up no later work on it.

  /// Sends this rank's cell to all others, and fills theirs.
  virtual Ticket all_gather(std::span<std::byte> cells, Stream stream) = 0;
  /// Sends the first `used_bytes` of cell `r` of `from` to rank `r`, and fills those of cell `r` of
  /// `to` from there. This rank's own cells stay as they are.
  virtual Ticket all_to_all(std::span<std::byte> to, std::span<const std::byte> from,
                            std::size_t used_bytes, Stream stream) = 0;

  /// Orders `stream` after the transfer. Called once for each ticket, in any order.
  virtual void finish(Ticket ticket, Stream stream) = 0;
};

struct Shards;

/// A runtime whose records are sharded over ranks, with ZeRO. Sizes, indices and values are those
/// of whole tensors, and a gradient is the mean of what the ranks accumulate.
///
/// Each rank uses and accumulates what it needs, in its own order. A call that needs other ranks
/// blocks until they are inside a call that waits for ranks too, so end each pass with
/// `end_forward` or `end_backward`.
///
/// All ranks must make the same calls to `add`, `expect`, `reserve`, `plan_turns`, `update`,
/// `end_step`, `step`, `save` and `load`, to the writes, to `clear` of state, and to `read` of a
/// gradient. Otherwise all throw `UsageError`. So does an update whose gradients the ranks have not
/// cleared and scaled alike. Rank 0's values, `folder` and `others` count. Such a call fails on all
/// ranks or on none. `save` blocks, and so does `step` at stages 1 and 2. Memory is freed by the
/// first `add` or `reserve` after all ranks have called `remove`.
class ShardedRuntime final : public Runtime {
 public:
  /// All ranks call, with one `stage`: 1 shards the optimizer state, 2 also the gradients, and 3
  /// also the weights. What `config` leaves open, the ranks of a host divide.
  static std::shared_ptr<ShardedRuntime> start(const Config& config, std::shared_ptr<Ranks> ranks,
                                               int stage = 3);

  /// Waits for the ranks that may still need this one's weights.
  void end_forward();

  /// Waits for all ranks' gradients. Returns the records that any rank has accumulated to since
  /// the last call.
  std::vector<RecordId> end_backward();

  /// While set, backward passes are not the step's last, and the ranks may make different numbers
  /// of them. Stage 1 then sends nothing.
  void defer_reduction(bool defer);

  /// All ranks call, and get each one's text. Meanwhile they serve those that have yet to call.
  std::vector<std::string> share(const std::string& text);

  /// For tierflow's own use.
  explicit ShardedRuntime(std::shared_ptr<Shards> shards);
};

}  // namespace tierflow
