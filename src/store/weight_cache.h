#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "store/loader.h"
#include "store/store.h"

namespace tierflow {

/// What a lease holds.
struct Grant {
  std::vector<PieceId> pieces;                      ///< For `release`.
  std::vector<std::span<const std::byte>> weights;  ///< One for each request.
};

/// Brings the weights in the window and the mirrors up to date from their homes, on demand and
/// ahead of use. Calls wait for the disk, and never for the device.
class WeightCache {
 public:
  using Lock = Monitor::Lock;

  /// Bytes of a weight, within its size.
  struct Request {
    Record* record;
    std::size_t first_byte;
    std::size_t size_bytes;
  };

  WeightCache(Context& context, Store& store);

  /// Stops prefetching until `attach`, and waits for the loads under way.
  void pause();
  /// Frees the mirrors and the window. The device must be idle.
  void detach();
  void attach(const Plan& plan);
  /// Afterwards nothing more is enqueued on the device.
  void stop();

  /// Leases weights that are not `changing`, and orders `stream` after their arrival. Throws
  /// `CapacityError`, with nothing leased, if they do not fit in the window together.
  Grant acquire(Lock& lock, std::span<const Request> requests, Stream stream);
  /// `done` marks the end of the lease's work.
  void release(const Lock& lock, std::span<const PieceId> pieces, const Event& done);

  /// The weight's home is about to change. Sets `changing`, for the writer to clear.
  void invalidate(Lock& lock, Record& record);

  /// By their expected first use after the end of this step.
  void sort_by_next_use(const Lock& lock, std::vector<Record*>& records);
  void end_step(const Lock& /*lock*/) { policy_.order.stepped(); }
  void begin_turn(const Lock& /*lock*/, std::size_t index, bool more_follow) {
    policy_.order.begin_turn(index, more_follow);
  }

  [[nodiscard]] std::size_t window_bytes() const { return window_memory_.bytes().size(); }
  /// Whether the whole weight reaches the device through the window.
  [[nodiscard]] bool streams(const Record& record) const;

 private:
  /// What it takes in the window, or 0 if it is used where it lies.
  [[nodiscard]] std::size_t room_for(const Piece& piece) const;
  Piece& piece_for(const Request& request);
  /// Marks the pieces that are about to be used, and returns the first that is stale.
  Piece* look_ahead();
  /// False if they do not fit together.
  bool place_together(Lock& lock, std::span<Piece* const> pieces);
  void vacate(Piece& piece);
  [[noreturn]] void refuse(std::span<Piece* const> pieces) const;
  bool prefetch(Lock& lock);

  Context& context_;
  Store& store_;
  Block window_memory_;

  // Under the monitor.
  Pieces pieces_;
  WindowPolicy<Piece> policy_;
  bool prefetching_ = false;

  Loader loader_;
  Background prefetcher_;
};

}  // namespace tierflow
