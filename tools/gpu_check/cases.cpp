#include "gpu_check/cases.hpp"

#include <algorithm>
#include <string>
#include <vector>

#include "kit/mapped.hpp"
#include "kit/random.hpp"
#include "kit/runner.hpp"

namespace rowgrad::gpu_check {
namespace {

using kit::Floats;

void expect(const char* what, const Floats& actual, const Floats& expected) {
  kit::require_same({{what, actual}}, {{what, expected}});
}

Context on_stream(Context context, void* stream) {
  context.stream = stream;
  return context;
}

void replay_with_new_inputs(kit::Gpu& gpu, const Context& context) {
  constexpr int32_t times = 4096;
  const auto rows = [](float one, float two) {
    return Floats{5, 5, 5, 5, one, one, one, one, two, two, two, two};
  };
  const Tables tables(context, {{3, 4}}, {}, {OptimizerKind::sgd});
  Buffer<float> weights(context, rows(10, 20));
  Buffer<int32_t> ids(context, std::vector<int32_t>(times, 1));
  const Buffer<int32_t> offsets(context, {0, times});
  const Buffer<float> gradient(context, Floats(4, 1));
  Buffer<float> rate(context, Floats{0x1p-12f});
  Buffer<int64_t> count(context, 1);
  const Batch batch{ids, offsets};
  Buffer<std::byte> workspace(context, workspace_size(context, tables, batch));

  const kit::Gpu::Replay replay = gpu.capture([&](void* stream) {
    backward(on_stream(context, stream), tables, {weights}, batch, gradient, workspace,
             {count.data(), rate.data()});
  });
  expect("the weights after the capture", weights.read(), rows(10, 20));
  replay();
  expect("the weights after the first replay", weights.read(), rows(9, 20));
  ids.write(std::vector<int32_t>(times, 2));
  rate.write({0x1p-11f});
  count.write({40});
  replay();
  expect("the weights after a replay with new ids and rate", weights.read(), rows(9, 18));
  const char* const counted = "the step count after a replay from 40";
  kit::require_same({{counted, {}, count.read()}}, {{counted, {}, {41}}});
  check(context, tables);
}

// Replays forward and backward, on another batch each time, beside plain calls of the reference.
void replay_beside_reference(kit::Gpu& gpu, const Context& context, OptimizerKind optimizer,
                             DType dtype, const char* subject) {
  const kit::Workload workload{"replayed", {{3, 20, 4, 4}, {90, 8, 2, 2}}, 70};
  const kit::RunnerOptions options{{optimizer}, dtype, 3};
  kit::Runner actual(context, workload, options);
  kit::Runner expected(Context{"reference"}, workload, options);
  const kit::Gpu::Replay replay = gpu.capture([&](void* stream) {
    actual.instance.context.stream = stream;
    actual.forward(0);
    actual.backward(0);
    actual.instance.context.stream = context.stream;
  });
  for (size_t batch = 0; batch < expected.instance.batches.size(); ++batch) {
    actual.instance.write_ids(0, expected.instance.ids(batch));
    replay();
    actual.wait();
    expected.forward(batch);
    expected.backward(batch);
  }
  kit::require_same(actual.results(), expected.results(), subject);
}

// The sparse gradient of a table of width 1, which needs no weights. `run` makes the calls.
template <class Run>
kit::Record sparse_sums(const Context& context, int64_t rows, int64_t count, const Run& run) {
  kit::Random random(1);
  kit::Integers values(count);
  for (int64_t& id : values) id = random.below(rows) >> random.below(34);
  const Tables tables(context, {{rows, 1}}, {{0, Pooling::none}});
  const Buffer<int64_t> ids(context, values);
  const Buffer<int64_t> offsets(context, {0, count});
  const Buffer<float> gradient(context, random.reals(count));
  const Batch batch{ids, offsets};
  Buffer<std::byte> workspace(context, workspace_size(context, tables, batch));
  Buffer<int64_t> distinct(context, count), starts(context, 2);
  Buffer<float> sums(context, count);
  run([&](void* stream) {
    const Context queued = on_stream(context, stream);
    sparse_gradient(queued, tables, plan(queued, tables, batch, workspace), gradient,
                    {distinct, sums, starts});
  });
  check(context, tables);
  return {detail::join("a replayed sort of ", count, " ids over ", rows, " rows"), sums.read(),
          distinct.read()};
}

Floats widened(const std::vector<Half>& values) {
  Floats floats(values.size());
  std::transform(values.begin(), values.end(), floats.begin(),
                 [](Half value) { return to_float(value); });
  return floats;
}

}  // namespace

void check_graph_replay(kit::Gpu& gpu, const Context& context) {
  replay_with_new_inputs(gpu, context);
  // The count decides Adam's correction in the first, and only the rounding in the second.
  replay_beside_reference(gpu, context, OptimizerKind::adam, DType::fp32, "replays of Adam");
  replay_beside_reference(gpu, context, OptimizerKind::sgd, DType::fp16,
                          "replays with stochastic rounding");
}

void check_replayed_sort(kit::Gpu& gpu, const Context& context, int64_t ids) {
  const auto replay_twice = [&](const auto& calls) {
    const kit::Gpu::Replay replay = gpu.capture(calls);
    replay();
    replay();
  };
  for (const int64_t rows : {int64_t{1} << 27, limits::rows}) {
    kit::require_same(
        {sparse_sums(context, rows, ids, replay_twice)},
        {sparse_sums(Context{"reference"}, rows, ids, [](const auto& calls) { calls(nullptr); })});
  }
}

void check_maps(const Context& context, int64_t samples) {
  const kit::Problem problem = kit::evicting_problem(samples, 12);
  kit::require_same(kit::run_prefetching(context, problem),
                    kit::run_prefetching(Context{"reference"}, problem));
}

void check_large_table(const Context& context) {
  constexpr int64_t width = 128;
  constexpr int32_t last = large_table_bytes / (width * size_of(DType::fp16)) - 1;
  const Tables tables(context, {{last + 1, width, DType::fp16}}, {}, {OptimizerKind::sgd, 0.5f});
  Buffer<Half> weights(context, tables.weight_size());
  weights.write(std::vector<Half>(width, to_half(1)), last * width);
  const Buffer<int32_t> ids(context, std::vector<int32_t>{last});
  const Buffer<int32_t> offsets(context, {0, 1});
  const Batch batch{ids, offsets};
  Buffer<float> output(context, width);
  const Buffer<float> gradient(context, Floats(width, 1));
  Buffer<std::byte> workspace(context, workspace_size(context, tables, batch));

  forward(context, tables, weights, batch, output);
  backward(context, tables, {weights}, batch, gradient, workspace, {int64_t{0}});
  check(context, tables);
  expect("the output", output.read(), Floats(width, 1));
  expect("the last row", widened(weights.read(last * width, width)), Floats(width, 0.5f));
  expect("the first row", widened(weights.read(0, width)), Floats(width, 0));
}

}  // namespace rowgrad::gpu_check
