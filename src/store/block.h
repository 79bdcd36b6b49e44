#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "memory/mapping.h"
#include "store/context.h"

namespace tierflow {

/// One allocation in RAM or on the device, entered in the ledger. No enqueued work may use it when
/// it ends. Failures throw `CapacityError`.
class Block {
 public:
  enum class Kind : std::uint8_t {
    host,    ///< Zeroed.
    pinned,  ///< The same, for the device's copies.
    device,
  };

  Block() = default;
  Block(Context& context, Kind kind, std::size_t size_bytes);
  Block(Block&& other) noexcept { swap(other); }
  Block& operator=(Block&& other) noexcept;
  ~Block();

  /// For host memory, and not to or from 0. Keeps the bytes that both sizes cover.
  void resize(std::size_t size_bytes);

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  /// Host memory with its padding to whole pages, for direct I/O.
  [[nodiscard]] std::span<std::byte> pages() const { return mapping_->bytes(); }
  [[nodiscard]] bool pinned() const { return pinned_; }
  [[nodiscard]] bool on_device() const { return !bytes_.empty() && !mapping_; }

 private:
  void swap(Block& other) noexcept;
  void pin();
  [[nodiscard]] Tier tier() const { return mapping_ ? Tier::host : Tier::device; }
  [[nodiscard]] std::uint64_t cost_bytes() const;

  Context* context_ = nullptr;
  std::unique_ptr<Mapping> mapping_;
  std::span<std::byte> bytes_;
  Kind kind_ = Kind::host;
  bool pinned_ = false;
};

}  // namespace tierflow
