#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tierflow::measure {

inline constexpr std::array<std::string_view, 6> kParts{"ram",  "adam",     "disk",
                                                        "link", "together", "matmul"};

/// The flags of `tierflow bench`, by whose names errors call them. `docs/diagnosis.md` has each.
struct Options {
  std::vector<std::string> only;  ///< Of `kParts`. Empty means all.
  std::string device = "auto";
  std::vector<std::filesystem::path> nvme;
  std::vector<std::string> engines;  ///< Empty means all that work.
  std::vector<std::uint64_t> blocks_bytes{256 << 10, 1 << 20, 4 << 20};
  std::vector<int> depths{4, 16, 64};
  std::uint64_t size_bytes = 512 << 20;
  std::optional<std::uint64_t> memory_bytes;
  double seconds = 0.25;
  std::optional<std::filesystem::path> report;
  std::optional<std::filesystem::path> profile;

  [[nodiscard]] bool wants(std::string_view part) const;
};

/// Throws `ConfigError` for a value out of range, or an output that cannot be written.
void check(const Options& options);

}  // namespace tierflow::measure
