#pragma once

#include <string_view>

#include "rowgrad/optimizer.hpp"

namespace rowgrad::detail {

// `owner` opens the message, up to the name of the setting.
void validate_settings(const Optimizer& optimizer, std::string_view owner);
bool counts_steps(OptimizerKind kind);

}  // namespace rowgrad::detail
