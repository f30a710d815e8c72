// A linear classifier whose only parameters are two rowgrad tables, one for words and one for word
// pairs. A row has a value for each class, and the rows of a text add up to its logits.
#pragma once

#include <chrono>
#include <cstdint>
#include <rowgrad/rowgrad.hpp>
#include <string>
#include <vector>

#include "corpus.hpp"

namespace classifier {

using Examples = rowgrad::Span<const Example>;

class Model {
 public:
  // Throws if the tables would not fit in memory.
  Model(rowgrad::Context context, int64_t rows, int64_t classes);

  // One step of row-wise Adagrad. Returns the sum of the examples' losses.
  double train(Examples examples);
  // How many of the examples have the class of the greatest logit among their labels.
  int64_t count_correct(Examples examples);

  // Of training, over the time that rowgrad's forward and backward calls take to finish.
  double lookups_a_second() const { return static_cast<double>(lookups_) / busy_.count(); }
  std::string kernel() const;

 private:
  rowgrad::Batch load(Examples examples);
  std::vector<float> read_logits(int64_t count) const;

  int64_t rows_;
  int64_t classes_;
  rowgrad::Context context_;
  rowgrad::Tables tables_;
  rowgrad::Buffer<float> weights_, state_, output_, gradient_;
  rowgrad::Buffer<int64_t> ids_, offsets_;
  rowgrad::Buffer<std::byte> scratch_;
  int64_t lookups_ = 0;
  std::chrono::duration<double> busy_{};
};

}  // namespace classifier
