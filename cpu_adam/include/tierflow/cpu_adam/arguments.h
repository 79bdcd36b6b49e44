#pragma once

// What the optimizer kernels take and give, on the CPU and on a GPU alike.

#include <cstddef>
#include <cstdint>
#include <span>

#include "tierflow/optimizer.h"

namespace tierflow::cpu_adam {

/// Squares are summed in blocks of this many elements. A tensor that is cut at multiples of it
/// gives the same `Summary` however it is cut.
inline constexpr std::size_t kBlockElements = 4096;

/// One optimizer step on a range of a tensor. All spans cover the same elements and do not
/// overlap. A span that the type or the rule does not use is empty.
struct Update {
  Hyperparameters hyper;
  std::int64_t step = 1;     ///< Counts from 1. At 1, SGD starts its momentum from the gradient.
  float gradient_scale = 1;  ///< Multiplies the widened gradient.
  DType weight_type = DType::fp32;
  DType gradient_type = DType::fp32;
  std::span<std::byte> weight;
  std::span<std::byte> remainder;
  std::span<std::byte> moment1;
  std::span<std::byte> moment2;
  std::span<const std::byte> gradient;

  MomentType moment_type = MomentType::fp32;
  // These seed the rounding of smaller moments.
  std::int64_t steps_taken = 0;
  std::size_t first_element = 0;  ///< The range's place in its tensor.

  [[nodiscard]] std::size_t elements() const { return weight.size() / element_bytes(weight_type); }
  [[nodiscard]] Update slice(std::size_t first, std::size_t count) const;
};

/// `total = incoming`, or with `add`, `total = total * total_scale + incoming`: computed in fp32,
/// then rounded to nearest even. With `add`, an empty `incoming` adds nothing.
struct Accumulation {
  DType total_type = DType::fp32;
  DType incoming_type = DType::fp32;
  std::span<std::byte> total;
  std::span<const std::byte> incoming;
  bool add = false;
  float total_scale = 1;
  /// Only for adding to a bf16 total, which it completes to fp32 as a weight's remainder does.
  std::span<std::byte> remainder;

  [[nodiscard]] std::size_t elements() const { return total.size() / element_bytes(total_type); }
  [[nodiscard]] Accumulation slice(std::size_t first, std::size_t count) const;
};

/// The sum of squares and the largest magnitude of a gradient. All zero bytes mean "no elements".
/// Block sums are added as integers, so merging is exact and its order does not matter.
struct Summary {
  /// Bin `e / 8` sums `mantissa << (e % 8)` over the fp32 block sums with biased exponent `e`.
  std::uint64_t bins[32] = {};
  std::uint32_t max_magnitude_bits = 0;  ///< As fp32 bits, so a NaN ranks above infinity.
  std::uint32_t overflowed = 0;          ///< 1 if a block's sum was not finite.

  void merge(const Summary& other);
  [[nodiscard]] double sum_of_squares() const;  ///< NaN if an element is NaN.
  [[nodiscard]] float max_magnitude() const;
  [[nodiscard]] bool finite() const;  ///< Whether every element is.
  bool operator==(const Summary&) const = default;
};

}  // namespace tierflow::cpu_adam
