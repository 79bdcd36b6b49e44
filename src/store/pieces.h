#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <tuple>

#include "store/record.h"
#include "store/window_policy.h"

namespace tierflow {

/// A weight, or whole pages of one, as the device uses it. Under the monitor.
struct Piece : Tenant {
  enum class State : std::uint8_t {
    stale,
    loading,  ///< The disk or the loader may write to `memory`.
    current,  ///< For work that waits for `hazards`.
  };

  Record* record = nullptr;
  std::size_t first_byte = 0;
  std::size_t size_bytes = 0;
  std::span<std::byte> memory;  ///< The record's mirror, a part of the window, or nothing.
  State state = State::stale;
  Hazards hazards;

  [[nodiscard]] bool placed() const { return !memory.empty(); }
  [[nodiscard]] bool filling() const { return state == State::loading; }
  [[nodiscard]] Home& home() const { return record->homes[Field::weight]; }
};

/// Gives each range of a weight a lasting identity, so that the order of use can be followed.
class Pieces {
 public:
  [[nodiscard]] Piece& operator[](PieceId id) { return pieces_[id]; }
  [[nodiscard]] std::deque<Piece>& all() { return pieces_; }

  /// Past a limit, a new piece takes the identity of one that is not placed or leased.
  Piece& intern(Record& record, std::size_t first_byte, std::size_t size_bytes);

  template <typename Visit>
  void for_each_of(const Record& record, const Visit& visit) {
    for (auto entry = ids_.lower_bound({record.id, 0, 0});
         entry != ids_.end() && std::get<0>(entry->first) == record.id; ++entry) {
      visit(pieces_[entry->second]);
    }
  }

 private:
  using Key = std::tuple<RecordId, std::size_t, std::size_t>;

  Piece& unused();

  std::deque<Piece> pieces_;
  std::map<Key, PieceId> ids_;
  std::size_t next_reused_ = 0;
};

}  // namespace tierflow
