#include "store/activations.h"

#include <algorithm>
#include <utility>

#include "base/rounding.h"
#include "base/text.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

using nvme::Direction;

/// Reads ahead leave these slots free, so that a wrong guess cannot block a demand.
constexpr std::size_t kSpareSlots = 2;

template <typename Byte>
std::span<Byte> part_of(std::span<Byte> whole, std::size_t first_byte, std::size_t most_bytes) {
  return whole.subspan(first_byte, std::min(most_bytes, whole.size() - first_byte));
}

}  // namespace

Activations::Activations(Context& context, const Budgets& budgets)
    : context_(context), queue_(context, Awaited::activations) {
  resize(budgets.activation_bytes, activation_part_bytes(budgets));
  device_slots_ = DeviceSlots(context, activation_device_pool(budgets));
}

void Activations::detach(const Plan& plan) {
  if (plan.activation_bytes != host_bytes_) {
    {
      Monitor::Lock lock = context_.monitor.lock();
      context_.monitor.stall(lock, Awaited::activations, [&] {
        return std::ranges::all_of(stashes_,
                                   [](const auto& one) { return one.second.pending_writes == 0; });
      });
    }
    collect_dropped();
    if (!stashes_.empty()) return;
    queue_.flush();
    resize(0, 0);
  }
  device_slots_ = {};
}

void Activations::attach(const Plan& plan) {
  if (host_bytes_ == 0) resize(plan.activation_bytes, plan.activation_part_bytes);
  if (host_bytes_ == plan.activation_bytes)
    device_slots_ = DeviceSlots(context_, plan.activation_pool);
}

void Activations::resize(std::uint64_t host_bytes, std::size_t part_bytes) {
  host_bytes_ = part_bytes_ = 0;
  pages_.clear();
  free_pages_.clear();
  page_memory_ = {};
  queue_.resize({});
  if (host_bytes == 0) return;
  const auto [resident, transit] =
      activation_host_pools(host_bytes, part_bytes, static_cast<bool>(context_.disk));
  queue_.resize(transit);
  page_memory_ = Block(context_, Block::Kind::pinned, resident.bytes());
  for (const auto memory : resident.cut(page_memory_.bytes())) pages_.push_back({memory});
  for (Page& page : pages_) free_pages_.push_back(&page);
  host_bytes_ = host_bytes;
  part_bytes_ = part_bytes;
}

void Activations::begin_turn(std::size_t index) {
  if (index == 0) ++round_;
  turn_ = index;
}

std::optional<StashId> Activations::stash(std::span<const std::byte> values, Stream stream) {
  if (part_bytes_ == 0 || values.size() < least_stash_bytes(part_bytes_)) return std::nullopt;
  collect_dropped();
  Stash fresh{values.size()};
  if (!find_room(fresh)) return std::nullopt;
  const StashId id = next_id_++;
  fresh.rank = {round_, ~turn_, id};
  Stash& stash = stashes_.emplace(id, std::move(fresh)).first->second;

  Device& device = *context_.device;
  for (std::size_t i = 0; i < parts(stash); ++i) {
    const std::span<const std::byte> part = part_of(values, i * part_bytes_, part_bytes_);
    if (i < stash.pages.size()) {
      Page& page = *stash.pages[i];
      page.hazards.wait_for_reads(device, device.download_stream(), Wait::stash_after_restore);
      page.hazards.after_write(send(page.memory, part, stream));
    } else {
      DiskQueue::Slot& slot = queue_.take();
      queue_.write(slot, send(slot.memory, part, stream),
                   transfer(Direction::write, stash, i, slot), stash.pending_writes);
      unread_.insert(stash.rank);
    }
  }
  return id;
}

void Activations::restore(StashId id, std::span<std::byte> values, Stream stream) {
  collect_dropped();
  const auto entry = stashes_.find(id);
  if (entry == stashes_.end() || entry->second.size_bytes != values.size()) {
    throw UsageError(concat("there is no stash ", id, " of ", values.size(), " bytes"));
  }
  Stash& stash = entry->second;
  unread_.erase(stash.rank);
  {
    Monitor::Lock lock = context_.monitor.lock();
    context_.monitor.stall(lock, Awaited::activations, [&] { return stash.pending_writes == 0; });
  }

  Device& device = *context_.device;
  for (std::size_t i = 0; i < parts(stash); ++i) {
    const std::span<std::byte> part = part_of(values, i * part_bytes_, part_bytes_);
    read_ahead(stash);
    if (i < stash.pages.size()) {
      Page& page = *stash.pages[i];
      page.hazards.wait_for_write(device, device.upload_stream(), Wait::restore_after_stash);
      page.hazards.after_read(receive(part, page.memory, stream));
      continue;
    }
    if (stash.next_fetch == i) start_read(stash, queue_.take());
    DiskQueue::Slot& slot = *stash.fetched.extract(i).mapped();
    --fetched_slots_;
    queue_.await(slot);
    queue_.give_back(slot, receive(part, slot.memory, stream));
  }
  stash.next_fetch = stash.pages.size();

  for (const Rank& next : unread_) {
    if (!read_ahead(stashes_.at(std::get<2>(next)))) break;
  }
}

void Activations::drop(StashId id) {
  const Monitor::Lock lock = context_.monitor.lock();
  dropped_.push_back(id);
}

std::size_t Activations::parts(const Stash& stash) const {
  return divide_up(stash.size_bytes, part_bytes_);
}

std::uint64_t Activations::disk_bytes(const Stash& stash) const {
  return round_up(spare(stash.size_bytes, stash.pages.size() * part_bytes_), kPageBytes);
}

Disk::Transfer Activations::transfer(Direction direction, const Stash& stash, std::size_t part,
                                     const DiskQueue::Slot& slot) const {
  const std::size_t first_byte = (part - stash.pages.size()) * part_bytes_;
  return {direction, "a forward pass", std::nullopt, stash.disk_offset_bytes + first_byte,
          slot.memory.first(std::min(part_bytes_, disk_bytes(stash) - first_byte))};
}

bool Activations::find_room(Stash& stash) {
  stash.next_fetch = std::min(parts(stash), free_pages_.size());
  stash.pages.assign(free_pages_.rbegin(),
                     free_pages_.rbegin() + static_cast<std::ptrdiff_t>(stash.next_fetch));
  if (disk_bytes(stash) > 0) {
    if (!context_.disk) {
      context_.ledger.note_once(
          "activation_memory is full, so further activations stay on the device; raise it or pass "
          "nvme=");
      return false;
    }
    try {
      stash.disk_offset_bytes = context_.disk->allocate(disk_bytes(stash));
    } catch (const CapacityError&) {
      context_.ledger.note_once("the disk is full, so further activations stay on the device");
      return false;
    }
  }
  free_pages_.resize(free_pages_.size() - stash.pages.size());
  return true;
}

void Activations::collect_dropped() {
  std::vector<StashId> finished;
  {
    const Monitor::Lock lock = context_.monitor.lock();
    std::erase_if(dropped_, [&](StashId id) {
      const auto entry = stashes_.find(id);
      if (entry != stashes_.end() && entry->second.pending_writes > 0) return false;
      finished.push_back(id);
      return true;
    });
  }
  for (const StashId id : finished) {
    const auto node = stashes_.extract(id);
    if (node.empty()) continue;
    const Stash& stash = node.mapped();
    free_pages_.insert(free_pages_.end(), stash.pages.begin(), stash.pages.end());
    for (const auto& [part, slot] : stash.fetched) queue_.give_back(*slot, nullptr);
    fetched_slots_ -= stash.fetched.size();
    if (disk_bytes(stash) > 0) context_.disk->free(stash.disk_offset_bytes, disk_bytes(stash));
    unread_.erase(stash.rank);
  }
}

bool Activations::read_ahead(Stash& stash) {
  if (stash.next_fetch == parts(stash)) return true;
  {
    const Monitor::Lock lock = context_.monitor.lock();
    if (stash.pending_writes > 0) return false;
  }
  while (stash.next_fetch < parts(stash)) {
    DiskQueue::Slot* slot =
        fetched_slots_ + kSpareSlots < queue_.slots() ? queue_.try_take() : nullptr;
    if (slot == nullptr) return false;
    start_read(stash, *slot);
  }
  return true;
}

void Activations::start_read(Stash& stash, DiskQueue::Slot& slot) {
  queue_.read(slot, transfer(Direction::read, stash, stash.next_fetch, slot));
  stash.fetched.emplace(stash.next_fetch++, &slot);
  ++fetched_slots_;
}

Event Activations::send(std::span<std::byte> host, std::span<const std::byte> values,
                        Stream stream) {
  Device& device = *context_.device;
  if (!device.discrete()) {
    device.copy_in(stream, host, values);
    return nullptr;
  }
  const Stream down = device.download_stream();
  Event done;
  for (std::size_t first = 0; first < values.size(); first += device_slots_.slot_bytes()) {
    const auto piece = part_of(values, first, device_slots_.slot_bytes());
    DeviceSlots::Slot& slot = device_slots_.next();
    wait_for(device, stream, slot.free, Wait::stash_after_slot);
    device.copy_in(stream, slot.memory, piece);
    wait_for(device, down, device.record(stream), Wait::download_after_stash);
    device.download(host.subspan(first), slot.memory.first(piece.size()));
    slot.free = done = device.record(down);
  }
  context_.ledger.moved(Route::download, std::nullopt, values.size());
  return done;
}

Event Activations::receive(std::span<std::byte> values, std::span<const std::byte> host,
                           Stream stream) {
  Device& device = *context_.device;
  if (!device.discrete()) {
    device.copy_out(stream, values, host.first(values.size()));
    return nullptr;
  }
  const Stream up = device.upload_stream();
  Event done;
  for (std::size_t first = 0; first < values.size(); first += device_slots_.slot_bytes()) {
    const auto piece = part_of(values, first, device_slots_.slot_bytes());
    DeviceSlots::Slot& slot = device_slots_.next();
    wait_for(device, up, slot.free, Wait::restore_after_slot);
    device.upload(slot.memory, host.subspan(first, piece.size()));
    done = device.record(up);
    wait_for(device, stream, done, Wait::restore_after_upload);
    device.copy_out(stream, piece, slot.memory.first(piece.size()));
    slot.free = device.record(stream);
  }
  context_.ledger.moved(Route::upload, std::nullopt, values.size());
  return done;
}

}  // namespace tierflow
