// A training step described in host memory, apart from any back end. A test writes one by hand,
// generate.hpp draws one, or workload.hpp makes one of a benchmark. An Instance then loads it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kit/batch.hpp"
#include "rowgrad/rowgrad.hpp"

namespace rowgrad::kit {

// The values of each table, row after row with no gaps.
using TableValues = std::vector<Floats>;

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
  std::vector<Feature> features{};  // may be empty only if there are no batches
  Optimizer optimizer{};
  TableValues weights{};  // rounded to nearest where a table has 16 bits
  std::array<TableValues, detail::max_states> state{};  // empty means zeros
  std::vector<HostBatch> batches{};
  Format output{};
  Format gradient{};
  HostStep step{};
  BadIds bad_ids = BadIds::fail;
};

// How many values a row of this table has in one of the optimizer's states: 0, 1 or its width.
int64_t state_width(const Optimizer& optimizer, const Table& table, int state_index);
bool is_unpooled(const Problem& problem);
bool is_sequence(const Problem& problem, const Feature& feature);
bool has_sequences(const Problem& problem);
detail::Shape output_shape(const Problem& problem, const HostBatch& batch);
bool takes_sample_weights(const Problem& problem);
// Sums the problem up in one line, for reports.
std::string describe(const Problem& problem);

}  // namespace rowgrad::kit
