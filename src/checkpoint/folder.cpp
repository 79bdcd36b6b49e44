#include "checkpoint/folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <random>

#include "base/text.h"
#include "checkpoint/files.h"
#include "checkpoint/format.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

namespace fs = std::filesystem;

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

fs::path resolved(const fs::path& path) {
  std::error_code error;
  fs::path whole = fs::absolute(path, error);
  if (!error) whole = fs::weakly_canonical(whole, error);
  if (error) throw_file_error("save to", path, error.value());
  return whole.has_filename() ? whole : whole.parent_path();
}

/// Saves, replaces, reads and removes a checkpoint without tensors.
void rehearse(const fs::path& folder) {
  FileSystem files("auto");
  const std::string text = format::make_manifest({});
  for (int round = 0; round < 2; ++round) {
    CheckpointFolder checkpoint(files, folder);
    checkpoint.remove_leftovers();
    checkpoint.commit(text);
  }
  if (const auto found = find_manifest(folder); !found || found->text != text) {
    throw CheckpointError("a file does not read back as it was written");
  }
  files.remove(folder / format::kManifestName);
}

}  // namespace

void check_checkpoint_path(const fs::path& path) {
  fs::path nearest = resolved(path);
  while (!is_there(nearest)) nearest = nearest.parent_path();
  const fs::path trial = nearest / concat(".tierflow-check-", std::random_device()());
  std::error_code ignored;
  try {
    rehearse(trial);
  } catch (const CheckpointError& cause) {
    fs::remove_all(trial, ignored);
    throw CheckpointError(concat("checkpoints cannot be kept safely in ", path.string(), ": ",
                                 cause.what(), "; save to a place where files can be written, ",
                                 "synced and removed"));
  }
  fs::remove_all(trial, ignored);
}

CheckpointFolder::CheckpointFolder(FileSystem& files, const Path& path)
    : files_(files), folder_(resolved(path)), is_new_(!is_there(folder_)) {
  make_folders(folder_);
  if (std::error_code ignored; !fs::is_directory(folder_, ignored)) {
    throw CheckpointError(concat(folder_.string(), " is not a tierflow checkpoint, which is a ",
                                 "folder; save to another path"));
  }
  lock_.emplace(folder_, O_RDONLY | O_DIRECTORY);
  // Other errors are from a file system that has no locks for folders.
  if (flock(lock_->descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw CheckpointError(concat("another save to ", folder_.string(), " is under way"));
  }
  inspect();
}

CheckpointFolder::~CheckpointFolder() {
  try {
    if (!committing_) {
      if (!half_committed_) files_.remove(folder_ / format::kSpareName);
      remove_data(
          [&](const std::string& name) { return format::generation_of(name) == generation_; });
      if (is_new_) files_.remove(folder_);
    }
  } catch (const CheckpointError&) {
    // The next save removes what is left.
  }
  flock(lock_->descriptor(), LOCK_UN);  // A forked child would otherwise keep it.
}

void CheckpointFolder::remove_leftovers() {
  // A killed save may have left its last steps unsynced, and then the files before them still
  // count.
  files_.sync_folder(folder_);
  if (half_committed_) replace_manifest(*half_committed_);
  half_committed_.reset();
  files_.remove(folder_ / format::kSpareName);
  if (in_use_) remove_data([&](const std::string& name) { return !in_use_->contains(name); });
}

fs::path CheckpointFolder::data_path(std::size_t index) const {
  return folder_ / format::file_name(generation_, index);
}

void CheckpointFolder::commit(std::string_view manifest) {
  files_.sync_folder(folder_);
  write(format::kSpareName, manifest);
  committing_ = true;
  replace_manifest(manifest);
  try {
    files_.remove(folder_ / format::kSpareName);
    remove_data(
        [&](const std::string& name) { return format::generation_of(name) != generation_; });
  } catch (const CheckpointError&) {
    // The checkpoint is whole, and the next save removes what is left.
  }
}

void CheckpointFolder::write(std::string_view name, std::string_view text) {
  OpenFile file = files_.create(folder_ / name, text.size());
  file.write(0, std::as_bytes(std::span(text)));
  files_.finish(file);
  files_.sync_folder(folder_);
}

void CheckpointFolder::replace_manifest(std::string_view text) {
  files_.remove(folder_ / format::kManifestName);
  write(format::kManifestName, text);
}

void CheckpointFolder::make_folders(const Path& path) {
  if (is_there(path)) return;
  make_folders(path.parent_path());
  files_.make_folder(path);
  files_.sync_folder(path.parent_path());
}

void CheckpointFolder::inspect() {
  const std::set<std::string> present = names();
  bool is_ours = present.empty();
  for (const std::string& name : present) {
    const std::uint64_t generation = format::generation_of(name);
    generation_ = std::max(generation_, generation + 1);
    is_ours |= generation != 0 || name == format::kManifestName || name == format::kSpareName;
  }
  if (!is_ours) {
    throw CheckpointError(concat(folder_.string(), " holds ", *present.begin(), " and is not a ",
                                 "tierflow checkpoint; save to a new or empty folder"));
  }
  in_use_.emplace();
  const std::optional<Manifest> manifest = find_manifest(folder_);
  if (!manifest) return;

  const std::string& text = manifest->text;
  if (manifest->from_spare) half_committed_ = text;
  if (format::is_later(text)) {
    throw CheckpointError(concat(folder_.string(),
                                 " holds a checkpoint of a later format version; ",
                                 "upgrade tierflow, or save to another path"));
  }
  try {
    for (const format::File& file : format::parse_manifest(text)) in_use_->insert(file.name);
  } catch (const CheckpointError&) {
    in_use_.reset();
  }
}

std::set<std::string> CheckpointFolder::names() const {
  std::set<std::string> found;
  try {
    for (const auto& entry : fs::directory_iterator(folder_)) found.insert(entry.path().filename());
  } catch (const fs::filesystem_error& error) {
    throw_file_error("list", folder_, error.code().value());
  }
  return found;
}

template <typename Predicate>
void CheckpointFolder::remove_data(const Predicate& unwanted) {
  for (const std::string& name : names()) {
    if (format::generation_of(name) != 0 && unwanted(name)) files_.remove(folder_ / name);
  }
}

}  // namespace tierflow
