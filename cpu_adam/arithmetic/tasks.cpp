#include "arithmetic/tasks.h"

#include <cmath>
#include <stdexcept>
#include <string>

#include "arithmetic/float_mode.h"

namespace tierflow::cpu_adam {
namespace {

// Not `std::pow`, whose last bit depends on the C library and the processor.
double power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

Coefficients coefficients(const Update& arguments) {
  const Hyperparameters& hyper = arguments.hyper;
  Coefficients c;
  c.gradient_scale = hyper.maximize ? -arguments.gradient_scale : arguments.gradient_scale;
  if (hyper.rule == Rule::adamw || hyper.rule == Rule::lion) {
    c.decoupled_keep = static_cast<float>(1 - hyper.lr * hyper.weight_decay);
  } else {
    c.coupled_decay = static_cast<float>(hyper.weight_decay);
  }
  switch (hyper.rule) {
    case Rule::sgd:
      c.formula = Formula::sgd;
      c.step_size = static_cast<float>(hyper.lr);
      c.first_step = arguments.step == 1;
      c.nesterov = hyper.nesterov;
      c.momentum = static_cast<float>(hyper.momentum);
      c.one_minus_dampening = static_cast<float>(1 - hyper.dampening);
      break;
    case Rule::lion:
      c.formula = Formula::lion;
      c.step_size = static_cast<float>(hyper.lr);
      c.beta1 = static_cast<float>(hyper.beta1);
      c.one_minus_beta1 = static_cast<float>(1 - hyper.beta1);
      c.beta2 = static_cast<float>(hyper.beta2);
      c.one_minus_beta2 = static_cast<float>(1 - hyper.beta2);
      break;
    case Rule::adamw:
    case Rule::adam:
      c.step_size = static_cast<float>(hyper.lr / (1 - power(hyper.beta1, arguments.step)));
      c.lerp_from_gradient = hyper.beta1 <= 0.5;
      c.lerp_weight = static_cast<float>(c.lerp_from_gradient ? -hyper.beta1 : 1 - hyper.beta1);
      c.beta2 = static_cast<float>(hyper.beta2);
      c.one_minus_beta2 = static_cast<float>(1 - hyper.beta2);
      c.root_correction = static_cast<float>(1 / std::sqrt(1 - power(hyper.beta2, arguments.step)));
      c.eps = static_cast<float>(hyper.eps);
      break;
  }
  return c;
}

}  // namespace

void check_size(const char* field, std::span<const std::byte> bytes, std::size_t elements,
                std::size_t bytes_each) {
  if (bytes.size() == elements * bytes_each) return;
  throw std::invalid_argument(std::string(field) + " has " + std::to_string(bytes.size()) +
                              " bytes, but " + std::to_string(elements) + " elements take " +
                              std::to_string(elements * bytes_each));
}

void check_blocks(MomentType type, std::size_t first, std::size_t elements) {
  if (type != MomentType::int8 || (first | elements) % kMomentBlockElements == 0) return;
  throw std::invalid_argument("int8 moments come in blocks of " +
                              std::to_string(kMomentBlockElements) + ", not " +
                              std::to_string(elements) + " from " + std::to_string(first) + " on");
}

UpdateTask prepare(const Update& arguments) {
  if (arguments.step < 1) {
    throw std::invalid_argument("step counts from 1, but is " + std::to_string(arguments.step));
  }
  const std::size_t elements = arguments.elements();
  const int moments = moment_count(arguments.hyper);
  const std::size_t each = moment_bytes(arguments.moment_type);
  check_blocks(arguments.moment_type, arguments.first_element, elements);
  check_size("weight", arguments.weight, elements, element_bytes(arguments.weight_type));
  check_size("remainder", arguments.remainder, elements, remainder_bytes(arguments.weight_type));
  check_size("moment1", arguments.moment1, elements, moments >= 1 ? each : 0);
  check_size("moment2", arguments.moment2, elements, moments >= 2 ? each : 0);
  check_size("gradient", arguments.gradient, elements, element_bytes(arguments.gradient_type));
  return {.elements = elements,
          .weight_type = arguments.weight_type,
          .gradient_type = arguments.gradient_type,
          .moments = moments,
          .weight = arguments.weight.data(),
          .remainder = arguments.remainder.data(),
          .moment1 = arguments.moment1.data(),
          .moment2 = arguments.moment2.data(),
          .gradient = arguments.gradient.data(),
          .coefficients = in_default_float_mode([&] { return coefficients(arguments); }),
          .moment_type = arguments.moment_type,
          .steps_taken = static_cast<std::uint32_t>(arguments.steps_taken),
          .first_index = static_cast<std::uint32_t>(arguments.first_element)};
}

AccumulationTask prepare(const Accumulation& arguments) {
  const std::size_t elements = arguments.elements();
  Combine combine = Combine::assign;
  if (arguments.add) combine = arguments.incoming.empty() ? Combine::scale : Combine::add;
  check_size("total", arguments.total, elements, element_bytes(arguments.total_type));
  if (combine != Combine::scale) {
    check_size("incoming", arguments.incoming, elements, element_bytes(arguments.incoming_type));
  }
  if (!arguments.remainder.empty()) {
    if (combine != Combine::add || arguments.total_type != DType::bf16) {
      throw std::invalid_argument("a remainder is only for adding to a bf16 total");
    }
    check_size("remainder", arguments.remainder, elements, remainder_bytes(DType::bf16));
    combine = Combine::add_wide;
  }
  return {.elements = elements,
          .combine = combine,
          .total_type = arguments.total_type,
          .incoming_type = arguments.incoming_type,
          .total = arguments.total.data(),
          .incoming = arguments.incoming.data(),
          .total_scale = arguments.total_scale,
          .remainder = arguments.remainder.data()};
}

AccumulationTask prepare_inspection(DType type, std::span<const std::byte> values) {
  const std::size_t elements = values.size() / element_bytes(type);
  check_size("values", values, elements, element_bytes(type));
  return {.elements = elements,
          .combine = Combine::inspect,
          .total_type = type,
          .incoming_type = type,
          .incoming = values.data()};
}

}  // namespace tierflow::cpu_adam
