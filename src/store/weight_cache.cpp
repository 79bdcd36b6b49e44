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

}  // namespace

WeightCache::WeightCache(Context& context, Store& store)
    : context_(context),
      store_(store),
      policy_(
          pieces_.all(),
          [this](Piece& piece, std::size_t offset) {
            piece.memory = window_memory_.bytes().subspan(offset, piece.size_bytes);
          },
          [this](Piece& piece) { vacate(piece); }),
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
    piece = {{piece.id}, piece.record, piece.first_byte, piece.size_bytes};
  }
  for (Record& record : store_.records()) record.mirror = {};
  window_memory_ = {};
}

void WeightCache::attach(const Plan& plan) {
  const auto kind = context_.device->discrete() ? Block::Kind::device : Block::Kind::host;
  window_memory_ = Block(context_, kind, plan.window_bytes);
  loader_.attach(plan);
  for (Record& record : store_.records()) {
    if (!has_mirror(record.residence)) continue;
    record.mirror = Block(context_, Block::Kind::device, record.demand.bytes(Field::weight));
  }

  const Lock lock = context_.monitor.lock();
  policy_.resize(plan.window_bytes);
  for (Piece& piece : pieces_.all()) piece.room_bytes = room_for(piece);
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
    pieces.back()->room_bytes = room_for(*pieces.back());
    ++pieces.back()->leases;  // Now, so that the op's own weights do not evict each other.
  }
  if (!place_together(lock, pieces)) {
    for (Piece* piece : pieces) --piece->leases;
    refuse(pieces);
  }

  for (Piece* piece : pieces) {
    policy_.order.used(piece->id);
    ++piece->record->leases;
    if (piece->placed() && piece->state == State::stale) loader_.start(lock, *piece);
  }
  for (auto piece = pieces.rbegin(); piece != pieces.rend(); ++piece) {
    if ((*piece)->filling()) loader_.hurry(lock, **piece);
  }
  if (prefetching_) prefetcher_.wake(lock);
  context_.monitor.stall(lock, Awaited::weights,
                         [&] { return std::ranges::none_of(pieces, &Piece::filling); });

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
    context_.monitor.stall(lock, Awaited::weights, [&] { return !piece.filling(); });
    piece.state = State::stale;
    policy_.evict(piece);
  });
}

void WeightCache::sort_by_next_use(const Lock& /*lock*/, std::vector<Record*>& records) {
  if (records.size() < 2) return;
  constexpr std::size_t kNever = std::numeric_limits<std::size_t>::max();
  const std::span<const PieceId> coming = policy_.order.next_step();
  std::vector<std::size_t> first_use(store_.size(), kNever);
  for (std::size_t i = coming.size(); i-- > 0;) first_use[pieces_[coming[i]].record->id] = i;
  std::ranges::sort(records, {}, [&](const Record* record) {
    return std::pair(first_use[record->id], record->id);
  });
}

std::size_t WeightCache::room_for(const Piece& piece) const {
  if (piece.record->residence != Residence::host || piece.home().size_bytes == 0) return 0;
  if (context_.device->discrete()) return round_up(piece.size_bytes, kWindowAlignmentBytes);
  const bool is_in_ram = piece.first_byte + piece.size_bytes <= piece.home().memory_bytes();
  return is_in_ram ? 0 : round_up(piece.size_bytes, kPageBytes);
}

bool WeightCache::streams(const Record& record) const {
  const Home& home = record.homes[Field::weight];
  return context_.device->discrete() ? record.residence == Residence::host
                                     : home.memory_bytes() < home.size_bytes;
}

Piece& WeightCache::piece_for(const Request& request) {
  Record& record = *request.record;
  const Home& home = record.homes[Field::weight];
  if (request.size_bytes == 0) return pieces_.intern(record, 0, 0);
  if (!streams(record)) return pieces_.intern(record, 0, home.size_bytes);
  // Whole pages suit the disk, and keep the alignment by which libraries choose their kernels.
  const std::size_t first_byte = round_down(request.first_byte, kPageBytes);
  const std::size_t end_byte =
      std::min(round_up(request.first_byte + request.size_bytes, kPageBytes), home.size_bytes);
  return pieces_.intern(record, first_byte, end_byte - first_byte);
}

Piece* WeightCache::look_ahead() {
  Piece* first_stale = nullptr;
  policy_.look_ahead([](const Piece& piece) { return piece.room_bytes > 0 || piece.placed(); },
                     [&](Piece& piece) {
                       if (first_stale == nullptr && piece.state == State::stale)
                         first_stale = &piece;
                     });
  return first_stale;
}

bool WeightCache::place_together(Lock& lock, std::span<Piece* const> pieces) {
  if (std::ranges::none_of(pieces, WindowPolicy<Piece>::lacks_place)) return true;
  look_ahead();
  return policy_.place_together(pieces, [&] {
    const bool was_prefetching = std::exchange(prefetching_, false);
    context_.monitor.stall(lock, Awaited::weights, [&] { return loader_.idle(lock); });
    prefetching_ = was_prefetching;
  });
}

void WeightCache::vacate(Piece& piece) {
  Device& device = *context_.device;
  piece.hazards.wait_for_reads(device, device.upload_stream(), Wait::eviction_after_use);
  device.note_discarded(device.upload_stream(), piece.memory);
  piece.memory = {};
  piece.state = State::stale;
  piece.hazards = {};
}

void WeightCache::refuse(std::span<Piece* const> pieces) const {
  std::size_t needed_bytes = 0;
  std::string names;
  for (const Piece* piece : pieces) {
    if (piece->room_bytes == 0) continue;
    needed_bytes += piece->room_bytes;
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
  if (!next->placed() && !policy_.place(*next)) return false;
  loader_.start(lock, *next);
  return true;
}

}  // namespace tierflow
