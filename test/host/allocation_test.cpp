// A step allocates nothing, on any thread.
#include <algorithm>
#include <cstdlib>
#include <new>

#include "host/allocation_count.hpp"
#include "host/threading.hpp"
#include "kit/mapped.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

ROWGRAD_SUITE(Allocation, cpu_targets());

TEST(AllocationCount, SeesMallocAndBothKindsOfNew) {
  if (!can_count_allocations()) GTEST_SKIP() << cannot_count;
  const Allocated allocated = allocated_in([] {
    void* volatile memory = std::malloc(8);
    std::free(memory);
    memory = ::operator new(16);
    ::operator delete(memory);
    memory = ::operator new (256, std::align_val_t{256});
    ::operator delete (memory, std::align_val_t{256});
  });
  EXPECT_EQ(allocated.count, 3);
  EXPECT_EQ(allocated.bytes, 8 + 16 + 256);
}

// The first round lets a thread pool start, so it is counted only where there is none.
void expect_no_allocation(const Context& context, const Problem& problem, bool has_pool) {
  Instance in(context, problem);
  const Tables& tables = in.tables;
  const Batch& batch = in.batches[0];
  int64_t ids = 0;
  for (const Batch& each : in.batches) ids += each.ids.size;
  int64_t room = 1 + ids * tables.max_width();
  for (const Input& gradient : in.gradients) room = std::max(room, gradient.size);
  Buffer<float> values(context, room);
  Buffer<int64_t> rows(context, ids);
  Buffer<int64_t> starts(context, count_of(problem.tables) + 1);
  Buffer<std::byte> dense(context, tables.weight_bytes());
  const auto every_call = [&] {
    workspace_size(in.context, tables, Capacity{int64_t{65536} * 214, 65536});
    for (const Batch& each : in.batches) {
      forward(in.context, tables, in.storage.weights, each, values);
    }
    if (takes_sample_weights(problem)) {
      sample_weight_gradient(in.context, tables, in.storage.weights, batch, in.gradients[0],
                             values);
    }
    const Plan plan = in.plan();
    gradient_norm(in.context, tables, plan, in.gradients, {values.data()});
    sparse_gradient(in.context, tables, plan, in.gradients, {rows, values, starts});
    dense_gradient(in.context, tables, plan, in.gradients, dense);
    in.update(plan);
    in.backward();
  };
  if (has_pool) every_call();
  EXPECT_EQ(allocated_in(every_call).count, 0)
      << context.threads << " threads: " << describe(problem);
}

TEST_P(Allocation, NoneInAStep) {
  if (!can_count_allocations()) GTEST_SKIP() << cannot_count;
  std::vector<Problem> problems = {
      random_problem({{3, 24}, {50000, 16, DType::bf16}}, 6000, 10, OptimizerKind::lamb),
      random_problem({{2, limits::width, DType::fp16}}, 2, 40, OptimizerKind::rowwise_adagrad)};
  for (uint64_t seed = 0; seed < 16; ++seed) {
    problems.push_back(generate(seed, Scope::well_conditioned));
  }
  for (const Problem& problem : problems) {
    for (const int threads : {1, 2, 7}) {
      expect_no_allocation(with(context(), threads), problem, threads > 1);
    }
    expect_no_allocation(with(context(), 7, in_turn), problem, false);
  }
}

TEST_P(Allocation, NoneInAStepThatMapsKeys) {
  if (!can_count_allocations()) GTEST_SKIP() << cannot_count;
  const Problem problem = evicting_problem(3000, 5);
  MappedInstance mapped(with(context(), 7, in_turn), problem);
  Instance& in = mapped.in;
  float squared_norm = 0;
  const auto steps = [&] {
    for (size_t batch = 0; batch < problem.batches.size(); ++batch) {
      mapped.map(batch, false);
      mapped.map(batch);
      const Plan ready = plan(in.context, in.tables, in.batches[batch], in.workspace);
      gradient_norm(in.context, in.tables, ready, in.gradients[batch],
                    {&squared_norm, nullptr, nullptr, in.storage.map});
      update(in.context, in.tables, in.storage, ready, in.gradients[batch], in.step);
      flush(in.context, in.tables, in.storage, mapped.home);
    }
  };
  EXPECT_EQ(allocated_in(steps).count, 0);
  EXPECT_GT(mapped.contents(2).counts.write_backs, 0);
}

}  // namespace
}  // namespace rowgrad::test
