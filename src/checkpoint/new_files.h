#pragma once

#include <csignal>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/folder.h"
#include "checkpoint/snapshot.h"
#include "checkpoint/streams.h"

namespace tierflow {

/// The data files that one process writes for a save. Belongs to one thread. Calls block, and throw
/// `CheckpointError`.
class NewFiles {
 public:
  /// `memory` is half of the blocks for transfers.
  NewFiles(FileSystem& files, std::span<std::byte> memory)
      : files_(files), engine_(files.make_engine()), writes_(memory, 2) {}

  /// Takes the file's room on the disk.
  void create(const std::filesystem::path& path, const FilePlan& plan);
  /// Past the header. Finish it before the next is started.
  [[nodiscard]] FileWriter start(std::size_t index);
  /// Makes the file durable.
  void finish(std::size_t index, FileWriter& writer);

  std::vector<format::File> listed;  ///< The caller adds the tensors' checksums.

 private:
  FileSystem& files_;
  std::vector<std::string> headers_;
  std::deque<OpenFile> open_;
  std::unique_ptr<nvme::Engine> engine_;
  Ring writes_;
};

/// While it lives, a write past `ulimit -f` by this thread, or one that it starts, fails and does
/// not end the process.
class FileSizeSignalBlock {
 public:
  FileSizeSignalBlock();
  FileSizeSignalBlock(const FileSizeSignalBlock&) = delete;
  FileSizeSignalBlock& operator=(const FileSizeSignalBlock&) = delete;
  ~FileSizeSignalBlock();

 private:
  sigset_t blocked_{};
  sigset_t before_{};
};

}  // namespace tierflow
