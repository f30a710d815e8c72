#include "model.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <stdexcept>
#include <utility>

#include "text.hpp"

namespace classifier {
namespace {

using Clock = std::chrono::steady_clock;

constexpr rowgrad::Optimizer optimizer{rowgrad::OptimizerKind::rowwise_adagrad, 0.05f};

// The machine's memory, or a container's share of it.
int64_t memory_bytes() {
  int64_t bytes = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

// Linux grants more memory than it has and kills the process later, so ask beforehand.
std::vector<rowgrad::Table> tables_that_fit(int64_t rows, int64_t classes) {
  using std::to_string;
  if (classes > rowgrad::limits::width) {
    throw std::runtime_error("there are " + to_string(classes) +
                             " labels, but a table is at most " +
                             to_string(rowgrad::limits::width) + " wide");
  }
  const int64_t row_bytes = 2 * (classes + 1) * int64_t{sizeof(float)};
  const int64_t budget = memory_bytes() / 2;
  if (rows > budget / row_bytes) {
    throw std::runtime_error(
        "two tables of " + to_string(rows) + " rows for " + to_string(classes) + " labels need " +
        to_string(rows * row_bytes >> 20) +
        " MiB, over half of this machine's memory; try --rows " + to_string(budget / row_bytes));
  }
  return {{rows, classes}, {rows, classes}};
}

template <class T>
void reserve(const rowgrad::Context& context, rowgrad::Buffer<T>& buffer, int64_t size) {
  if (buffer.size() < size) buffer = rowgrad::Buffer<T>(context, 2 * size);
}

template <class T>
rowgrad::Indices upload(const rowgrad::Context& context, rowgrad::Buffer<T>& buffer,
                        const std::vector<T>& values) {
  const auto count = static_cast<int64_t>(values.size());
  reserve(context, buffer, std::max<int64_t>(count, 1));
  buffer.write(values);
  return {buffer.data(), count};
}

// Turns logits into the gradient of their cross-entropy, which it returns. Several labels share
// the target equally.
double softmax_loss(rowgrad::Span<float> logits, const std::vector<int>& labels) {
  const float greatest = *std::max_element(logits.begin(), logits.end());
  const float share = 1 / static_cast<float>(labels.size());
  double loss = 0;
  for (const int label : labels) loss += share * (greatest - logits.data[label]);
  float total = 0;
  for (float& logit : logits) total += logit = std::exp(logit - greatest);
  for (float& logit : logits) logit /= total;
  for (const int label : labels) logits.data[label] -= share;
  return loss + std::log(total);
}

}  // namespace

Model::Model(rowgrad::Context context, int64_t rows, int64_t classes)
    : rows_(rows),
      classes_(classes),
      context_(std::move(context)),
      tables_(context_, tables_that_fit(rows, classes), {}, optimizer),
      weights_(context_, tables_.weight_size()),
      state_(context_, tables_.state_size(0)) {}

// Bags go feature by feature: the words of each example, then the pairs of each.
rowgrad::Batch Model::load(Examples examples) {
  std::vector<int64_t> ids, offsets{0};
  for (const bool pairs : {false, true}) {
    for (const Example& example : examples) {
      uint64_t previous = 0;  // the first word pairs with the start of the text
      for (const uint64_t word : example.words) {
        ids.push_back(static_cast<int64_t>((pairs ? hash_pair(previous, word) : word) % rows_));
        previous = word;
      }
      offsets.push_back(static_cast<int64_t>(ids.size()));
    }
  }
  reserve(context_, output_, examples.size * tables_.output_width());
  return {upload(context_, ids_, ids), upload(context_, offsets_, offsets)};
}

// An output row has the two tables' sums side by side.
std::vector<float> Model::read_logits(int64_t count) const {
  const std::vector<float> output = output_.read(0, count * tables_.output_width());
  std::vector<float> logits(count * classes_);
  for (int64_t index = 0; index < count; ++index) {
    const float* words = &output[2 * index * classes_];
    const float* pairs = words + classes_;
    std::transform(words, pairs, pairs, &logits[index * classes_], std::plus<>());
  }
  return logits;
}

double Model::train(Examples examples) {
  const rowgrad::Batch batch = load(examples);
  reserve(context_, gradient_, examples.size * tables_.output_width());
  reserve(context_, scratch_, rowgrad::workspace_size(context_, tables_, batch));

  auto start = Clock::now();
  rowgrad::forward(context_, tables_, weights_, batch, output_);
  rowgrad::check(context_, tables_);  // waits for a GPU
  busy_ += Clock::now() - start;

  std::vector<float> logits = read_logits(examples.size), gradient;
  double loss = 0;
  for (int64_t index = 0; index < examples.size; ++index) {
    const rowgrad::Span<float> row(&logits[index * classes_], classes_);
    loss += softmax_loss(row, examples.data[index].labels);
    for (int table = 0; table < 2; ++table) gradient.insert(gradient.end(), row.begin(), row.end());
  }
  gradient_.write(gradient);

  start = Clock::now();
  rowgrad::backward(context_, tables_, {weights_, state_}, batch, gradient_, scratch_);
  rowgrad::check(context_, tables_);
  busy_ += Clock::now() - start;
  lookups_ += batch.ids.size;
  return loss;
}

int64_t Model::count_correct(Examples examples) {
  const rowgrad::Batch batch = load(examples);
  rowgrad::forward(context_, tables_, weights_, batch, output_);
  const std::vector<float> logits = read_logits(examples.size);
  int64_t correct = 0;
  for (int64_t index = 0; index < examples.size; ++index) {
    const float* row = &logits[index * classes_];
    const auto predicted = std::max_element(row, row + classes_) - row;
    const std::vector<int>& labels = examples.data[index].labels;
    correct += std::find(labels.begin(), labels.end(), predicted) != labels.end() ? 1 : 0;
  }
  return correct;
}

std::string Model::kernel() const {
  return rowgrad::explain(context_, {"", optimizer.kind, rowgrad::DType::fp32, {classes_}}).kernel;
}

}  // namespace classifier
