// The numbers that suit the kernels to a chip. None of them changes a result.
#pragma once

#include <cstddef>
#include <string_view>

namespace rowgrad::detail::gpu {

// The threads in a block, wherever waves work on their own. A block holds its registers until its
// last wave ends, so small blocks waste the least. The kernels whose waves work together through
// shared memory (AddCounts, FinishRuns, ChooseSlots and the digit sort) choose their own size.
inline constexpr int block_threads = 128;

// Waves differ in cost, so a launch that is only one round of them ends with the device half idle.
// Where there is enough work, chunks are kept small enough for this many rounds.
inline constexpr int backward_rounds = 4, forward_rounds = 8;

// The loads that a lane starts before it waits for the first, in the loops that move no table rows.
// They are registers traded for latency, in kernels that take little of a step's time.
inline constexpr int sort_keys_in_flight = 4, run_sums_in_flight = 16, squares_in_flight = 8;

// One row of a back end's table. `./run gpu-tune` searches for the best values on a real GPU.
struct Tuning {
  // These are compiled into the kernels, so only device code and launch bounds may read them.
  int rows_in_flight;  // 4 or 8: the rows that a lane loads at once while it sums a bag or a run
  // The next three cap a kernel's registers, by saying how many of its blocks must fit a
  // multiprocessor. On AMD they count waves on a SIMD.
  int sum_blocks;    // for the kernels that sum bags or runs
  int row_blocks;    // for those that take distinct rows
  int state_blocks;  // in place of row_blocks, if the optimizer has state for each element
  bool streams;      // whether the cache is told to drop first what is touched only once

  // These size the grids, so only the host may read them.
  int busy_waves;       // for each multiprocessor; with too little work for them, chunks shrink
  int most_blocks;      // for each multiprocessor; with too much work for them, chunks grow
  int wave_lookups;     // otherwise a wave's chunk has this many lookups going forward,
  int wave_runs;        // this many turns of SumRuns,
  int wave_turns;       // and this many turns of ReduceRows
  int cache_megabytes;  // what a table's gradient may fill before it is summed in narrower tiles
};

struct TuningRow {
  std::string_view prefix;  // of an architecture's name
  Tuning tuning;
};

// Returns the first row that matches. The last row is the fallback.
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
