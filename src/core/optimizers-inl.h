// The optimizers, for any lane type V. See lookup-inl.h for how to include this.
//
// A back end makes one optimizer object for a row, loads its row_state and calls `begin`. It then
// takes it through up to three phases:
//
//   measure(Phase<0>) on each element, a sum across the row, use_sums(Phase<0>)
//   measure(Phase<1>) on each element, a sum across the row, use_sums(Phase<1>)
//   apply on each element
//
// Only `apply` changes an element, so a row is written once and rounded once. What a measure
// needs of the new values it computes again.

// One element of a row, or a vector of them, with its gradient and the states that have its shape.
template <class V>
struct Element {
  V weight;
  V gradient;
  V state1;
  V state2;
};

// What an element adds to the one or two sums of a phase.
template <class V>
struct Measures {
  V first;
  V second;
};

template <int Index>
struct Phase {};

// Every optimizer derives from this, and hides what differs. The defaults are no state and no sums.
struct OptimizerDefaults {
  static constexpr StateShape shape1 = StateShape::none;
  static constexpr StateShape shape2 = StateShape::none;
  static constexpr StateShape shape3 = StateShape::none;  // never `element`
  static constexpr int sums0 = 0;
  static constexpr int sums1 = 0;
  static constexpr bool counts_steps = false;

  // Whether these settings need a phase that has sums.
  template <int Index>
  static ROWGRAD_INLINE bool runs(Phase<Index>, const Rule&) {
    return true;
  }

  // Whether phase 0 sums the squared gradient, if anything. That spares a GPU a pass over a wide
  // row, and lets the CPU use one sum for many rows.
  static ROWGRAD_INLINE bool opens_with_gradient_alone(const Rule&) { return false; }

  ROWGRAD_INLINE void begin(const Rule&) {}

  float row_state = 0;  // the state of shape `row`, which the back end loads and stores
};

template <class Method, int Index>
inline constexpr int sums_in = Index == 0 ? Method::sums0 : Method::sums1;

// The index of the state that has one value for each row, or -1 if the method has none.
template <class Method>
inline constexpr int row_state_index = Method::shape1 == StateShape::row   ? 0
                                       : Method::shape2 == StateShape::row ? 1
                                       : Method::shape3 == StateShape::row ? 2
                                                                           : -1;

// Whether `apply` reads anything that the object has found out about its row.
template <class Method>
inline constexpr bool differs_by_row =
    Method::sums0 + Method::sums1 != 0 || row_state_index<Method> >= 0;

template <class V>
ROWGRAD_INLINE Measures<V> squares(V first, V second = V(0.0f)) {
  return {first * first, second * second};
}

struct Sgd : OptimizerDefaults {
  template <class V>
  ROWGRAD_INLINE void apply(const Rule& rule, Element<V>& e) const {
    e.weight = e.weight - V(rule.learning_rate) * e.gradient;
  }
};

template <class V>
ROWGRAD_INLINE V decayed_gradient(const Rule& rule, const Element<V>& e) {
  return e.gradient + V(rule.weight_decay) * e.weight;
}

struct DecayedSgd : OptimizerDefaults {
  template <class V>
  ROWGRAD_INLINE void apply(const Rule& rule, Element<V>& e) const {
    e.weight = e.weight - V(rule.learning_rate) * decayed_gradient(rule, e);
  }
};

// It serves Nesterov's momentum too, since a test of the kind costs less than another set of
// kernels.
struct Momentum : OptimizerDefaults {
  static constexpr StateShape shape1 = StateShape::element;

  template <class V>
  ROWGRAD_INLINE void apply(const Rule& rule, Element<V>& e) const {
    const V gradient = decayed_gradient(rule, e);
    e.state1 = V(rule.momentum) * e.state1 + gradient;
    V direction = e.state1;
    if (rule.kind == OptimizerKind::nesterov) direction = gradient + V(rule.momentum) * e.state1;
    e.weight = e.weight - V(rule.learning_rate) * direction;
  }
};

struct Adagrad : OptimizerDefaults {
  static constexpr StateShape shape1 = StateShape::element;

  template <class V>
  ROWGRAD_INLINE void apply(const Rule& rule, Element<V>& e) const {
    e.state1 = e.state1 + e.gradient * e.gradient;
    e.weight =
        e.weight - V(rule.learning_rate) * e.gradient / (square_root(e.state1) + V(rule.eps));
  }
};

// Row-wise Adagrad. `Plain` leaves out weight decay and max_norm, so that the usual settings do not
// pay for multiplying by 1.
template <bool Plain>
struct RowwiseFamily : OptimizerDefaults {
  static constexpr StateShape shape1 = StateShape::row;
  static constexpr int sums0 = 1;              // the squared gradient
  static constexpr int sums1 = Plain ? 0 : 1;  // the squared new weight, for max_norm

  float rate = 0;
  float keep = 1;
  float shrink = 1;

  static bool serves(const Optimizer& settings) {
    return !Plain || (settings.decay == Decay::none && settings.max_norm == 0);
  }

  template <int Index>
  static ROWGRAD_INLINE bool runs(Phase<Index>, const Rule& rule) {
    return Index == 0 || rule.max_norm > 0;
  }

  static ROWGRAD_INLINE bool opens_with_gradient_alone(const Rule& rule) {
    return Plain || rule.decay != Decay::l2;
  }

  template <class V>
  ROWGRAD_INLINE Measures<V> measure(Phase<0>, const Rule& rule, const Element<V>& e) const {
    if (opens_with_gradient_alone(rule)) return squares(e.gradient);
    return squares(decayed_gradient(rule, e));
  }

  ROWGRAD_INLINE void use_sums(Phase<0>, const Rule& rule, Measures<float> sums) {
    row_state += sums.first / rule.width;
    rate = rule.learning_rate / (square_root(row_state) + rule.eps);
    if (rule.decay == Decay::l2) keep = 1 - rate * rule.weight_decay;
    if (rule.decay == Decay::decoupled) keep = 1 - rule.learning_rate * rule.weight_decay;
  }

  template <class V>
  ROWGRAD_INLINE V moved(const Element<V>& e) const {
    return (Plain ? e.weight : V(keep) * e.weight) - V(rate) * e.gradient;
  }

  template <class V>
  ROWGRAD_INLINE Measures<V> measure(Phase<1>, const Rule&, const Element<V>& e) const {
    return squares(moved(e));
  }

  ROWGRAD_INLINE void use_sums(Phase<1>, const Rule& rule, Measures<float> sums) {
    const float norm = square_root(sums.first);
    if (norm > rule.max_norm) shrink = rule.max_norm / norm;
  }

  template <class V>
  ROWGRAD_INLINE void apply(const Rule&, Element<V>& e) const {
    e.weight = Plain ? moved(e) : moved(e) * V(shrink);
  }
};

using RowwiseAdagrad = RowwiseFamily<false>;
using PlainRowwiseAdagrad = RowwiseFamily<true>;

// Adam, with a second moment for each element or each row. With `Trusted` it is LAMB.
template <StateShape Second, bool Trusted>
struct AdamFamily : OptimizerDefaults {
  static constexpr StateShape shape1 = StateShape::element;
  static constexpr StateShape shape2 = Second;
  static constexpr int sums0 = Second == StateShape::row ? 1 : 0;  // the squared gradient
  static constexpr int sums1 = Trusted ? 2 : 0;  // the squared weight and direction
  static constexpr bool counts_steps = true;

  float row_root = 0;
  float ratio = 1;

  static ROWGRAD_INLINE bool opens_with_gradient_alone(const Rule&) { return true; }

  template <class V>
  static ROWGRAD_INLINE V average(float beta, V old, V latest) {
    return V(beta) * old + V(1 - beta) * latest;
  }

  template <class V>
  static ROWGRAD_INLINE V root(const Rule& rule, V second_moment) {
    return square_root(second_moment * V(rule.unbias2)) + V(rule.eps);
  }

  // Moves the moments in `e`, and returns the direction of the step.
  template <class V>
  ROWGRAD_INLINE V advance(const Rule& rule, Element<V>& e) const {
    e.state1 = average(rule.beta1, e.state1, e.gradient);
    V divisor(row_root);
    if constexpr (Second == StateShape::element) {
      e.state2 = average(rule.beta2, e.state2, e.gradient * e.gradient);
      divisor = root(rule, e.state2);
    }
    return e.state1 * V(rule.unbias1) / divisor + V(rule.weight_decay) * e.weight;
  }

  template <class V>
  ROWGRAD_INLINE Measures<V> measure(Phase<0>, const Rule&, const Element<V>& e) const {
    return squares(e.gradient);
  }

  ROWGRAD_INLINE void use_sums(Phase<0>, const Rule& rule, Measures<float> sums) {
    row_state = average(rule.beta2, row_state, sums.first / rule.width);
    row_root = root(rule, row_state);
  }

  template <class V>
  ROWGRAD_INLINE Measures<V> measure(Phase<1>, const Rule& rule, const Element<V>& e) const {
    Element<V> copy = e;
    return squares(e.weight, advance(rule, copy));
  }

  ROWGRAD_INLINE void use_sums(Phase<1>, const Rule&, Measures<float> sums) {
    if (sums.first == 0 || sums.second == 0) return;
    ratio = square_root(sums.first) / square_root(sums.second);
  }

  template <class V>
  ROWGRAD_INLINE void apply(const Rule& rule, Element<V>& e) const {
    const V direction = advance(rule, e);
    e.weight = e.weight - V(rule.learning_rate * ratio) * direction;
  }
};

// It serves sparse Adam too, for which make_rule gives other factors.
using Adam = AdamFamily<StateShape::element, false>;

// Adam, which corrects a row's moments by the steps that the row itself has taken.
struct RowwiseCorrectedAdam : OptimizerDefaults {
  static constexpr StateShape shape1 = StateShape::element;
  static constexpr StateShape shape2 = StateShape::element;
  static constexpr StateShape shape3 = StateShape::row;

  float unbias1 = 1;
  float unbias2 = 1;

  ROWGRAD_INLINE void begin(const Rule& rule) {
    // A float counts exactly up to here. The caller's state may hold anything, and back ends
    // differ in how they convert what is out of range.
    constexpr float most_steps = 0x1p24f;
    row_state = row_state > 0 ? lesser(row_state + 1, most_steps) : 1;
    const auto steps = static_cast<uint32_t>(row_state);
    unbias1 = unbias(rule.beta1, steps);
    unbias2 = unbias(rule.beta2, steps);
  }

  template <class V>
  ROWGRAD_INLINE void apply(const Rule& rule, Element<V>& e) const {
    Rule own = rule;
    own.unbias1 = unbias1;
    own.unbias2 = unbias2;
    Adam{}.apply(own, e);
  }
};

struct Lars : OptimizerDefaults {
  static constexpr StateShape shape1 = StateShape::element;
  static constexpr int sums0 = 2;  // the squared weight and gradient

  float ratio = 1;

  template <class V>
  ROWGRAD_INLINE Measures<V> measure(Phase<0>, const Rule&, const Element<V>& e) const {
    return squares(e.weight, e.gradient);
  }

  ROWGRAD_INLINE void use_sums(Phase<0>, const Rule& rule, Measures<float> sums) {
    if (sums.first == 0 || sums.second == 0) return;
    const float norm = square_root(sums.first);
    ratio = rule.trust * norm / (square_root(sums.second) + rule.weight_decay * norm);
  }

  template <class V>
  ROWGRAD_INLINE void apply(const Rule& rule, Element<V>& e) const {
    e.state1 =
        V(rule.momentum) * e.state1 + V(rule.learning_rate * ratio) * decayed_gradient(rule, e);
    e.weight = e.weight - e.state1;
  }
};

// FTRL-Proximal. The paper's linear term z determines the weight, so it would discard an initial
// weight, and rescale all of them when the rate changes. Here the weight determines z instead,
// with the help of state2: the part of z that L1 holds back.
struct Ftrl : OptimizerDefaults {
  static constexpr StateShape shape1 = StateShape::element;
  static constexpr StateShape shape2 = StateShape::element;

  template <class V>
  ROWGRAD_INLINE void apply(const Rule& rule, Element<V>& e) const {
    if (rule.learning_rate == 0) return;
    const V zero(0.0f);
    const V rate(rule.learning_rate);
    const V sum = e.state1 + e.gradient * e.gradient;
    const V divisor = square_root(sum) + V(rule.beta + rule.learning_rate * rule.l2);
    // Once L2 has acted on an initial weight, the divisor accounts for it.
    const V pull = e.gradient + choose(e.state1 == zero, V(rule.l2) * e.weight, e.state2);
    const V linear = pull - e.weight * divisor / rate;
    const V most(rule.l1);
    const V least(-rule.l1);
    const V held = choose(linear > most, most, choose(linear < least, least, linear));
    const V moved = choose(held == linear, zero, e.weight - rate * (pull - held) / divisor);

    e.weight = choose(sum == zero, e.weight, moved);
    e.state1 = sum;
    e.state2 = choose(sum == zero, e.state2, held);
  }
};

// In the order of OptimizerKind.
using Optimizers =
    TypeList<Sgd, Adagrad, RowwiseAdagrad, Adam, AdamFamily<StateShape::row, false>,
             AdamFamily<StateShape::element, true>, AdamFamily<StateShape::row, true>, Lars, Ftrl,
             Momentum, Momentum, DecayedSgd, Adam, RowwiseCorrectedAdam>;

// dense_gradient runs as an optimizer too, with the caller's buffer in place of the weights.
struct Accumulate : OptimizerDefaults {
  template <class V>
  ROWGRAD_INLINE void apply(const Rule&, Element<V>& e) const {
    e.weight = e.weight + e.gradient;
  }
};
