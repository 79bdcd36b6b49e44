#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <future>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tierflow/types.h"

// `docs/checkpoint-format.md` specifies what these write and read.

namespace tierflow {

struct TensorInfo {
  std::string dtype;  ///< As safetensors names it, such as "F32" or "U8".
  std::vector<std::uint64_t> shape;

  bool operator==(const TensorInfo&) const = default;
};

/// A record under a key. Its elements are taken to be in row-major order.
struct NamedRecord {
  std::string key;
  RecordId record = 0;
  std::vector<std::uint64_t> shape;
  bool with_state = true;   ///< The moments and the step count too.
  bool with_master = true;  ///< If false, the weight alone and not its remainder.
  bool with_weight = true;  ///< If false, the state alone: a load leaves the weight and its master.
  std::string packed_dtype = "U8";  ///< What the elements of a packed record's shape are.
};

/// Anything else that a run needs: a buffer, hyperparameters, the state of a generator.
struct NamedBytes {
  std::string key;
  TensorInfo info;
  std::vector<std::byte> bytes;
};

/// Ready once the checkpoint is durable. Otherwise `get` throws `CheckpointError`, or the error
/// that ended the runtime.
using Saving = std::shared_future<void>;

/// Whether a save to `folder` has been completed. One that was cut short before that leaves the
/// folder without a checkpoint. Blocks, and does not look for damage.
[[nodiscard]] bool is_checkpoint(const std::filesystem::path& folder);

/// Tries every step of a save on the mount of `path`, which need not exist, and leaves nothing
/// behind. Blocks, and throws `CheckpointError` with the step that the mount refuses.
void check_checkpoint_path(const std::filesystem::path& path);

class CheckpointFiles;

/// A checkpoint that is open for reading. A later save to its path does not disturb it. Any thread
/// may call. Whatever is wrong with it throws `CheckpointError`, with the file and the cause.
class Checkpoint {
 public:
  /// Checks the manifest, and each file's size and header.
  explicit Checkpoint(const std::filesystem::path& folder);

  [[nodiscard]] const std::map<std::string, TensorInfo>& tensors() const;

  /// Reads a whole tensor, and checks its checksum. Blocks.
  void read(const std::string& key, std::span<std::byte> values) const;

 private:
  friend class Runtime;
  std::shared_ptr<const CheckpointFiles> files_;
};

}  // namespace tierflow
