#pragma once

// Seeded inputs for the kernels, on the CPU and on a GPU alike.

#include <gtest/gtest.h>

#include <cstdio>
#include <string>

#include "cpu_adam/buffer.h"
#include "cpu_adam/plain_formats.h"
#include "tierflow/cpu_adam/arguments.h"

namespace tierflow::cpu_adam::testing {

inline constexpr DType kTypes[] = {DType::bf16, DType::fp16, DType::fp32};

inline const char* type_name(DType type) {
  if (type == DType::fp32) return "fp32";
  return type == DType::bf16 ? "bf16" : "fp16";
}

struct NamedRule {
  const char* name;
  Hyperparameters hyper;
};

inline constexpr NamedRule kRules[] = {
    {"adamw", {.lr = 0.01, .weight_decay = 0.1}},
    {"adamw maximize", {.lr = 0.1, .beta1 = 0.3, .beta2 = 0.9, .eps = 1e-3, .maximize = true}},
    {"adam", {.rule = Rule::adam, .lr = 0.01, .weight_decay = 0.1}},
    {"adam maximize",
     {.rule = Rule::adam, .weight_decay = 0.5, .beta1 = 0, .beta2 = 0, .maximize = true}},
    {"sgd", {.rule = Rule::sgd, .lr = 0.1, .dampening = 0.5}},
    {"sgd dampening",
     {.rule = Rule::sgd, .lr = 0.1, .weight_decay = 0.1, .momentum = 0.9, .dampening = 0.3}},
    {"sgd nesterov maximize",
     {.rule = Rule::sgd, .weight_decay = 0.1, .momentum = 0.8, .nesterov = true, .maximize = true}},
    {"lion", {.rule = Rule::lion, .lr = 0.01, .weight_decay = 0.1, .beta2 = 0.99}},
    {"lion maximize", {.rule = Rule::lion, .lr = 0.1, .beta1 = 0.3, .maximize = true}},
};

enum class Values : std::uint8_t {
  ordinary,  ///< Normal numbers of many sizes, and zeros.
  any,       ///< Also ties, denormals, infinities and NaNs with payloads.
};

/// How far past a cache line each buffer starts, in the order of their declaration.
struct Shifts {
  std::size_t elements[5] = {};
};

/// `--gtest_random_seed` changes the seed.
class Random {
 public:
  Random() : state_(GTEST_FLAG_GET(random_seed)) {
    std::printf("seed %d\n", GTEST_FLAG_GET(random_seed));
  }

  std::uint32_t bits() {
    state_ = state_ * 6364136223846793005U + 1442695040888963407U;
    return state_ >> 32;
  }
  std::size_t below(std::size_t limit) { return (bits() * limit) >> 32; }
  Shifts shifts() { return {{below(16), below(16), below(16), below(16), below(16)}}; }

  void fill(Buffer& buffer, DType type, Values values) {
    const Layout layout(type);
    const std::uint32_t unit = layout.leading_one();
    const std::uint32_t one = encode(type, 1);
    const std::uint32_t infinity = layout.infinity();
    const std::uint32_t tie = (one + 0x8000) % infinity;
    const std::uint32_t edges[] = {
        1, unit - 1, unit, tie, infinity - 1, infinity, infinity + 1, layout.sign() - 1};
    const std::uint32_t sign = layout.sign();
    for (std::size_t i = 0; i < buffer.elements(); ++i) {
      const std::size_t kind = below(32);
      std::uint32_t magnitude = one + 2 * unit - below(std::size_t{14} * unit);
      if (kind == 0) magnitude = 0;
      if (values == Values::any && kind > 23) magnitude = below(sign);
      if (values == Values::any && kind > 27) magnitude = edges[below(8)];
      buffer.set(i, magnitude + below(2) * sign);
    }
  }

 private:
  std::uint64_t state_;
};

/// The buffers of one update.
struct Tensor {
  Update settings;
  Buffer weight;
  Buffer remainder;
  Buffer moment1;
  Buffer moment2;
  Buffer gradient;

  /// All zeros.
  Tensor(const Update& settings, std::size_t elements, const Shifts& shifts = {})
      : settings(settings),
        weight(element_bytes(settings.weight_type), elements, shifts.elements[0]),
        remainder(remainder_bytes(settings.weight_type), elements, shifts.elements[1]),
        moment1(moment_count(settings.hyper) >= 1 ? 4 : 0, elements, shifts.elements[2]),
        moment2(moment_count(settings.hyper) >= 2 ? 4 : 0, elements, shifts.elements[3]),
        gradient(element_bytes(settings.gradient_type), elements, shifts.elements[4]) {}

  void fill(Random& random, Values values) {
    Buffer masters(4, weight.elements());
    random.fill(masters, DType::fp32, values);
    random.fill(moment1, DType::fp32, values);
    random.fill(moment2, DType::fp32, values);
    random.fill(gradient, settings.gradient_type, values);
    for (std::size_t i = 0; i < weight.elements(); ++i) {
      set_master(i, std::bit_cast<float>(masters.at(i)));
      moment2.set(i, moment2.at(i) & 0x7fffffff);
    }
  }

  void set_master(std::size_t index, float value) {
    weight.set(index, weight_of(settings.weight_type, value));
    remainder.set(index, std::bit_cast<std::uint32_t>(value));
  }
  [[nodiscard]] float master(std::size_t index) const {
    return join(settings.weight_type, weight.at(index), remainder.at(index));
  }

  [[nodiscard]] Update arguments() {
    Update result = settings;
    result.weight = weight.bytes();
    result.remainder = remainder.bytes();
    result.moment1 = moment1.bytes();
    result.moment2 = moment2.bytes();
    result.gradient = gradient.bytes();
    return result;
  }

  [[nodiscard]] std::string difference(const Tensor& other) const {
    return weight.difference(other.weight, "weight") +
           remainder.difference(other.remainder, "remainder") +
           moment1.difference(other.moment1, "moment1") +
           moment2.difference(other.moment2, "moment2") +
           gradient.difference(other.gradient, "gradient");
  }
};

/// The buffers of one accumulation.
struct Gradients {
  Accumulation settings;
  Buffer total;
  Buffer incoming;

  Gradients(const Accumulation& settings, std::size_t elements, bool has_incoming,
            const Shifts& shifts = {})
      : settings(settings),
        total(element_bytes(settings.total_type), elements, shifts.elements[0]),
        incoming(element_bytes(settings.incoming_type), has_incoming ? elements : 0,
                 shifts.elements[1]) {}

  void fill(Random& random, Values values) {
    random.fill(total, settings.total_type, values);
    random.fill(incoming, settings.incoming_type, values);
  }

  [[nodiscard]] Accumulation arguments() {
    Accumulation result = settings;
    result.total = total.bytes();
    result.incoming = incoming.bytes();
    return result;
  }

  [[nodiscard]] std::string difference(const Gradients& other) const {
    return total.difference(other.total, "total") + incoming.difference(other.incoming, "incoming");
  }
};

/// Calls `check(settings)` for every rule and pair of types, until a check fails.
template <class Check>
void for_each_update(Check check) {
  for (const NamedRule& rule : kRules) {
    for (const DType weight : kTypes) {
      for (const DType gradient : kTypes) {
        SCOPED_TRACE(::testing::Message() << rule.name << ", " << type_name(weight) << " weight, "
                                          << type_name(gradient) << " gradient");
        check(Update{rule.hyper, 3, 0.7F, weight, gradient});
        if (::testing::Test::HasFailure()) return;
      }
    }
  }
}

/// Calls `check(settings, has_incoming)` to assign, add and scale, for every pair of types.
template <class Check>
void for_each_accumulation(Check check) {
  for (const DType total : kTypes) {
    for (const DType incoming : kTypes) {
      for (const std::string kind : {"assign", "add", "scale"}) {
        if (kind == "scale" && incoming != total) continue;
        SCOPED_TRACE(kind + ", " + type_name(incoming) + " into " + type_name(total));
        check(Accumulation{total, incoming, {}, {}, kind != "assign", -0.7F}, kind != "scale");
        if (::testing::Test::HasFailure()) return;
      }
    }
  }
}

}  // namespace tierflow::cpu_adam::testing
