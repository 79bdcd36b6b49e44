#pragma once

// Gradient accumulation and its summary. Within a block, sum `j` of `kSumLanes` takes the squares
// of elements `j`, `j + kSumLanes`, ... in order. The sums are then folded by halving:
// `sum[j] += sum[j + 128]`, then `+ 64`, and so on. Any vector width, and a GPU, can follow that.

#include <cstddef>
#include <cstdint>

#include "arithmetic/formats.h"
#include "arithmetic/tasks.h"

namespace tierflow::cpu_adam {

inline constexpr std::size_t kSumLanes = 256;

/// The new total of `Lanes::kWidth` elements from `index` on, before rounding. Only loads.
template <class Lanes>
TIERFLOW_INLINE typename Lanes::Float combine_lanes(const AccumulationTask& task,
                                                    std::size_t index) {
  using Float = typename Lanes::Float;
  using Format = Formats<Lanes>;
  if (task.combine == Combine::assign || task.combine == Combine::inspect) {
    return Format::load(task.incoming_type, task.incoming, index);
  }
  const Float old = task.combine == Combine::add_wide
                        ? Format::load_master(DType::bf16, task.total, task.remainder, index)
                        : Format::load(task.total_type, task.total, index);
  const Float scaled = old * Float(task.total_scale);
  if (task.combine == Combine::scale) return scaled;
  return scaled + Format::load(task.incoming_type, task.incoming, index);
}

/// Stores the result of `combine_lanes`, counts what was stored in `max_magnitude`, and returns
/// its square.
template <class Lanes>
TIERFLOW_INLINE typename Lanes::Float commit_lanes(const AccumulationTask& task, std::size_t index,
                                                   typename Lanes::Float total,
                                                   typename Lanes::Bits& max_magnitude) {
  using Format = Formats<Lanes>;
  if (task.combine == Combine::assign && task.total_type == task.incoming_type) {
    Format::store_exact(task.total_type, task.total, index, total);
  } else if (task.combine == Combine::add_wide) {
    Format::store_master(DType::bf16, task.total, task.remainder, index, total);
    total = Format::load(DType::bf16, task.total, index);
  } else if (task.combine != Combine::inspect) {
    total = Format::store(task.total_type, task.total, index, total);
  }
  max_magnitude = Lanes::max(max_magnitude, Format::magnitude(total));
  return total * total;
}

/// Hides the payload of a NaN that was counted as it came.
TIERFLOW_INLINE std::uint32_t canonical_magnitude(std::uint32_t bits) {
  return bits > kInfinityBits ? kNanBits : bits;
}

/// What a block's sum adds to a `Summary`.
struct BinEntry {
  bool overflowed;
  std::uint32_t bin;
  std::uint64_t amount;
};

TIERFLOW_INLINE BinEntry bin_entry(float block_sum) {
  const std::uint32_t bits = Formats<ScalarLanes>::magnitude(block_sum);
  if (bits >= kInfinityBits) return {true, 0, 0};
  // Denormals have the scale of exponent 1, without its leading one.
  const std::uint32_t exponent = bits < kSmallestNormalBits ? 1 : bits >> 23;
  const std::uint64_t mantissa = bits - ((exponent - 1) << 23);
  return {false, exponent / 8, mantissa << (exponent % 8)};
}

}  // namespace tierflow::cpu_adam
