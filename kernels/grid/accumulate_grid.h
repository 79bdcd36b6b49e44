#pragma once

#include <cstddef>
#include <cstdint>

#include "arithmetic/accumulate.h"
#include "grid/block_summary.h"
#include "grid/grid.h"
#include "grid/packed_lanes.h"

namespace tierflow::kernels {

/// Each thread block accumulates and summarises one block of `kBlockElements`: in packs if it is
/// whole and aligned, else one by one.
template <cpu_adam::Combine kCombine, DType kTotalType, DType kIncomingType>
class AccumulateGrid {
 public:
  using Shared = BlockSummary;
  static constexpr std::size_t kBlockElements = cpu_adam::kBlockElements;

  AccumulateGrid(const cpu_adam::AccumulationTask& task, cpu_adam::Summary* summary)
      : task_(task),
        summary_(summary),
        aligned_(aligned(task.total, element_bytes(kTotalType), kWidth) &&
                 aligned(task.remainder, element_bytes(kTotalType), kWidth) &&
                 (kCombine == cpu_adam::Combine::scale ||
                  aligned(task.incoming, element_bytes(kIncomingType), kWidth))) {}

  [[nodiscard]] std::size_t blocks() const {
    return (task_.elements + kBlockElements - 1) / kBlockElements;
  }

  template <class Block>
  TIERFLOW_DEVICE void operator()(const Block& block, Shared& shared) const {
    cpu_adam::AccumulationTask task = task_;
    task.combine = kCombine;
    task.total_type = kTotalType;
    task.incoming_type = kIncomingType;
    const std::size_t first = block.index() * kBlockElements;
    const std::size_t left = task.elements - first;
    const unsigned count = left < kBlockElements ? left : kBlockElements;
    block.run(
        [&](unsigned thread) {
          shared.maxima[thread] =
              aligned_ && count == kBlockElements
                  ? accumulate_packs(task, first, thread, shared.squares)
                  : accumulate_singly(task, first, count, thread, shared.squares);
        },
        [&](unsigned thread) { shared.sum_lane(thread); },
        [&](unsigned thread) { shared.fold_to_one_warp(thread); },
        [&](unsigned thread) {
          if (thread == 0) shared.merge_into(*summary_, block);
        });
  }

 private:
  // 16 bytes of the wider type.
  static constexpr std::size_t kWidth =
      kTotalType == DType::fp32 || kIncomingType == DType::fp32 ? 4 : 8;

  // Both of these return the thread's largest magnitude. They load several values before the first
  // store, since the compiler cannot move a load above a store that might alias it.

  static TIERFLOW_DEVICE std::uint32_t accumulate_packs(const cpu_adam::AccumulationTask& task,
                                                        std::size_t first, unsigned thread,
                                                        float* squares) {
    using Lanes = PackedLanes<kWidth>;
    constexpr std::size_t kPacks = kBlockElements / (kThreads * kWidth);
    typename Lanes::Float totals[kPacks];
    TIERFLOW_UNROLL
    for (std::size_t k = 0; k < kPacks; ++k) {
      totals[k] = cpu_adam::combine_lanes<Lanes>(task, first + (k * kThreads + thread) * kWidth);
    }
    typename Lanes::Bits maxima(0U);
    TIERFLOW_UNROLL
    for (std::size_t k = 0; k < kPacks; ++k) {
      const std::size_t i = (k * kThreads + thread) * kWidth;
      const auto square = cpu_adam::commit_lanes<Lanes>(task, first + i, totals[k], maxima);
      Lanes::store32(reinterpret_cast<std::byte*>(squares + i), Lanes::as_bits(square));
    }
    return largest<kWidth>(maxima.at);
  }

  static TIERFLOW_DEVICE std::uint32_t accumulate_singly(const cpu_adam::AccumulationTask& task,
                                                         std::size_t first, unsigned count,
                                                         unsigned thread, float* squares) {
    using Lanes = cpu_adam::ScalarLanes;
    constexpr unsigned kInFlight = 4;
    std::uint32_t maximum = 0;
    TIERFLOW_NO_UNROLL
    for (unsigned base = thread; base < kBlockElements; base += kInFlight * kThreads) {
      float totals[kInFlight] = {};
      TIERFLOW_UNROLL
      for (unsigned k = 0; k < kInFlight; ++k) {
        const unsigned i = base + k * kThreads;
        if (i < count) totals[k] = cpu_adam::combine_lanes<Lanes>(task, first + i);
      }
      TIERFLOW_UNROLL
      for (unsigned k = 0; k < kInFlight; ++k) {
        const unsigned i = base + k * kThreads;
        squares[i] =
            i < count ? cpu_adam::commit_lanes<Lanes>(task, first + i, totals[k], maximum) : 0;
      }
    }
    return maximum;
  }

  cpu_adam::AccumulationTask task_;
  cpu_adam::Summary* summary_;
  bool aligned_;
};

/// Returns `launch(grid)` for the grid that does `task`, which is not an inspection.
template <class Launch>
auto launch_accumulate(const cpu_adam::AccumulationTask& task, cpu_adam::Summary* summary,
                       Launch launch) {
  using cpu_adam::Combine;
  return with_constant(task.total_type, [&](auto total) {
    using Total = decltype(total);
    if (task.combine == Combine::scale) {
      return launch(AccumulateGrid<Combine::scale, Total::value, Total::value>(task, summary));
    }
    return with_constant(task.incoming_type, [&](auto incoming) {
      using Incoming = decltype(incoming);
      if (task.combine == Combine::add_wide) {
        return launch(
            AccumulateGrid<Combine::add_wide, DType::bf16, Incoming::value>(task, summary));
      }
      if (task.combine == Combine::add) {
        return launch(AccumulateGrid<Combine::add, Total::value, Incoming::value>(task, summary));
      }
      return launch(AccumulateGrid<Combine::assign, Total::value, Incoming::value>(task, summary));
    });
  });
}

}  // namespace tierflow::kernels
