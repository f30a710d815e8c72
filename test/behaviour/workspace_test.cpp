// A workspace that overlaps another array is refused, and one that only lies between rows is not.
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

ROWGRAD_SUITE(Workspace, all_targets());

// Two tables of 5 rows, two samples and six ids.
Problem adam_problem(Pooling pooling = Pooling::sum) {
  Problem problem = small_problem({1, 2, 3, 4, 0, 1}, {0, 1, 3, 4, 6}, pooling, {4, 3});
  problem.optimizer.kind = OptimizerKind::adam;
  return problem;
}

template <class T>
Span<T> in_workspace(const Instance& in, int64_t count) {
  const auto address = reinterpret_cast<uintptr_t>(in.workspace.data);
  return {reinterpret_cast<T*>(in.workspace.data + (16 - address % 16)), count};
}

TEST_P(Workspace, MayHoldNoArgumentOfAStep) {
  const std::pair<const char*, void (*)(Instance&)> moves[] = {
      {"the ids",
       [](Instance& in) {
         in.batches[0].ids = {in_workspace<int64_t>(in, 6).data, 6};
       }},
      {"the offsets",
       [](Instance& in) {
         in.batches[0].offsets = {in_workspace<int32_t>(in, 5).data, 5};
       }},
      {"sample_weights",
       [](Instance& in) { in.batches[0].sample_weights = in_workspace<float>(in, 6); }},
      {"the gradient",
       [](Instance& in) { in.gradients[0].data = in_workspace<float>(in, 1).data; }},
      {"weights", [](Instance& in) { in.storage.weights.data = in_workspace<float>(in, 1).data; }},
      {"state2", [](Instance& in) { in.storage.state2 = in_workspace<float>(in, 35); }}};
  for (const auto& [name, move] : moves) {
    for (const bool plans_first : {false, true}) {
      Instance in(context(), adam_problem());
      const Records before = snapshot(in);
      move(in);
      EXPECT_TRUE(throws(ErrorKind::argument, {std::string("workspace and ") + name + " overlap"},
                         [&] { plans_first ? in.update(in.plan()) : in.backward(); }));
      EXPECT_TRUE(same_results(snapshot(in), before)) << name;
    }
  }
  Instance in(context(), adam_problem(Pooling::max));
  in.batches[0].winners = in_workspace<int32_t>(in, 14);
  EXPECT_TRUE(throws(ErrorKind::argument, {"workspace and winners"}, [&] { in.plan(); }));
}

TEST_P(Workspace, MayHoldNoResult) {
  Instance in(context(), adam_problem());
  const Plan plan = in.plan();
  Buffer<int64_t> rows(context(), 6);
  Buffer<int64_t> starts(context(), 3);
  Buffer<float> values(context(), 24);
  float* const inside = in_workspace<float>(in, 1).data;
  const std::pair<const char*, SparseGradient> results[] = {
      {"workspace and rows", {in_workspace<int64_t>(in, 6), values, starts}},
      {"workspace and values", {rows, {inside, 24}, starts}},
      {"workspace and table_starts", {rows, values, in_workspace<int64_t>(in, 3)}}};
  for (const auto& each : results) {
    EXPECT_TRUE(throws(ErrorKind::argument, {each.first}, [&] {
      sparse_gradient(context(), in.tables, plan, in.gradients, each.second);
    }));
  }
  EXPECT_TRUE(throws(ErrorKind::argument, {"workspace and the dense gradient"}, [&] {
    dense_gradient(context(), in.tables, plan, in.gradients, {inside, 35});
  }));
}

// One buffer holds the two rows of a table, and the workspace fills the gap between them.
TEST_P(Workspace, MayLieBetweenRows) {
  Table table{2, 4};
  const int64_t gap = workspace_size(context(), Tables(context(), {table}), Capacity{1, 1}) / 4 + 1;
  table.weights.row_stride = 4 + gap;
  Optimizer sgd;
  sgd.learning_rate = 1;
  const Tables tables(context(), {table}, {}, sgd);
  Buffer<float> memory(context(), 8 + gap);
  const Buffer<int64_t> ids(context(), Integers{1});
  const Buffer<int64_t> offsets(context(), Integers{0, 1});
  const Buffer<float> gradient(context(), Floats{1, 2, 3, 4});
  const auto step = [&](int64_t shift) {
    const Span<std::byte> workspace(reinterpret_cast<std::byte*>(memory.data() + 4) + shift,
                                    gap * 4);
    backward(context(), tables, {memory}, Batch{ids, offsets}, gradient, workspace);
  };
  for (const int64_t shift : {-1, 1}) {
    EXPECT_TRUE(throws(ErrorKind::argument, {"workspace and weights"}, [&] { step(shift); }));
  }
  step(0);
  check(context(), tables);
  const Floats after = memory.read();
  EXPECT_EQ(Floats(after.begin(), after.begin() + 4), Floats(4, 0));
  EXPECT_EQ(Floats(after.end() - 4, after.end()), (Floats{-1, -2, -3, -4}));
}

}  // namespace
}  // namespace rowgrad::test
