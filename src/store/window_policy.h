#pragma once

// Weights that do not stay on the device pass through a window: one allocation, used as a ring, in
// which a new weight replaces the oldest. Three rules decide what it holds.
//
// 1. A weight stays while an op has it leased, and while its bytes are arriving.
// 2. The weights that the last step used next are "wanted". They may fill half of the window, and
//    are placed ahead of their use. The other half holds weights whose ops are enqueued and have
//    not run yet, since replacing those would make the copy wait for the device. While
//    micro-batches take turns, the present block is wanted too, and what came before it is long
//    done with, so the wanted ones may fill all.
// 3. An op gets all its weights together. It first tries to spare the wanted ones, then replaces
//    them, and at last starts again from the beginning of the ring.
//
// The policy moves no bytes. `WeightCache` fills the window from homes and `Gatherer` from other
// ranks, while `tierflow plan` only counts what would have to be fetched.

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <utility>

#include "store/use_order.h"
#include "store/window.h"

namespace tierflow {

/// What the policy knows of a weight, or of a part of one.
struct Tenant {
  PieceId id = 0;
  std::size_t room_bytes = 0;         ///< With padding. 0 if it needs no place in the window.
  std::optional<std::size_t> offset;  ///< Set while it has one.
  int leases = 0;
  std::uint64_t wanted_in = 0;  ///< The last look ahead that found it about to be used.
};

/// `Entry` is a `Tenant` that says whether it is `filling()`. Not thread-safe.
template <typename Entry>
class WindowPolicy {
 public:
  using Placed = std::function<void(Entry&, std::size_t offset)>;
  using Evicting = std::function<void(Entry&)>;

  /// `entries` is indexed by id. The hooks run after a place is given, and before it is taken away.
  WindowPolicy(std::deque<Entry>& entries, Placed placed, Evicting evicting)
      : entries_(entries), placed_(std::move(placed)), evicting_(std::move(evicting)) {}

  /// No entry may have a place.
  void resize(std::size_t size_bytes) { window_ = Window(size_bytes); }

  /// Marks as wanted the entries that are about to be used and that `counts`, and shows them to
  /// `visit` in the order of their use.
  template <typename Counts, typename Visit>
  void look_ahead(const Counts& counts, const Visit& visit) {
    ++look_aheads_;
    const std::size_t most_bytes = window_.size() / (order.is_in_round() ? 1 : 2);
    std::size_t wanted_bytes = 0;
    for (const std::span<const PieceId> ids : {order.round(), order.coming(kUsesAhead)}) {
      for (const PieceId id : ids) {
        Entry& entry = entries_[id];
        if (entry.wanted_in == look_aheads_ || !counts(entry)) continue;
        const bool is_first = wanted_bytes == 0;
        wanted_bytes += entry.room_bytes;
        if (entry.room_bytes > 0 && !is_first && wanted_bytes > most_bytes) continue;
        entry.wanted_in = look_aheads_;
        visit(entry);
      }
    }
  }

  [[nodiscard]] static bool lacks_place(const Entry* entry) {
    return entry->room_bytes > 0 && !entry->offset;
  }

  /// Places the leased entries of one op, or returns false. If it is hard, `settle` is called to
  /// let the fillings under way end.
  bool place_together(std::span<Entry* const> entries, const std::function<void()>& settle = {}) {
    const auto place_all = [&](bool spare_wanted) {
      return std::ranges::all_of(entries, [&](Entry* entry) {
        return !lacks_place(entry) || place(*entry, spare_wanted);
      });
    };
    const auto too_large = [&](const Entry* entry) { return entry->room_bytes > window_.size(); };
    if (std::ranges::any_of(entries, too_large)) return false;
    if (place_all(true) || place_all(false)) return true;
    if (settle) settle();
    if (place_all(false)) return true;
    // The op's own weights may lie in the way.
    for (Entry* entry : entries) {
      if (entry->leases == std::ranges::count(entries, entry)) evict(*entry);
    }
    window_.rewind();
    return place_all(false);
  }

  bool place(Entry& entry, bool spare_wanted = true) {
    const std::optional<std::size_t> offset = window_.find(entry.room_bytes, [&](PieceId id) {
      const Entry& other = entries_[id];
      return other.leases > 0 || other.filling() ||
             (spare_wanted && other.wanted_in == look_aheads_);
    });
    if (!offset) return false;
    for (const PieceId id : window_.overlapping(*offset, entry.room_bytes)) evict(entries_[id]);
    window_.insert(*offset, entry.room_bytes, entry.id);
    entry.offset = offset;
    placed_(entry, *offset);
    return true;
  }

  /// Does nothing to an entry that has no place.
  void evict(Entry& entry) {
    if (!entry.offset) return;
    evicting_(entry);
    window_.erase(*entry.offset);
    entry.offset.reset();
  }

  UseOrder order;

 private:
  static constexpr std::size_t kUsesAhead = 512;

  std::deque<Entry>& entries_;
  Placed placed_;
  Evicting evicting_;
  Window window_;
  std::uint64_t look_aheads_ = 1;
};

}  // namespace tierflow
