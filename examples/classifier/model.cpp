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

// New rows start as zeros, as the buckets do.
rowgrad::Table keyed_table(int64_t capacity, int64_t classes) {
  rowgrad::Table table = rowgrad::keyed_table(capacity, classes);
  table.mapping->initial_bound = 0;
  return table;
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

Model::Parameters::Parameters(const rowgrad::Context& context, std::vector<rowgrad::Table> list)
    : tables(context, std::move(list), {}, optimizer) {
  const int64_t bytes = tables.weight_bytes() + tables.map_bytes();
  if (tables.map_bytes() > 0 && bytes > memory_bytes() / 2) {
    throw std::runtime_error("the keyed tables need " + std::to_string(bytes >> 20) +
                             " MiB, over half of this machine's memory; try without --keys");
  }
  weights = rowgrad::Buffer<float>(context, tables.weight_size());
  state = rowgrad::Buffer<float>(context, tables.state_size(0));
  map = rowgrad::Buffer<std::byte>(context, tables.map_bytes());
}

Model::Model(rowgrad::Context context, std::optional<int64_t> buckets, int64_t classes)
    : buckets_(buckets),
      classes_(classes),
      context_(std::move(context)),
      own_(context_, buckets ? tables_that_fit(*buckets, classes)
                             : std::vector(2, keyed_table(1, classes))) {}

// Bags go feature by feature: the words of each example, then the pairs of each.
rowgrad::Batch Model::load(Examples examples, bool trains) {
  std::vector<int64_t> ids, offsets{0};
  for (const bool pairs : {false, true}) {
    for (const Example& example : examples) {
      uint64_t previous = 0;  // the first word pairs with the start of the text
      for (const uint64_t word : example.words) {
        const uint64_t hash = pairs ? hash_pair(previous, word) : word;
        ids.push_back(static_cast<int64_t>(buckets_ ? hash % *buckets_ : hash));
        previous = word;
      }
      offsets.push_back(static_cast<int64_t>(ids.size()));
    }
  }
  const rowgrad::Batch batch{upload(context_, ids_, ids), upload(context_, offsets_, offsets)};
  if (!buckets_ && trains) make_room(batch.ids.size / 2);
  if (!buckets_) reserve(context_, slots_, batch.ids.size);
  reserve(context_, output_, examples.size * own_.tables.output_width());
  reserve(context_, scratch_, rowgrad::workspace_size(context_, own_.tables, batch));
  return batch;
}

int64_t Model::keys_in(int table) const {
  return rowgrad::map_counts(context_, own_.tables, own_.map, table).size;
}

// Grows each table that has no room for `new_keys` more keys.
void Model::make_room(int64_t new_keys) {
  std::vector<rowgrad::Table> list;
  bool grows = false;
  for (int table = 0; table < 2; ++table) {
    const int64_t capacity = own_.tables.tables()[table].rows - 1;
    const int64_t needed = keys_in(table) + new_keys;
    grows |= needed > capacity;
    list.push_back(keyed_table(needed > capacity ? needed + needed / 4 : capacity, classes_));
  }
  if (!grows) return;
  Parameters larger(context_, std::move(list));
  rowgrad::grow(context_, own_.tables, own_.storage(), larger.tables, larger.storage());
  own_ = std::move(larger);
}

// Returns the batch that backward takes, in which any keys have become slots. A call that does not
// train leaves unknown keys out.
rowgrad::Batch Model::forward(rowgrad::Batch batch, bool trains) {
  if (!buckets_) {
    batch =
        rowgrad::map_keys(context_, own_.tables, own_.storage(), batch, slots_, scratch_, {trains});
  }
  rowgrad::forward(context_, own_.tables, own_.weights, batch, output_);
  rowgrad::check(context_, own_.tables);  // waits for a GPU
  return batch;
}

// An output row has the two tables' sums side by side.
std::vector<float> Model::read_logits(int64_t count) const {
  const std::vector<float> output = output_.read(0, count * own_.tables.output_width());
  std::vector<float> logits(count * classes_);
  for (int64_t index = 0; index < count; ++index) {
    const float* words = &output[2 * index * classes_];
    const float* pairs = words + classes_;
    std::transform(words, pairs, pairs, &logits[index * classes_], std::plus<>());
  }
  return logits;
}

double Model::train(Examples examples) {
  const rowgrad::Batch loaded = load(examples, true);
  reserve(context_, gradient_, examples.size * own_.tables.output_width());

  auto start = Clock::now();
  const rowgrad::Batch batch = forward(loaded, true);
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
  rowgrad::backward(context_, own_.tables, own_.storage(), batch, gradient_, scratch_);
  rowgrad::check(context_, own_.tables);
  busy_ += Clock::now() - start;
  lookups_ += batch.ids.size;
  return loss;
}

int64_t Model::count_correct(Examples examples) {
  forward(load(examples, false), false);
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

int64_t Model::bytes() const {
  return (own_.weights.size() + own_.state.size()) * int64_t{sizeof(float)} + own_.map.size();
}

int64_t Model::rows() const { return buckets_ ? 2 * *buckets_ : keys_in(0) + keys_in(1); }

std::string Model::kernel() const {
  return rowgrad::explain(context_, {"", optimizer.kind, rowgrad::DType::fp32, {classes_}}).kernel;
}

}  // namespace classifier
