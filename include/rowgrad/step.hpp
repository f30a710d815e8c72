// What the backward calls take and give, beside tables, plan and gradients.
#pragma once

#include <cstddef>
#include <cstdint>

#include "rowgrad/optimizer.hpp"
#include "rowgrad/types.hpp"

namespace rowgrad {

/// The caller's buffers, with the sizes and the layout that Tables gives.
///
/// No two may overlap or interleave. State starts at zero, and state_shape() says which states an
/// optimizer has. The others may stay empty.
struct Storage {
  Weights weights{};     ///< The rows of all tables.
  Span<float> state1{};  ///< The first state, such as Adagrad's sums or Adam's first moments.
  Span<float> state2{};  ///< The second state, such as Adam's second moments.
  Span<float> state3{};  ///< The third state, which is a count of steps for each row.
  /// The maps of keyed and cached tables. It starts as zeros, and is aligned to 16 bytes.
  Span<std::byte> map{};
};

namespace detail {

template <class StorageOrConst>
constexpr auto& state_in(StorageOrConst& storage, int state_index) {
  return state_index == 0 ? storage.state1 : (state_index == 1 ? storage.state2 : storage.state3);
}

inline std::byte* buffer_in(const Storage& storage, int buffer) {
  return static_cast<std::byte*>(buffer == 0 ? storage.weights.data
                                             : state_in(storage, buffer - 1).data);
}

}  // namespace detail

/// What is done to each element of the output's gradient as it is loaded: first the factor, then
/// the clamp.
struct Scaling {
  Scalar<const float> factor = 1;  ///< Usually 1 / loss scale, times any global clipping.
  float clamp = 0;                 ///< The greatest magnitude. 0 is off.
};

/// What may change from one update() to the next. Numbers are checked when they are given by value,
/// but not behind an address.
struct Step {
  /// The number of steps applied so far, which Adam, LAMB and stochastic rounding need. Given by
  /// its address, it is advanced when the step applies.
  Scalar<int64_t> count{};
  Scalar<const float> learning_rate{};  ///< If given, it replaces the rate of every table.
  Span<const float> table_rates{};      ///< One rate for each table, in place of `learning_rate`.
  Scaling scaling{};                    ///< The scaling of the gradients.
  Scalar<const float> skip{};           ///< Anything but 0 makes the call change nothing.
  /// If not null, it replaces the settings of every table, and must be of their kind. It is in host
  /// memory, and is read before the call returns. The rates above win over its own.
  const Optimizer* optimizer = nullptr;
};

/// Where sparse_gradient() writes the distinct rows of a plan, table by table in ascending order.
///
/// `rows` and `values` need room for Plan::max_rows() rows. A keyed or cached table's rows are its
/// slots.
struct SparseGradient {
  Span<int64_t> rows{};  ///< Each row's number within its table.
  Output values{};       ///< Each row's sum, Tables::max_width() wide. Narrower rows end in zeros.
  /// Where each table's rows start, and then where the last table's end.
  Span<int64_t> table_starts{};
};

/// Where gradient_norm() writes its results, in the back end's memory.
struct Norm {
  float* squared = nullptr;  ///< Receives the squared norm. It must be given.
  /// If not null, receives 1 if `squared` is infinite or NaN, or else 0. That suits Step::skip.
  float* overflow = nullptr;
  float* root = nullptr;  ///< If not null, receives the norm itself, correctly rounded.
  /// Storage::map, if some table is keyed or cached. Its rows are summed in the order of their
  /// keys.
  Span<const std::byte> map{};
};

/// The most that one plan will hold, for workspace_size().
struct Capacity {
  int64_t ids = 0;      ///< The ids of all its batches together.
  int64_t bags = 0;     ///< The bags of all its batches together.
  int64_t batches = 1;  ///< The number of its batches.
};

}  // namespace rowgrad
