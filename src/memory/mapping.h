#pragma once

#include <cstddef>
#include <span>

namespace tierflow {

/// Zeroed, page-aligned host memory on huge pages, which forked children do not inherit. It costs
/// no RAM until it is touched. Failures throw `CapacityError`.
class Mapping {
 public:
  explicit Mapping(std::size_t size_bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  /// Keeps the bytes that both sizes cover, without a second copy of them. May move.
  void resize(std::size_t size_bytes);

  /// The size asked for, rounded up to whole pages.
  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

/// For memory of the caller's that is about to be written whole. Only the huge pages that lie
/// wholly inside it are asked for. It is a hint, and changes no value.
void prefer_huge_pages(std::span<std::byte> bytes);

}  // namespace tierflow
