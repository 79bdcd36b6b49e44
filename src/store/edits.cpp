#include "store/edits.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/rounding.h"
#include "store/record.h"

namespace tierflow {
namespace {

using cpu_adam::kBlockElements;

std::size_t mark_bytes(std::size_t elements) {
  return round_up(divide_up(elements, std::size_t{8}), kPageBytes);
}

std::uint16_t half_at(std::span<const std::byte> halves, std::size_t index) {
  std::uint16_t bits = 0;
  std::memcpy(&bits, &halves[2 * index], 2);
  return bits;
}

/// SplitMix64's finaliser. It is one to one, so a single change never leaves a drift of zero.
std::uint64_t drift_hash(std::size_t index, std::uint16_t bits) {
  std::uint64_t x = (index % kBlockElements) << 16 | bits;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31);
}

/// Calls `body(block, from, to)` for each block's part of a range of elements.
template <typename Body>
void for_blocks(std::size_t first, std::size_t count, const Body& body) {
  for (std::size_t from = first, to = 0; from < first + count; from = to) {
    to = std::min(round_down(from, kBlockElements) + kBlockElements, first + count);
    body(from / kBlockElements, from, to);
  }
}

}  // namespace

/// The pages of marks for a range of elements. Those of a block without drift mean nothing.
class Edits::Marks {
 public:
  Marks(const Edits& edits, std::size_t first, std::size_t count)
      : edits_(edits), first_byte_(round_down(first / 8, kPageBytes)) {
    const std::size_t size_bytes = mark_bytes(first + count) - first_byte_;
    if (!edits.memory_.bytes().empty()) {
      bytes_ = edits.memory_.bytes().subspan(first_byte_, size_bytes);
      return;
    }
    bytes_ = copy_.emplace(size_bytes).bytes();
    if (!edits.undone(first_byte_ * 8, size_bytes * 8)) transfer(nvme::Direction::read);
  }

  [[nodiscard]] bool has(std::size_t index) const {
    return (bytes_[index / 8 - first_byte_] & bit(index)) != std::byte{};
  }
  void set(std::size_t index) { bytes_[index / 8 - first_byte_] |= bit(index); }
  void clear_block(std::size_t block) {
    std::ranges::fill(bytes_.subspan(block * kBlockElements / 8 - first_byte_, kBlockElements / 8),
                      std::byte{});
  }
  void write_back() const {
    if (copy_) transfer(nvme::Direction::write);
  }

 private:
  static std::byte bit(std::size_t index) { return std::byte{1} << (index % 8); }

  void transfer(nvme::Direction direction) const {
    edits_.context_.disk->run({direction, edits_.record_.demand.name, Field::remainder,
                               edits_.disk_offset_bytes_ + first_byte_, bytes_});
  }

  const Edits& edits_;
  std::size_t first_byte_;
  std::optional<Mapping> copy_;
  std::span<std::byte> bytes_;
};

Edits::Edits(Context& context, const Record& record, std::uint64_t host_budget_bytes)
    : context_(context),
      record_(record),
      drifts_(divide_up(record.demand.elements, kBlockElements)) {
  const std::size_t size_bytes = mark_bytes(record.demand.elements);
  // A save takes its buffers only when it starts.
  const std::uint64_t taken_bytes =
      context.ledger.current_bytes[Tier::host] + kTransferBlocks * context.chunk_elements;
  if (context.disk && taken_bytes + size_bytes > host_budget_bytes) {
    disk_offset_bytes_ = context.disk->allocate(size_bytes);
  } else {
    memory_ = Block(context, Block::Kind::host, size_bytes);
  }
}

Edits::~Edits() {
  if (!memory_.bytes().empty()) return;
  context_.disk->free(disk_offset_bytes_, mark_bytes(drifts_.size() * kBlockElements));
}

void Edits::note(std::size_t first, std::span<const std::byte> before,
                 std::span<const std::byte> after) {
  Marks marks(*this, first, after.size() / 2);
  for_blocks(first, after.size() / 2, [&](std::size_t block, std::size_t from, std::size_t to) {
    std::uint64_t drift = drifts_[block];
    if (drift == 0) marks.clear_block(block);
    for (std::size_t i = from; i < to; ++i) {
      const std::uint16_t old_bits = half_at(before, i - first);
      const std::uint16_t new_bits = half_at(after, i - first);
      if (old_bits == new_bits) continue;
      drift += drift_hash(i, new_bits) - drift_hash(i, old_bits);
      marks.set(i);
    }
    drifts_[block] = drift;
  });
  marks.write_back();
}

bool Edits::undone(std::size_t first, std::size_t count) const {
  const std::size_t end = std::min(divide_up(first + count, kBlockElements), drifts_.size());
  for (std::size_t block = first / kBlockElements; block < end; ++block) {
    if (drifts_[block] != 0) return false;
  }
  return true;
}

void Edits::reset_marked(std::size_t first, std::span<const std::byte> weight,
                         std::span<std::byte> remainder) const {
  if (undone(first, weight.size() / 2)) return;
  const Marks marks(*this, first, weight.size() / 2);
  const std::size_t each = remainder_bytes(record_.dtype);
  std::vector<std::byte> reset(kBlockElements * each);
  for_blocks(first, weight.size() / 2, [&](std::size_t block, std::size_t from, std::size_t to) {
    if (drifts_[block] == 0) return;
    cpu_adam::reset_remainder(record_.dtype, weight.subspan(2 * (from - first), 2 * (to - from)),
                              std::span(reset).first((to - from) * each));
    for (std::size_t i = from; i < to; ++i) {
      if (marks.has(i))
        std::memcpy(&remainder[(i - first) * each], &reset[(i - from) * each], each);
    }
  });
}

}  // namespace tierflow
