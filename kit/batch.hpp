// A batch in host memory, and the seeded batches of the benchmarks. Python compiles this file and
// random.hpp by themselves (see draw.py), so neither they nor their sources may use the library.
#pragma once

#include <cstdint>
#include <vector>

namespace rowgrad::kit {

using Floats = std::vector<float>;
using Integers = std::vector<int64_t>;

// The bags go by feature and then by sample, as in rowgrad::Batch.
struct HostBatch {
  Integers ids{};
  Integers offsets{};
  Floats gradient{};  // shaped like the output, with no gaps
  Floats sample_weights{};
  Integers sizes{};  // with output_starts, the arguments of BatchSizes
  Integers output_starts{};
  bool ids_are_int64 = true;
  bool offsets_are_int64 = true;
};

// A table with one feature, whose bags have lengths that are uniform between the two bounds.
struct TableShape {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t shortest_bag = 0;
  int64_t longest_bag = 0;
};

// How popular the rows are: all alike, by Zipf's law, or one row takes every lookup.
enum class Distribution : uint8_t { uniform, zipf, same };

// A batch is drawn in two passes. First each lookup gets a rank, where rank 0 is the most popular
// row of its table. Only `zipf` reads the exponent.
HostBatch draw_ranks(const std::vector<TableShape>& tables, int64_t samples,
                     Distribution distribution, double exponent, uint64_t seed);

// Then the ranks become ids, in place, so that the popular rows lie far apart. This takes no seed:
// the same rows are popular in every batch, as they are from step to step in training.
void ranks_to_ids(Distribution distribution, int64_t table, int64_t rows, int64_t* ranks,
                  int64_t count);

// The seed of a benchmark's first batch (0), of its second (1), and so on.
uint64_t batch_seed(int64_t number);

}  // namespace rowgrad::kit
