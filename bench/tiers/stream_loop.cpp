// Plain loops over arrays of doubles in the style of STREAM, sharing no code with tierflow. Each
// thread keeps to its own part. Prints bytes read plus written a second, as JSON.

#include <sys/mman.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

/// The median over the passes, of which the first is left out. As in STREAM, the same threads do
/// all of them: a new thread can take milliseconds to reach an idle core.
double passes_per_second(std::size_t threads, const auto& work) {
  constexpr std::size_t kPasses = 19;
  std::vector<std::chrono::steady_clock::time_point> ends(kPasses + 1);
  std::barrier finished(static_cast<std::ptrdiff_t>(threads));
  std::vector<std::jthread> team;
  team.reserve(threads);
  for (std::size_t thread = 0; thread < threads; ++thread) {
    team.emplace_back([&, thread] {
      for (auto& end : ends) {
        work(thread);
        finished.arrive_and_wait();
        if (thread == 0) end = std::chrono::steady_clock::now();
      }
    });
  }
  team.clear();
  std::vector<double> seconds(kPasses);
  for (std::size_t pass = 0; pass < kPasses; ++pass) {
    seconds[pass] = std::chrono::duration<double>(ends[pass + 1] - ends[pass]).count();
  }
  std::sort(seconds.begin(), seconds.end());
  return 1 / seconds[kPasses / 2];
}

}  // namespace

int main(int argc, char** argv) {
  const std::size_t bytes = argc == 3 ? std::strtoull(argv[1], nullptr, 10) : 0;
  const std::size_t threads = argc == 3 ? std::strtoull(argv[2], nullptr, 10) : 0;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (threads == 0 ||
      memory == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr): the system's macro
    std::fputs("usage: stream_loop BYTES THREADS\n", stderr);
    return 1;
  }
  madvise(memory, bytes, MADV_HUGEPAGE);
  const std::size_t half = bytes / sizeof(double) / threads / 2;
  const auto part = [&](std::size_t thread) {
    return static_cast<double*>(memory) + 2 * half * thread;
  };
  const auto moved = static_cast<double>(2 * half * threads * sizeof(double));

  const double scale = passes_per_second(threads, [&](std::size_t thread) {
    double* a = part(thread);
    for (std::size_t i = 0; i < 2 * half; ++i) a[i] = 0.5 * a[i] + 1;
  });
  const double copy = passes_per_second(threads, [&](std::size_t thread) {
    double* a = part(thread);
    for (std::size_t i = 0; i < half; ++i) a[half + i] = a[i];
  });
  std::printf("{\"scale\": %.0f, \"copy\": %.0f}\n", 2 * moved * scale, moved * copy);
}
