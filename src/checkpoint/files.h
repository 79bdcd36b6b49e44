#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/file_system.h"
#include "checkpoint/format.h"

namespace tierflow {

struct Manifest {
  std::string text;  ///< Cut a little past the format's limit.
  /// Whether a save was cut short while it copied the spare, which therefore has the text.
  bool from_spare = false;
};

/// The manifest that counts in a folder, sound or not. Nothing if no save to it has come that far.
std::optional<Manifest> find_manifest(const std::filesystem::path& folder);

/// The open files of a `Checkpoint`, and where each tensor lies. Constant once it is made.
class CheckpointFiles {
 public:
  struct File {
    OpenFile buffered;
    OpenFile direct;
    std::uint64_t size_bytes = 0;
  };
  struct Tensor : format::Tensor {
    const File* file = nullptr;

    /// Throws unless it is the checksum that the manifest has.
    void check(std::uint64_t found_checksum) const;
  };

  explicit CheckpointFiles(const std::filesystem::path& folder);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  /// In the order in which they lie.
  [[nodiscard]] const std::deque<Tensor>& all() const { return tensors_; }
  [[nodiscard]] const std::map<std::string, TensorInfo>& infos() const { return infos_; }
  [[nodiscard]] const Tensor* find(const std::string& key) const;
  [[nodiscard]] const Tensor& at(const std::string& key) const;

 private:
  void open(const format::File& listed);

  std::filesystem::path folder_;
  std::deque<File> files_;
  std::deque<Tensor> tensors_;
  std::map<std::string, const Tensor*> by_key_;
  std::map<std::string, TensorInfo> infos_;
};

}  // namespace tierflow
