// The inner loops, compiled once for each instruction set. Everything else in src/cpu is plain C++
// that decides what they work on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/addresser.hpp"
#include "core/rule.hpp"
#include "rowgrad/detail/layout.hpp"

namespace rowgrad::detail::cpu {

inline constexpr int max_lanes = 16;
inline constexpr int max_phase_rows = 64;  // rows that take a phase of an optimizer together
inline constexpr int phase_floats = 1024;  // and their elements, unless one row has more

// Rows of `width` that make a group. Each takes round_up(width, max_lanes) floats.
inline int rows_per_phase(int32_t width) {
  return greater(1, lesser(max_phase_rows, phase_floats / round_up(width, max_lanes)));
}

// Floats that hold any group of rows up to this width.
inline int64_t phase_capacity(int64_t width) {
  return greater<int64_t>(phase_floats, round_up<int64_t>(width, max_lanes));
}

// A list of rows to read: row i starts at base + (numbers[i] & mask) * stride.
struct Source {
  static constexpr uint64_t absent = ~uint64_t{0};

  uintptr_t base = 0;
  int64_t stride = 0;  // bytes
  const uint64_t* numbers = nullptr;
  uint64_t mask = ~uint64_t{0};
  int32_t count = 0;
  DType dtype = DType::fp32;
  int32_t bytes_ahead = 8192;  // of whole rows, to prefetch; 0 if they are in a cache

  // Each of these makes the loop slower.
  bool has_absent = false;           // numbers equal to `absent` add nothing
  const float* scales = nullptr;     // one for each lookup
  const Unscale* unscale = nullptr;  // applied before the scale
  // For max pooling: lookup i adds only the columns where winners[i], if set, holds positions[i].
  const int32_t* const* winners = nullptr;
  const int32_t* positions = nullptr;

  template <class T>
  ROWGRAD_INLINE const T* row(int32_t index) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): rows may lie in several buffers
    return reinterpret_cast<const T*>(base +
                                      (numbers[index] & mask) * static_cast<uint64_t>(stride));
  }

  bool is_plain() const {
    return !has_absent && scales == nullptr && unscale == nullptr && winners == nullptr;
  }
};

// Up to run_of_runs_length consecutive numbers, and where their sum goes.
struct Sum {
  int32_t first;
  int32_t count;
  float* result;
};

// Distinct rows of one table with their summed gradients.
struct SummedRows {
  const int64_t* ids;
  const float* const* gradients;
  int32_t count;
  int32_t known;  // ids and gradients go on this far, and are prefetched
  float* fold;    // scratch: 2 * phase_capacity(width) aligned floats
  // If set, the sum of each gradient's squares. Such gradients are likely to be in a cache.
  const float* squares = nullptr;
};

inline constexpr int32_t max_fused_width = 2048;
inline constexpr int32_t max_rows_ahead = 48;

// Distinct rows of one table with their lookups, none of which has more than run_of_runs_length.
struct SortedRows {
  const int64_t* ids;     // max_rows_ahead more follow them, to be prefetched
  const Source& source;   // of each lookup's gradient
  bool is_in_place;       // it is plain fp32
  const int32_t* starts;  // of each row in the source, and a closing one
  int32_t count;
  float* sum;  // scratch for a row
  // If set, has for each lookup the sum of its squares, or a negative number until that is known.
  float* known_squares;
};

struct Target {
  const TableLayout& table;
  const Rule& rule;
  Buffers buffers;

  Target(const TableLayout& laid, const Rule& own, const Storage& storage)
      : table(laid), rule(own), buffers(Buffers::of(storage)) {}

  Addresser rows() const { return {table, buffers}; }
};

using UpdateRows = void (*)(const Target& target, const SummedRows& group);
using UpdateSorted = void (*)(const Target& target, const SortedRows& rows);

struct VectorKernels {
  // Each sum in runs of 64. An empty one is -0.
  void (*sum_rows)(const Source& source, const Sum* sums, int32_t count, int32_t width);
  // Folds numbers into a running maximum. `winners` starts at -1; lookup i has position first + i.
  void (*max_rows)(const Source& source, const Sum& lookups, int32_t first_position, int32_t width,
                   int32_t* winners);
  // results[i] is the dot product of lookup first + i with `vector`: up to 16 numbers of up to 256.
  void (*dot_rows)(const Source& source, const Sum& lookups, const float* vector, int32_t width);
  // Stores values * scale, rounded to nearest. It may work in place.
  void (*store_row)(const float* values, float scale, int32_t width, DType dtype, void* row);
  void (*square_sums)(const SummedRows& group, int32_t width, float* results);
  UpdateRows (*optimizer)(OptimizerKind kind, DType dtype);
  UpdateRows (*accumulator)(DType dtype);
  // Sums and updates in one loop. Null where there is none for the optimizer or the width.
  UpdateSorted (*fused_optimizer)(const Target& target, bool is_in_place);
};

inline constexpr int dot_lookups = 16;
inline constexpr int dot_width = 256;

struct InstructionSet {
  const char* name;
  const char* summary;
  const VectorKernels* kernels;  // null if this processor lacks it
};

// Those that were compiled, best first.
Span<const InstructionSet> instruction_sets();

}  // namespace rowgrad::detail::cpu
