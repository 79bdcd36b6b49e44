#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "store/record.h"

namespace tierflow {

/// Blocking copies between host memory and a home in any tier, for work outside the update. They
/// wait for the device, know nothing of `blank`, and belong to the current caller.
class HomeIo {
 public:
  explicit HomeIo(Context& context) : context_(context) {}

  /// Takes the scratch buffers, once the plan has shown that there is room for them.
  void allocate();

  void load(const Home& home, std::size_t first_byte, std::span<std::byte> values);
  void store(const Home& home, std::size_t first_byte, std::span<const std::byte> values);
  /// Stores the same range of a weight that lies in a file.
  void fill(const Home& home, const FilePlace& from, std::size_t first_byte, std::size_t end_byte);
  /// One of the two is on the device.
  void copy(const Home& from, const Home& to);

  /// Two pinned buffers of one fp32 chunk, which `load` and `store` leave alone.
  [[nodiscard]] std::span<std::byte> spare(std::size_t index) const { return buffer(index + 1); }

  /// Calls `body(first, count)` for each chunk of a range of elements.
  void for_chunks(std::size_t first, std::size_t count,
                  const std::function<void(std::size_t, std::size_t)>& body) const;

 private:
  [[nodiscard]] std::span<std::byte> buffer(std::size_t index) const;
  void settle(const Home& home, Access access);
  /// Each moves a leading part of `values`, and returns its size.
  std::size_t load_some(const Home& home, std::size_t first_byte, std::span<std::byte> values);
  std::size_t store_some(const Home& home, std::size_t first_byte,
                         std::span<const std::byte> values);

  Context& context_;
  Block scratch_;
};

}  // namespace tierflow
