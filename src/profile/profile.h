#pragma once

#include <array>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "profile/machine.h"

namespace tierflow {

inline constexpr std::array<std::string_view, 3> kIoEngines{"io_uring", "libaio", "threads"};
inline constexpr std::size_t kMostBlockBytes = std::size_t{64} << 20;

/// How the swap file is driven. The defaults are training's without a profile.
struct IoSettings {
  std::string engine = "auto";
  std::size_t block_bytes = std::size_t{1} << 20;  ///< The largest request, and the stripe.
  unsigned depth = 16;

  bool operator==(const IoSettings&) const = default;
};

/// What `tierflow bench` found on one machine. A rate is empty if it was not measured, as for a
/// tier that is absent, and is otherwise finite and above 0.
struct Profile {
  Machine machine;

  std::optional<double> ram_bytes_per_second;      ///< Read plus written, on all cores.
  std::optional<double> adam_elements_per_second;  ///< AdamW on bf16 weights, on all cores.

  std::optional<double> disk_read_bytes_per_second;  ///< With `io`, as are the next two.
  std::optional<double> disk_write_bytes_per_second;
  std::optional<double> disk_mixed_bytes_per_second;  ///< Read plus written, in equal parts.
  std::optional<IoSettings> io;                       ///< The best for mixed traffic.
  std::vector<std::filesystem::path> folders;         ///< Where the disk was measured.

  std::optional<double> upload_bytes_per_second;  ///< From pinned memory, one way at a time.
  std::optional<double> download_bytes_per_second;

  /// PyTorch's, on the GPU if `upload_bytes_per_second` is there and otherwise on the CPU.
  std::optional<double> matmul_flops_per_second;  ///< In bf16.
  std::optional<double> fp32_matmul_flops_per_second;
};

/// Throws `ConfigError` with the path and the cause if the file is missing or damaged. A profile of
/// another machine is read like any other.
Profile read_profile(const std::filesystem::path& path);

/// Throws `ConfigError` if the file cannot be written.
void write_profile(const Profile& profile, const std::filesystem::path& path);

/// Such as "was measured on another machine (...); this one has ...". Empty if it is from `here`.
std::string other_machine(const Profile& profile, const Machine& here = read_machine());

}  // namespace tierflow
