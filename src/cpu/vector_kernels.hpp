// The interface of the inner loops, which are compiled once for each instruction set. Everything in
// src/cpu but the -inl.h files is plain C++ that decides which rows those loops work on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/addresser.hpp"
#include "core/rule.hpp"
#include "rowgrad/detail/layout.hpp"

namespace rowgrad::detail::cpu {

inline constexpr int max_lanes = 16;  // floats in the widest vector
inline constexpr int32_t max_rows_ahead = 48;
inline constexpr int32_t max_fused_width = 2048;
inline constexpr int dot_lookups = 16;  // the most lookups, and columns, in one call of dot_rows
inline constexpr int dot_width = 256;

// The rows that take a phase of an optimizer together are few enough to stay in the L1 cache.
inline constexpr int max_phase_rows = 64;
inline constexpr int phase_floats = 1024;

inline int rows_per_phase(int32_t width) {
  return greater(1, lesser(max_phase_rows, phase_floats / round_up(width, max_lanes)));
}

// The floats of scratch that a phase needs for its one or two sums across rows of up to `width`.
inline int64_t phase_scratch_floats(int64_t width) {
  return 2 * greater<int64_t>(phase_floats, round_up<int64_t>(width, max_lanes));
}

// The rows that `count` lookups read: a table's going forward, and a gradient's going backward.
// Lookup i reads the row at base + (numbers[i] & mask) * stride. Thanks to the mask, a batch's ids
// and a plan's sorted lookups can both serve as `numbers` without being copied.
struct RowList {
  static constexpr uint64_t absent = ~uint64_t{0};

  uintptr_t base = 0;
  int64_t stride = 0;  // in bytes
  const uint64_t* numbers = nullptr;
  int32_t count = 0;
  DType dtype = DType::fp32;
  uint64_t mask = ~uint64_t{0};
  int32_t bytes_ahead = 8192;  // how far ahead to prefetch; 0 if the rows are in a cache

  // A list that uses none of the following is *plain*, and takes the quickest loop.
  bool has_absent = false;           // lookups whose number is `absent` add nothing
  const float* scales = nullptr;     // one for each lookup
  const Unscale* unscale = nullptr;  // applied before the scale
  // For max pooling: lookup i adds only the columns where winners[i], if set, holds positions[i].
  const int32_t* const* winners = nullptr;
  const int32_t* positions = nullptr;

  template <class T>
  ROWGRAD_INLINE const T* row(int32_t index) const {
    return reinterpret_cast<const T*>(base +
                                      (numbers[index] & mask) * static_cast<uint64_t>(stride));
  }

  bool is_plain() const {
    return !has_absent && scales == nullptr && unscale == nullptr && winners == nullptr;
  }
};

// Up to run_of_runs_length consecutive lookups of a list, and where their result goes.
struct Sum {
  int32_t first;
  int32_t count;
  float* result;
};

// Distinct rows of one table, with their summed gradients.
struct SummedRows {
  const int64_t* ids;
  const float* const* gradients;
  int32_t count;
  int32_t known;                   // `ids` and `gradients` go on this far, and may be prefetched
  float* scratch;                  // phase_scratch_floats(width) of them
  const float* squares = nullptr;  // if set, the sum of each gradient's squares
};

// Distinct rows of one table, with lookups that have not been summed yet.
struct SortedRows {
  const int64_t* ids;  // max_rows_ahead more follow them, to be prefetched
  int32_t count;
  RowList gradients;
  const int32_t* starts;  // row i has the lookups from starts[i] up to starts[i + 1]
  bool is_plain_fp32;     // the gradients can be used where they lie
  float* sum;             // scratch for one row
  // If set, the sum of each gradient row's squares, or a negative number until that is known.
  float* known_squares;
};

// The table that an update changes, and the rule by which it does.
struct Target {
  const TableLayout& table;
  const Rule& rule;
  Buffers buffers;

  Addresser rows() const { return {table, buffers}; }
};

using UpdateSummed = void (*)(const Target& target, const SummedRows& rows);
using UpdateSorted = void (*)(const Target& target, const SortedRows& rows);

struct VectorKernels {
  // Adds up each Sum's rows, in runs. An empty sum is -0.
  void (*sum_rows)(const RowList& list, const Sum* sums, int32_t count, int32_t width);
  // Folds rows into a running maximum. `winners` starts at -1, and gets first_position + i in the
  // columns that lookup i wins.
  void (*max_rows)(const RowList& list, const Sum& lookups, int32_t first_position, int32_t width,
                   int32_t* winners);
  // Writes the dot product of each lookup's row with `vector`.
  void (*dot_rows)(const RowList& list, const Sum& lookups, const float* vector, int32_t width);
  // Stores values * scale, rounded to nearest. It may work in place.
  void (*store_row)(const float* values, float scale, int32_t width, DType dtype, void* row);
  // Writes the sum of each gradient's squares.
  void (*square_sums)(const SummedRows& rows, int32_t width, float* results);
  // These give a loop that applies an optimizer, and one that adds the gradients to the rows.
  UpdateSummed (*optimizer)(OptimizerKind kind, DType dtype);
  UpdateSummed (*accumulator)(DType dtype);
  // Gives a loop that both sums and updates, or null if this optimizer or width has none.
  UpdateSorted (*fused_optimizer)(const Target& target, bool is_plain_fp32);

  // Unscales `count` of a gradient's values from `first` on into fp32, as the sum of a single row.
  void load_gradient(const Input& gradient, const Unscale& unscale, uint64_t first, int32_t count,
                     float* to) const {
    RowList list{reinterpret_cast<uintptr_t>(gradient.data), size_of(gradient.dtype), &first, 1,
                 gradient.dtype};
    if (!unscale.changes_nothing()) list.unscale = &unscale;
    const Sum copy{0, 1, to};
    sum_rows(list, &copy, 1, count);
  }
};

struct InstructionSet {
  const char* name;
  const char* summary;
  const VectorKernels* kernels;  // null if this processor lacks it
};

// Those that were compiled, best first.
Span<const InstructionSet> instruction_sets();

}  // namespace rowgrad::detail::cpu
