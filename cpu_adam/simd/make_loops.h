#pragma once

// Builds the `Loops` of a `Lanes` type. Declare that type in an unnamed namespace: everything here
// then has internal linkage, and the linker cannot hand wide code to another unit. The loops are
// flattened, since the xsimd functions that they call have external linkage.

#include <cstddef>
#include <cstdint>

#include "arithmetic/accumulate.h"
#include "arithmetic/update.h"
#include "simd/loops.h"
#include "simd/moment_loops.h"

namespace tierflow::cpu_adam {

inline constexpr std::size_t kLineBytes = 64;
/// On Zen 4, longer distances are slower.
inline constexpr std::size_t kPrefetchElements = 256;

/// Asks for the lines that `Lanes` will take further on: the processor's own prefetcher falls
/// behind on five streams. Lanes that are narrower than a line would ask too often.
template <class Lanes>
TIERFLOW_INLINE void prefetch(const std::byte* field, std::size_t bytes_each, std::size_t index) {
  if constexpr (2 * Lanes::kWidth == kLineBytes) {
    if (bytes_each == 0) return;
    const std::byte* line = field + (index + kPrefetchElements) * bytes_each;
    __builtin_prefetch(line);
    if (bytes_each == 4) __builtin_prefetch(line + kLineBytes);
  }
}

/// Updates whole vectors from `i` on, and returns where the tail starts.
template <class Lanes>
TIERFLOW_INLINE std::size_t update_vectors(const UpdateTask& task, std::size_t i, std::size_t end) {
  for (; i + Lanes::kWidth <= end; i += Lanes::kWidth) {
    if (i + kPrefetchElements + Lanes::kWidth <= end) {
      prefetch<Lanes>(task.weight, element_bytes(task.weight_type), i);
      prefetch<Lanes>(task.remainder, remainder_bytes(task.weight_type), i);
      prefetch<Lanes>(task.moment1, task.moments >= 1 ? sizeof(float) : 0, i);
      prefetch<Lanes>(task.moment2, task.moments == 2 ? sizeof(float) : 0, i);
      prefetch<Lanes>(task.gradient, element_bytes(task.gradient_type), i);
    }
    update_lanes<Lanes>(task, i);
  }
  return i;
}

/// A usual case gets a copy of the loop without the branches, and leaves the general one nothing.
template <class Lanes, Formula kFormula, int kMoments>
TIERFLOW_INLINE std::size_t update_bf16_vectors(UpdateTask task, std::size_t i, std::size_t end) {
  if (task.coefficients.formula != kFormula || task.weight_type != DType::bf16 ||
      task.gradient_type != DType::bf16) {
    return i;
  }
  task.coefficients.formula = kFormula;
  task.moments = kMoments;
  task.weight_type = task.gradient_type = DType::bf16;
  return update_vectors<Lanes>(task, i, end);
}

template <class Lanes>
[[gnu::flatten]] void update_loop(const UpdateTask& shared_task, std::size_t begin,
                                  std::size_t end) {
  const UpdateTask task = shared_task;  // No store can alias a local, so it stays in registers.
  std::size_t i = update_bf16_vectors<Lanes, Formula::adam, 2>(task, begin, end);
  i = update_bf16_vectors<Lanes, Formula::lion, 1>(task, i, end);
  i = update_vectors<Lanes>(task, i, end);
  for (; i < end; ++i) update_lanes<ScalarLanes>(task, i);
}

/// Accumulates the elements at `index` into the sums at `sums`.
template <class Lanes>
TIERFLOW_INLINE void accumulate_lanes(const AccumulationTask& task, std::size_t index, float* sums,
                                      typename Lanes::Bits& max_magnitude) {
  auto* sum_bytes = reinterpret_cast<std::byte*>(sums);
  const auto square =
      commit_lanes<Lanes>(task, index, combine_lanes<Lanes>(task, index), max_magnitude);
  Lanes::store32(sum_bytes, Lanes::as_bits(Lanes::as_float(Lanes::load32(sum_bytes)) + square));
}

/// Accumulates whole vectors from `i` on, and returns where the block's tail starts.
template <class Lanes, bool Streaming>
TIERFLOW_INLINE std::size_t accumulate_vectors(const AccumulationTask& task, std::size_t i,
                                               std::size_t block_end, float* sums,
                                               typename Lanes::Bits& max_magnitude) {
  for (; i + Lanes::kWidth <= block_end; i += Lanes::kWidth) {
    if (i + kPrefetchElements + Lanes::kWidth <= task.elements) {
      const bool has_total = !Streaming && task.combine != Combine::inspect;
      const bool has_incoming = task.combine != Combine::scale;
      prefetch<Lanes>(task.total, has_total ? element_bytes(task.total_type) : 0, i);
      prefetch<Lanes>(task.incoming, has_incoming ? element_bytes(task.incoming_type) : 0, i);
    }
    accumulate_lanes<Lanes>(task, i, &sums[i % kSumLanes], max_magnitude);
  }
  return i;
}

TIERFLOW_INLINE float fold(float (&sums)[kSumLanes]) {
#pragma GCC unroll 8
  for (std::size_t half = kSumLanes / 2; half > 0; half /= 2) {
    for (std::size_t j = 0; j < half; ++j) sums[j] += sums[j + half];
  }
  return sums[0];
}

/// `Streaming` lanes only assign bf16 to bf16, and never bring the total into the cache.
template <class Lanes, bool Streaming = false>
[[gnu::flatten]] void accumulate_loop(const AccumulationTask& shared_task, std::size_t begin,
                                      std::size_t end, Summary& summary) {
  AccumulationTask task = shared_task;
  if constexpr (Streaming) {
    task.combine = Combine::assign;
    task.total_type = task.incoming_type = DType::bf16;
  }
  typename Lanes::Bits lane_maxima(0U);
  std::uint32_t maximum = summary.max_magnitude_bits;
  for (std::size_t i = begin; i < end;) {
    const std::size_t block_end = end - i < kBlockElements ? end : i + kBlockElements;
    alignas(64) float sums[kSumLanes] = {};
    if (task.total_type == DType::bf16 && task.incoming_type == DType::bf16) {
      AccumulationTask usual = task;
      usual.total_type = usual.incoming_type = DType::bf16;
      i = accumulate_vectors<Lanes, Streaming>(usual, i, block_end, sums, lane_maxima);
    }
    i = accumulate_vectors<Lanes, Streaming>(task, i, block_end, sums, lane_maxima);
    for (; i < block_end; ++i) {
      accumulate_lanes<ScalarLanes>(task, i, &sums[i % kSumLanes], maximum);
    }
    const BinEntry entry = bin_entry(fold(sums));
    summary.bins[entry.bin] += entry.amount;
    if (entry.overflowed) summary.overflowed = 1;
  }
  std::uint32_t maxima[Lanes::kWidth];
  Lanes::store32(reinterpret_cast<std::byte*>(maxima), lane_maxima);
  for (const std::uint32_t lane : maxima) maximum = ScalarLanes::max(maximum, lane);
  summary.max_magnitude_bits = canonical_magnitude(maximum);
}

template <class Lanes>
consteval Loops make_loops() {
  return {update_loop<Lanes>, accumulate_loop<Lanes>, widen_loop<Lanes>, narrow_loop<Lanes>};
}

}  // namespace tierflow::cpu_adam
