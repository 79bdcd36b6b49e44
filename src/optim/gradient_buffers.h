#pragma once

// The device adds to a sum where it lies if it can: in a home on the device or, for `cpu`, in RAM.
// Any other part of a sum is brought into a slot, added to there, and sent home again. A discrete
// device has slots of its own for that, while `cpu` uses those through which the disk is written.
//
// When more micro-batches are about to add to the same gradient, the slot is simply kept. A few
// slots are never kept, so a gradient for which there is no room still passes.

#include <cstddef>
#include <deque>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "store/disk_queue.h"
#include "store/record.h"

namespace tierflow {

/// Belongs to the current caller. Calls may wait for the disk, and never for the device.
class GradientBuffers {
 public:
  /// A range of a gradient, and the same range of its carry.
  struct Part {
    std::size_t first_byte = 0;
    std::size_t size_bytes = 0;
  };

  /// A part of one field, in memory that the device computes on.
  struct Buffer {
    Record* record = nullptr;
    Home* home = nullptr;
    std::size_t first_byte = 0;
    std::span<std::byte> memory;
    std::span<std::byte> device_slot;  ///< At most one of the two is set.
    DiskQueue::Slot* disk_slot = nullptr;
  };

  explicit GradientBuffers(Context& context)
      : context_(context), queue_(context, Awaited::gradients) {}

  /// Replaces the slots. Flush and drain first.
  void resize(const Pool& device_pool, const Pool& disk_pool);

  /// Divides a gradient, and starts to read its old values. Each part must then be opened in turn:
  /// the gradient's and, `with_carry`, the carry's.
  [[nodiscard]] std::vector<Part> cut(Record& record, bool with_carry);
  /// Work on `stream` finds the old values in the buffer, unless the home is blank.
  [[nodiscard]] Buffer open(Record& record, Home& home, std::size_t first_byte,
                            std::size_t size_bytes, Stream stream);
  /// Sends it home after the record's last addition, unless it is to be held and there is room.
  void close(const Buffer& buffer, bool hold);

  void send_held();
  /// The same, and waits for the disk.
  void flush();

 private:
  struct DeviceSlot {
    std::span<std::byte> memory;
    Event free;  ///< The end of its last use.
  };
  /// At most one of the disk's slots.
  struct Read {
    const Home* home;
    Part part;
    DiskQueue::Slot* slot = nullptr;  ///< Set once it has started.
  };
  using Key = std::tuple<RecordId, Field, std::size_t>;

  [[nodiscard]] bool is_in_place(const Home& home, std::size_t first_byte) const;
  [[nodiscard]] std::size_t free_disk_slots() const;
  void read_ahead();
  void start(Read& read, DiskQueue::Slot& slot);
  DiskQueue::Slot& next_read();
  void upload(const Buffer& buffer);
  void send(const Buffer& buffer);
  Event download(const Buffer& buffer);

  Context& context_;
  Block device_memory_;
  std::size_t device_slot_bytes_ = 0;
  std::deque<DeviceSlot> device_slots_;  ///< Those not in use, the longest free first.
  std::size_t most_held_ = 0;
  std::map<Key, Buffer> held_;
  std::deque<Read> reads_;
  std::size_t started_reads_ = 0;
  DiskQueue queue_;
};

}  // namespace tierflow
