// These need a GPU or the emulator, and skip without one.
#include "gpu_check/cases.hpp"
#include "kit/gpu/gpu.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

std::vector<Target> gpu_targets() {
  std::vector<Target> targets;
  for (const Target& target : all_targets()) {
    if (target.name == "cuda" || target.name.rfind("hip", 0) == 0) targets.push_back(target);
  }
  return targets;
}

ROWGRAD_SUITE(Hardware, gpu_targets());

Context on(const kit::Gpu& gpu, Context context) {
  context.stream = gpu.stream();
  return context;
}

TEST_P(Hardware, ReplaysAGraphWithNewIdsRateAndCount) {
  const auto gpu = kit::open_gpu(context());
  EXPECT_NO_THROW(gpu_check::check_graph_replay(*gpu, on(*gpu, context())));
}

TEST_P(Hardware, AStreamServesAgainAfterAFailedCapture) {
  const auto gpu = kit::open_gpu(context());
  const Buffer<float> source(on(*gpu, context()), {1, 2});
  Buffer<float> target(on(*gpu, context()), 2);
  EXPECT_THROW(gpu->capture([](void*) { throw std::range_error("on purpose"); }), std::range_error);
  gpu->copy(target.data(), source.data(), 2 * sizeof(float));
  EXPECT_EQ(target.read(), (Floats{1, 2}));
}

// On CUDA, so many sort keys of 26 bits take a sort of their own. The sums show if it is stable.
TEST_P(Hardware, ManyLookupsOfManyRowsKeepTheirOrder) {
  constexpr int64_t lookups = 530'000;
  constexpr int64_t distinct = 5'000;
  Random random(1);
  Integers ids(lookups);
  for (int64_t& id : ids) id = random.below(distinct) * 7'919;
  const Floats gradient = random.reals(lookups);
  const auto sums = [&](const Context& where) {
    const Tables tables(where, {{40'000'000, 1}}, {{0, Pooling::none}});
    const Buffer<int64_t> stored(where, ids);
    const Buffer<int64_t> offsets(where, {0, lookups});
    const Buffer<float> gradients(where, gradient);
    const Batch batch{stored, offsets};
    Buffer<std::byte> workspace(where, workspace_size(where, tables, batch));
    Buffer<int64_t> rows(where, lookups);
    Buffer<int64_t> starts(where, 2);
    Buffer<float> values(where, lookups);
    sparse_gradient(where, tables, plan(where, tables, batch, workspace), Input(gradients),
                    {rows, values, starts});
    EXPECT_EQ(starts.read()[1], distinct);
    return values.read(0, distinct);
  };
  EXPECT_TRUE(same_bits(sums(context()), sums(Context{"reference"})));
}

}  // namespace
}  // namespace rowgrad::test
