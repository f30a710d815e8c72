// Both sides of each limit in docs/limits.md. behaviour/ takes the other back ends to most of them.
#include <algorithm>

#include "host/allocation_count.hpp"
#include "host/threading.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

const Context host;

struct Limit {
  const char* name;
  int64_t most;
  // Makes the arguments for this value, and returns the call that judges them.
  std::function<void()> (*prepare)(int64_t value);
};
void PrintTo(const Limit& limit, std::ostream* out) { *out << limit.name; }

std::function<void()> to_build(std::vector<Table> tables, std::vector<Feature> features = {}) {
  return [tables = std::move(tables), features = std::move(features)]() mutable {
    const Tables built(host, std::move(tables), std::move(features));
  };
}

std::function<void()> to_place(Placement weights, Origin origin = {}) {
  Table table{1, 1};
  table.weights = weights;
  table.origin = origin;
  return to_build({table});
}

std::function<void()> to_size(Capacity capacity, int64_t threads = 0) {
  return [=] {
    workspace_size(with(host, static_cast<int>(threads)), Tables(host, {{1, 1}}), capacity);
  };
}

std::function<void()> to_fill_output(int64_t width) {
  std::vector<Feature> features(width / limits::width);
  features.resize(features.size() + width % limits::width, {1});
  return to_build({{1, limits::width}, {1, 1}}, features);
}

// clang-format off
const Limit all_limits[] = {
    {"width", limits::width, [](int64_t n) { return to_build({{1, n}}); }},
    {"rows", limits::rows, [](int64_t n) { return to_build({{n, limits::width}}); }},
    {"tables", limits::tables, [](int64_t n) { return to_build(std::vector<Table>(n, {1, 1})); }},
    {"features", limits::features,
     [](int64_t n) { return to_build({{1, 1}}, std::vector<Feature>(n)); }},
    {"output_width", limits::row_stride, to_fill_output},
    {"row_stride", limits::row_stride, [](int64_t n) { return to_place({0, n}); }},
    {"elements", limits::elements, [](int64_t n) { return to_place({n - 1}); }},
    {"first_row", limits::elements, [](int64_t n) { return to_place({}, {0, n, 0}); }},
    {"first_column", limits::row_stride, [](int64_t n) { return to_place({}, {0, 0, n}); }},
    {"ids", limits::ids, [](int64_t n) { return to_size({n, 1}); }},
    {"bags", limits::bags, [](int64_t n) { return to_size({1, n}); }},
    {"batches", limits::batches, [](int64_t n) { return to_size({1, 1, n}); }},
    {"threads", limits::threads, [](int64_t n) { return to_size({1, 1}, n); }}};
// clang-format on

class Limits : public testing::TestWithParam<Limit> {};
INSTANTIATE_TEST_SUITE_P(, Limits, testing::ValuesIn(all_limits),
                         testing::PrintToStringParamName());

TEST_P(Limits, TheLimitIsTakenAndOneMoreIsRefusedWithLittleMemory) {
  const Limit& limit = GetParam();
  EXPECT_NO_THROW(limit.prepare(limit.most)());
  const std::function<void()> past = limit.prepare(limit.most + 1);
  const Allocated allocated =
      allocated_in([&] { EXPECT_TRUE(throws(ErrorKind::argument, {join(limit.most)}, past)); });
  if (!can_count_allocations()) GTEST_SKIP() << cannot_count;
  EXPECT_LT(allocated.bytes, 4 << 20);
}

// One table, whose two rows hold 5 and 7. The pages of a Buffer cost nothing until they are used.
class AtTheLimit : public testing::Test {
 protected:
  void SetUp() override {
    if (explain(host).kernel == "reference") GTEST_SKIP() << "the reference would take minutes";
    try {
      const Buffer<std::byte> room(host, int64_t{1} << 37);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::unavailable) throw;
      GTEST_SKIP() << error.what();
    }
  }

  void train(const Tables& tables, const Batch& batch, const Input& gradient) {
    Buffer<std::byte> workspace(host, workspace_size(host, tables, batch));
    backward(host, tables, {weights}, batch, gradient, workspace);
  }

  static Tables tables_for(std::vector<Feature> features) {
    return {host, {{2, 1}}, std::move(features), {OptimizerKind::sgd, 1}};
  }

  Floats weights{5, 7};
};

TEST_F(AtTheLimit, TheLastOfTheMostIdsAreLookedUpAndTrained) {
  constexpr auto end = static_cast<int32_t>(limits::ids);
  for (const Pooling pooling : {Pooling::sum, Pooling::mean, Pooling::max}) {
    weights = {5, 7};
    Buffer<int32_t> ids(host, limits::ids);
    ids.write({1}, end - 1);
    const std::vector<int32_t> offsets{end - 4097, end - 1, end};
    std::vector<int32_t> winners(2);
    const Batch batch{ids, offsets, {}, winners};
    const Tables tables = tables_for({{0, pooling}});
    Floats output(2);
    forward(host, tables, weights, batch, output);
    const float lookups = pooling == Pooling::sum ? 4096 : 1;
    EXPECT_EQ(output, (Floats{5 * lookups, 7})) << name_of(pooling);
    train(tables, batch, {output.data(), 2});
    EXPECT_EQ(weights, (Floats{5 - 5 * lookups * lookups, 0})) << name_of(pooling);
  }
}

TEST_F(AtTheLimit, TheLastOfTheMostBagsIsTrained) {
  const std::vector<int32_t> ids{1};
  Buffer<int32_t> offsets(host, limits::bags + 1);
  offsets.write({1}, limits::bags);
  Buffer<float> gradient(host, limits::bags);
  gradient.write({3}, limits::bags - 1);
  train(tables_for({{0}}), {ids, offsets}, gradient);
  EXPECT_EQ(weights, (Floats{5, 4}));
}

TEST_F(AtTheLimit, TheMostFeaturesShareATable) {
  const Tables tables = tables_for(std::vector<Feature>(limits::features));
  const Integers ids(limits::features, 1), offsets = up_to(limits::features);
  Floats output(limits::features);
  forward(host, tables, weights, {ids, offsets}, output);
  EXPECT_EQ(std::count(output.begin(), output.end(), 7.0f), limits::features);
  train(tables, {ids, offsets}, output);
  EXPECT_EQ(weights, (Floats{5, 7 - 7 * limits::features}));
}

TEST_F(AtTheLimit, TheMostThreadsShareAStep) {
  const Problem problem = random_problem({{3000, 1}}, 70000, 32, OptimizerKind::adagrad);
  int most_workers = 0;
  const Context crowded = with(host, limits::threads, [&](int workers, Task task) {
    most_workers = std::max(most_workers, workers);
    in_reverse(workers, task);
  });
  EXPECT_TRUE(trained(crowded, problem) == trained(with(host, 1), problem));
  EXPECT_EQ(most_workers, limits::threads);
}

// Each batch is within the limits, and far larger than its arrays, so a read would show.
TEST(PastTheLimit, IdsAndBagsAreCountedOverAllBatchesBeforeAnyIsRead) {
  Problem problem = small_problem({1}, {0, 1});
  problem.batches.push_back(problem.batches[0]);
  Instance many_ids(host, problem), many_bags(host, problem);
  many_ids.batches[0].ids.size = limits::ids;
  many_bags.batches[0].offsets.size = limits::bags + 1;
  EXPECT_TRUE(throws(ErrorKind::argument, {"ids is 2147483648"}, [&] { many_ids.backward(); }));
  EXPECT_TRUE(throws(ErrorKind::argument, {"bags is 2147483647"}, [&] { many_bags.backward(); }));
}

}  // namespace
}  // namespace rowgrad::test
