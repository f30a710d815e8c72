// A training step described in host memory, apart from any back end.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "rowgrad/rowgrad.hpp"

namespace rowgrad::selftest {

using Floats = std::vector<float>;
using Integers = std::vector<int64_t>;
// For each table its rows, with no gaps.
using TableValues = std::vector<Floats>;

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

// How rows of values lie in memory.
struct Format {
  DType dtype = DType::fp32;
  int64_t gap = 0;   // elements between rows
  int64_t lead = 0;  // elements before the first, which spoil the alignment
};

struct HostStep {
  int64_t count = 0;
  std::optional<float> learning_rate{};
  Floats table_rates{};
  float factor = 1;
  float clamp = 0;
  float skip = 0;
  bool by_address = true;  // else the numbers go by value, and the count stays as it is
};

struct Problem {
  std::vector<Table> tables{};
  std::vector<Feature> features{};  // never empty
  Optimizer optimizer{};
  TableValues weights{};  // rounded to nearest where a table has 16 bits
  std::array<TableValues, detail::max_states> state{};  // empty means zeros
  std::vector<HostBatch> batches{};
  Format output{};
  Format gradient{};
  HostStep step{};
  BadIds bad_ids = BadIds::fail;
};

// The values that a row of this table has in a state: none, one, or its width.
int64_t state_width(const Problem& problem, const Table& table, int slot);
bool is_unpooled(const Problem& problem);
bool is_sequence(const Problem& problem, const Feature& feature);
bool has_sequences(const Problem& problem);
detail::Shape output_shape(const Problem& problem, const HostBatch& batch);
bool takes_sample_weights(const Problem& problem);
// One line, for reports.
std::string describe(const Problem& problem);

}  // namespace rowgrad::selftest
