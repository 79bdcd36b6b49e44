#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "store/piece_id.h"

namespace tierflow {

/// Says where weights lie in the device's window. It is a ring: new weights replace the oldest,
/// whose uses are the most likely to have finished. Offsets and sizes are bytes.
class Window {
 public:
  explicit Window(std::size_t size = 0) : size_(size) {}

  [[nodiscard]] std::size_t size() const { return size_; }
  /// The next place that overlaps no piece which `must_stay`.
  [[nodiscard]] std::optional<std::size_t> find(
      std::size_t size, const std::function<bool(PieceId)>& must_stay) const;
  [[nodiscard]] std::vector<PieceId> overlapping(std::size_t offset, std::size_t size) const;

  /// The place must be free.
  void insert(std::size_t offset, std::size_t size, PieceId piece);
  void erase(std::size_t offset) { slots_.erase(offset); }
  /// Makes the next search begin at the start.
  void rewind() { head_ = 0; }

 private:
  struct Slot {
    std::size_t end;
    PieceId piece;
  };
  using Slots = std::map<std::size_t, Slot>;

  [[nodiscard]] Slots::const_iterator first_ending_after(std::size_t offset) const;

  std::size_t size_;
  std::size_t head_ = 0;
  Slots slots_;
};

}  // namespace tierflow
