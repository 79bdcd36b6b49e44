#pragma once

#include <filesystem>
#include <string_view>

namespace tierflow {

/// Throws `ConfigError` if `write_text` is bound to fail. Creates and changes nothing.
void check_writable(const std::filesystem::path& path);

/// Replaces the file's contents. Throws `ConfigError` with the path and the cause.
void write_text(const std::filesystem::path& path, std::string_view text);

}  // namespace tierflow
