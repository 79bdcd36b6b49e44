#include "store/loader.h"

#include <algorithm>
#include <cstring>

#include "base/rounding.h"

namespace tierflow {
namespace {

/// The user's own copies wait behind ours. This much takes a few milliseconds.
constexpr std::size_t kMostQueuedUploadBytes = 128 * kMiB;
/// Reads are kept in flight for this long at the best rate seen: enough to hide the disk's latency,
/// and little for a demand to wait behind.
constexpr double kDepthSeconds = 0.02;
constexpr std::size_t kLeastReadsInFlight = 4;

/// The leading bytes of the piece that its home has in RAM.
std::span<std::byte> in_memory(const Piece& piece) {
  const std::span<std::byte> memory = piece.home().memory.bytes();
  if (piece.first_byte >= memory.size()) return {};
  return memory.subspan(piece.first_byte,
                        std::min(piece.size_bytes, memory.size() - piece.first_byte));
}

}  // namespace

void Loader::detach() {
  const Lock lock = context_.monitor.lock();
  free_slots_.clear();
  slot_memory_ = {};
}

void Loader::attach(const Plan& plan) {
  slot_memory_ = Block(context_, Block::Kind::pinned, plan.read_pool.bytes());
  const Lock lock = context_.monitor.lock();
  for (const auto memory : plan.read_pool.cut(slot_memory_.bytes()))
    free_slots_.push_back({memory});
}

void Loader::start(const Lock& lock, Piece& piece) {
  Device& device = *context_.device;
  std::size_t done_bytes = 0;
  if (device.discrete()) {
    piece.hazards.wait_for_reads(device, device.upload_stream(), Wait::refresh_after_use);
  }
  // An upload from memory that is not pinned blocks, so the thread makes it without the lock.
  if (const auto source = in_memory(piece);
      device.discrete() && piece.home().memory.pinned() && !source.empty()) {
    device.upload(piece.memory, source);
    piece.home().hazards.after_read(uploaded(piece, source.size()));
    done_bytes = source.size();
  }
  if (done_bytes == piece.size_bytes) {
    piece.state = Piece::State::current;
    return;
  }
  piece.state = Piece::State::loading;
  loads_.push_back({&piece, done_bytes, done_bytes});
  background_.start([this](Lock& held) { return work(held); });
  background_.wake(lock);
}

void Loader::hurry(const Lock& /*lock*/, const Piece& piece) {
  loads_.splice(loads_.begin(), loads_, std::ranges::find(loads_, &piece, &Load::piece));
}

bool Loader::saturated(const Lock& /*lock*/) const {
  return std::ranges::any_of(
      loads_, [](const Load& load) { return load.started_bytes < load.piece->size_bytes; });
}

Event Loader::take_backlog(const Lock& /*lock*/) {
  if (queued_.size() <= 1 || queued_bytes_ <= kMostQueuedUploadBytes) return nullptr;
  Event oldest = std::move(queued_.front().done);
  queued_bytes_ -= queued_.front().bytes;
  queued_.pop_front();
  return oldest;
}

bool Loader::work(Lock& lock) {
  if (!arrived_.empty()) {
    const Read read = arrived_.front();
    arrived_.pop_front();
    if (!read.slot.empty()) {
      lock.unlock();
      context_.device->upload(read.target, read.slot.first(read.target.size()));
      lock.lock();
      free_slots_.push_back({read.slot, uploaded(*read.load->piece, read.target.size())});
    }
    finish(read.load, read.target.size());
    return true;
  }

  const auto load = std::ranges::find_if(
      loads_, [](const Load& one) { return one.started_bytes < one.piece->size_bytes; });
  if (load == loads_.end()) return false;
  if (load->started_bytes < in_memory(*load->piece).size()) {
    copy_from_memory(lock, load);
    return true;
  }
  const std::size_t depth_bytes =
      std::max(kLeastReadsInFlight * read_bytes(),
               static_cast<std::size_t>(best_bytes_per_second_ * kDepthSeconds));
  if (reading_bytes_ >= depth_bytes) return false;
  if (context_.device->discrete() && free_slots_.empty()) return false;
  start_read(lock, load);
  return true;
}

void Loader::copy_from_memory(Lock& lock, Loads::iterator load) {
  Device& device = *context_.device;
  Piece& piece = *load->piece;
  const std::span<std::byte> source = in_memory(piece);
  const std::span<std::byte> target = piece.memory;
  load->started_bytes = source.size();
  lock.unlock();
  if (device.discrete()) {
    device.upload(target, source);
  } else {
    std::memcpy(target.data(), source.data(), source.size());
  }
  lock.lock();
  if (device.discrete()) piece.home().hazards.after_read(uploaded(piece, source.size()));
  finish(load, source.size());
}

void Loader::start_read(Lock& lock, Loads::iterator load) {
  const Piece& piece = *load->piece;
  const std::size_t first_byte = load->started_bytes;
  Read read{load, piece.memory.subspan(first_byte,
                                       std::min(read_bytes(), piece.size_bytes - first_byte))};
  load->started_bytes += read.target.size();
  std::span<std::byte> pages(read.target.data(), round_up(read.target.size(), kPageBytes));

  if (Device& device = *context_.device; device.discrete()) {
    const Slot slot = std::move(free_slots_.front());
    free_slots_.pop_front();
    lock.unlock();
    block_on(device, slot.uploaded, Wait::weight_read_after_upload);
    device.note_host_access(slot.memory, Access::write);
    lock.lock();
    read.slot = slot.memory;
    pages = slot.memory.first(pages.size());
  }

  if (reading_bytes_ == 0) {
    sample_start_ = Clock::now();
    sample_bytes_ = 0;
  }
  reading_bytes_ += read.target.size();
  const Disk::Transfer transfer =
      piece.home().transfer(nvme::Direction::read, piece.first_byte + first_byte, pages);
  background_.transfer(
      lock, [&](auto done) { context_.disk->submit(transfer, std::move(done)); },
      [this, read](const Lock& /*held*/) { read_ended(read); });
  if (!saturated(lock)) context_.monitor.changed.notify_all();
}

void Loader::read_ended(const Read& read) {
  reading_bytes_ -= read.target.size();
  arrived_.push_back(read);
  sample_bytes_ += read.target.size();
  if (sample_bytes_ < 2 * kLeastReadsInFlight * read_bytes()) return;
  best_bytes_per_second_ = std::max(
      best_bytes_per_second_, static_cast<double>(sample_bytes_) / seconds_since(sample_start_));
  sample_start_ = Clock::now();
  sample_bytes_ = 0;
}

void Loader::finish(Loads::iterator load, std::size_t size_bytes) {
  load->finished_bytes += size_bytes;
  if (load->finished_bytes < load->piece->size_bytes) return;
  load->piece->state = Piece::State::current;
  loads_.erase(load);
  context_.monitor.changed.notify_all();
}

Event Loader::uploaded(Piece& piece, std::size_t size_bytes) {
  Device& device = *context_.device;
  Event done = device.record(device.upload_stream());
  piece.hazards.after_write(done);
  context_.ledger.moved(Route::upload, Field::weight, size_bytes);

  // Uploads end in order, so only the last that passes the limit needs to be remembered.
  queued_.push_back({done, std::max(size_bytes, kMostQueuedUploadBytes / 1024)});
  queued_bytes_ += queued_.back().bytes;
  while (queued_.size() > 2 && queued_bytes_ - queued_.front().bytes > kMostQueuedUploadBytes) {
    queued_bytes_ -= queued_.front().bytes;
    queued_.pop_front();
  }
  return done;
}

}  // namespace tierflow
