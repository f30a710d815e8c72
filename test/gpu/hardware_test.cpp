// These need a real GPU, and skip without one.
#include "gpu_check/cases.hpp"
#include "hardware/gpu.hpp"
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

Context on(const bench::Gpu& gpu, Context context) {
  context.stream = gpu.stream();
  return context;
}

TEST_P(Hardware, ReplaysAGraphWithNewIdsRateAndCount) {
  const auto gpu = bench::open_gpu(context());
  EXPECT_NO_THROW(gpu_check::check_graph_replay(*gpu, on(*gpu, context())));
}

TEST_P(Hardware, AStreamServesAgainAfterAFailedCapture) {
  const auto gpu = bench::open_gpu(context());
  const Buffer<float> source(on(*gpu, context()), {1, 2});
  Buffer<float> target(on(*gpu, context()), 2);
  EXPECT_THROW(gpu->capture([](void*) { throw std::range_error("on purpose"); }), std::range_error);
  gpu->copy(target.data(), source.data(), 2 * sizeof(float));
  EXPECT_EQ(target.read(), (Floats{1, 2}));
}

}  // namespace
}  // namespace rowgrad::test
