// A linear classifier whose only parameters are two rowgrad tables, one for words and one for word
// pairs. A row has a value for each class, and the rows of a text add up to its logits.
// Either words share a fixed number of rows by their hashes, or each is a key with its own row.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <rowgrad/rowgrad.hpp>
#include <string>
#include <vector>

#include "corpus.hpp"

namespace classifier {

using Examples = rowgrad::Span<const Example>;

class Model {
 public:
  // Without `buckets` the tables are keyed, and grow. Throws if they would not fit in memory.
  Model(rowgrad::Context context, std::optional<int64_t> buckets, int64_t classes);

  // One step of row-wise Adagrad. Returns the sum of the examples' losses.
  double train(Examples examples);
  // How many of the examples have the class of the greatest logit among their labels.
  int64_t count_correct(Examples examples);

  // Returns the speed of training, counting only the time that rowgrad's calls take to finish.
  double lookups_a_second() const { return static_cast<double>(lookups_) / busy_.count(); }
  std::string kernel() const;
  // Returns the memory of the weights, the optimizer's state and the map.
  int64_t bytes() const;
  // The rows of both tables, or for keyed ones those that have a key.
  int64_t rows() const;

 private:
  struct Parameters {
    Parameters(const rowgrad::Context& context, std::vector<rowgrad::Table> list);
    rowgrad::Storage storage() { return {weights, state, {}, {}, map}; }

    rowgrad::Tables tables;
    rowgrad::Buffer<float> weights, state;
    rowgrad::Buffer<std::byte> map;
  };

  rowgrad::Batch load(Examples examples, bool trains);
  int64_t keys_in(int table) const;
  void make_room(int64_t new_keys);
  rowgrad::Batch forward(rowgrad::Batch batch, bool trains);
  std::vector<float> read_logits(int64_t count) const;

  std::optional<int64_t> buckets_;
  int64_t classes_;
  rowgrad::Context context_;
  Parameters own_;
  rowgrad::Buffer<float> output_, gradient_;
  rowgrad::Buffer<int64_t> ids_, offsets_, slots_;
  rowgrad::Buffer<std::byte> scratch_;
  int64_t lookups_ = 0;
  std::chrono::duration<double> busy_{};
};

}  // namespace classifier
