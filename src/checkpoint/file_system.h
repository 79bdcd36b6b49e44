#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "tierflow/nvme/engine.h"

// People save to buckets behind FUSE, to Drive, and to WSL, CIFS and ZFS mounts. What these all do
// is make a folder, write a new file once from its start to its end, sync and close it, read it,
// and remove it. A save relies on nothing else: it renames nothing, truncates nothing and maps
// nothing. Direct I/O, preallocation, locks and the sync of a folder are asked for, and may be
// declined.

namespace tierflow {

/// Throws the `CheckpointError` for an errno value, as in "cannot write x: No space left".
[[noreturn]] void throw_file_error(std::string_view action, const std::filesystem::path& path,
                                   int error);

/// An open file or folder. Calls block, and throw `CheckpointError`.
class OpenFile {
 public:
  /// `O_DIRECT` is dropped where the file system refuses the flag, or refuses a transfer of `read`
  /// or `write` under it. So one page moved by those shows whether an engine's transfers can use
  /// it.
  OpenFile(std::filesystem::path path, int flags);
  OpenFile(OpenFile&& other) noexcept;
  ~OpenFile();

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// Throws unless it is a regular file.
  [[nodiscard]] std::uint64_t size_bytes() const;
  void read(std::uint64_t first_byte, std::span<std::byte> values) const;
  [[nodiscard]] std::string read_text(std::size_t size_bytes) const;
  void write(std::uint64_t first_byte, std::span<const std::byte> values) const;
  /// A bucket or a network mount stores the file only now, so this is where it reports a failure.
  void close();

 private:
  template <typename Call>
  void transfer(std::string_view action, std::size_t size_bytes, const Call& call) const;

  std::filesystem::path path_;
  int descriptor_;
};

/// Every step of a save that changes the disk, so that tests can fail them and cut the power
/// between them. Calls block, and throw `CheckpointError`.
class FileSystem {
 public:
  using Path = std::filesystem::path;

  explicit FileSystem(std::string io_engine) : io_engine_(std::move(io_engine)) {}
  virtual ~FileSystem() = default;

  /// For the data of saves and loads.
  virtual std::unique_ptr<nvme::Engine> make_engine();

  virtual void make_folder(const Path& path);
  /// A new file, to be written in order, with room for `size_bytes` where room can be reserved.
  virtual OpenFile create(const Path& path, std::uint64_t size_bytes);
  /// Makes the file's contents durable, and closes it.
  virtual void finish(OpenFile& file);
  /// A file or an empty folder, which may be absent.
  virtual void remove(const Path& path);
  /// Makes the names in the folder durable.
  virtual void sync_folder(const Path& path);

 private:
  std::string io_engine_;
};

}  // namespace tierflow
