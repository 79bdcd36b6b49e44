#include "measure/options.h"

#include <algorithm>
#include <iomanip>
#include <span>

#include "base/rounding.h"
#include "base/text.h"
#include "profile/profile.h"
#include "profile/text_file.h"
#include "tierflow/config.h"
#include "tierflow/error.h"
#include "tierflow/nvme/engine.h"

namespace tierflow::measure {
namespace {

constexpr std::size_t kMostValues = 16;
constexpr double kMostSeconds = 600;

void check_count(const char* flag, std::size_t count) {
  if (count > kMostValues) throw ConfigError(concat(flag, " takes up to ", kMostValues, " values"));
}

void check_names(const char* flag, const std::vector<std::string>& given,
                 std::span<const std::string_view> known) {
  check_count(flag, given.size());
  for (const std::string& one : given) {
    if (std::ranges::count(known, one) > 0) continue;
    std::string names;
    for (const std::string_view choice : known) names += concat(names.empty() ? "" : ", ", choice);
    throw ConfigError(concat(flag, " ", std::quoted(one), " is unknown; there are ", names));
  }
}

void check_disk(const Options& options) {
  check_names("--engine", options.engines, kIoEngines);
  check_count("--block", options.blocks_bytes.size());
  check_count("--depth", options.depths.size());
  for (const std::uint64_t bytes : options.blocks_bytes) {
    if (bytes > 0 && bytes % kPageBytes == 0 && bytes <= kMostBlockBytes) continue;
    throw ConfigError(concat("--block is ", bytes,
                             " bytes, and must be a multiple of 4 KiB, up to ",
                             format_size(kMostBlockBytes)));
  }
  for (const int depth : options.depths) {
    if (depth >= 1 && depth <= static_cast<int>(nvme::kMaxDepth)) continue;
    throw ConfigError(concat("--depth ", depth, " must be from 1 to ", nvme::kMaxDepth));
  }
}

void check_outputs(const Options& options) {
  if (options.report) check_writable(*options.report);
  if (options.profile) check_writable(*options.profile);
  if (options.report && options.profile &&
      absolute(*options.report).lexically_normal() ==
          absolute(*options.profile).lexically_normal()) {
    throw ConfigError(concat("--report and --profile are both ", *options.report));
  }
}

}  // namespace

bool Options::wants(std::string_view part) const {
  return only.empty() || std::ranges::count(only, part) > 0;
}

void check(const Options& options) {
  check_names("--only", options.only, kParts);
  if (!(options.seconds > 0 && options.seconds <= kMostSeconds)) {
    throw ConfigError(
        concat("--seconds ", options.seconds, " must be above 0, up to ", kMostSeconds));
  }
  if (options.memory_bytes && *options.memory_bytes < 64 * kKiB) {
    throw ConfigError(concat("--memory is ", format_size(*options.memory_bytes),
                             ", and must be at least 64 KiB"));
  }
  check_disk(options);
  check_outputs(options);
}

}  // namespace tierflow::measure
