// The manual's C++ fragments, which CMake copies out of its pages.
#include <limits>

#include "support/support.hpp"

namespace rowgrad::test {
namespace {

TEST(Manual, AccumulatesUnscalesAndSkipsAnOverflow) {
  const Context context;
  const Tables tables(context, {{2, 1}}, {{0, Pooling::sum}}, {OptimizerKind::sgd, 1});
  Buffer<float> weights(context, 2), squared_norm(context, 1), overflow(context, 1);
  Buffer<int64_t> count(context, 1);
  const Buffer<int64_t> ids(context, std::vector<int64_t>{1}), offsets(context, {0, 1});
  const Batch first_batch{ids, offsets}, second_batch{ids, offsets};
  Buffer<std::byte> scratch(context, workspace_size(context, tables, {first_batch, second_batch}));
  const Storage storage{weights};
  const float loss_scale = 8;

  for (const float second : {16.0f, std::numeric_limits<float>::infinity()}) {
    const Buffer<float> first_gradient(context, Floats{8}),
        second_gradient(context, Floats{second});
#include "manual/cpp.inc"
    EXPECT_EQ(weights.read(), (Floats{0, -3}));
    EXPECT_EQ(count.read().front(), 1);
  }
}

TEST(Manual, TakesAStepOnAGpu) {
  const Context gpu{"cuda"};
  Buffer<float> weights;
  try {
    weights = Buffer<float>(gpu, Floats{5, 7});
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unavailable) throw;
    GTEST_SKIP() << error.what();
  }
  void* const stream = nullptr;
  const std::vector<Table> table_list{{2, 1}};
  const std::vector<Feature> features{{0, Pooling::sum}};
  const Optimizer optimizer{OptimizerKind::adagrad, 1};
  const Buffer<int64_t> ids(gpu, std::vector<int64_t>{1}), offsets(gpu, {0, 1});
  const Batch batch{ids, offsets};
  const Buffer<float> gradient(gpu, Floats{2});
  Buffer<float> state(gpu, 2), output(gpu, 1);
  Buffer<std::byte> scratch(gpu,
                            workspace_size(gpu, {gpu, table_list, features, optimizer}, batch));
#include "manual/gpu.inc"
  EXPECT_EQ(output.read(), Floats{7});
  EXPECT_EQ(weights.read(), (Floats{5, 6}));
}

}  // namespace
}  // namespace rowgrad::test
