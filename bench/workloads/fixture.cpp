#include "workloads/fixture.hpp"

#include <algorithm>
#include <cstring>
#include <future>
#include <utility>

#include "workloads/generate.hpp"

namespace rowgrad::bench {
namespace {

// Buffers are filled with copies of one random block, which is as quick as copying. Its length is
// prime, so rows do not line up with it.
constexpr int64_t block_values = 262139;

struct Range {
  double least;
  double most;
};

// Small enough that thousands of steps on one hot row do not overflow fp16.
constexpr Range value_range{-0.01, 0.01};
// Positive, as sums of squares are. Filling the state also keeps its page faults out of timings.
constexpr Range state_range{0.001, 0.01};

void store(float value, DType dtype, void* target) {
  if (dtype == DType::fp32) {
    std::memcpy(target, &value, sizeof value);
  } else {
    const uint16_t bits = dtype == DType::fp16 ? to_half(value).bits : to_bfloat16(value).bits;
    std::memcpy(target, &bits, sizeof bits);
  }
}

template <class T>
Buffer<T> random_buffer(const Context& context, int64_t size, DType dtype, Range range,
                        const FixtureOptions& options, Random& random) {
  const int64_t units = size_of(dtype) / int64_t{sizeof(T)};  // of T, in one value
  const int64_t block_size = std::min(size, block_values * units);
  std::vector<T> block(static_cast<size_t>(block_size));
  for (int64_t at = 0; at + units <= block_size; at += units) {
    const double value = range.least + draw_unit(random) * (range.most - range.least);
    store(static_cast<float>(value), dtype, block.data() + at);
  }
  Buffer<T> buffer(context, size);
  for (int64_t at = 0, count = 0; at < size; at += count) {
    if (at > 0 && options.copy) {
      count = std::min(at, size - at);
      options.copy(buffer.data() + at, buffer.data(), count * int64_t{sizeof(T)});
    } else {
      count = std::min(block_size, size - at);
      block.resize(static_cast<size_t>(count));
      buffer.write(block, at);
    }
  }
  return buffer;
}

int64_t output_size(const Tables& tables, const Workload& workload, const Capacity& capacity) {
  return tables.output_width() *
         (workload.pooling == Pooling::none ? capacity.ids : workload.batch_size);
}

Tables make_tables(const Context& context, const Workload& workload,
                   const FixtureOptions& options) {
  std::vector<Table> tables;
  std::vector<Feature> features;
  for (const TableShape& shape : workload.tables) {
    features.push_back({detail::count_of(tables), workload.pooling});
    tables.push_back({shape.rows, shape.width, options.dtype});
  }
  return {context, std::move(tables), std::move(features), options.optimizer};
}

template <class T>
void require_same(const Buffer<T>& actual, const Buffer<T>& expected, const std::string& subject,
                  const char* what) {
  const std::vector<T> ours = actual.read();
  const std::vector<T> theirs = expected.read();
  const auto* first = reinterpret_cast<const char*>(ours.data());
  const auto* last = first + ours.size() * sizeof(T);
  const auto* differs =
      std::mismatch(first, last, reinterpret_cast<const char*>(theirs.data())).first;
  if (differs == last) return;
  throw Error(ErrorKind::mismatch, detail::join(subject, ": byte ", differs - first, " of ", what,
                                                " differs from the reference"));
}

}  // namespace

Fixture::Fixture(Context where, const Workload& workload, const FixtureOptions& options)
    : context(std::move(where)),
      tables(make_tables(context, workload, options)),
      step_count(context, 1) {
  detail::require(options.batches > 0, "Fixture: there are ", options.batches, " batches");
  Random random(options.seed);
  Capacity capacity{0, workload.batch_size * detail::count_of(workload.tables)};
  std::vector<std::future<HostBatch>> drawn(static_cast<size_t>(options.batches));
  for (std::future<HostBatch>& pending : drawn) {
    pending = std::async(std::launch::async, generate_batch, workload, random());
  }
  for (std::future<HostBatch>& pending : drawn) {
    const HostBatch batch = pending.get();
    batches.push_back({{context, batch.ids}, {context, batch.offsets}});
    capacity.ids = std::max(capacity.ids, detail::count_of(batch.ids));
  }
  weights = random_buffer<std::byte>(context, tables.weight_bytes(), options.dtype, value_range,
                                     options, random);
  for (int slot = 0; slot < detail::max_states; ++slot) {
    state[static_cast<size_t>(slot)] = random_buffer<float>(
        context, tables.state_size(slot), DType::fp32, state_range, options, random);
  }
  output = Buffer<float>(context, output_size(tables, workload, capacity));
  gradient =
      random_buffer<float>(context, output.size(), DType::fp32, value_range, options, random);
  workspace = Buffer<std::byte>(context, workspace_size(context, tables, capacity));
}

void Fixture::forward(size_t batch) {
  rowgrad::forward(context, tables, weights, batches.at(batch).view(), output);
}

Plan Fixture::plan(size_t batch, Span<std::byte> scratch) const {
  return rowgrad::plan(context, tables, batches.at(batch).view(), scratch);
}

void Fixture::update(const Plan& ready) {
  rowgrad::update(context, tables, storage(), ready, gradient, step());
}

void Fixture::backward(size_t batch) {
  rowgrad::backward(context, tables, storage(), batches.at(batch).view(), gradient, workspace,
                    step());
}

Sizes sizes_for(const Context& context) {
  return &detail::backend_for(context).memory() == &detail::host_memory() ? Sizes::cpu : Sizes::gpu;
}

int64_t bytes_needed(const Context& context, const Workload& workload,
                     const FixtureOptions& options) {
  const Tables tables = make_tables(context, workload, options);
  Capacity most{0, workload.batch_size * detail::count_of(workload.tables)};
  for (const TableShape& shape : workload.tables)
    most.ids += workload.batch_size * shape.longest_bag;
  const int64_t floats = tables.state_size(0) + tables.state_size(1) + tables.state_size(2) +
                         2 * output_size(tables, workload, most);
  const int64_t integers = options.batches * (most.ids + most.bags + 1) + 1;
  return tables.weight_bytes() + floats * int64_t{sizeof(float)} +
         integers * int64_t{sizeof(int64_t)} +
         (options.batches + 1) * workspace_size(context, tables, most);
}

void require_same(const Fixture& actual, const Fixture& expected, const std::string& subject) {
  require_same(actual.output, expected.output, subject, "the output");
  require_same(actual.weights, expected.weights, subject, "the weights");
  for (size_t slot = 0; slot < actual.state.size(); ++slot) {
    require_same(actual.state[slot], expected.state[slot], subject, detail::state_names[slot]);
  }
  require_same(actual.step_count, expected.step_count, subject, "the step count");
}

void compare_with_reference(const Context& context, const Workload& workload,
                            FixtureOptions options) {
  options.batches = 2;
  Fixture actual(context, workload, options);
  options.copy = nullptr;
  Fixture expected(Context{"reference"}, workload, options);
  for (Fixture* fixture : {&actual, &expected}) {
    fixture->forward(0);
    fixture->backward(0);
    fixture->update(fixture->plan(1, fixture->workspace));
    fixture->wait();
  }
  require_same(actual, expected, detail::join("workload '", workload.name, "'"));
}

}  // namespace rowgrad::bench
