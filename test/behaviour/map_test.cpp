// Keyed and cached tables, one rule at a time.
#include <algorithm>
#include <cmath>
#include <set>

#include "kit/mapped.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

ROWGRAD_SUITE(Keyed, all_targets());
ROWGRAD_SUITE(Cached, all_targets());
ROWGRAD_SUITE(MapArguments, all_targets());

// One table under SGD at rate 1, or another optimizer, whose batches are one bag each.
class OneTable : public MappedInstance {
 public:
  OneTable(const Context& context, const Table& table, Pooling pooling = Pooling::sum,
           const std::function<void(Problem&)>& change = {})
      : OneTable(context, problem_of(table, pooling, change)) {}

  void map_bag(const Integers& keys, bool trains = true, int64_t held = 0) {
    problem_.batches = {{keys, {0, count_of(keys)}}};
    fill_gradients(problem_, 1);
    load_batches(problem_.batches);
    map(0, trains, held);
  }
  void step(const Integers& keys) {
    map_bag(keys);
    in.backward();
  }
  Floats look_up(const Integers& keys) {
    map_bag(keys, false);
    return in.forward();
  }
  void flush() { values(); }
  Integers keys() const {
    Integers held = contents(0).rows.keys;
    std::sort(held.begin(), held.end());
    return held;
  }

 private:
  OneTable(const Context& context, const Problem& problem)
      : MappedInstance(context, problem), problem_(problem) {}

  // Row r of a cached table holds 10r.
  static Problem problem_of(const Table& table, Pooling pooling,
                            const std::function<void(Problem&)>& change) {
    Problem problem{{table}, {{0, pooling}}, {OptimizerKind::sgd, 1, 0}, {{}}};
    for (int64_t row = 0; is_cached(table) && row < table.mapping->home->rows; ++row) {
      problem.weights[0].insert(problem.weights[0].end(), table.width,
                                static_cast<float>(10 * row));
    }
    problem.batches = {{{}, {0}}};
    if (change) change(problem);
    return problem;
  }

  Problem problem_;
};

Floats new_rows(const Context& context, const Table& table, const Integers& keys) {
  OneTable one(context, table, Pooling::none);
  one.map_bag(keys);
  return one.in.forward();
}

TEST_P(Keyed, NewRowsAreUniformWithinTheBound) {
  Table table = keyed_table(100, 100);
  table.mapping->initial_bound = 2;
  const Floats values = new_rows(context(), table, up_to(99));
  Integers quarters(4);
  for (const float value : values) ++quarters.at(static_cast<size_t>(std::floor(value + 2)));
  // The tolerance is five standard deviations.
  for (const int64_t count : quarters) EXPECT_NEAR(static_cast<double>(count), 2500, 217);
  EXPECT_GT(std::set<float>(values.begin(), values.end()).size(), 9980);
}

TEST_P(Keyed, ANewRowDependsOnlyOnTheSeedTheTablesIdTheKeyAndTheColumn) {
  constexpr int64_t key = INT64_MIN + 5;
  const Table table = keyed_table(2, 4);
  const Floats row = new_rows(Context{"reference"}, table, {key});
  EXPECT_EQ(row_of(new_rows(context(), keyed_table(70, 4, Eviction::lfu), {3, 4, key}), 2), row);
  EXPECT_NE(new_rows(context(), table, {5}), row);
  Table other = table;
  other.mapping->seed = 1;
  EXPECT_NE(new_rows(context(), other, {key}), row);
  other = table;
  other.origin = {1};
  EXPECT_NE(new_rows(context(), other, {key}), row);
  other = keyed_table(2, 2);
  other.origin.first_column = 2;
  EXPECT_EQ(new_rows(context(), other, {key}), row_of(row, 1, 2));
  other = keyed_table(2, 1);
  other.dtype = DType::bf16;
  EXPECT_EQ(new_rows(context(), other, {key}), Floats{to_float(to_bfloat16(row[0]))});
}

TEST_P(Keyed, AKeyThatComesBackStartsAfreshWithTheStateOfRowZero) {
  OneTable one(context(), keyed_table(1, 3, Eviction::lru), Pooling::sum, [](Problem& problem) {
    problem.optimizer.kind = OptimizerKind::adagrad;
    problem.state[0] = {{3, 8, 15}};
  });
  one.map_bag({-9});
  const TableValues first = one.rows(0);
  one.in.backward();
  EXPECT_NE(one.rows(0), first);
  EXPECT_EQ(one.rows(1)[0], (Floats{4, 9, 16}));
  one.step({4});
  one.map_bag({-9});
  EXPECT_EQ(one.rows(0), first);
  EXPECT_EQ(one.rows(1)[0], (Floats{3, 8, 15}));
}

TEST_P(Keyed, LruEvictsTheOldestAndThenTheLeastKey) {
  OneTable one(context(), keyed_table(4, 1, Eviction::lru));
  one.step({9});
  one.step({5, -5, 0});
  one.step({1, 2});
  EXPECT_EQ(one.keys(), (Integers{0, 1, 2, 5}));
}

TEST_P(Keyed, LfuEvictsTheRarestThatIsNotInUse) {
  OneTable one(context(), keyed_table(3, 1, Eviction::lfu));
  one.step({1, 1, 1, 2, 2});
  one.step({3});
  one.map_bag({4}, true, 1);
  EXPECT_EQ(one.keys(), (Integers{1, 3, 4}));
  one.step({5});
  EXPECT_EQ(one.keys(), (Integers{1, 4, 5}));
}

TEST_P(Keyed, AKeyWithoutARowIsLeftOutOfItsMean) {
  OneTable one(context(), keyed_table(4, 2, Eviction::none, 3), Pooling::mean);
  one.map_bag({7, 8, 7});
  EXPECT_EQ(one.in.forward(), (Floats{0, 0}));
  one.map_bag({7, 8});
  const Floats row = one.rows(0)[0];
  EXPECT_EQ(one.in.forward(), row);
  const Records before = one.maps();
  EXPECT_EQ(one.look_up({8, 8, 7, 99}), row);
  EXPECT_TRUE(same_results(one.maps(), before));
}

TEST_P(Keyed, AnOverflowNamesBothNumbersAndChangesNothing) {
  Table table = keyed_table(3, 2, Eviction::lru);
  table.name = "users";
  OneTable one(context(), table);
  one.step({1, 2});
  one.step({3});
  const Records maps = one.maps();
  const TableValues rows = one.rows(0);
  EXPECT_TRUE(throws(ErrorKind::table_full, {"'users'", "need 4 rows", "room for 3"}, [&] {
    one.map_bag({1, 4, 5, 5}, true, 1);
  }));
  EXPECT_TRUE(same_results(one.maps(), maps));
  EXPECT_EQ(one.rows(0), rows);
  one.step({4});
  EXPECT_EQ(one.keys(), (Integers{2, 3, 4}));
}

TEST_P(Keyed, WithoutEvictionNoCandidateIsForgotten) {
  Table table = keyed_table(9, 1, Eviction::none, 2);
  table.mapping->candidates = 2;
  OneTable one(context(), table);
  one.step({1, 2});
  EXPECT_TRUE(throws(ErrorKind::candidates_full, {"need 3 candidates", "room for 2"}, [&] {
    one.step({1, 3});
  }));
  EXPECT_EQ(one.keys(), Integers{});
  one.step({1, 3, 3});
  EXPECT_EQ(one.keys(), (Integers{1, 3}));
}

TEST_P(Cached, OnlyRowsThatMayHaveChangedGoHome) {
  OneTable one(context(), cached_table({6, 1}, 2));
  EXPECT_EQ(one.look_up({1}), Floats{10});
  one.step({2});
  EXPECT_EQ(one.look_up({2}), Floats{19});
  // Marks row 1 in the cache, so that a needless write-back would show in the home.
  const float mark = 77;
  detail::backend_for(context()).memory().write(
      detail::queue_of(context()), static_cast<float*>(one.in.storage.weights.data) + 1, &mark,
      sizeof mark);
  ASSERT_EQ(one.rows(0)[0], (Floats{0, 77, 19, 30, 40, 50}));
  EXPECT_EQ(one.rows_at_home(0)[0], (Floats{0, 10, 20, 30, 40, 50}));
  one.flush();
  EXPECT_EQ(one.rows_at_home(0)[0], (Floats{0, 10, 19, 30, 40, 50}));
  EXPECT_EQ(one.keys(), (Integers{1, 2}));
  one.step({2});
  EXPECT_EQ(one.look_up({3, 4}), Floats{70});
  EXPECT_EQ(one.rows_at_home(0)[0], (Floats{0, 10, 18, 30, 40, 50}));
  EXPECT_EQ(one.contents(0).counts.write_backs, 1);
}

TEST_P(Cached, AFlushBetweenALookupAndItsStepLosesNothing) {
  OneTable one(context(), cached_table({3, 1}, 1));
  one.map_bag({1});
  one.flush();
  one.in.backward();
  one.look_up({2});
  EXPECT_EQ(one.rows_at_home(0)[0], (Floats{0, 9, 20}));
}

TEST_P(Cached, WithoutPoolingThePaddingIdGivesItsRowAndTakesNoSlot) {
  Table whole{5, 1};
  whole.padding_id = 3;
  OneTable one(context(), cached_table(whole, 1), Pooling::none);
  one.step({3, 0, 3});
  EXPECT_EQ(one.look_up({3, 0}), (Floats{30, -1}));
}

TEST_P(Cached, AnEmptiedCacheFetchesItsRowsAgain) {
  OneTable one(context(), cached_table({4, 1}, 2));
  one.step({1, 2});
  write_map(context(), one.in.tables, one.in.storage.map, 0);
  EXPECT_EQ(one.look_up({1, 2}), Floats{30});
}

TEST_P(Cached, ABadIdIsNamedWithTheWholeTablesRows) {
  for (const int64_t capacity : {1, 5}) {
    OneTable one(context(), cached_table({5, 1}, capacity));
    EXPECT_TRUE(throws(ErrorKind::bad_id, {"id 5 at position 1", "has 5 rows"}, [&] {
      one.step({4, 5});
    }));
    EXPECT_EQ(one.keys(), Integers{});
    try {
      one.step({5});
      ADD_FAILURE() << "nothing was thrown";
    } catch (const Error& error) {
      EXPECT_EQ(error.fault().value, 5);
    }
  }
}

TEST_P(MapArguments, BadTablesAreRefused) {
  const auto refuses = [&](Table table, const std::function<void(Table&)>& spoil,
                           const std::string& part) {
    spoil(table);
    return throws(ErrorKind::argument, {part}, [&] { const Tables tables(context(), {table}); });
  };
  const Table keyed = keyed_table(4, 2);
  const Table cached = cached_table({9, 2}, 4);
  EXPECT_TRUE(throws(ErrorKind::argument, {"capacity", "0"}, [] { keyed_table(0, 2); }));
  EXPECT_TRUE(throws(ErrorKind::argument, {"capacity"}, [] { keyed_table(INT64_MAX, 2); }));
  EXPECT_TRUE(throws(ErrorKind::argument, {"already"}, [&] { cached_table(keyed, 2); }));
  EXPECT_TRUE(refuses(
      keyed, [](Table& t) { t.rows = 1; }, "capacity"));
  EXPECT_TRUE(refuses(
      keyed, [](Table& t) { t.padding_id = 2; }, "padding id is 2"));
  EXPECT_TRUE(refuses(
      keyed, [](Table& t) { t.frozen_rows = 2; }, "first 2 rows"));
  EXPECT_TRUE(refuses(
      keyed, [](Table& t) { t.mapping->admit_after = 0; }, "admit_after"));
  EXPECT_TRUE(refuses(
      keyed, [](Table& t) { t.mapping->candidates = -1; }, "candidates"));
  EXPECT_TRUE(refuses(
      keyed, [](Table& t) { t.mapping->initial_bound = NAN; }, "initial_bound"));
  const auto overflowing = [](Table& t) {
    t.dtype = DType::fp16;
    t.mapping->initial_bound = 70000;
  };
  EXPECT_TRUE(refuses(keyed, overflowing, "fp16 holds at most 65504"));
  EXPECT_TRUE(refuses(
      cached, [](Table& t) { t.rows = 11; }, "10 rows"));
  EXPECT_TRUE(refuses(
      cached, [](Table& t) { t.mapping->eviction = Eviction::none; }, "evict"));
  EXPECT_TRUE(refuses(
      cached, [](Table& t) { t.mapping->admit_after = 2; }, "admit"));
  EXPECT_TRUE(refuses(
      cached, [](Table& t) { t.mapping->home->padding_id = 9; }, "padding id"));
}

TEST_P(MapArguments, BadCallsAreRefusedAndChangeNothing) {
  struct Arguments {
    Storage storage;
    Span<int64_t> slots;
    Span<std::byte> workspace;
    MapOptions options;
  };
  MappedInstance mapped(context(), evicting_problem(2, 1));
  Instance& in = mapped.in;
  const Batch batch = in.batches[0];
  Buffer<int64_t> slots(context(), batch.ids.size);
  const Records before = mapped.maps();
  const auto refuses = [&](const std::function<void(Arguments&)>& spoil, const std::string& part) {
    Arguments given{in.storage, slots, in.workspace, {true, 0, mapped.home}};
    spoil(given);
    return throws(ErrorKind::argument, {"map_keys", part}, [&] {
      map_keys(context(), in.tables, given.storage, batch, given.slots, given.workspace,
               given.options);
    });
  };
  auto* const ids = static_cast<int64_t*>(const_cast<void*>(batch.ids.data));
  EXPECT_TRUE(refuses([](Arguments& a) { --a.slots.size; }, "slots"));
  EXPECT_TRUE(refuses([&](Arguments& a) { a.slots.data = ids; }, "slots and the ids overlap"));
  EXPECT_TRUE(
      refuses([](Arguments& a) { a.workspace.data = reinterpret_cast<std::byte*>(a.slots.data); },
              "slots and the workspace overlap"));
  EXPECT_TRUE(refuses([](Arguments& a) { a.options.home.state2.data = a.options.home.state1.data; },
                      "the home's state1 and the home's state2 overlap"));
  EXPECT_TRUE(refuses([](Arguments& a) { a.options.home.weights.data = a.storage.weights.data; },
                      "the home's weights and "));
  EXPECT_TRUE(refuses(
      [](Arguments& a) { a.slots.data = static_cast<int64_t*>(a.options.home.weights.data); },
      "the home's weights and slots overlap"));
  EXPECT_TRUE(
      refuses([](Arguments& a) { a.slots.data = static_cast<int64_t*>(a.storage.weights.data); },
              "slots and weights overlap"));
  EXPECT_TRUE(
      refuses([](Arguments& a) { a.slots.data = reinterpret_cast<int64_t*>(a.storage.map.data); },
              "slots and map overlap"));
  Storage aliased = mapped.home;
  aliased.state1.data = in.storage.state1.data;
  EXPECT_TRUE(throws(ErrorKind::argument, {"flush", "the home's state1", "overlap"},
                     [&] { flush(context(), in.tables, in.storage, aliased); }));
  EXPECT_TRUE(refuses([](Arguments& a) { a.workspace.size = 64; }, "workspace"));
  EXPECT_TRUE(refuses([](Arguments& a) { a.options.held = -1; }, "held"));
  EXPECT_TRUE(refuses([](Arguments& a) { --a.storage.map.size; }, "the map"));
  EXPECT_TRUE(refuses([](Arguments& a) { a.storage.map.data += 8; }, "the map"));
  EXPECT_TRUE(refuses([](Arguments& a) { a.storage.state2 = {}; }, "state2"));
  EXPECT_TRUE(refuses([](Arguments& a) { a.options.home.weights = {}; }, "home's weights"));
  EXPECT_TRUE(refuses([](Arguments& a) { --a.options.home.state1.size; }, "home's state1"));
  EXPECT_TRUE(throws(ErrorKind::argument, {"home's weights"},
                     [&] { flush(context(), in.tables, in.storage, {}); }));
  EXPECT_TRUE(throws(ErrorKind::argument, {"table 3", "neither"},
                     [&] { read_map(context(), in.tables, in.storage.map, 3); }));
  EXPECT_TRUE(throws(ErrorKind::argument, {"the table", "4"},
                     [&] { map_counts(context(), in.tables, in.storage.map, 4); }));
  EXPECT_TRUE(same_results(mapped.maps(), before));

  mapped.map(0);
  in.storage.map = {};
  EXPECT_TRUE(throws(ErrorKind::argument, {"Norm::map"}, [&] { in.gradient_norm(in.plan()); }));
  EXPECT_TRUE(throws(ErrorKind::argument, {"the map"}, [&] { in.backward(); }));
}

TEST_P(MapArguments, PlainTablesHaveNoKeysToMap) {
  Instance in(context(), small_problem({1}, {0, 1}));
  Buffer<int64_t> slots(context(), 1);
  EXPECT_TRUE(throws(ErrorKind::argument, {"no table is keyed or cached"}, [&] {
    map_keys(context(), in.tables, in.storage, in.batches[0], slots, in.workspace);
  }));
}

TEST_P(MapArguments, APlanIsGoneOnceItsWorkspaceHasMappedKeys) {
  MappedInstance mapped(context(), evicting_problem(2, 1));
  mapped.map(0);
  const Plan plan = mapped.in.plan();
  mapped.map(0, false);
  const Records before = mapped.values();
  EXPECT_TRUE(throws(ErrorKind::argument, {"plan again"}, [&] { mapped.in.update(plan); }));
  EXPECT_TRUE(same_results(mapped.values(), before));
}

}  // namespace
}  // namespace rowgrad::test
