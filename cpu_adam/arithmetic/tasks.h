#pragma once

// Checked arguments, reduced to the plain values that a SIMD loop or a CUDA kernel takes. A task
// borrows the buffers of its arguments. Any thread may prepare one.

#include <cstddef>
#include <span>

#include "arithmetic/lanes.h"
#include "tierflow/cpu_adam/arguments.h"

namespace tierflow::cpu_adam {

/// The arithmetic of an update. Rules that differ only in their coefficients share one.
enum class Formula : std::uint8_t { adam, sgd, lion };

/// Computed in double and rounded once, as `torch.optim` does with its Python scalars.
struct Coefficients {
  Formula formula = Formula::adam;
  float gradient_scale = 1;  ///< Negated by `maximize`.
  float coupled_decay = 0;
  float decoupled_keep = 1;  ///< AdamW's `1 - lr * weight_decay`.
  float step_size = 0;       ///< `lr`, over Adam's first bias correction.

  // Adam. Lion takes the betas from here too.
  bool lerp_from_gradient = false;  ///< `torch.lerp` starts from the nearer end.
  float lerp_weight = 0;
  float beta2 = 0;
  float one_minus_beta2 = 0;
  float root_correction = 1;  ///< One over the root of the second bias correction.
  float eps = 0;

  // Lion.
  float beta1 = 0;
  float one_minus_beta1 = 0;

  // SGD.
  bool first_step = false;
  bool nesterov = false;
  float momentum = 0;
  float one_minus_dampening = 1;
};

struct UpdateTask {
  std::size_t elements = 0;
  DType weight_type = DType::fp32;
  DType gradient_type = DType::fp32;
  int moments = 0;  ///< How many the rule keeps.
  std::byte* weight = nullptr;
  std::byte* remainder = nullptr;
  std::byte* moment1 = nullptr;
  std::byte* moment2 = nullptr;
  const std::byte* gradient = nullptr;
  Coefficients coefficients;
  MomentType moment_type = MomentType::fp32;
  std::uint32_t steps_taken = 0;  ///< The low bits, here and in the next.
  std::uint32_t first_index = 0;

  /// Where a smaller moment has its element `first`.
  [[nodiscard]] TIERFLOW_INLINE std::byte* stored(int moment, std::size_t first) const {
    return (moment == 0 ? moment1 : moment2) + first * (moment_type == MomentType::bf16 ? 2 : 1);
  }

  /// The task from element `first` on, with fp32 moments that lie elsewhere.
  [[nodiscard]] TIERFLOW_INLINE UpdateTask tile(std::size_t first, std::byte* wide1,
                                                std::byte* wide2) const {
    UpdateTask part = *this;
    part.weight += first * (weight_type == DType::fp32 ? 4 : 2);
    if (weight_type != DType::fp32) part.remainder += first * (weight_type == DType::fp16 ? 4 : 2);
    part.gradient += first * (gradient_type == DType::fp32 ? 4 : 2);
    part.moment1 = wide1;
    part.moment2 = wide2;
    return part;
  }
};

enum class Combine : std::uint8_t {
  assign,    ///< `total = incoming`
  add,       ///< `total = total * total_scale + incoming`
  add_wide,  ///< The same, for a bf16 total with a remainder.
  scale,     ///< `total = total * total_scale`
  inspect,   ///< Summarises `incoming` and stores nothing.
};

struct AccumulationTask {
  std::size_t elements = 0;
  Combine combine = Combine::assign;
  DType total_type = DType::fp32;
  DType incoming_type = DType::fp32;
  std::byte* total = nullptr;
  const std::byte* incoming = nullptr;
  float total_scale = 1;
  std::byte* remainder = nullptr;
};

// All throw `std::invalid_argument` if the sizes disagree.
UpdateTask prepare(const Update& arguments);
AccumulationTask prepare(const Accumulation& arguments);
AccumulationTask prepare_inspection(DType type, std::span<const std::byte> values);
void check_size(const char* field, std::span<const std::byte> bytes, std::size_t elements,
                std::size_t bytes_each);
void check_blocks(MomentType type, std::size_t first, std::size_t elements);

}  // namespace tierflow::cpu_adam
