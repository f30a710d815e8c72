// What a step asks of the runtime, and that a graph can capture it.
#include <numeric>
#include <utility>

#include "kit/mapped.hpp"
#include "simulator/runtime.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

using simulator::Graph;

ROWGRAD_SUITE(Capture, all_targets());

Context capturing(Context context, Graph& graph) {
  context.stream = &graph;
  return context;
}

Graph capture_backward(const Instance& in) {
  Graph graph;
  backward(capturing(in.context, graph), in.tables, in.storage, in.batches, in.gradients,
           in.workspace, in.step);
  return graph;
}

TEST_P(Capture, AReplaySeesNewIdsANewRateAndANewCount) {
  constexpr int64_t times = 4096;
  Instance in(context(), one_row_problem(OptimizerKind::sgd, 1, 10, times));
  Buffer<int32_t> ids(context(), std::vector<int32_t>(times, 1));
  Buffer<float> rate(context(), Floats{0x1p-12f});
  Buffer<int64_t> count(context(), 1);
  in.batches[0].ids = ids;
  in.step = {count.data(), rate.data()};
  const Graph graph = capture_backward(in);
  EXPECT_EQ(in.weights()[0], (Floats{10, 10, 10}));
  graph.replay();
  EXPECT_EQ(in.weights()[0], (Floats{10, 9, 10}));
  EXPECT_EQ(count.read()[0], 1);
  ids.write(std::vector<int32_t>(times, 2));
  rate.write({0x1p-11f});
  count.write({40});
  graph.replay();
  EXPECT_EQ(in.weights()[0], (Floats{10, 9, 8}));
  EXPECT_EQ(count.read()[0], 41);
}

// The count decides Adam's correction in the first case, and only the rounding in the second.
TEST_P(Capture, ReplaysAdvanceAdamsStepAndTheRoundingSeed) {
  for (const auto& [kind, dtype] :
       {std::pair{OptimizerKind::adam, DType::fp32}, std::pair{OptimizerKind::sgd, DType::fp16}}) {
    Problem problem = random_problem({{3, 21, dtype}, {90, 8, dtype}}, 70, 4, kind);
    problem.optimizer.rounding = Rounding::stochastic;
    Instance replayed(context(), problem);
    Instance expected(Context{"reference"}, problem);
    Instance stuck(Context{"reference"}, problem);
    stuck.step.count = 0;
    const Graph graph = capture_backward(replayed);
    for (int step = 0; step < 3; ++step) {
      graph.replay();
      expected.backward();
      stuck.backward();
    }
    EXPECT_TRUE(same_results(snapshot(replayed), snapshot(expected)));
    EXPECT_NE(expected.weights(), stuck.weights());
  }
}

TEST_P(Capture, AReplayWithABadIdChangesNothingAndTheNextGoesOn) {
  Instance in(context(), small_problem({1, 2}, {0, 2}));
  Buffer<int64_t> ids(context(), {1, 77});
  in.batches[0].ids = ids;
  const Graph graph = capture_backward(in);
  const Records before = snapshot(in);
  graph.replay();
  EXPECT_TRUE(same_results(snapshot(in), before));
  EXPECT_TRUE(throws(ErrorKind::bad_id, {"77"}, [&] { check(in.context, in.tables); }));
  ids.write({1, 1});
  graph.replay();
  check(in.context, in.tables);
  EXPECT_EQ(row_of(in.weights()[0], 1), (Floats{8, 9, 10, 11}));
}

// A capturing stream also refuses any call that would allocate, copy or wait.
TEST_P(Capture, ReplaysMapNewKeysEvictAndGoOnAfterAnOverflow) {
  constexpr int64_t samples = 20;
  Problem problem = evicting_problem(samples, 9);
  problem.tables[0].rows = samples;
  std::vector<HostBatch> batches = std::exchange(problem.batches, {problem.batches[0]});
  std::iota(batches[4].ids.begin(), batches[4].ids.begin() + samples, 0);
  MappedInstance replayed(context(), problem);
  MappedInstance expected(Context{"reference"}, problem);
  Buffer<float> norm(context(), 1);
  Buffer<float> expected_norm(expected.in.context, 1);
  const auto step = [](const Context& where, MappedInstance& mapped, float* squared) {
    const Instance& in = mapped.in;
    mapped.start_mapping(where, 0);
    const Plan ready = plan(where, in.tables, in.batches, in.workspace);
    gradient_norm(where, in.tables, ready, in.gradients,
                  {squared, nullptr, nullptr, in.storage.map});
    update(where, in.tables, in.storage, ready, in.gradients, in.step);
    flush(where, in.tables, in.storage, mapped.home);
  };
  Graph graph;
  step(capturing(context(), graph), replayed, norm.data());
  for (size_t index = 0; index < batches.size(); ++index) {
    // Only the fifth batch has more distinct keys than the first table has slots.
    if (index != 4) batches[index].ids[0] = batches[index].ids[1];
    replayed.in.write_ids(0, batches[index].ids);
    graph.replay();
    if (index == 4) {
      EXPECT_TRUE(throws(ErrorKind::table_full, {"20 rows"},
                         [&] { check(context(), replayed.in.tables); }));
      continue;
    }
    expected.in.write_ids(0, batches[index].ids);
    step(expected.in.context, expected, expected_norm.data());
    EXPECT_EQ(norm.read(), expected_norm.read());
  }
  EXPECT_TRUE(same_results(replayed.maps(), expected.maps()));
  EXPECT_TRUE(same_results(replayed.values(), expected.values()));
}

TEST_P(Capture, NoCallAllocatesCopiesOrWaitsAndAllUseTheCallersStream) {
  const auto& runtime =
      dynamic_cast<const simulator::Runtime&>(detail::backend_for(context()).memory());
  Problem problem = random_problem({{2, 24}, {500, 1500, DType::bf16}}, 30, 5, OptimizerKind::lamb);
  problem.batches.push_back(problem.batches[0]);
  Instance in(context(), problem);
  const Tables& tables = in.tables;
  Buffer<float> values(context(), 600 * tables.max_width());
  Buffer<int64_t> rows(context(), 600);
  Buffer<int64_t> starts(context(), 3);
  const auto every_call = [&](const Context& where) {
    const int64_t before = runtime.blocking_calls();
    forward(where, tables, in.storage.weights, in.batches[0], values);
    sample_weight_gradient(where, tables, in.storage.weights, in.batches[0], in.gradients[0],
                           values);
    const Plan ready = plan(where, tables, in.batches, in.workspace);
    gradient_norm(where, tables, ready, in.gradients, {values.data()});
    sparse_gradient(where, tables, ready, in.gradients, {rows, values, starts});
    dense_gradient(where, tables, ready, in.gradients, in.storage.weights);
    update(where, tables, in.storage, ready, in.gradients, in.step);
    backward(where, tables, in.storage, in.batches, in.gradients, in.workspace, in.step);
    EXPECT_EQ(runtime.blocking_calls(), before);
  };
  const auto contents = [&] {
    Records records = snapshot(in);
    records.push_back({"values", values.read()});
    records.push_back({"rows", {}, rows.read()});
    records.push_back({"workspace", {}, {in.workspace.data[in.workspace.size / 2] == poison}});
    return records;
  };
  const Records untouched = contents();
  Graph graph;
  every_call(capturing(context(), graph));
  EXPECT_TRUE(same_results(contents(), untouched));
  every_call(context());
  EXPECT_EQ(in.count(), 2);
}

TEST_P(Capture, TheNumberOfLaunchesDoesNotGrowWithTheTables) {
  for (const int64_t count : {1, 1000}) {
    std::vector<Table> tables;
    for (int64_t index = 0; index < count; ++index) {
      tables.push_back({2, index % 100 == 1 ? 3000 : 1 + (127 + index) % 300, DType::fp16});
    }
    for (const OptimizerKind kind : {OptimizerKind::rowwise_adagrad, OptimizerKind::lamb}) {
      const Instance in(context(), random_problem(tables, 1, 5000 / count + 70, kind));
      Graph planning;
      Graph updating;
      const Plan ready = plan(capturing(in.context, planning), in.tables, in.batches, in.workspace);
      update(capturing(in.context, updating), in.tables, in.storage, ready, in.gradients, in.step);
      EXPECT_EQ(planning.launches().size(), 4) << count << " tables";
      // Tables that are not lean may take two launches of their own.
      EXPECT_GE(updating.launches().size(), 3) << count << " tables";
      EXPECT_LE(updating.launches().size(), 5) << count << " tables";
    }
  }
}

// Beside this, each 32 ids have a row of fp32 for run sums.
TEST_P(Capture, ScratchIsUnder24BytesAnId) {
  constexpr int64_t ids = 1 << 24;
  constexpr int64_t width = 128;
  const Tables tables(context(), {{1 << 24, width}});
  EXPECT_LT(workspace_size(context(), tables, Capacity{ids, ids}) - ids / 32 * width * 4, 24 * ids);
}

// Nothing runs, so the buffers' pages are never touched.
TEST_P(Capture, TensOfMillionsOfBagsStayUnder2To32ThreadsALaunch) {
  constexpr int64_t bags = (int64_t{1} << 26) + 1;
  const Tables tables(context(), {{1000, 256}}, {}, {OptimizerKind::sgd});
  Buffer<float> weights(context(), tables.weight_size());
  const Buffer<int32_t> ids(context(), bags);
  const Buffer<int32_t> offsets(context(), bags + 1);
  const Batch batch{ids, offsets};
  const Output output(weights.data(), bags * tables.output_width());
  Buffer<std::byte> workspace(context(), workspace_size(context(), tables, batch));
  Graph graph;
  const Context recorder = capturing(context(), graph);
  forward(recorder, tables, weights, batch, output);
  sample_weight_gradient(recorder, tables, weights, batch, output, {weights.data(), bags});
  backward(recorder, tables, {weights}, batch, output, workspace);
  ASSERT_GE(graph.launches().size(), 4);
  for (const simulator::Launch& launch : graph.launches()) {
    EXPECT_LT(launch.blocks * launch.threads, int64_t{1} << 32) << launch.name;
  }
}

ROWGRAD_SUITE(Checked, all_targets());

TEST_P(Checked, ReachesDeviceMemoryAndFindsNoDifference) {
  for (uint64_t seed = 1; seed <= 8; ++seed) {
    const Problem problem = generate(seed);
    EXPECT_TRUE(same_results(run_all(Context{"checked:" + GetParam().name}, problem),
                             run_all(Context{"reference"}, problem)))
        << "seed " << seed;
  }
  const Problem mapped = evicting_problem(5, 5);
  EXPECT_TRUE(same_results(run_prefetching(Context{"checked:" + GetParam().name}, mapped),
                           run_prefetching(Context{"reference"}, mapped)));
}

}  // namespace
}  // namespace rowgrad::test
