// Which updates the tuned HIP kernels serve. They leave the others to the shared ones. The update
// itself, `explain` and the log all ask `serves`, so every build compiles this file.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "rowgrad/detail/layout.hpp"
#include "rowgrad/detail/names.hpp"

namespace rowgrad::detail::hip_tuned {

inline constexpr int64_t max_width = 1024;

// A group of lanes holds a row as tiles, with one quad of each in each lane: see
// src/hip/row_quads.hpp.
struct Spread {
  int lanes;
  int tiles;

  // The largest group whose tiles the row fills to 90%, or else the fullest. Two tiles would keep
  // too few loads in flight, and three or four are doubled if a tile still fills a cache line.
  static constexpr Spread of(int width) {
    const int quads = width / 4;
    const auto with = [quads](int shift) { return Spread{1 << shift, ((quads - 1) >> shift) + 1}; };
    int best = with(6).tiles == 2 ? 5 : 6;
    for (int shift = best; shift >= 2 && 10 * quads < 9 * with(best).room(); --shift) {
      const Spread spread = with(shift);
      if (spread.tiles != 2 && spread.tiles < 16 && spread.room() < with(best).room()) best = shift;
    }
    return with(with(best).tiles >= 3 && with(best).tiles <= 4 && best > 3 ? best - 1 : best);
  }

  constexpr int room() const { return lanes * tiles; }
};

// Why the tuned kernels are not built for this optimizer, or null if they are.
constexpr const char* refusal(OptimizerKind kind) {
  if (kind == OptimizerKind::rowwise_corrected_adam) {
    return "it takes a row in tiles, and would count a step for each";
  }
  const bool saves_too_little = kind == OptimizerKind::lamb || kind == OptimizerKind::ftrl;
  return saves_too_little ? "the roots and divisions leave it too little to save" : nullptr;
}

// Why they do not take a row of this width, or null if they do.
constexpr const char* refusal(OptimizerKind kind, int64_t width) {
  if (width % 4 != 0 || width > max_width) return "it takes multiples of 4 up to 1,024";
  const int tiles = Spread::of(static_cast<int>(width)).tiles;
  if (kind == OptimizerKind::lars && tiles == 3) {
    return "with this optimizer it would have fewer bytes in flight";
  }
  const bool holds_state = kind == OptimizerKind::lars ||
                           kind == OptimizerKind::partial_rowwise_adam ||
                           kind == OptimizerKind::partial_rowwise_lamb;
  if (holds_state && tiles > 8) return "this optimizer's state would not fit its registers";
  return nullptr;
}

// What only a real call knows. The defaults suit the tuned kernels.
struct CallMemory {
  bool is_aligned = true;      // every buffer and gradient suits the lean form
  bool gradients_fit = true;   // 32-bit offsets reach all of the gradients
  bool workspace_fits = true;  // and all of the plan's lookups and run sums
};

// Converts to true if the tuned kernels serve a call, and otherwise says why not. It holds no
// string of its own, since a step must not allocate.
struct Verdict {
  const char* reason = nullptr;
  std::string_view subject{};  // what they do not serve
  int64_t width = 0;           // which follows the subject, if a width is at fault

  explicit operator bool() const { return reason == nullptr; }
  std::string text() const { return join(subject, width > 0 ? join(width) : "", ": ", reason); }
};

inline Verdict serves(std::string_view architecture, const Layout& layout,
                      const CallMemory& memory = {}) {
  if (architecture != "gfx908" && architecture != "gfx90a" && architecture != "gfx942" &&
      architecture != "gfx950") {
    return {"it needs gfx908, gfx90a, gfx942 or gfx950", architecture};
  }
  if (const char* reason = refusal(layout.optimizer)) return {reason, name_of(layout.optimizer)};
  if (layout.has_max) return {"it does not read the winners", "max pooling"};
  for (const TableLayout& table : layout.tables) {
    if (table.frozen) continue;
    if (const char* reason = refusal(layout.optimizer, table.width)) {
      return {reason, "a width of ", table.width};
    }
    if (table.slots_at != 0 && table.dtype != DType::fp32) {
      return {"it cannot round a row by its key", "a keyed or cached table of 16 bits"};
    }
    if (!table.is_lean || !memory.is_aligned)
      return {"they do not suit the lean form", "these rows"};
  }
  if (!memory.gradients_fit) return {"they span 2 GiB or more", "these gradients"};
  if (!memory.workspace_fits) return {"its lookups or run sums take 2 GiB or more", "this plan"};
  return {};
}

}  // namespace rowgrad::detail::hip_tuned
