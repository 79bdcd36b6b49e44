#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

namespace tierflow {

/// The number after the word `key` in one of the kernel's files, or its first if `key` is empty.
inline std::optional<std::uint64_t> read_number(const std::filesystem::path& path,
                                                std::string_view key = {}) {
  std::ifstream file(path);
  std::string word;
  while (word != key && file >> word) {
  }
  std::uint64_t number = 0;
  if (file >> number) return number;
  return std::nullopt;
}

}  // namespace tierflow
