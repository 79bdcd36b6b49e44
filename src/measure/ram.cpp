#include "measure/ram.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>

#include "base/rounding.h"
#include "measure/scale.h"
#include "measure/slices.h"
#include "memory/mapping.h"

namespace tierflow::measure {
namespace {

constexpr std::size_t kSliceBytesPerThread = 64 * kMiB;

void move_to_core(int core) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  CPU_SET(core, &cores);
  sched_setaffinity(0, sizeof(cores), &cores);
}

/// Divides `memory` among threads of its own, since oneTBB's belong to the whole process and must
/// not be moved. Blocks until they end.
void on_each_core(const NumaNode& node, std::span<std::byte> memory,
                  const std::function<void(std::span<std::byte>)>& work) {
  const std::size_t share_bytes = round_down(memory.size() / node.cores.size(), 64);
  std::vector<std::jthread> threads;
  threads.reserve(node.cores.size());
  for (std::size_t i = 0; i < node.cores.size(); ++i) {
    threads.emplace_back([&, i] {
      move_to_core(node.cores[i]);
      work(memory.subspan(i * share_bytes, share_bytes));
    });
  }
}

}  // namespace

Load scale_load(const cpu_adam::Workers& workers, std::span<std::byte> memory) {
  Slices slices(memory.size(), kSliceBytesPerThread * workers.threads());
  return repeating([&workers, memory, slices]() mutable {
    const auto [first, count] = slices.next();
    scale_in_place(workers, memory.subspan(first, count));
    return 2 * static_cast<double>(count);
  });
}

Load copy_load(const cpu_adam::Workers& workers, std::span<std::byte> memory) {
  const std::size_t half_bytes = memory.size() / 2;
  Slices slices(half_bytes, kSliceBytesPerThread * workers.threads());
  return repeating([&workers, memory, half_bytes, slices]() mutable {
    const auto [first, count] = slices.next();
    const std::span<std::byte> from = memory.subspan(first, count);
    workers.for_each(divide_up(count, kPieceBytes), [&](std::size_t piece) {
      const std::span<std::byte> rest = from.subspan(piece * kPieceBytes);
      std::memcpy(rest.data() + half_bytes, rest.data(), std::min(kPieceBytes, rest.size()));
    });
    return 2 * static_cast<double>(count);
  });
}

std::vector<NumaNode> usable_nodes() {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  sched_getaffinity(0, sizeof(allowed), &allowed);
  std::vector<NumaNode> nodes = read_numa_nodes();
  for (NumaNode& node : nodes) {
    std::erase_if(node.cores, [&](int core) { return !CPU_ISSET(core, &allowed); });
  }
  std::erase_if(nodes, [](const NumaNode& node) { return node.cores.empty(); });
  return nodes;
}

double scale_across(const NumaNode& user, const NumaNode& home, std::size_t size_bytes,
                    double seconds) {
  const Mapping memory(size_bytes);
  on_each_core(home, memory.bytes(),
               [](std::span<std::byte> share) { std::memset(share.data(), 1, share.size()); });

  std::atomic<std::uint64_t> moved_bytes = 0;
  const Stopwatch watch;
  on_each_core(user, memory.bytes(), [&](std::span<std::byte> share) {
    Slices slices(share.size(), kPieceBytes);
    do {
      const auto [first, count] = slices.next();
      scale_in_place(share.subspan(first, count));
      moved_bytes += 2 * count;
    } while (watch.seconds() < seconds);
  });
  return static_cast<double>(moved_bytes) / watch.seconds();
}

}  // namespace tierflow::measure
