#include "profile/text_file.h"

#include <unistd.h>

#include <cerrno>
#include <fstream>

#include "base/text.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

[[noreturn]] void refuse_to_write(const std::filesystem::path& path, int error) {
  throw ConfigError(concat("cannot write ", path, ": ", std::generic_category().message(error)));
}

}  // namespace

void check_writable(const std::filesystem::path& path) {
  if (path.empty()) refuse_to_write(path, ENOENT);
  std::error_code unknown;
  if (std::filesystem::is_directory(path, unknown)) refuse_to_write(path, EISDIR);
  if (access(path.c_str(), W_OK) == 0) return;
  if (errno != ENOENT || access((path.parent_path() / ".").c_str(), W_OK) != 0) {
    refuse_to_write(path, errno);
  }
}

void write_text(const std::filesystem::path& path, std::string_view text) {
  std::ofstream file(path);
  if (!(file << text << std::flush)) refuse_to_write(path, errno);
}

}  // namespace tierflow
