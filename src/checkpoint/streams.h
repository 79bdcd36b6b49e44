#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <span>
#include <vector>

#include "checkpoint/files.h"

// Sequential I/O with several transfers in flight. Each object belongs to one thread.

namespace tierflow {

/// Equal blocks that are used in turn. Waits throw the error of the transfer waited for.
class Ring {
 public:
  using Bytes = std::span<std::byte>;
  using Done = std::function<void(std::exception_ptr)>;

  Ring(Bytes memory, std::size_t blocks)
      : memory_(memory), block_bytes_(memory.size() / blocks), transfers_(blocks) {}
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  /// Waits for every transfer.
  ~Ring();

  [[nodiscard]] std::size_t blocks() const { return transfers_.size(); }
  [[nodiscard]] std::size_t block_bytes() const { return block_bytes_; }

  /// The next block, once its last transfer has ended.
  Bytes take();
  /// `submit` starts a transfer of the block that `part` lies in, which calls `Done` at its end.
  void start(Bytes part, const std::function<void(Done)>& submit);
  void start(nvme::Engine& engine, nvme::Direction direction, const OpenFile& file,
             std::uint64_t first_byte, Bytes pages);
  void await(Bytes part);
  void await_all();

 private:
  /// The error is a value, so that it moves to the waiter and the I/O thread keeps no share of it.
  using Outcome = std::future<std::exception_ptr>;

  Outcome& transfer_of(Bytes part);

  Bytes memory_;
  std::size_t block_bytes_;
  std::vector<Outcome> transfers_;
  std::size_t next_ = 0;
};

/// Writes a file from its start, with one transfer in flight while the next block is filled: a
/// bucket takes bytes only in order. The file must outlive the ring's transfers.
class FileWriter {
 public:
  FileWriter(Ring& ring, nvme::Engine& engine, const OpenFile& file)
      : ring_(ring), engine_(engine), file_(file) {}

  /// Where the next bytes go. Never empty.
  Ring::Bytes room();
  void advance(std::size_t size_bytes);
  void append(std::span<const std::byte> bytes);
  /// Waits for the writes, and ends the file.
  void flush();

 private:
  void send();

  Ring& ring_;
  nvme::Engine& engine_;
  const OpenFile& file_;
  Ring::Bytes block_;
  std::size_t used_bytes_ = 0;
  std::uint64_t sent_bytes_ = 0;
};

/// Reads tensors in the order given, and ahead of their use.
class TensorReader {
 public:
  using Tensor = CheckpointFiles::Tensor;
  using Visit = std::function<void(std::span<const std::byte>)>;

  TensorReader(Ring& ring, nvme::Engine& engine, std::vector<const Tensor*> tensors)
      : ring_(ring), engine_(engine), tensors_(std::move(tensors)) {}

  /// Hands the next tensor over in parts of whole elements, and then checks its checksum.
  void read_next(const Visit& visit);

 private:
  void read_ahead();

  Ring& ring_;
  nvme::Engine& engine_;
  std::vector<const Tensor*> tensors_;
  std::size_t next_visited_ = 0;
  std::size_t next_started_ = 0;
  std::uint64_t started_bytes_ = 0;  ///< Of that tensor.
  std::deque<Ring::Bytes> parts_;
};

}  // namespace tierflow
