// Which updates the tuned HIP kernel serves. It leaves the others to the shared one.
#pragma once

#include <cstdint>
#include <string_view>

namespace rowgrad::detail::hip_tuned {

// Narrower rows share a wave in the shared kernel, where the tuned one would leave lanes idle.
inline constexpr int64_t least_width = 132;
inline constexpr int64_t max_width = 1024;

constexpr bool serves_architecture(std::string_view name) {
  return name == "gfx908" || name == "gfx90a" || name == "gfx942" || name == "gfx950";
}

constexpr bool serves_width(int64_t width) {
  return width % 4 == 0 && width >= least_width && width <= max_width;
}

}  // namespace rowgrad::detail::hip_tuned
