#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <span>

#include "base/background.h"
#include "store/pieces.h"

namespace tierflow {

/// Fills placed pieces from their homes. What is on disk goes through pinned slots to a discrete
/// device, and straight into the window otherwise. No call blocks, except `stop`.
class Loader {
 public:
  using Lock = Monitor::Lock;

  explicit Loader(Context& context) : context_(context), background_(context.monitor) {}

  /// Free and take the slots. The loader and the device must be idle.
  void detach();
  void attach(const Plan& plan);
  void stop() { background_.stop(); }

  /// Makes a stale piece current or, if that would block, loading. Signals `Monitor::changed`
  /// when a load ends, and when `saturated` turns false.
  void start(const Lock& lock, Piece& piece);
  /// Moves a loading piece to the front.
  void hurry(const Lock& lock, const Piece& piece);

  [[nodiscard]] bool idle(const Lock& /*lock*/) const { return loads_.empty(); }
  /// Whether a read is waiting for its turn, so that more loads would only queue.
  [[nodiscard]] bool saturated(const Lock& lock) const;
  /// If too many uploads are queued, gives the one to wait for before more are started.
  [[nodiscard]] Event take_backlog(const Lock& lock);

 private:
  struct Load {
    Piece* piece;
    std::size_t started_bytes;
    std::size_t finished_bytes;
  };
  using Loads = std::list<Load>;

  struct Slot {
    std::span<std::byte> memory;
    Event uploaded;
  };
  struct Read {
    Loads::iterator load;
    std::span<std::byte> target;
    std::span<std::byte> slot;  ///< Empty if the disk writes to the target itself.
  };
  struct QueuedUpload {
    Event done;
    std::size_t bytes;
  };

  bool work(Lock& lock);
  void copy_from_memory(Lock& lock, Loads::iterator load);
  void start_read(Lock& lock, Loads::iterator load);
  void read_ended(const Read& read);
  void finish(Loads::iterator load, std::size_t size_bytes);
  /// Notes an upload that has been enqueued, and returns its end.
  Event uploaded(Piece& piece, std::size_t size_bytes);
  [[nodiscard]] std::size_t read_bytes() const { return context_.chunk_elements * sizeof(float); }

  Context& context_;
  Block slot_memory_;

  // Under the monitor.
  Loads loads_;
  std::deque<Slot> free_slots_;
  std::deque<Read> arrived_;
  std::deque<QueuedUpload> queued_;
  std::size_t queued_bytes_ = 0;
  std::size_t reading_bytes_ = 0;
  Clock::time_point sample_start_;
  std::uint64_t sample_bytes_ = 0;
  double best_bytes_per_second_ = 0;

  Background background_;
};

}  // namespace tierflow
