#include "memory/mapping.h"

#include <sys/mman.h>

#include <cerrno>
#include <memory>
#include <system_error>

#include "base/rounding.h"
#include "base/text.h"
#include "tierflow/config.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

std::span<std::byte> checked(void* address, std::size_t size_bytes) {
  if (address == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr): the system's macro
    const std::string cause = std::generic_category().message(errno);
    throw CapacityError(concat("host tier: the system refused ", format_size(size_bytes), " (",
                               cause, "); lower host_memory and pass nvme="));
  }
  return {static_cast<std::byte*>(address), size_bytes};
}

}  // namespace

Mapping::Mapping(std::size_t size_bytes) {
  const std::size_t padded = round_up(size_bytes, kPageBytes);
  bytes_ = checked(
      mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), padded);
  // Both are only about speed. Without the second, a DataLoader's fork makes every page
  // copy-on-write, and the next update doubles the memory.
  madvise(bytes_.data(), padded, MADV_HUGEPAGE);
  madvise(bytes_.data(), padded, MADV_DONTFORK);
}

Mapping::~Mapping() { munmap(bytes_.data(), bytes_.size()); }

void Mapping::resize(std::size_t size_bytes) {
  const std::size_t padded = round_up(size_bytes, kPageBytes);
  bytes_ = checked(mremap(bytes_.data(), bytes_.size(), padded, MREMAP_MAYMOVE), padded);
}

void prefer_huge_pages(std::span<std::byte> bytes) {
  constexpr std::size_t kHugePageBytes = 2 * kMiB;
  void* first = bytes.data();
  std::size_t size_bytes = bytes.size();
  if (std::align(kHugePageBytes, kHugePageBytes, first, size_bytes) == nullptr) return;
  madvise(first, round_down(size_bytes, kHugePageBytes), MADV_HUGEPAGE);
}

}  // namespace tierflow
