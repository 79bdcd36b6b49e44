#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "checkpoint/file_system.h"

namespace tierflow {

/// Replaces a checkpoint without a rename, which some mounts lack and others do in two steps. New
/// files get names that no manifest has used. The new manifest is written twice: first as the
/// spare, and then in the old one's place. While that place is empty or half written, readers take
/// the spare. Calls block, and throw `CheckpointError`.
class CheckpointFolder {
 public:
  using Path = std::filesystem::path;

  /// Refuses a path that holds something else, or that another save is writing.
  CheckpointFolder(FileSystem& files, const Path& path);
  CheckpointFolder(const CheckpointFolder&) = delete;
  CheckpointFolder& operator=(const CheckpointFolder&) = delete;
  /// Removes the new files, unless they may have become the checkpoint.
  ~CheckpointFolder();

  /// Completes or removes what a save that was cut short has left.
  void remove_leftovers();

  [[nodiscard]] Path data_path(std::size_t index) const;
  /// The files that `manifest` lists must be durable.
  void commit(std::string_view manifest);

 private:
  void make_folders(const Path& path);
  void inspect();
  void write(std::string_view name, std::string_view text);
  void replace_manifest(std::string_view text);
  [[nodiscard]] std::set<std::string> names() const;
  template <typename Predicate>
  void remove_data(const Predicate& unwanted);

  FileSystem& files_;
  Path folder_;
  bool is_new_;
  std::optional<OpenFile> lock_;
  std::optional<std::set<std::string>> in_use_;  ///< Unknown if the manifest is damaged.
  std::optional<std::string> half_committed_;    ///< The spare, where that counts.
  std::uint64_t generation_ = 1;
  bool committing_ = false;
};

}  // namespace tierflow
