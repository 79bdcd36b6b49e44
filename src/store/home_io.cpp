#include "store/home_io.h"

#include <algorithm>
#include <cstring>

#include "base/rounding.h"

namespace tierflow {
namespace {

/// The whole pages around the leading part of a range, as far as `buffer` reaches.
struct Pages {
  Pages(std::span<std::byte> buffer, std::size_t first_byte, std::size_t size_bytes)
      : first_page_byte(round_down(first_byte, kPageBytes)) {
    const std::size_t lead = first_byte - first_page_byte;
    wanted = buffer.subspan(lead, std::min(size_bytes, buffer.size() - lead));
    all = buffer.first(round_up(lead + wanted.size(), kPageBytes));
  }

  std::size_t first_page_byte;
  std::span<std::byte> wanted;
  std::span<std::byte> all;
};

std::span<std::byte> in_memory(const Home& home, std::size_t first_byte, std::size_t most_bytes) {
  const std::span<std::byte> rest = home.memory.bytes().subspan(first_byte);
  return rest.first(std::min(rest.size(), most_bytes));
}

}  // namespace

void HomeIo::allocate() {
  if (!scratch_.bytes().empty()) return;
  scratch_ = Block(context_, Block::Kind::pinned,
                   kScratchBuffers * context_.chunk_elements * sizeof(float));
}

void HomeIo::load(const Home& home, std::size_t first_byte, std::span<std::byte> values) {
  settle(home, Access::read);
  for (std::size_t done = 0; done < values.size();) {
    done += load_some(home, first_byte + done, values.subspan(done));
  }
}

void HomeIo::store(const Home& home, std::size_t first_byte, std::span<const std::byte> values) {
  settle(home, Access::write);
  for (std::size_t done = 0; done < values.size();) {
    done += store_some(home, first_byte + done, values.subspan(done));
  }
}

void HomeIo::fill(const Home& home, const FilePlace& from, std::size_t first_byte,
                  std::size_t end_byte) {
  for (std::size_t at = first_byte; at < end_byte; at += spare(0).size()) {
    const std::span<std::byte> part = spare(0).first(std::min(spare(0).size(), end_byte - at));
    from.file->read(from.offset_bytes + at, part);
    store(home, at, part);
  }
}

void HomeIo::copy(const Home& from, const Home& to) {
  const bool goes_up = to.memory.on_device();
  if (const Home& host = goes_up ? from : to;
      host.memory.pinned() && host.memory_bytes() == host.size_bytes) {
    Device& device = *context_.device;
    settle(from, Access::read);
    if (goes_up) {
      device.upload(to.memory.bytes(), from.memory.bytes());
      block_on(device, device.record(device.upload_stream()), Wait::host_refill_after_copy);
    } else {
      device.download(to.memory.bytes(), from.memory.bytes());
      block_on(device, device.record(device.download_stream()), Wait::host_access_after_copy);
    }
    context_.ledger.moved(goes_up ? Route::upload : Route::download, from.field, from.size_bytes);
    return;
  }
  for (std::size_t done = 0; done < from.size_bytes; done += spare(0).size()) {
    const std::span<std::byte> part =
        spare(0).first(std::min(spare(0).size(), from.size_bytes - done));
    load(from, done, part);
    store(to, done, part);
  }
}

void HomeIo::for_chunks(std::size_t first, std::size_t count,
                        const std::function<void(std::size_t, std::size_t)>& body) const {
  for (std::size_t done = 0; done < count; done += context_.chunk_elements) {
    body(first + done, std::min(context_.chunk_elements, count - done));
  }
}

std::span<std::byte> HomeIo::buffer(std::size_t index) const {
  const std::size_t size_bytes = scratch_.bytes().size() / kScratchBuffers;
  return scratch_.bytes().subspan(index * size_bytes, size_bytes);
}

void HomeIo::settle(const Home& home, Access access) {
  Monitor::Lock lock = context_.monitor.lock();
  context_.monitor.stall(lock, Awaited::gradients, [&] { return home.pending_writes == 0; });
  const Hazards hazards = home.hazards;
  lock.unlock();
  hazards.settle(*context_.device, access, Wait::host_access_after_device);
}

std::size_t HomeIo::load_some(const Home& home, std::size_t first_byte,
                              std::span<std::byte> values) {
  Device& device = *context_.device;
  std::span<std::byte> source;
  if (first_byte >= home.memory_bytes()) {
    const Pages pages(buffer(0), first_byte, values.size());
    context_.disk->run(home.transfer(nvme::Direction::read, pages.first_page_byte, pages.all));
    source = pages.wanted;
  } else if (home.memory.on_device()) {
    const auto part = in_memory(home, first_byte, std::min(values.size(), buffer(0).size()));
    source = buffer(0).first(part.size());
    device.download(source, part);
    block_on(device, device.record(device.download_stream()), Wait::host_access_after_copy);
    context_.ledger.moved(Route::download, home.field, part.size());
  } else {
    source = in_memory(home, first_byte, values.size());
  }
  device.note_host_access(source, Access::read);
  std::memcpy(values.data(), source.data(), source.size());
  return source.size();
}

std::size_t HomeIo::store_some(const Home& home, std::size_t first_byte,
                               std::span<const std::byte> values) {
  Device& device = *context_.device;
  const auto fill = [&](std::span<std::byte> target) {
    device.note_host_access(target, Access::write);
    std::memcpy(target.data(), values.data(), target.size());
    return target.size();
  };

  if (first_byte >= home.memory_bytes()) {
    const Pages pages(buffer(0), first_byte, values.size());
    const std::size_t end_byte = first_byte + pages.wanted.size();
    if (first_byte % kPageBytes != 0 ||
        (end_byte % kPageBytes != 0 && end_byte != home.size_bytes)) {
      context_.disk->run(home.transfer(nvme::Direction::read, pages.first_page_byte, pages.all));
    }
    fill(pages.wanted);
    context_.disk->run(home.transfer(nvme::Direction::write, pages.first_page_byte, pages.all));
    return pages.wanted.size();
  }
  if (!home.memory.on_device()) return fill(in_memory(home, first_byte, values.size()));

  const auto part = in_memory(home, first_byte, std::min(values.size(), buffer(0).size()));
  fill(buffer(0).first(part.size()));
  device.upload(part, buffer(0).first(part.size()));
  block_on(device, device.record(device.upload_stream()), Wait::host_refill_after_copy);
  context_.ledger.moved(Route::upload, home.field, part.size());
  return part.size();
}

}  // namespace tierflow
