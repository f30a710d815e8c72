// What one table's optimizer needs in one step.
#pragma once

#include <cstdint>

#include "core/scalar.hpp"
#include "rowgrad/detail/layout.hpp"
#include "rowgrad/step.hpp"

namespace rowgrad::detail {

// An optimizer's settings, with the numbers that are the same for all of a table's rows in a step.
struct Rule : Optimizer {
  float width;
  float unbias1;  // these two correct the bias of Adam's moments
  float unbias2;
  uint64_t noise_key;  // a hash of the seed, the step and the table id
};

template <class T>
ROWGRAD_INLINE auto value_of(const Scalar<T>& scalar) {
  return scalar.address != nullptr ? *scalar.address : scalar.value;
}

ROWGRAD_INLINE bool is_skipped(const Step& step) { return !(value_of(step.skip) == 0); }

// It works by repeated squaring, since no two math libraries agree on pow.
template <class Unsigned>
ROWGRAD_INLINE float power(float base, Unsigned exponent) {
  float result = 1;
  for (; exponent != 0; exponent >>= 1) {
    result *= (exponent & 1) != 0 ? base : 1;
    base *= base;
  }
  return result;
}

// What makes up for an average's start at 0, after this many steps.
template <class Unsigned>
ROWGRAD_INLINE float unbias(float beta, Unsigned steps) {
  return 1 / (1 - power(beta, steps));
}

// Hashes a value into a running hash, as SplitMix64 does.
ROWGRAD_INLINE uint64_t mix(uint64_t hash, uint64_t value) {
  uint64_t x = hash + (value + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// `settings` are the step's if it has any, or else the table's.
ROWGRAD_INLINE Rule make_rule(const Optimizer& settings, const TableLayout& table,
                              const Step& step) {
  const uint64_t number = static_cast<uint64_t>(value_of(step.count)) + 1;
  Rule rule{settings, static_cast<float>(table.width), unbias(settings.beta1, number),
            unbias(settings.beta2, number), mix(mix(mix(0, settings.seed), number), table.id)};
  if (settings.kind == OptimizerKind::sparse_adam) {
    // It adds eps to the root of the second moment as that is, and corrects the whole step.
    rule.unbias1 /= square_root(rule.unbias2);
    rule.unbias2 = 1;
  }
  if (step.learning_rate.given) rule.learning_rate = value_of(step.learning_rate);
  if (step.table_rates.data != nullptr) rule.learning_rate = step.table_rates.data[table.index];
  return rule;
}

inline Rule make_rule(const TableLayout& table, const Step& step) {
  return make_rule(step.optimizer != nullptr ? *step.optimizer : table.optimizer, table, step);
}

// For the sinks that are not optimizers.
ROWGRAD_INLINE Rule plain_rule() {
  Rule rule{};
  rule.rounding = Rounding::nearest;
  return rule;
}

// Where a row's random bits start: each element gets `noise` of this plus its column.
ROWGRAD_INLINE uint32_t row_noise_key(const Rule& rule, const TableLayout& table, int64_t key) {
  const uint64_t place = static_cast<uint64_t>(table.first_row) + static_cast<uint64_t>(key);
  return static_cast<uint32_t>(mix(rule.noise_key, place)) + table.first_column;
}

// Adding +0 turns the -0 of an empty sum into +0.
ROWGRAD_INLINE void write_norm(const Norm& norm, float sum) {
  *norm.squared = sum + 0.0f;
  if (norm.root != nullptr) *norm.root = square_root(sum + 0.0f);
  if (norm.overflow != nullptr) *norm.overflow = (as_bits(sum) & 0x7f800000) == 0x7f800000 ? 1 : 0;
}

// Scaling with its address read and "off" spelled as infinity.
struct Unscale {
  float factor = 1;
  float bound = as_float(0x7f800000);

  Unscale() = default;
  ROWGRAD_INLINE explicit Unscale(const Scaling& scaling)
      : factor(value_of(scaling.factor)),
        bound(scaling.clamp > 0 ? scaling.clamp : as_float(0x7f800000)) {}

  ROWGRAD_INLINE bool clamps() const { return as_bits(bound) != 0x7f800000; }
  ROWGRAD_INLINE bool changes_nothing() const { return factor == 1 && !clamps(); }
};

}  // namespace rowgrad::detail
