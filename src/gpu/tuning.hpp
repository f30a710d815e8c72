// The numbers that suit the kernels to a chip. None of them changes a result.
#pragma once

#include <cstddef>
#include <string_view>

namespace rowgrad::detail::gpu {

struct Tuning {
  // These are compiled into the kernels, so only device code and launch bounds may read them.
  int rows_in_flight;  // 4 or 8: of a lane that sums a bag or a run
  int sum_blocks;      // that must fit a multiprocessor (on AMD, waves a SIMD), which caps the
                       // registers: of those sums,
  int row_blocks;      // of the kernels that take distinct rows,
  int state_blocks;    // and of those among them that have state for each element
  bool streams;        // whether the cache is told to drop first what is touched only once

  // These size the grids, so only the host may read them.
  int busy_waves;       // for each multiprocessor; with too little work for them, waves take less
  int most_blocks;      // for each multiprocessor; with too much work for them, waves take more
  int wave_lookups;     // what a wave takes otherwise: lookups going forward,
  int wave_runs;        // sets of runs,
  int wave_turns;       // and steps over distinct rows
  int cache_megabytes;  // that a table's gradient may fill before it is summed in tiles
};

struct TuningRow {
  std::string_view prefix;  // of an architecture's name
  Tuning tuning;
};

// The first row that matches. The last is the fallback.
template <size_t Rows>
constexpr Tuning tuning_for([[maybe_unused]] std::string_view architecture,
                            [[maybe_unused]] const TuningRow (&table)[Rows]) {
#ifdef ROWGRAD_TRIAL_TUNING
  return {ROWGRAD_TRIAL_TUNING};  // set by ./run gpu-tune
#else
  for (const TuningRow& row : table) {
    if (architecture.substr(0, row.prefix.size()) == row.prefix) return row.tuning;
  }
  return table[Rows - 1].tuning;
#endif
}

}  // namespace rowgrad::detail::gpu
