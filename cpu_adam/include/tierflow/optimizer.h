#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tierflow {

enum class DType : std::uint8_t { bf16, fp16, fp32 };

constexpr std::size_t element_bytes(DType type) { return type == DType::fp32 ? 4 : 2; }

/// Bytes per element that complete a weight to its fp32 master: the signed low half for bf16, the
/// whole master for fp16, nothing for fp32.
constexpr std::size_t remainder_bytes(DType type) {
  if (type == DType::fp32) return 0;
  return type == DType::bf16 ? 2 : 4;
}

/// How moments are stored. The update computes in fp32, and rounds stochastically.
enum class MomentType : std::uint8_t {
  fp32,
  bf16,
  int8,  ///< Each block has a scale of its own. Only for whole blocks.
};
inline constexpr std::size_t kMomentBlockElements = 128;

constexpr std::size_t moment_bytes(MomentType type) {
  if (type == MomentType::fp32) return 4;
  return type == MomentType::bf16 ? 2 : 1;
}

enum class Rule : std::uint8_t {
  adamw,  ///< Decoupled weight decay.
  adam,   ///< Weight decay added to the gradient.
  sgd,
  lion,  ///< Steps by the sign of an average. Uses both betas, and decays as AdamW does.
};
inline constexpr std::array kRules{Rule::adamw, Rule::adam, Rule::sgd, Rule::lion};

/// Each value means what it does in `torch.optim`. A rule ignores the values of the others.
struct Hyperparameters {
  Rule rule = Rule::adamw;
  double lr = 1e-3;
  double weight_decay = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  bool maximize = false;
};

/// All that the code outside the kernels knows of a rule.
struct RuleInfo {
  std::string_view name;
  std::array<std::string_view, 2> moments{};  ///< Those that it keeps, as `torch.optim` names them.
  /// If not, it only asks whether its moments have had an update, and has no "step" in its state.
  bool counts_steps = false;
};

constexpr RuleInfo rule_info(const Hyperparameters& hyper) {
  switch (hyper.rule) {
    case Rule::adamw:
      return {"adamw", {"exp_avg", "exp_avg_sq"}, true};
    case Rule::adam:
      return {"adam", {"exp_avg", "exp_avg_sq"}, true};
    case Rule::sgd:
      return {"sgd", {hyper.momentum != 0 ? "momentum_buffer" : ""}};
    case Rule::lion:
      return {"lion", {"exp_avg"}, true};  // The count seeds the rounding of a smaller moment.
  }
  return {};
}

/// How many moments per element the rule keeps.
constexpr int moment_count(const Hyperparameters& hyper) {
  int count = 0;
  for (const std::string_view moment : rule_info(hyper).moments) count += moment.empty() ? 0 : 1;
  return count;
}

}  // namespace tierflow
