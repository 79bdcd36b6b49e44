#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "checkpoint/streams.h"
#include "store/record.h"
#include "tierflow/error.h"

namespace tierflow {

/// One load. It belongs to the current caller. Only `write` and `reset` change anything.
class Restorer {
 public:
  using Tensor = CheckpointFiles::Tensor;

  struct Target {
    const Tensor* tensor;
    Record* record;
    Field field;
    bool splits = false;  ///< The tensor is the master of a 16-bit weight.
    bool keeps_remainder = false;
  };

  /// Throws `CheckpointError` if the checkpoint does not suit the records. `memory` is pinned.
  Restorer(Context& context, const std::function<Record&(RecordId)>& record_of,
           const CheckpointFiles& checkpoint, std::span<const NamedRecord> records,
           FileSystem& files, std::span<std::byte> memory);

  /// Reads one of `shares` equal shares of the checkpoint's tensors, and throws `CheckpointError`
  /// for one that is damaged.
  void verify(const std::function<bool()>& cancelled, int share = 0, int shares = 1);

  /// Adds the fields that `write` needs.
  void add_demands(std::vector<Demand>& demands) const;

  /// Those fields must be reserved, and the records idle. Throws `IoError`.
  void write();

  /// For a caller that moves the bytes itself: `write` is `reset`, and then filling these.
  void reset();
  [[nodiscard]] std::span<const Target> targets() const { return targets_; }
  [[noreturn]] static void throw_half_loaded(const CheckpointError& cause);

 private:
  struct Reset {
    Record* record;
    bool with_weight;
    bool with_state;
    std::int64_t step_count;
  };

  const Tensor& checked(const Tensor& tensor, const NamedRecord& named, DType type) const;
  [[nodiscard]] std::int64_t read_step_count(const NamedRecord& named) const;
  void write(const Target& target, TensorReader& reader, Ring& writes);

  Context& context_;
  const CheckpointFiles& checkpoint_;
  std::span<std::byte> memory_;
  std::unique_ptr<nvme::Engine> engine_;
  std::vector<Target> targets_;
  std::vector<Reset> resets_;
};

}  // namespace tierflow
