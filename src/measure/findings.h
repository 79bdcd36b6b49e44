#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "profile/profile.h"
#include "tierflow/types.h"

namespace tierflow::measure {

/// `mixed` reads a block and writes it back, as an update does.
enum class Pattern : std::uint8_t { read, write, mixed };
inline constexpr std::array kPatterns{Pattern::read, Pattern::write, Pattern::mixed};

template <typename Value>
using PerPattern = EnumArray<Pattern, Value, kPatterns.size()>;

constexpr std::string_view name(Pattern pattern) {
  return PerPattern<std::string_view>{{"read", "write", "mixed"}}[pattern];
}

struct RamRow {
  int threads = 0;
  double scale_bytes_per_second = 0;
  double copy_bytes_per_second = 0;
};

struct NumaRow {
  int core_node = 0;
  int memory_node = 0;
  int threads = 0;
  double scale_bytes_per_second = 0;
};

struct AdamRow {
  std::string instruction_set;
  int threads = 0;
  double elements_per_second = 0;
  double bytes_per_second = 0;
};

/// A request's latency runs from its submission to its callback.
struct DiskRate {
  double bytes_per_second = 0;
  double p50_seconds = 0;
  double p90_seconds = 0;
  double p99_seconds = 0;
};

struct DiskRow {
  IoSettings io;
  PerPattern<DiskRate> rates;
};

struct LinkRow {
  bool pinned = false;
  double upload_bytes_per_second = 0;
  double download_bytes_per_second = 0;
  double both_upload_bytes_per_second = 0;
  double both_download_bytes_per_second = 0;
};

struct TogetherRow {
  std::string load;
  double alone_bytes_per_second = 0;
  double together_bytes_per_second = 0;
};

struct MatmulRow {
  std::string device;
  std::string dtype;  ///< "bf16" or "fp32".
  double flops_per_second = 0;
};

/// What one run of `Bench` measured. Threads rise within each list, and the fastest instruction set
/// comes first.
struct Findings {
  Machine machine;
  std::string device;
  std::vector<std::filesystem::path> folders;
  std::uint64_t written_bytes = 0;
  double seconds = 0;

  std::vector<RamRow> ram;
  std::vector<NumaRow> numa;
  std::vector<AdamRow> adam;
  std::vector<DiskRow> disk;
  std::optional<DiskRow> best_disk;
  std::vector<LinkRow> link;
  std::vector<TogetherRow> together;
  std::vector<MatmulRow> matmul;

  std::map<std::string, std::string> absent;  ///< Why a part that was asked for has no figures.
  std::vector<std::string> notes;

  /// If so, the rates of copies are those of no hardware.
  [[nodiscard]] bool simulated() const { return device == "sim"; }
};

/// Leaves out what was simulated.
Profile to_profile(const Findings& findings);

}  // namespace tierflow::measure
