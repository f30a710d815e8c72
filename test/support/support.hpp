// The back ends under test, small problems to start from, and assertions.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "kit/generate.hpp"
#include "kit/selftest.hpp"

namespace rowgrad::test {

using namespace kit;  // NOLINT(google-build-using-namespace)
using detail::count_of;
using detail::join;
using detail::name_of;

struct Target {
  std::string name;
  Context context;
  std::string missing;               // why it cannot run here
  const char* (*probe)() = nullptr;  // for a GPU, tells that instead
};
inline void PrintTo(const Target& target, std::ostream* out) { *out << target.name; }

// Every kernel in the catalog. One whose name several back ends share goes by its back end's.
std::vector<Target> all_targets();
// Leaves only this back end's in all_targets(). Call it before InitGoogleTest.
void restrict_targets(const std::string& backend);
// The tuned CPU kernels, one for each vector target.
std::vector<Target> cpu_targets();

class TargetTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  static const Context& context() { return GetParam().context; }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define ROWGRAD_SUITE(Suite, targets) \
  class Suite : public TargetTest {}; \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(targets), testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)

// A table of 5 rows for each width, with W[r][c] = 10r + c and one feature. The gradient is all
// ones, the optimizer is SGD at rate 1, and eps is 0.
Problem small_problem(const Integers& ids, const Integers& offsets, Pooling pooling = Pooling::sum,
                      const Integers& widths = {4});
// One bag that looks up row 1 `times` times, in a table of 3 rows that holds `weight` throughout.
Problem one_row_problem(OptimizerKind kind, int64_t width, float weight, int64_t times = 1);
// Random weights, gradients and ids, in bags of `bag_size`.
Problem random_problem(const std::vector<Table>& tables, int64_t bags, int64_t bag_size,
                       OptimizerKind kind);
// Gives each batch a gradient of the right shape.
void fill_gradients(Problem& problem, float value);
// 0, 1, ... up to and including `last`.
Integers up_to(int64_t last);
Floats row_of(const Floats& values, int64_t row, int64_t width = 4);
TableValues zeros_like(TableValues values);
// The weights after one step.
TableValues trained(const Context& context, const Problem& problem);

// All NaNs are equal; -0 and +0 are not.
testing::AssertionResult same_bits(const Floats& actual, const Floats& expected);
testing::AssertionResult same_results(const Records& actual, const Records& expected);
testing::AssertionResult contains(const std::string& text, const std::vector<std::string>& parts);
// Whether the calls throw an Error of this kind whose message has all the parts.
testing::AssertionResult throws(ErrorKind kind, const std::vector<std::string>& parts,
                                const std::function<void()>& calls);

}  // namespace rowgrad::test
