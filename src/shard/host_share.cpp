#include "shard/host_share.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "base/text.h"
#include "checkpoint/format.h"
#include "device/device.h"
#include "memory/system_memory.h"
#include "runtime/settings.h"

namespace tierflow {
namespace {

cpu_set_t allowed_cores() {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  sched_getaffinity(0, sizeof(cores), &cores);
  return cores;
}

void move_near(const std::string& device) {
  const cpu_set_t allowed = allowed_cores();
  cpu_set_t near;
  CPU_ZERO(&near);
  for (const int core : cores_near(bus_address(device))) {
    if (CPU_ISSET(core, &allowed)) CPU_SET(core, &near);
  }
  if (CPU_COUNT(&near) > 0) sched_setaffinity(0, sizeof(near), &near);
}

Surroundings look_around(const Config& config) {
  // Containers of one host have names of their own, and share this.
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  if (boot.empty()) boot = concat(gethostid());
  std::string folders;
  for (const std::filesystem::path& folder : config.nvme) folders += concat(folder);
  const cpu_set_t cores = allowed_cores();
  const SystemMemory memory = read_system_memory();
  return {format::checksum_of(boot),
          format::checksum_of({reinterpret_cast<const char*>(&cores), sizeof(cores)}),
          format::checksum_of(folders),
          CPU_COUNT(&cores),
          memory.host_available_bytes,
          memory.own_bytes,
          config.host_memory_bytes.value_or(0),
          read_memory_limits(),
          read_core_limits()};
}

Message to_message(const Surroundings& one) {
  Message message;
  message.put(one.host).put(one.cores).put(one.folders).put(one.core_count);
  message.put(one.available_bytes).put(one.own_bytes).put(one.given_bytes);
  return message.put_all(one.memory_limits).put_all(one.core_limits);
}

Surroundings to_surroundings(Message& message) {
  const auto next = [&] { return message.take<std::uint64_t>(); };
  return {next(),
          next(),
          next(),
          message.take<int>(),
          next(),
          next(),
          next(),
          message.take_all<std::vector<MemoryLimit>>(),
          message.take_all<std::vector<CoreLimit>>()};
}

using Company = std::vector<const Surroundings*>;

/// The ranks on the host of `one` for which `also` holds.
template <typename Predicate>
Company beside(const Surroundings& one, std::span<const Surroundings> ranks,
               const Predicate& also) {
  Company found;
  for (const Surroundings& other : ranks) {
    if (other.host == one.host && also(other)) found.push_back(&other);
  }
  return found;
}

template <typename Limit>
bool is_among(const Limit& limit, const std::vector<Limit>& limits) {
  return std::ranges::count(limits, limit.group, &Limit::group) > 0;
}

/// RAM that several ranks draw on: their host's, or what a cgroup allows.
struct RamPool {
  std::uint64_t room_bytes;
  Company users;
};

std::vector<RamPool> pools_of(const Surroundings& one, std::span<const Surroundings> ranks) {
  std::vector<RamPool> pools{
      {one.available_bytes, beside(one, ranks, [](const Surroundings&) { return true; })}};
  for (const MemoryLimit& limit : one.memory_limits) {
    pools.push_back({limit.room_bytes, beside(one, ranks, [&](const Surroundings& other) {
                       return is_among(limit, other.memory_limits);
                     })});
  }
  return pools;
}

std::uint64_t wanted_bytes(const Surroundings& one, std::span<const Surroundings> ranks) {
  if (one.given_bytes != 0) return one.given_bytes;
  std::uint64_t bytes = one.available_bytes;
  for (const RamPool& pool : pools_of(one, ranks)) {
    bytes = std::min(bytes, default_host_bytes(pool.room_bytes) / pool.users.size());
  }
  return bytes;
}

void divide_ram(HostShare& share, const Surroundings& mine, std::span<const Surroundings> ranks) {
  const std::uint64_t wanted = wanted_bytes(mine, ranks);
  std::uint64_t budget = wanted;
  for (const RamPool& pool : pools_of(mine, ranks)) {
    // What the processes hold counts, since the tensors that are handed over get freed.
    std::uint64_t most = pool.room_bytes;
    double sum = 0;
    for (const Surroundings* user : pool.users) {
      most += user->own_bytes;
      sum += static_cast<double>(wanted_bytes(*user, ranks));
    }
    const double fitting = static_cast<double>(wanted) * static_cast<double>(most) / sum;
    if (sum <= static_cast<double>(most) || fitting >= static_cast<double>(budget)) continue;
    budget = static_cast<std::uint64_t>(fitting);
    share.note = concat("host_memory is ", format_size(wanted), ", but the system has only ",
                        format_size(most), " to give to the ", pool.users.size(),
                        " ranks that share it, so the budget is ", format_size(budget));
  }
  // A budget of 0 stays, to be refused like any that is too small.
  if (share.config.host_memory_bytes != 0) share.config.host_memory_bytes = budget;
}

int thread_share(const Surroundings& mine, std::span<const Surroundings> ranks) {
  const auto has_my_cores = [&](const Surroundings& other) { return other.cores == mine.cores; };
  int threads = mine.core_count / static_cast<int>(beside(mine, ranks, has_my_cores).size());
  for (const CoreLimit& limit : mine.core_limits) {
    const Company users = beside(
        mine, ranks, [&](const Surroundings& other) { return is_among(limit, other.core_limits); });
    threads = std::min(threads,
                       static_cast<int>(std::ceil(limit.cores)) / static_cast<int>(users.size()));
  }
  return std::max(1, threads);
}

}  // namespace

HostShare divide_host(Config config, std::span<const Surroundings> ranks, int rank) {
  const Surroundings& mine = ranks[rank];
  if (!config.threads) config.threads = thread_share(mine, ranks);
  if (!config.trace.empty()) {
    config.trace.replace_extension(concat(".rank", rank, config.trace.extension().string()));
  }
  // Where the folders do not divide, all ranks stripe over all of them.
  const Company users =
      beside(mine, ranks, [&](const Surroundings& other) { return other.folders == mine.folders; });
  if (config.nvme.size() % users.size() == 0) {
    const std::size_t count = config.nvme.size() / users.size();
    const std::size_t place = std::ranges::find(users, &mine) - users.begin();
    const auto own = std::span(config.nvme).subspan(place * count, count);
    config.nvme = std::vector(own.begin(), own.end());
  }
  HostShare share{std::move(config)};
  divide_ram(share, mine, ranks);
  return share;
}

std::vector<int> cores_near(const std::string& bus_address, const std::filesystem::path& root) {
  std::vector<int> cores;
  if (bus_address.empty()) return cores;
  std::ifstream list(root / "sys/bus/pci/devices" / bus_address / "local_cpulist");
  for (int first = 0; list >> first;) {
    int last = first;
    if (list.get() == '-') (list >> last).get();
    for (; first <= last && first < CPU_SETSIZE; ++first) cores.push_back(first);
  }
  return cores;
}

HostShare share_host(const Config& config, Channel& channel) {
  Surroundings mine;
  channel.propose([&] {
    if (!config.threads) move_near(config.device);
    mine = look_around(config);
  });
  std::vector<Surroundings> all;
  for (Message& message : channel.exchange(to_message(mine))) {
    all.push_back(to_surroundings(message));
  }
  HostShare share = divide_host(config, all, channel.rank());
  if (!config.threads)
    share.config.threads = default_threads(share.config.threads.value_or(1), config.device);
  return share;
}

}  // namespace tierflow
