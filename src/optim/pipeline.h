#pragma once

// `step` does not update the records that live on the host. It queues a job for each, in the order
// in which the next forward pass will use them, and returns. The update then runs behind that pass,
// and an op waits only for the jobs of its own weights, which move to the front of the queue.
//
// One thread works through the queue in chunks. A chunk whose fields are all in RAM goes straight
// to the SIMD workers. Any other first gets a staging slot, into which the disk reads it, and from
// which the disk writes it back afterwards. With three slots or more, reading, computing and
// writing overlap. A gradient that lives on the device is downloaded into the slot likewise.
//
// The jobs that have a chunk to read, and those that have one in RAM to compute, each stand in a
// line of their own. So finding the next chunk takes one look, however many jobs are queued.
//
// A job is "published" once its new weight is home, which is all that an op needs, and "written"
// once its state is back on disk too. A save holds records back: their later jobs touch only the
// chunks that the save has already read.

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "base/background.h"
#include "optim/update_job.h"

namespace tierflow {

/// The deferred update of records that live on the host.
class Pipeline {
 public:
  using Lock = Monitor::Lock;
  using Deadline = Monitor::Deadline;
  static constexpr Deadline kNever = Monitor::kNever;

  enum class Until : std::uint8_t {
    published,  ///< The new weight is home, and the gradient is no longer needed.
    written,    ///< The state is back on disk too.
    saved,      ///< And no save has yet to read the record.
  };

  /// Its end drops what is queued, and waits for transfers in flight.
  explicit Pipeline(Context& context);

  /// Free and take the staging slots. The pipeline must be idle.
  void detach();
  void attach(const Plan& plan);

  /// The record's previous job and its gradient must be written. Clears `changing` when this one is
  /// published.
  void enqueue(const Lock& lock, const UpdateJob& job);

  /// Moves the records' jobs to the front, and waits. False at the deadline. Throws the first
  /// error.
  bool wait(Lock& lock, std::span<Record* const> records, Until until, Deadline deadline = kNever);
  bool wait_for_all(Lock& lock, Deadline deadline = kNever);

  /// For a save: jobs that are enqueued from now on keep off what has not been released.
  void hold(const Lock& lock, const Record& record);
  /// Whether the job from before `hold` is written. Signalled by `Monitor::changed`.
  [[nodiscard]] bool may_read_held(const Lock& lock, const Record& record) const;
  void release(const Lock& lock, const Record& record, std::size_t end_element);
  void release_all(const Lock& lock);

  [[nodiscard]] double update_seconds(const Lock& /*lock*/) const { return update_seconds_; }
  /// How often a job was looked at, to find work or to end a wait.
  [[nodiscard]] std::uint64_t looks(const Lock& /*lock*/) const { return looks_; }

 private:
  struct Progress;
  using Jobs = std::list<Progress>;
  using Line = std::list<Jobs::iterator>;
  using Place = std::optional<Line::iterator>;

  /// A job in progress. Positions and counts are in elements.
  struct Progress {
    UpdateJob job;
    Hazards weight_hazards;
    Hazards gradient_hazards;
    std::size_t split;  ///< From here on, some field is not in RAM.
    std::size_t next_in_memory;
    std::size_t next_on_disk;
    std::size_t unpublished;
    std::size_t unwritten;
    bool before_hold = false;
    bool awaited = false;
    // NOLINTBEGIN(readability-redundant-member-init): GCC wants them for designated initialisers.
    Place in_to_read{};
    Place in_to_compute{};
    // NOLINTEND(readability-redundant-member-init)
  };

  struct Chunk {
    Jobs::iterator progress;
    std::size_t first = 0;
    std::size_t count = 0;
    PerField<std::span<std::byte>> fields;
    PerField<bool> in_slot;     ///< These fields lie in the slot.
    std::span<std::byte> slot;  ///< Empty if all are in memory.
    int transfers = 0;          ///< In flight.
    Event downloaded;           ///< Of a gradient whose home is the device.
  };

  [[nodiscard]] Awaited holds_up(std::span<Record* const> records) const;
  /// Has the job stand in each line for which it has work that no save holds back, and in no other.
  void line_up(Jobs::iterator progress);
  void move_to_front(Jobs::iterator progress);
  bool work(Lock& lock);
  /// The leading elements that the job may change.
  [[nodiscard]] std::size_t open_elements(const Progress& progress) const;
  /// Ends the chunk early where a field passes from memory to disk.
  static Chunk cut(Jobs::iterator progress, std::size_t first, std::size_t most,
                   std::span<std::byte> slot);
  void start_reads(const Lock& lock);
  void start_transfers(const Lock& lock, std::list<Chunk>::iterator chunk,
                       nvme::Direction direction);
  /// Runs without the lock, since a copy to memory that is not pinned blocks.
  void start_downloads();
  void transfers_ended(std::list<Chunk>::iterator chunk, nvme::Direction direction);
  std::list<Chunk> take_batch();
  /// Runs without the lock. Returns the seconds in the kernel.
  double compute(const std::list<Chunk>& batch);
  void write_back(const Lock& lock, std::list<Chunk>& batch);
  void publish(const Chunk& chunk);
  void retire(const Chunk& chunk);

  Context& context_;
  Block staging_;
  std::vector<std::pair<Chunk*, Field>> to_download_;  ///< The thread's own.

  // Under the monitor.
  Jobs jobs_;
  Line to_read_;
  Line to_compute_;
  std::unordered_map<RecordId, Jobs::iterator> job_of_;
  std::unordered_map<RecordId, std::size_t> held_from_;
  std::vector<std::span<std::byte>> free_slots_;
  std::list<Chunk> in_transfer_;
  std::list<Chunk> staged_;
  double update_seconds_ = 0;
  std::uint64_t looks_ = 0;

  Background background_;
};

}  // namespace tierflow
