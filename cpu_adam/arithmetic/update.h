#pragma once

// The optimizer rules, in the order of operations of `torch.optim`.

#include <cstddef>

#include "arithmetic/formats.h"
#include "arithmetic/tasks.h"

namespace tierflow::cpu_adam {

/// -1, 0 or 1. NaN stays, so that a run which has diverged does not look like one that has stalled.
template <class Lanes>
TIERFLOW_INLINE typename Lanes::Float sign(typename Lanes::Float x) {
  using Bits = typename Lanes::Bits;
  const Bits bits = Lanes::as_bits(x);
  const Bits size = bits & Bits(kMagnitudeMask);
  const Bits unit = (bits ^ size) | Lanes::as_bits(typename Lanes::Float(1.0F));
  const Bits of_number = Lanes::if_less(Bits(0U), size, unit, Bits(0U));
  return Lanes::as_float(Lanes::if_less(Bits(kInfinityBits), size, bits, of_number));
}

/// Updates `Lanes::kWidth` elements from `index` on. The branches are the same for all elements,
/// and vanish where the caller knows the task's types at compile time.
template <class Lanes>
TIERFLOW_INLINE void update_lanes(const UpdateTask& task, std::size_t index) {
  using Float = typename Lanes::Float;
  using Format = Formats<Lanes>;
  const Coefficients& c = task.coefficients;

  // All loads come first, so that a GPU thread has them in flight together.
  Float m(0.0F);
  Float v(0.0F);
  if (task.moments >= 1) m = Format::load(DType::fp32, task.moment1, index);
  if (task.moments == 2) v = Format::load(DType::fp32, task.moment2, index);
  Float master = Format::load_master(task.weight_type, task.weight, task.remainder, index);
  Float g = Format::load(task.gradient_type, task.gradient, index) * Float(c.gradient_scale);

  if (c.coupled_decay != 0) g = g + master * Float(c.coupled_decay);
  switch (c.formula) {
    case Formula::adam: {
      // `?:` on two variables would select an address, and so push a GPU's registers to memory.
      const Float change = (g - m) * Float(c.lerp_weight);
      m = c.lerp_from_gradient ? g + change : m + change;
      v = v * Float(c.beta2) + g * Float(c.one_minus_beta2) * g;
      Format::store_moment(task.moment1, index, m);
      Format::store_moment(task.moment2, index, v);
      const Float denominator = Lanes::sqrt(v) * Float(c.root_correction) + Float(c.eps);
      master =
          master * Float(c.decoupled_keep) - Lanes::divide(m * Float(c.step_size), denominator);
      break;
    }
    case Formula::sgd:
      if (task.moments == 1) {
        m = c.first_step ? g : m * Float(c.momentum) + g * Float(c.one_minus_dampening);
        Format::store_moment(task.moment1, index, m);
        g = c.nesterov ? g + m * Float(c.momentum) : m;
      }
      master = master - g * Float(c.step_size);
      break;
    case Formula::lion: {
      const Float direction = sign<Lanes>(m * Float(c.beta1) + g * Float(c.one_minus_beta1));
      Format::store_moment(task.moment1, index, m * Float(c.beta2) + g * Float(c.one_minus_beta2));
      master = master * Float(c.decoupled_keep) - direction * Float(c.step_size);
      break;
    }
  }
  Format::store_master(task.weight_type, task.weight, task.remainder, index, master);
}

}  // namespace tierflow::cpu_adam
