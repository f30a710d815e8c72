// The optimizers and their settings. docs/numerics.md has the formulas.
#pragma once

#include <array>
#include <cstdint>

namespace rowgrad {

/// The rule that updates a row. The manual's page on numerics has the formulas.
enum class OptimizerKind : uint8_t {
  sgd,                     ///< Plain gradient descent, with no state and no weight decay.
  adagrad,                 ///< Adagrad, with a sum of squares for each element.
  rowwise_adagrad,         ///< Adagrad with one sum for each row, as in FBGEMM.
  adam,                    ///< Adam with decoupled weight decay, as `torch.optim.AdamW`.
  partial_rowwise_adam,    ///< Adam with one second moment for each row.
  lamb,                    ///< Adam's direction, scaled to the norm of its row.
  partial_rowwise_lamb,    ///< LAMB with one second moment for each row.
  lars,                    ///< Momentum, with a rate that follows the norm of its row.
  ftrl,                    ///< FTRL-Proximal, whose L1 penalty makes weights exactly zero.
  momentum,                ///< SGD with momentum and weight decay.
  nesterov,                ///< SGD with Nesterov's momentum and weight decay.
  decayed_sgd,             ///< SGD with weight decay, and no state.
  sparse_adam,             ///< Adam with `eps` placed as in `torch.optim.SparseAdam`.
  rowwise_corrected_adam,  ///< Adam that corrects its bias by each row's own count of steps.
};

/// How row-wise Adagrad applies Optimizer::weight_decay.
enum class Decay : uint8_t {
  none,       ///< It is ignored.
  l2,         ///< It is added to the gradient, so the adaptive rate scales it.
  decoupled,  ///< It shrinks the row by `learning_rate * weight_decay`.
};

/// How an updated row is stored in a 16-bit table.
enum class Rounding : uint8_t {
  nearest,     ///< To nearest even. Updates below half a unit in the last place are lost.
  stochastic,  ///< Up or down without bias, by a hash of seed, step, table id, row and column.
};

/// An optimizer with its settings. Each kind ignores the settings that its formula does not name.
/// Every number must be finite and not negative.
struct Optimizer {
  OptimizerKind kind = OptimizerKind::sgd;  ///< The rule.
  float learning_rate = 0.01f;              ///< The rate, unless the Step brings its own.
  float eps = 1e-8f;          ///< What Adagrad, Adam and LAMB add to the root that they divide by.
  float beta1 = 0.9f;         ///< The decay of the first moment in Adam and LAMB, below 1.
  float beta2 = 0.999f;       ///< The decay of the second moment, below 1.
  float weight_decay = 0;     ///< The decay of touched rows. `sgd`, `adagrad` and `ftrl` have none.
  Decay decay = Decay::none;  ///< How row-wise Adagrad applies `weight_decay`.
  float max_norm = 0;         ///< Row-wise Adagrad scales a longer row down to this. 0 is off.
  float momentum = 0.9f;      ///< The momentum of `momentum`, `nesterov` and `lars`.
  float trust = 0.001f;       ///< The trust coefficient of LARS.
  Rounding rounding = Rounding::stochastic;  ///< How 16-bit rows are stored.
  uint64_t seed = 0;                         ///< The seed of stochastic rounding.
  float l1 = 0;                              ///< The L1 penalty of FTRL.
  float l2 = 0;                              ///< The L2 penalty of FTRL.
  float beta = 0;  ///< What FTRL adds to its root, to damp the first steps.
};

/// The size of one of an optimizer's three states, which are all fp32.
enum class StateShape : uint8_t {
  none,     ///< The optimizer has no such state.
  row,      ///< One value for each row.
  element,  ///< One value for each element.
};

/// Returns the shape of an optimizer's state. `slot` is 0 for Storage::state1, up to 2 for
/// Storage::state3.
StateShape state_shape(OptimizerKind kind, int slot);

namespace detail {

inline constexpr int max_states = 3;
// The buffers that hold rows are numbered too: 0 has the weights, and 1 + state_index has a state.
inline constexpr int row_buffers = 1 + max_states;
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
