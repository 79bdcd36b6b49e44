#pragma once

// One step of `torch.optim` on one element, in double, with a bound on how far fp32 may stray.

#include <cmath>
#include <cstdint>

#include "tierflow/optimizer.h"

namespace tierflow::cpu_adam::testing {

/// An exact value, and the most that rounding each operation to fp32 can have moved it. So the
/// tolerances follow from the formulas, cancellation included. For normal numbers only.
struct Bounded {
  double value = 0;
  double error = 0;

  /// The slack above 2^-24 covers the rounding of the doubles themselves.
  static Bounded rounded(double value, double error = 0) {
    return {value, error + (std::fabs(value) + error) * 0x1.0001p-24};
  }

  Bounded operator-() const { return {-value, error}; }
  Bounded operator+(Bounded b) const { return rounded(value + b.value, error + b.error); }
  Bounded operator-(Bounded b) const { return *this + -b; }
  Bounded operator*(Bounded b) const {
    return rounded(value * b.value,
                   std::fabs(value) * b.error + error * (std::fabs(b.value) + b.error));
  }
  Bounded operator/(Bounded b) const {
    const double quotient = value / b.value;
    return rounded(quotient, (error + std::fabs(quotient) * b.error) /
                                 std::fmax(std::fabs(b.value) - b.error, 0));
  }
  /// Rounding may turn the sign of a value that is within its error of zero.
  [[nodiscard]] Bounded sign() const {
    const bool is_sure = error == 0 || std::fabs(value) > error;
    return {value == 0 ? 0 : std::copysign(1.0, value), is_sure ? 0.0 : 2.0};
  }
  [[nodiscard]] Bounded sqrt() const {
    const double root = std::sqrt(value);
    return rounded(root, std::fmax(root - std::sqrt(std::fmax(value - error, 0)),
                                   std::sqrt(value + error) - root));
  }
};

struct Element {
  Bounded master;
  Bounded moment1;
  Bounded moment2;
};

inline Element reference_step(const Hyperparameters& hyper, std::int64_t step, Element state,
                              Bounded gradient) {
  const auto scalar = [](double value) { return Bounded::rounded(value); };
  auto [parameter, average, square_average] = state;
  if (hyper.maximize) gradient = -gradient;
  if (hyper.weight_decay != 0 && (hyper.rule == Rule::adamw || hyper.rule == Rule::lion)) {
    parameter = parameter * scalar(1 - hyper.lr * hyper.weight_decay);
  } else if (hyper.weight_decay != 0) {
    gradient = gradient + parameter * scalar(hyper.weight_decay);
  }

  if (hyper.rule == Rule::sgd) {
    if (hyper.momentum != 0) {
      average = step == 1
                    ? gradient
                    : average * scalar(hyper.momentum) + gradient * scalar(1 - hyper.dampening);
      gradient = hyper.nesterov ? gradient + average * scalar(hyper.momentum) : average;
    }
    return {parameter - gradient * scalar(hyper.lr), average, square_average};
  }

  if (hyper.rule == Rule::lion) {
    const Bounded direction =
        (average * scalar(hyper.beta1) + gradient * scalar(1 - hyper.beta1)).sign();
    return {parameter - direction * scalar(hyper.lr),
            average * scalar(hyper.beta2) + gradient * scalar(1 - hyper.beta2), square_average};
  }

  const double weight = 1 - hyper.beta1;
  average = weight < 0.5 ? average + (gradient - average) * scalar(weight)
                         : gradient - (gradient - average) * scalar(1 - weight);
  square_average =
      square_average * scalar(hyper.beta2) + scalar(1 - hyper.beta2) * gradient * gradient;
  const double correction1 = 1 - std::pow(hyper.beta1, step);
  const double correction2 = 1 - std::pow(hyper.beta2, step);
  const Bounded denominator =
      square_average.sqrt() / scalar(std::sqrt(correction2)) + scalar(hyper.eps);
  return {parameter - scalar(hyper.lr / correction1) * average / denominator, average,
          square_average};
}

}  // namespace tierflow::cpu_adam::testing
