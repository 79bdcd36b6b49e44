#pragma once

// A model's own file can stand in for the swap file, for weights that nothing has written.
//
// Its tensors do not start at pages, which direct I/O needs. So a read takes the pages that hold
// the range, and then moves the bytes down to where they are wanted. That costs what a copy out of
// the page cache would, and leaves the RAM outside the budget alone.

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "tierflow/nvme/engine.h"

namespace tierflow {

/// Whether the file lies on a file system that is known to be this machine's own.
[[nodiscard]] bool is_local_file(const std::filesystem::path& path);

/// Open for reading only. It stays readable if it is renamed, replaced or removed. Any thread may
/// call. A read throws `IoError` if it fails, or if the file has been written since it was opened.
class WeightFile : public std::enable_shared_from_this<WeightFile> {
 public:
  /// Throws `CheckpointError`.
  explicit WeightFile(std::filesystem::path path);

  [[nodiscard]] std::uint64_t size_bytes() const { return opened_.st_size; }
  [[nodiscard]] bool changed() const;
  /// Whether `path` names this file now, and it has not changed.
  [[nodiscard]] bool is_at(const std::filesystem::path& path) const;

  /// Blocks. What lies past the end of the file is left as it is.
  void read(std::uint64_t offset_bytes, std::span<std::byte> values) const;
  /// The same into whole pages, from any offset. `done` gets null or the error, on an engine
  /// thread.
  void submit(nvme::Engine& engine, std::uint64_t offset_bytes, std::span<std::byte> pages,
              std::function<void(std::exception_ptr)> done) const;

 private:
  struct Descriptor {
    Descriptor(const std::filesystem::path& path, int flags);
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor();

    int number;
  };
  struct Read;

  /// Takes the errno value of a read, or 0.
  [[nodiscard]] std::exception_ptr failure(int error) const;

  std::filesystem::path path_;
  Descriptor buffered_;
  Descriptor direct_;
  int for_engine_;  ///< The direct one, unless the file system refuses that.
  struct stat opened_ {};
  /// What follows the last whole page. An engine takes a read past the end for a failure.
  std::vector<std::byte> tail_;
};

/// Where a weight lies in such a file.
struct FilePlace {
  std::shared_ptr<const WeightFile> file;  ///< Null if it lies in none.
  std::uint64_t offset_bytes = 0;
};

}  // namespace tierflow
