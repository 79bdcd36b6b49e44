#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "device/hazards.h"
#include "store/device_slots.h"
#include "store/disk_queue.h"

namespace tierflow {

/// Keeps saved activations in pinned RAM and, once that is full, on disk. Reads them ahead, the
/// newest first. Belongs to the current caller, except for `drop`.
class Activations {
 public:
  Activations(Context& context, const Budgets& budgets);

  /// Free and take the pools. Those of the host stay while they hold a stash, or fit the plan. The
  /// device must be idle.
  void detach(const Plan& plan);
  void attach(const Plan& plan);

  /// Of micro-batches that take turns, the first gets its stashes back first.
  void begin_turn(std::size_t index);

  /// Copies device memory out, in the order of `stream`. Nothing if it is too small to be worth
  /// that, or if there is no room.
  std::optional<StashId> stash(std::span<const std::byte> values, Stream stream);
  /// Copies it back. Throws `UsageError` for an unknown stash or another size.
  void restore(StashId id, std::span<std::byte> values, Stream stream);
  /// Any thread may call. The room comes back during a later `stash` or `restore`.
  void drop(StashId id);

 private:
  /// Pinned, and of one part's size.
  struct Page {
    std::span<std::byte> memory;
    Hazards hazards;
  };
  /// Its round, its turn counted backward, and its id. The greatest is expected first.
  using Rank = std::tuple<std::uint64_t, std::size_t, StashId>;
  /// Equal parts, of which the first are in RAM.
  struct Stash {
    std::size_t size_bytes = 0;
    std::vector<Page*> pages;
    std::uint64_t disk_offset_bytes = 0;
    int pending_writes = 0;                           ///< Under the monitor.
    std::map<std::size_t, DiskQueue::Slot*> fetched;  ///< By part. Their reads have started.
    std::size_t next_fetch = 0;
    Rank rank;
  };

  [[nodiscard]] std::size_t parts(const Stash& stash) const;
  [[nodiscard]] std::uint64_t disk_bytes(const Stash& stash) const;
  [[nodiscard]] Disk::Transfer transfer(nvme::Direction direction, const Stash& stash,
                                        std::size_t part, const DiskQueue::Slot& slot) const;
  void resize(std::uint64_t host_bytes, std::size_t part_bytes);
  bool find_room(Stash& stash);
  void collect_dropped();
  /// Starts reads while slots can be spared. False once they cannot.
  bool read_ahead(Stash& stash);
  void start_read(Stash& stash, DiskQueue::Slot& slot);
  /// Both return the end of the device's use of the host memory.
  Event send(std::span<std::byte> host, std::span<const std::byte> values, Stream stream);
  Event receive(std::span<std::byte> values, std::span<const std::byte> host, Stream stream);

  Context& context_;
  std::uint64_t host_bytes_ = 0;
  std::size_t part_bytes_ = 0;
  Block page_memory_;
  std::vector<Page> pages_;
  std::vector<Page*> free_pages_;
  DeviceSlots device_slots_;
  std::map<StashId, Stash> stashes_;
  std::set<Rank, std::greater<>> unread_;  ///< Those with parts on disk, until first restored.
  std::size_t fetched_slots_ = 0;
  StashId next_id_ = 0;
  std::uint64_t round_ = 0;
  std::size_t turn_ = 0;
  std::vector<StashId> dropped_;  ///< Under the monitor.
  DiskQueue queue_;
};

}  // namespace tierflow
