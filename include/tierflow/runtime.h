#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tierflow/checkpoint.h"
#include "tierflow/config.h"
#include "tierflow/error.h"
#include "tierflow/optimizer.h"
#include "tierflow/stats.h"
#include "tierflow/types.h"

namespace tierflow {

class Backend;

struct TensorSpec {
  std::string name;
  std::size_t elements = 0;
  DType dtype = DType::fp32;
  DType gradient_dtype = DType::fp32;
  bool with_remainder = false;  ///< Reserve the remainder at once, for `write_master`.
  /// Moments are read and written as fp32 whatever this is. A tensor that is not whole blocks gets
  /// bf16 for int8.
  MomentType moment_type = MomentType::fp32;
  /// Only a first moment in fp32, for an optimizer that runs outside. It is placed as state is,
  /// takes room once it is reserved or written, and can be read, written, saved and loaded.
  bool state_only = false;
  /// Frozen bytes, such as a quantised weight or its scales. `elements` counts them, and the types
  /// mean nothing. It is leased, read, written, saved and loaded as any weight, and never trained.
  bool packed = false;
  /// If set, the weight starts as the bytes from that offset on. With a swap folder, and a file on
  /// a local disk, what RAM cannot hold is read from there until the weight is trained or written.
  /// The file is never written. If something else writes it meanwhile, a read throws `IoError`.
  std::filesystem::path file{};
  std::uint64_t file_offset_bytes = 0;
};

/// Asks for a record's gradient, and for its optimizer state unless `moments` is `kGradientOnly`.
struct Reservation {
  static constexpr int kGradientOnly = -1;
  RecordId record = 0;
  int moments = 2;  ///< See `moment_count`.
};

/// A range of a weight.
struct Slice {
  RecordId record = 0;
  std::size_t first_element = 0;
  std::size_t elements = 0;
};

struct Group {
  Hyperparameters hyper;
  std::vector<RecordId> records;
};

/// The micro-batches of one step, as the largest of them is expected to be.
struct MicroBatches {
  std::size_t count = 1;
  /// For each turn that one takes, the weights that it uses.
  std::vector<std::vector<RecordId>> turns;
  /// What one keeps on the device while it waits: activations that may be stashed, and all else.
  std::vector<std::uint64_t> saved_bytes;
  std::uint64_t live_bytes = 0;
};

struct TurnPlan {
  std::size_t together = 1;   ///< How many may take turns at a time. 1 is the plain order.
  bool stashes = false;       ///< Whether one should `stash` its activations before it waits.
  bool holds_blocks = false;  ///< Whether the weights and gradients of any turn have room.
};

struct GradientInfo {
  double norm = 0;  ///< The 2-norm.
  double max_magnitude = 0;
  bool finite = true;
};

struct Review {
  bool rebalance = false;  ///< Empty the allocator's cache, and call `Runtime::rebalance`.
  bool often = false;      ///< Report after each layer or so, since this pass may take more.
};

/// Read access to weights on the device, for work enqueued on the lease's stream before `release`.
class Lease {
 public:
  Lease(Lease&& other) noexcept = default;
  Lease& operator=(Lease&& other) noexcept;
  ~Lease() { release(); }

  /// The `index`th weight or slice that was asked for.
  [[nodiscard]] std::span<const std::byte> operator[](std::size_t index) const {
    return weights_.at(index);
  }

  /// Any thread may call. Does not wait for the stream.
  void release() noexcept;

 private:
  friend class Runtime;
  Lease() = default;

  std::shared_ptr<Backend> backend_;
  std::vector<std::uint32_t> pieces_;
  std::vector<std::span<const std::byte>> weights_;
  Stream stream_{};
};

/// Holds weights, gradients and optimizer state within the budgets, and updates them in the
/// background.
///
/// Any thread may call, and calls take turns. A call on a record first waits for that record's
/// queued update, and for no other. A call that would change or move a leased weight throws
/// `UsageError`. The first background error is thrown by every later call. Once the runtime and
/// its last lease have ended, queued updates are dropped and everything is freed.
class Runtime {
 public:
  using Timeout = std::chrono::milliseconds;
  static constexpr Timeout kForever = Timeout::max();

  explicit Runtime(const Config& config);
  /// For tierflow's own use.
  explicit Runtime(std::shared_ptr<Backend> backend);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  virtual ~Runtime();

  /// Adds tensors, in the order of their first use if that is known. All or nothing. Those without
  /// a file hold zeros.
  std::vector<RecordId> add(std::span<const TensorSpec> tensors);

  /// Frees records. Any later call on them throws `UsageError`.
  void remove(std::span<const RecordId> records);

  /// Throws the `CapacityError` that adding `tensors`, and reserving `moments` for each, would.
  /// Otherwise takes the disk space that they would need.
  void expect(std::span<const TensorSpec> tensors, std::optional<int> moments = std::nullopt);

  /// Makes room for training, moving state to lower tiers as needed. All or nothing. `accumulate`
  /// and `step` reserve what they lack, but one call for all records is faster and fails sooner.
  void reserve(std::span<const Reservation> reservations);

  /// Stores the records' moments in another type from now on. Where that is a change, they are
  /// dropped, and have to be reserved again.
  void set_moment_type(std::span<const RecordId> records, MomentType type);

  /// Brings the weights to the device together. Work on `stream` is ordered after their arrival.
  /// Throws `CapacityError` if they do not fit in the window; slices of `tile_bytes` do.
  [[nodiscard]] Lease acquire(std::span<const RecordId> records, Stream stream = {});
  [[nodiscard]] Lease acquire_slices(std::span<const Slice> slices, Stream stream = {});

  /// A size at which slices follow each other through the window without waiting.
  [[nodiscard]] std::size_t tile_bytes();

  /// Whether one lease of all these weights leaves the window room to fetch the next meanwhile.
  [[nodiscard]] bool fits_as_block(std::span<const RecordId> records);

  /// Copies an activation from device memory to RAM or disk, in the order of `stream`, so the
  /// caller may free it. Nothing if it should stay: it is small, or there is no room.
  [[nodiscard]] std::optional<StashId> stash(std::span<const std::byte> values, Stream stream = {});
  /// Copies it back to device memory, in the order of `stream`, and reads older ones ahead.
  void restore(StashId stash, std::span<std::byte> values, Stream stream = {});
  /// Frees it. Does not wait for its turn.
  void drop(StashId stash);

  /// Adds device memory to the gradient, in the order of `stream`. Never writes to `values`.
  /// From its ninth term on, a bf16 sum is kept in fp32. The room for that is planned by the first
  /// `acquire` or `accumulate` that expects such a term, and finds no lease held.
  void accumulate(RecordId record, DType dtype, std::span<const std::byte> values,
                  Stream stream = {});

  /// Makes room for micro-batches that pass each block in turn, as far as the budgets allow and it
  /// saves traffic. Plans again only if it is asked for more than before.
  [[nodiscard]] TurnPlan plan_turns(const MicroBatches& batches);
  /// The `index`th micro-batch of a round is about to pass the block. If `more_follow`, its
  /// gradients stay on the device. Index 0 sends home all that has stayed. Changes no result, apart
  /// from the rounding on several ranks.
  void begin_turn(std::size_t index, bool more_follow);

  /// Waits for the device to finish the last `accumulate`.
  [[nodiscard]] GradientInfo gradient_info(RecordId record);

  /// Multiplies the gradient. Moves no bytes: the factor is applied wherever it is next used.
  void scale_gradient(RecordId record, double factor);

  /// Queues one update for each record and returns. Gradients stay as they are. A step may have
  /// many such calls, as when each layer is updated once its gradient is whole.
  void update(std::span<const Group> groups, Stream stream = {});
  /// Counts a step. From here on, the uses of the last step are expected again and prefetched.
  void end_step(Stream stream = {}) { step({}, stream); }
  /// `update`, then `end_step`.
  void step(std::span<const Group> groups, Stream stream = {});

  /// Sets a gradient or a moment to zero, or a remainder to "the master equals the weight". Moves
  /// no bytes.
  void clear(RecordId record, Field field);

  /// Copy between a field, from `first_element` on, and host memory. Both block. Writing a weight
  /// resets its remainder where the bits change, unless the old values are written back before the
  /// next update.
  void read(RecordId record, Field field, std::size_t first_element, std::span<std::byte> values);
  void write(RecordId record, Field field, std::size_t first_element,
             std::span<const std::byte> values);

  /// Copy between the whole weight with its remainder, and fp32 values in host memory.
  void read_master(RecordId record, std::span<float> values);
  void write_master(RecordId record, std::span<const float> values);
  /// The same for a range.
  void read_master(RecordId record, std::size_t first_element, std::span<float> values);
  void write_master(RecordId record, std::size_t first_element, std::span<const float> values);

  /// Whether the master may hold more than the weight does.
  [[nodiscard]] bool has_remainder(RecordId record);

  /// Identifies the weight that the remainder completes. Save it with the remainder.
  [[nodiscard]] std::uint64_t remainder_checksum(RecordId record);

  /// Writes a saved remainder, before or after its weight. If the weight with that checksum has
  /// not been written by the next `step`, the remainder belongs to other values and is dropped.
  void restore_remainder(RecordId record, std::span<const std::byte> values,
                         std::uint64_t checksum);

  /// The updates that a record has had, which Adam's bias correction uses.
  [[nodiscard]] std::int64_t step_count(RecordId record);
  void set_step_count(RecordId record, std::int64_t count);

  /// Starts to write the records as their queued updates leave them, and returns. Later changes
  /// wait for the parts that are not yet read. Until the result is ready, `folder` holds what it
  /// held. A save first waits for the one before it, and so does the runtime's end.
  [[nodiscard]] Saving save(const std::filesystem::path& folder,
                            std::span<const NamedRecord> records,
                            std::vector<NamedBytes> others = {});

  /// Reads the checkpoint twice: to check all of it, and only then into the records. Until then,
  /// `cancelled`, which must not throw, is asked between tensors. State that the checkpoint lacks
  /// is cleared.
  void load(const Checkpoint& checkpoint, std::span<const NamedRecord> records,
            const std::function<bool()>& cancelled = {});

  /// Waits for the records' queued updates, and moves them to the front. False on timeout.
  bool wait(std::span<const RecordId> records, Timeout timeout = kForever);

  /// Waits for all queued updates, their disk writes and the device. False on timeout.
  bool synchronize(Timeout timeout = kForever);

  /// Tells the runtime what the caller holds on the device. Call it before `add`, each forward pass
  /// and each `step`, and now and then between. Does not block.
  ///
  /// Without `device_memory_bytes`, a runtime that gets these reports sizes itself to what the
  /// caller leaves, and any other keeps half of what was free. Under any budget, on one rank, they
  /// also let gradients move to the device once a step has had several micro-batches.
  [[nodiscard]] Review review(const DeviceUse& use);
  /// Moves records up or down, as `review` has found. Blocks. Does nothing while a weight is
  /// leased, or if there is no room. It needs no other rank.
  void rebalance();

  /// Does not wait for updates, and works after an error too.
  [[nodiscard]] Stats stats();

 protected:
  std::shared_ptr<Backend> backend_;
};

}  // namespace tierflow
