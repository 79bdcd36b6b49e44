#include "store/weight_cache.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/rounding.h"
#include "base/text.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

using State = Piece::State;

constexpr std::size_t kLookAheadUses = 512;

}  // namespace

WeightCache::WeightCache(Context& context, Store& store)
    : context_(context),
      store_(store),
      loader_(context),
      prefetcher_(context.monitor, &context.monitor.changed) {}

void WeightCache::pause() {
  Lock lock = context_.monitor.lock();
  prefetching_ = false;
  context_.monitor.stall(lock, Awaited::weights, [&] { return loader_.idle(lock); });
}

void WeightCache::detach() {
  loader_.detach();
  for (Piece& piece : pieces_.all()) {
    piece = {piece.id, piece.record, piece.first_byte, piece.size_bytes};
  }
  for (Record& record : store_.records()) record.mirror = {};
  window_memory_ = {};
}

void WeightCache::attach(const Plan& plan) {
  const auto kind = context_.device->discrete() ? Block::Kind::device : Block::Kind::host;
  window_memory_ = Block(context_, kind, plan.window_bytes);
  loader_.attach(plan);
  for (Record& record : store_.records()) {
    if (record.residence != Residence::mirrored) continue;
    record.mirror = Block(context_, Block::Kind::device, record.demand.bytes(Field::weight));
  }

  const Lock lock = context_.monitor.lock();
  window_ = Window(plan.window_bytes);
  prefetching_ = plan.window_bytes > 0;
  for (Record& record : store_.records()) {
    const std::span<std::byte> mirror = record.mirror.bytes();
    if (mirror.empty()) continue;
    pieces_.intern(record, 0, mirror.size()).memory = mirror;
    prefetching_ = true;
  }
  if (prefetching_) prefetcher_.start([this](Lock& held) { return prefetch(held); });
}

void WeightCache::stop() {
  prefetcher_.stop();
  loader_.stop();
}

Grant WeightCache::acquire(Lock& lock, std::span<const Request> requests, Stream stream) {
  std::vector<Piece*> pieces;
  for (const Request& request : requests) {
    pieces.push_back(&piece_for(request));
    ++pieces.back()->leases;  // Now, so that the op's own weights do not evict each other.
  }
  if (!place_together(lock, pieces)) {
    for (Piece* piece : pieces) --piece->leases;
    refuse(pieces);
  }

  for (Piece* piece : pieces) {
    order_.used(piece->id);
    ++piece->record->leases;
    if (piece->placed() && piece->state == State::stale) loader_.start(lock, *piece);
  }
  const auto loading = [](const Piece* piece) { return piece->state == State::loading; };
  for (auto piece = pieces.rbegin(); piece != pieces.rend(); ++piece) {
    if (loading(*piece)) loader_.hurry(lock, **piece);
  }
  if (prefetching_) prefetcher_.wake(lock);
  context_.monitor.stall(lock, Awaited::weights,
                         [&] { return std::ranges::none_of(pieces, loading); });

  Grant grant;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const Piece& piece = *pieces[i];
    const Request& request = requests[i];
    grant.pieces.push_back(piece.id);
    if (piece.placed()) {
      piece.hazards.wait_for_write(*context_.device, stream, Wait::use_after_upload);
      grant.weights.emplace_back(
          piece.memory.subspan(request.first_byte - piece.first_byte, request.size_bytes));
    } else {
      piece.home().hazards.wait_for_write(*context_.device, stream, Wait::use_after_device_update);
      grant.weights.emplace_back(
          piece.home().memory.bytes().subspan(request.first_byte, request.size_bytes));
    }
  }
  return grant;
}

void WeightCache::release(const Lock& lock, std::span<const PieceId> pieces, const Event& done) {
  for (const PieceId id : pieces) {
    Piece& piece = pieces_[id];
    (piece.placed() ? piece.hazards : piece.home().hazards).after_read(done);
    --piece.leases;
    --piece.record->leases;
  }
  if (prefetching_) prefetcher_.wake(lock);
}

void WeightCache::invalidate(Lock& lock, Record& record) {
  record.changing = true;
  pieces_.for_each_of(record, [&](Piece& piece) {
    context_.monitor.stall(lock, Awaited::weights, [&] { return piece.state != State::loading; });
    piece.state = State::stale;
    if (streams(piece) && piece.placed()) evict(piece);
  });
}

void WeightCache::sort_by_next_use(const Lock& /*lock*/, std::vector<Record*>& records) {
  constexpr std::size_t kNever = std::numeric_limits<std::size_t>::max();
  const std::span<const PieceId> coming = order_.next_step();
  std::vector<std::size_t> first_use(store_.size(), kNever);
  for (std::size_t i = coming.size(); i-- > 0;) first_use[pieces_[coming[i]].record->id] = i;
  std::ranges::sort(records, {}, [&](const Record* record) {
    return std::pair(first_use[record->id], record->id);
  });
}

bool WeightCache::streams(const Piece& piece) const {
  const Home& home = piece.home();
  if (piece.record->residence != Residence::host || piece.size_bytes == 0 || home.size_bytes == 0) {
    return false;
  }
  return context_.device->discrete() || piece.first_byte + piece.size_bytes > home.memory_bytes();
}

std::size_t WeightCache::slot_bytes(const Piece& piece) const {
  return round_up(piece.size_bytes,
                  context_.device->discrete() ? kWindowAlignmentBytes : kPageBytes);
}

Piece& WeightCache::piece_for(const Request& request) {
  Record& record = *request.record;
  const Home& home = record.homes[Field::weight];
  if (request.size_bytes == 0) return pieces_.intern(record, 0, 0);
  const bool stays_whole = context_.device->discrete() ? record.residence != Residence::host
                                                       : home.memory_bytes() == home.size_bytes;
  if (stays_whole) return pieces_.intern(record, 0, home.size_bytes);
  // Whole pages suit the disk, and keep the alignment by which libraries choose their kernels.
  const std::size_t first_byte = round_down(request.first_byte, kPageBytes);
  const std::size_t end_byte =
      std::min(round_up(request.first_byte + request.size_bytes, kPageBytes), home.size_bytes);
  return pieces_.intern(record, first_byte, end_byte - first_byte);
}

Piece* WeightCache::look_ahead() {
  ++look_aheads_;
  Piece* first_stale = nullptr;
  // The other half holds weights whose use is enqueued and not finished.
  const std::size_t limit_bytes = window_bytes() / 2;
  std::size_t wanted_bytes = 0;
  for (const PieceId id : order_.coming(kLookAheadUses)) {
    Piece& piece = pieces_[id];
    if (piece.wanted_in == look_aheads_) continue;
    if (streams(piece)) {
      const bool is_first = wanted_bytes == 0;
      wanted_bytes += slot_bytes(piece);
      if (wanted_bytes > limit_bytes && !is_first) continue;
    } else if (!piece.placed()) {
      continue;
    }
    piece.wanted_in = look_aheads_;
    if (first_stale == nullptr && piece.state == State::stale) first_stale = &piece;
  }
  return first_stale;
}

bool WeightCache::place_together(Lock& lock, std::span<Piece* const> pieces) {
  const auto is_there = [&](const Piece* piece) { return piece->placed() || !streams(*piece); };
  const auto place_all = [&](bool spare_wanted) {
    return std::ranges::all_of(
        pieces, [&](Piece* piece) { return is_there(piece) || place(*piece, spare_wanted); });
  };
  if (std::ranges::all_of(pieces, is_there)) return true;
  const auto too_large = [&](const Piece* piece) {
    return streams(*piece) && slot_bytes(*piece) > window_bytes();
  };
  if (std::ranges::any_of(pieces, too_large)) return false;
  look_ahead();
  if (place_all(true) || place_all(false)) return true;

  // Loads under way may lie in the way, and so may the op's own pieces.
  const bool was_prefetching = std::exchange(prefetching_, false);
  context_.monitor.stall(lock, Awaited::weights, [&] { return loader_.idle(lock); });
  prefetching_ = was_prefetching;
  if (place_all(false)) return true;
  for (Piece* piece : pieces) {
    const bool only_ours = piece->leases == std::ranges::count(pieces, piece);
    if (streams(*piece) && piece->placed() && only_ours) evict(*piece);
  }
  window_.rewind();
  return place_all(false);
}

bool WeightCache::place(Piece& piece, bool spare_wanted) {
  const std::optional<std::size_t> offset = window_.find(slot_bytes(piece), [&](PieceId id) {
    const Piece& other = pieces_[id];
    return other.leases > 0 || other.state == State::loading ||
           (spare_wanted && other.wanted_in == look_aheads_);
  });
  if (!offset) return false;
  for (const PieceId id : window_.overlapping(*offset, slot_bytes(piece))) evict(pieces_[id]);
  window_.insert(*offset, slot_bytes(piece), piece.id);
  piece.memory = window_memory_.bytes().subspan(*offset, piece.size_bytes);
  return true;
}

void WeightCache::evict(Piece& piece) {
  Device& device = *context_.device;
  piece.hazards.wait_for_reads(device, device.upload_stream(), Wait::eviction_after_use);
  device.note_discarded(device.upload_stream(), piece.memory);
  window_.erase(piece.memory.data() - window_memory_.bytes().data());
  piece.memory = {};
  piece.state = State::stale;
  piece.hazards = {};
}

void WeightCache::refuse(std::span<Piece* const> pieces) const {
  std::size_t needed_bytes = 0;
  std::string names;
  for (const Piece* piece : pieces) {
    if (!streams(*piece)) continue;
    needed_bytes += slot_bytes(*piece);
    if (names.size() < 200) names += (names.empty() ? "" : ", ") + piece->record->demand.name;
  }
  const std::string_view tier = name(context_.device->discrete() ? Tier::device : Tier::host);
  throw CapacityError(concat(tier, " tier: one operation needs ", format_size(needed_bytes),
                             " of weights (", names, "), but the window has ",
                             format_size(window_bytes()),
                             needed_bytes <= window_bytes() ? " and other leases hold a part" : "",
                             "; raise ", tier, "_memory"));
}

bool WeightCache::prefetch(Lock& lock) {
  if (!prefetching_ || loader_.saturated(lock)) return false;
  Piece* next = look_ahead();
  if (next == nullptr || next->record->changing) return false;
  if (const Event backlog = loader_.take_backlog(lock)) {
    lock.unlock();
    block_on(*context_.device, backlog, Wait::prefetch_throttle);
    lock.lock();
    return true;
  }
  if (!next->placed() && !place(*next, true)) return false;
  loader_.start(lock, *next);
  return true;
}

}  // namespace tierflow
