// All that the public headers need done with floats, kept from the consumer's compiler flags.
#include <cmath>

#include "core/host.hpp"
#include "core/scalar_lanes.hpp"
#include "rowgrad/detail/validate.hpp"

namespace rowgrad {

namespace {

template <class T>
T narrow(float value) {
  const detail::FloatMode mode;
  const volatile float pinned = value;  // read only once the mode is set
  const volatile uint32_t bits = detail::scalar::round_nearest(detail::Tag<T>{}, float{pinned});
  return {static_cast<uint16_t>(bits)};
}

}  // namespace

Half to_half(float value) { return narrow<Half>(value); }
BFloat16 to_bfloat16(float value) { return narrow<BFloat16>(value); }
float to_float(Half value) { return detail::scalar::load(&value, DType::fp16, 0); }
float to_float(BFloat16 value) { return detail::scalar::load(&value, DType::bf16, 0); }

StateShape state_shape(OptimizerKind kind, int slot) {
  detail::require_named(kind, "state_shape: the optimizer");
  detail::require_range(slot, 0, detail::max_states - 1, "state_shape: the slot");
  StateShape shape{};
  detail::scalar::Optimizers::at(kind, [&](auto tag) {
    using Method = typename decltype(tag)::Type;
    shape = std::array{Method::shape1, Method::shape2, Method::shape3}[slot];
  });
  return shape;
}

namespace detail {

static_assert(scalar::Optimizers::size == count_of_names<OptimizerKind>);

namespace {

template <class... Parts>
void require_amount(float value, const Parts&... what) {
  require(std::isfinite(value) && value >= 0, what..., " is ", value,
          ", but must be finite and not negative");
}

}  // namespace

void validate_settings(const Optimizer& optimizer, std::string_view owner) {
  require_named(optimizer.kind, owner, "kind");
  require_named(optimizer.decay, owner, "decay");
  require_named(optimizer.rounding, owner, "rounding");
  for (const Setting& setting : optimizer_settings) {
    const float value = optimizer.*setting.field;
    require(!setting.is_below_one || (value >= 0 && value < 1), owner, setting.name, " is ", value,
            ", but must be in [0, 1)");
    require_amount(value, owner, setting.name);
  }
}

void validate_numbers(const char* operation, const Scaling& scaling) {
  require(std::isfinite(scaling.factor.value), operation, ": Scaling::factor is ",
          scaling.factor.value, ", but must be finite");
  require_amount(scaling.clamp, operation, ": Scaling::clamp");
}

void validate_numbers(const char* operation, const Step& step) {
  require_amount(step.learning_rate.value, operation, ": Step::learning_rate");
  if (step.optimizer != nullptr) validate_settings(*step.optimizer, "Step::optimizer's ");
}

bool needs_step_count(const Optimizer& settings, bool has_16_bits) {
  bool counts_steps = false;
  scalar::Optimizers::at(settings.kind,
                         [&](auto tag) { counts_steps = decltype(tag)::Type::counts_steps; });
  return counts_steps || (has_16_bits && settings.rounding == Rounding::stochastic);
}

}  // namespace detail
}  // namespace rowgrad
