#include "store/disk.h"

#include <algorithm>
#include <iterator>
#include <system_error>
#include <utility>

#include "base/text.h"
#include "profile/training_io.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

Route route_of(const Disk::Transfer& transfer) {
  return transfer.direction == nvme::Direction::read ? Route::disk_read : Route::disk_write;
}

std::exception_ptr explain(const Disk::Transfer& transfer, const std::exception_ptr& cause) {
  try {
    std::rethrow_exception(cause);
  } catch (const std::exception& error) {
    const bool reading = transfer.direction == nvme::Direction::read;
    return std::make_exception_ptr(IoError(
        concat("disk tier: ", reading ? "reading" : "writing", " the ",
               transfer.field ? name(*transfer.field) : "activations", " of ", transfer.tensor,
               " failed: ", error.what(), "; check the drive, and resume from saved state")));
  }
}

}  // namespace

Disk::Disk(const Config& config, std::unique_ptr<nvme::Engine> engine, Ledger& ledger,
           Tracer* tracer)
    : ledger_(ledger), tracer_(tracer) {
  const auto [io, notes] = training_io(config);
  for (const std::string& note : notes) ledger.note_once(note);
  const char* setting = "io_engine";
  try {
    if (!engine) {
      nvme::EngineChoice choice = nvme::make_engine(io.engine, io.depth);
      if (!choice.fallback_reason.empty()) {
        ledger.note_once(
            concat("I/O runs on ", choice.engine->name(), ": ", choice.fallback_reason));
      }
      engine = std::move(choice.engine);
    }
    engine_name_ = engine->name();
    engine_ = engine.get();
    setting = "nvme";
    file_ = std::make_unique<nvme::SwapFile>(config.nvme, std::move(engine), io.block_bytes);
  } catch (const std::exception& error) {
    throw ConfigError(concat(error.what(), "; change ", setting, "="));
  }
  for (const std::string& note : file_->notes()) ledger.note_once(note);
}

std::uint64_t Disk::allocate(std::uint64_t size_bytes) {
  auto hole = std::ranges::find_if(holes_, [&](auto one) { return one.second >= size_bytes; });
  if (hole == holes_.end()) {
    const auto last = holes_.rbegin();
    const bool at_end = last != holes_.rend() && last->first + last->second == file_->size_bytes();
    grow_by(size_bytes - (at_end ? last->second : 0));
    hole = std::prev(holes_.end());
  }
  const auto [offset_bytes, hole_bytes] = *hole;
  holes_.erase(hole);
  if (hole_bytes > size_bytes) holes_.emplace(offset_bytes + size_bytes, hole_bytes - size_bytes);
  free_bytes_ -= size_bytes;
  return offset_bytes;
}

void Disk::free(std::uint64_t offset_bytes, std::uint64_t size_bytes) {
  free_bytes_ += size_bytes;
  if (const auto after = holes_.extract(offset_bytes + size_bytes)) size_bytes += after.mapped();
  const auto next = holes_.lower_bound(offset_bytes);
  if (next != holes_.begin() && std::prev(next)->first + std::prev(next)->second == offset_bytes) {
    std::prev(next)->second += size_bytes;
  } else {
    holes_.emplace(offset_bytes, size_bytes);
  }
}

void Disk::reserve(std::uint64_t size_bytes) {
  if (size_bytes > free_bytes_) grow_by(size_bytes - free_bytes_);
}

void Disk::grow_by(std::uint64_t size_bytes) {
  const std::uint64_t end_bytes = file_->size_bytes();
  try {
    file_->grow(end_bytes + size_bytes);
  } catch (const std::system_error& error) {
    throw CapacityError(concat("disk tier: ", error.what(),
                               "; free some space, add a folder to nvme= or raise host_memory"));
  }
  ledger_.took(Tier::disk, size_bytes);
  free(end_bytes, size_bytes);
}

void Disk::submit(const Transfer& transfer, std::function<void(std::exception_ptr)> done) {
  ledger_.moved(route_of(transfer), transfer.field, transfer.buffer.size());
  auto ended = [this, transfer, start = Clock::now(),
                done = std::move(done)](std::exception_ptr error) {
    trace(transfer, start);
    if (error && transfer.file == nullptr) error = explain(transfer, error);
    done(std::move(error));
  };
  if (transfer.file != nullptr) {
    transfer.file->submit(*engine_, transfer.offset_bytes, transfer.buffer, std::move(ended));
  } else {
    file_->submit(transfer.direction, transfer.offset_bytes, transfer.buffer, std::move(ended));
  }
}

void Disk::trace(const Transfer& transfer, Clock::time_point start) const {
  if (tracer_ == nullptr) return;
  tracer_->span(transfer.direction == nvme::Direction::read ? Lane::disk_read : Lane::disk_write,
                concat(transfer.tensor, ' ', transfer.field ? name(*transfer.field) : "activation"),
                start, Clock::now(), transfer.buffer.size());
}

void Disk::run(const Transfer& transfer) {
  ledger_.moved(route_of(transfer), transfer.field, transfer.buffer.size());
  try {
    const Clock::time_point start = Clock::now();
    if (transfer.file != nullptr) {
      transfer.file->read(transfer.offset_bytes, transfer.buffer);
    } else {
      file_->transfer(transfer.direction, transfer.offset_bytes, transfer.buffer);
    }
    trace(transfer, start);
  } catch (const std::system_error&) {
    std::rethrow_exception(explain(transfer, std::current_exception()));
  }
}

}  // namespace tierflow
