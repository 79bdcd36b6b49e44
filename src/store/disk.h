#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "store/ledger.h"
#include "store/weight_file.h"
#include "tierflow/config.h"
#include "tierflow/nvme/swap_file.h"
#include "trace/tracer.h"

namespace tierflow {

/// The disk tier: the swap file, with counters and with the runtime's error types.
class Disk {
 public:
  /// Whole pages of one field or activation.
  struct Transfer {
    nvme::Direction direction = nvme::Direction::read;
    std::string_view tensor;     ///< For the error message. Outlives the transfer.
    std::optional<Field> field;  ///< None for an activation.
    std::uint64_t offset_bytes = 0;
    std::span<std::byte> buffer;
    /// If set, a read is from this file in place of the swap file, at any offset.
    const WeightFile* file = nullptr;
  };

  /// A null `engine` means the one that `config` names. Throws `ConfigError`.
  Disk(const Config& config, std::unique_ptr<nvme::Engine> engine, Ledger& ledger,
       Tracer* tracer = nullptr);

  [[nodiscard]] const std::string& engine_name() const { return engine_name_; }

  // Space is handled in whole pages, by the current caller. A full disk throws `CapacityError`.

  /// Returns an offset. What lies there is undefined.
  std::uint64_t allocate(std::uint64_t size_bytes);
  /// No write to the range may be under way.
  void free(std::uint64_t offset_bytes, std::uint64_t size_bytes);
  /// Grows the file until this much of it is free.
  void reserve(std::uint64_t size_bytes);
  [[nodiscard]] std::uint64_t used_bytes() const { return file_->size_bytes() - free_bytes_; }

  /// `done` gets null or an `IoError`, on an engine thread.
  void submit(const Transfer& transfer, std::function<void(std::exception_ptr)> done);
  /// Blocks. Throws `IoError`.
  void run(const Transfer& transfer);

 private:
  void grow_by(std::uint64_t size_bytes);
  void trace(const Transfer& transfer, Clock::time_point start) const;

  Ledger& ledger_;
  Tracer* tracer_;
  std::map<std::uint64_t, std::uint64_t> holes_;  ///< Sizes by offset. None touches another.
  std::uint64_t free_bytes_ = 0;
  std::string engine_name_;
  nvme::Engine* engine_ = nullptr;  ///< The swap file owns it.
  std::unique_ptr<nvme::SwapFile> file_;
};

}  // namespace tierflow
