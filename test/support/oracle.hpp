// The formulas in fp64, summed in any order. It shares no arithmetic with the library.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "kit/problem.hpp"

namespace rowgrad::test {

using Doubles = std::vector<double>;

class Oracle {
 public:
  // By table and row.
  using RowGradients = std::map<std::pair<int64_t, int64_t>, Doubles>;

  explicit Oracle(const kit::Problem& problem);

  // Elements that belong to no bag hold `unwritten`.
  Doubles forward(size_t batch, double unwritten = 0) const;
  Doubles sample_weight_gradient(size_t batch) const;
  RowGradients row_gradients() const;
  void step();

  // For each table.
  std::vector<Doubles> weights;
  std::array<std::vector<Doubles>, detail::max_states> state;
  // For each batch, all ones where it has none.
  std::vector<Doubles> sample_weights;

 private:
  // A bag, or one id where there is no pooling.
  struct Bag {
    Feature feature;
    int64_t output;                // its first element
    std::vector<int64_t> lookups;  // positions of the ids that take part
  };

  // Where a feature's bags have their rows in the output.
  struct Rows {
    int64_t count;
    int64_t start;
    int64_t stride;
  };

  std::vector<Rows> output_rows(const kit::HostBatch& batch) const;
  std::vector<Bag> bags(size_t batch) const;
  double sample_weight(size_t batch, const Bag& bag, int64_t position) const;
  double weight(size_t batch, const Bag& bag, int64_t position, int64_t column) const;
  // The derivative of the bag's output in this column by each lookup's weighted row.
  Doubles derivatives(size_t batch, const Bag& bag, int64_t column) const;
  double gradient(size_t batch, int64_t element) const;
  void update_row(int64_t table, int64_t row, const Doubles& g);

  const kit::Problem& problem_;
  int64_t steps_;
};

}  // namespace rowgrad::test
