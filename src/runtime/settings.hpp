#pragma once

#include <string>

#include "rowgrad/optimizer.hpp"

namespace rowgrad::detail {

// `owner` opens the message, up to the name of the setting.
void validate_settings(const Optimizer& optimizer, const std::string& owner);
bool counts_steps(OptimizerKind kind);

}  // namespace rowgrad::detail
