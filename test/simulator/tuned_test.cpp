// The tuned HIP kernels in the lane simulator. The behaviour tests run on them too.
#include <cstring>

#include "hip/packed.hpp"
#include "simulator/devices.hpp"
#include "simulator/meter.hpp"
#include "simulator/tuned_problems.hpp"

namespace rowgrad::test {
namespace {

namespace hip_tuned = detail::hip_tuned;

// The names of the launches after the plan's.
std::string update_launches(Instance& in) {
  const Plan plan = in.plan();
  simulator::Meter meter;
  in.update(plan);
  std::string names;
  for (const simulator::LaunchCounts& launch : meter.take()) names += launch.kernel + " ";
  return names;
}

void expect_reference_bits(const Problem& problem, const char* last_kernel = "tuned_rows",
                           const char* device = "sim_tuned") {
  SCOPED_TRACE(describe(problem));
  Instance tuned(Context{device}, problem);
  Instance reference(Context{"reference"}, problem);
  // Separate allocations may lie too far apart for a BufferView.
  constexpr int64_t room = 16 << 20;
  Buffer<std::byte> together(tuned.context, room * count_of(tuned.gradients));
  for (size_t batch = 0; tuned.gradients.size() > 1 && batch < tuned.gradients.size(); ++batch) {
    Input& gradient = tuned.gradients[batch];
    gradient.data = std::memcpy(together.data() + batch * room, gradient.data,
                                gradient.size * size_of(gradient.dtype));
  }
  EXPECT_TRUE(contains(update_launches(tuned), {last_kernel}));
  reference.backward();
  EXPECT_TRUE(same_results(snapshot(tuned), snapshot(reference)));
}

TEST(Tuned, GivesTheReferenceBitsAtEveryWidth) {
  for (int64_t width = 4; width <= hip_tuned::max_width; width += 4) {
    const OptimizerKind kind =
        width % 12 == 4 ? OptimizerKind::adagrad : OptimizerKind::rowwise_adagrad;
    expect_reference_bits(skewed_problem({width}, kind, static_cast<DType>(width / 12 % 3)));
  }
}

TEST(Tuned, GivesTheReferenceBitsWithAnySettings) {
  constexpr uint64_t kinds = detail::count_of_names<OptimizerKind>;
  for (uint64_t seed = 0; seed < 6 * kinds; ++seed) {
    SCOPED_TRACE(seed);
    expect_reference_bits(varied_problem(seed), "tuned_rows",
                          seed / kinds % 2 == 0 ? "sim_tuned" : "sim_dies");
  }
}

TEST(Tuned, TakesLongRowsToo) {
  Instance in(Context{"sim_tuned"}, skewed_problem({16, 160}, OptimizerKind::sgd, DType::fp32));
  EXPECT_EQ(update_launches(in), "tuned_runs finish_runs tuned_rows tuned_rows ");
}

TEST(Tuned, TheWidthOfAFrozenTableDoesNotCount) {
  Problem problem = skewed_problem({160, 6}, OptimizerKind::sgd, DType::fp32);
  problem.tables[1].frozen = true;
  problem.gradient.gap = 2;
  expect_reference_bits(problem);
}

TEST(Tuned, LeavesMisalignedGradientsToTheSharedKernels) {
  Problem problem = skewed_problem({64}, OptimizerKind::sgd, DType::fp32);
  problem.gradient.lead = 1;
  expect_reference_bits(problem, "update_rows");
}

// Rows 1 GiB apart, in pages that cost nothing until they are touched.
TEST(Tuned, ReachesRowsThatNoOneBufferViewHolds) {
  constexpr int64_t stride = int64_t{1} << 28;
  constexpr int64_t rows = 9;
  const Context context{"sim_tuned"};
  Table table{rows, 4};
  table.weights.row_stride = stride;
  const Tables tables(context, {table}, {{0}}, {OptimizerKind::sgd, 1});
  Buffer<float> weights(context, rows * stride);
  const Buffer<int64_t> ids(context, Integers{8, 0, 1, 2, 5, 4});
  const Buffer<int64_t> offsets(context, up_to(6));
  Buffer<float> gradient(context, 3 * stride);
  Buffer<std::byte> workspace(context, workspace_size(context, tables, {6, 6}));
  for (const int64_t gradient_stride : {int64_t{4}, stride / 2}) {
    for (int64_t bag = 0; bag < 6; ++bag)
      gradient.data()[bag * gradient_stride] = static_cast<float>(1 + bag);
    simulator::Meter meter;
    backward(context, tables, {weights}, Batch{ids, offsets},
             Input(gradient.data(), gradient.size(), gradient_stride), workspace);
    EXPECT_EQ(meter.take().back().kernel, gradient_stride == 4 ? "tuned_rows" : "update_rows");
  }
  Floats firsts;
  for (int64_t row = 0; row < rows; ++row) firsts.push_back(weights.data()[row * stride]);
  EXPECT_TRUE(same_bits(firsts, {-4, -6, -8, 0, -12, -10, 0, 0, -2}));
}

// It counts the loads of gradients, in batches where the rows and the runs fill whole turns.
TEST(Tuned, KeepsNineLanesInTenBusyAtEveryMultipleOf16) {
  for (int64_t width = 16; width <= hip_tuned::max_width; width += 16) {
    for (const auto& [rows, lookups] : {std::pair{width <= 64 ? 64 : 16, 1}, {16, 32}}) {
      SCOPED_TRACE(join("width ", width, ", lookups of a row ", lookups));
      Problem problem = random_problem({{rows, width}}, 1, int64_t{rows} * lookups,
                                       OptimizerKind::rowwise_adagrad);
      Integers& ids = problem.batches[0].ids;
      for (int64_t position = 0; position < count_of(ids); ++position)
        ids[position] = position % rows;
      Instance in(Context{"sim_tuned"}, problem);
      const Plan plan = in.plan();
      simulator::Meter meter;
      meter.name(simulator::Role::gradient, in.gradients[0].data, 4 * width);
      in.update(plan);
      const std::vector<simulator::LaunchCounts> launches = meter.take();
      const simulator::LaunchCounts& launch = lookups == 1 ? launches.back() : launches.front();
      EXPECT_EQ(launch.busy_row_load_lanes, width / 4 * rows * lookups);
      EXPECT_GE(10 * launch.busy_row_load_lanes, 9 * launch.row_load_lanes);
    }
  }
}

TEST(Tuned, RoundsStochasticallyAsTheDefinitionDoes) {
  using detail::as_float;
  namespace scalar = detail::scalar;
  Random random(1);
  for (uint32_t exponent = 0; exponent < 512; ++exponent) {
    for (int trial = 0; trial < 400; ++trial) {
      const auto edge_or_any = [&] {
        const auto any = static_cast<uint32_t>(random.bits());
        return random.pick({0u, 1u, ~0u, ~0u << any % 24, 1u << any % 24, any, any});
      };
      const float value = as_float(exponent << 23 | (edge_or_any() & 0x7fffff));
      const uint32_t noise = edge_or_any();
      const float cut = cut_to_halves(detail::sim::Packed(value), {0, 0, noise, 0}).of[2];
      ASSERT_EQ(scalar::round_nearest(detail::Tag<Half>{}, cut),
                scalar::round_stochastic(detail::Tag<Half>{}, value, noise))
          << std::hexfloat << value << " with noise " << noise;
    }
  }
}

}  // namespace
}  // namespace rowgrad::test
