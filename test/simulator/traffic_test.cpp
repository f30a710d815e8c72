// What `update` may move, and how evenly it must spread its work.
#include "simulator/traffic.hpp"

#include <gtest/gtest.h>

#include <ostream>
#include <tuple>

namespace rowgrad::kit {
void PrintTo(const Workload& workload, std::ostream* out) { *out << workload.name; }
}  // namespace rowgrad::kit

namespace rowgrad::simulator {
namespace {

using Case = std::tuple<kit::Workload, int>;

class Counts : public testing::TestWithParam<Case> {};

std::string name_of(const testing::TestParamInfo<Case>& info) {
  return detail::join(std::get<0>(info.param).name, "_", std::get<1>(info.param));
}

INSTANTIATE_TEST_SUITE_P(, Counts,
                         testing::Combine(testing::ValuesIn(small_workloads()),
                                          testing::Values(32, 64)),
                         name_of);

// Less than the minimum would mean accesses that the meter missed.
void expect_near_minimum(int64_t moved, int64_t least, const char* what) {
  EXPECT_GT(least, 0) << what;
  EXPECT_GE(moved, least) << what;
  EXPECT_LE(10 * moved, 11 * least) << what;
}

TEST_P(Counts, UpdateStaysNearTheMemoryFloorWithItsWorkSpread) {
  const auto& [workload, wave_size] = GetParam();
  const StepCounts step = count_step(workload, wave_size);
  const CallCounts& update = step.update;
  for (const auto& [role, what] : {std::pair{Role::table, "table"}, {Role::state, "state"}}) {
    expect_near_minimum(update.moved(role).bytes, update.least(role).bytes, what);
  }
  expect_near_minimum(update.moved(Role::table).sectors + update.moved(Role::state).sectors,
                      update.least(Role::table).sectors + update.least(Role::state).sectors,
                      "sectors of table and state");
  // Narrow rows share a wave. Under skew, the groups with few lookups then wait for the others.
  if (workload.name == "kaggle" || workload.name == "mixed") {
    EXPECT_GE(update.busy_lanes(), 0.55);
  }
  if (workload.name == "hot_row") {
    constexpr int64_t most = 4096;
    ASSERT_GT(step.most_lookups_of_a_row, most);
    const int64_t row_bytes = workload.tables[0].width * size_of(DType::fp32);
    EXPECT_GT(update.most_gradient_bytes_in_a_block(), 0);
    EXPECT_LE(update.most_gradient_bytes_in_a_block(), most * row_bytes);
  }
}

}  // namespace
}  // namespace rowgrad::simulator
