#pragma once

#include <array>
#include <cstdint>

namespace rowgrad {

// docs/numerics.md has the formulas, and says which settings each optimizer reads.
enum class OptimizerKind : uint8_t {
  sgd,
  adagrad,
  rowwise_adagrad,
  adam,
  partial_rowwise_adam,
  lamb,
  partial_rowwise_lamb,
  lars,
  ftrl,
  momentum,
  nesterov,
  decayed_sgd,
  sparse_adam,
  rowwise_corrected_adam,
};

// How row-wise Adagrad applies weight_decay.
enum class Decay : uint8_t { none, l2, decoupled };

// How an updated row is stored in a 16-bit table.
enum class Rounding : uint8_t { nearest, stochastic };

struct Optimizer {
  OptimizerKind kind = OptimizerKind::sgd;
  float learning_rate = 0.01f;
  float eps = 1e-8f;
  float beta1 = 0.9f;
  float beta2 = 0.999f;
  float weight_decay = 0;
  Decay decay = Decay::none;
  float max_norm = 0;     // row-wise Adagrad; 0 is off
  float momentum = 0.9f;  // momentum, Nesterov and LARS
  float trust = 0.001f;   // LARS
  Rounding rounding = Rounding::stochastic;
  uint64_t seed = 0;
  float l1 = 0;    // FTRL
  float l2 = 0;    // FTRL
  float beta = 0;  // FTRL
};

// An optimizer keeps up to three fp32 states, each with one value an element or one a row.
enum class StateShape : uint8_t { none, row, element };
StateShape state_shape(OptimizerKind kind, int slot);

namespace detail {

inline constexpr int max_states = 3;
inline constexpr const char* state_names[max_states] = {"state1", "state2", "state3"};

// In the order of the enum.
constexpr auto names(OptimizerKind) {
  return std::array{"sgd",
                    "adagrad",
                    "rowwise_adagrad",
                    "adam",
                    "partial_rowwise_adam",
                    "lamb",
                    "partial_rowwise_lamb",
                    "lars",
                    "ftrl",
                    "momentum",
                    "nesterov",
                    "decayed_sgd",
                    "sparse_adam",
                    "rowwise_corrected_adam"};
}

// A number in Optimizer. It must be finite and not negative.
struct Setting {
  using Field = float Optimizer::*;  // spelled out below, it would draw a warning under nvcc

  const char* name;
  Field field;
  bool is_below_one = false;
};

// Validation, the Python binding and the generated tests all go by this list.
inline constexpr Setting optimizer_settings[] = {
    {"learning_rate", &Optimizer::learning_rate},
    {"eps", &Optimizer::eps},
    {"beta1", &Optimizer::beta1, true},
    {"beta2", &Optimizer::beta2, true},
    {"weight_decay", &Optimizer::weight_decay},
    {"max_norm", &Optimizer::max_norm},
    {"momentum", &Optimizer::momentum},
    {"trust", &Optimizer::trust},
    {"l1", &Optimizer::l1},
    {"l2", &Optimizer::l2},
    {"beta", &Optimizer::beta},
};

}  // namespace detail
}  // namespace rowgrad
