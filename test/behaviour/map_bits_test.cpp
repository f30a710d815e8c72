// Slots are invisible: keyed and cached tables train to the bits of plain ones.
#include <algorithm>
#include <set>

#include "kit/mapped.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

ROWGRAD_SUITE(MapBits, all_targets());

const Context reference{"reference"};
constexpr size_t batch_count = 6;

enum class Schedule : uint8_t { each_alone, accumulating, prefetching };

// Calls visit(table, id) for each lookup.
template <class Visit>
void for_each_id(const Problem& problem, HostBatch& batch, const Visit& visit) {
  const Integers owners = tables_by_position(problem, batch).value();
  for (size_t position = 0; position < owners.size(); ++position) {
    if (owners[position] >= 0) visit(owners[position], batch.ids[position]);
  }
}

bool has_fault(const Problem& problem) {
  try {
    Instance(reference, problem).plan();
    return false;
  } catch (const Error&) {
    return true;
  }
}

// A generated problem whose batches come round again, with their ids moved along each time.
std::optional<Problem> several_steps(uint64_t seed, Scope scope) {
  Problem problem = generate(seed, scope);
  if (has_fault(problem)) return {};
  const size_t given = problem.batches.size();
  while (problem.batches.size() < batch_count) {
    HostBatch batch = problem.batches[problem.batches.size() - given];
    for_each_id(problem, batch, [&](int64_t table, int64_t& id) {
      const Table& whole = problem.tables[table];
      if (id >= 0 && id < whole.rows && id != whole.padding_id) id = (id + 3) % whole.rows;
    });
    problem.batches.push_back(batch);
  }
  return problem;
}

Records trained_on(MappedInstance& instance, Schedule schedule) {
  Records records;
  const size_t together = schedule == Schedule::accumulating ? 2 : 1;
  const size_t ahead = schedule == Schedule::each_alone ? 0 : 1;
  for (size_t first = 0, mapped = 0; first < batch_count; first += together) {
    for (; mapped <= first + ahead && mapped < batch_count; ++mapped) {
      instance.map(mapped, true, static_cast<int64_t>(mapped - first));
    }
    for (Record& record : instance.train(first, together)) records.push_back(std::move(record));
  }
  return records;
}

// The most distinct rows of the table that are in use at once.
int64_t rows_in_use(Problem problem, int64_t table, Schedule schedule) {
  const Table& whole = problem.tables[table];
  const size_t held_batches = schedule == Schedule::each_alone ? 1 : 2;
  int64_t most = 1;
  for (size_t first = 0; first + held_batches <= batch_count;
       first += schedule == Schedule::accumulating ? 2 : 1) {
    std::set<int64_t> rows;
    for (size_t batch = first; batch < first + held_batches; ++batch) {
      for_each_id(problem, problem.batches[batch], [&](int64_t owner, int64_t id) {
        if (owner == table && id >= 0 && id < whole.rows && id != whole.padding_id) rows.insert(id);
      });
    }
    most = std::max(most, count_of(rows));
  }
  return most;
}

// Returns how many rows were written back to the home.
int64_t expect_caches_match(const Context& context, uint64_t seed, Scope scope) {
  std::optional<Problem> plain = several_steps(seed, scope);
  if (!plain) return 0;
  Random random(seed);
  const Schedule schedule =
      random.pick({Schedule::each_alone, Schedule::accumulating, Schedule::prefetching});
  Problem cached = *plain;
  for (int64_t index = 0; index < count_of(cached.tables); ++index) {
    Table& whole = plain->tables[index];
    if (whole.rows == 0 || (index > 0 && random.one_in(4))) continue;
    whole.frozen_rows = 0;
    const int64_t least = rows_in_use(*plain, index, schedule);
    Table& table = cached.tables[index];
    table = cached_table(whole, random.one_in(4) ? random.between(least, whole.rows) : least,
                         random.pick({Eviction::lru, Eviction::lfu}));
    // The cache keeps the table's placement, and has one row more than its slots. If that is more
    // than fits at a fixed offset, the table stays plain.
    if (table.rows > whole.rows && whole.weights.offset) table = whole;
    table.weights = whole.weights;
    table.state = whole.state;
    table.state3 = whole.state3;
  }
  MappedInstance actual(context, cached);
  MappedInstance expected(reference, *plain);
  EXPECT_TRUE(same_results(trained_on(actual, schedule), trained_on(expected, schedule)))
      << "seed " << seed << ": " << describe(cached);
  EXPECT_TRUE(same_results(actual.values(), expected.values())) << "seed " << seed;
  EXPECT_EQ(actual.in.skipped().by_plan, expected.in.skipped().by_plan) << "seed " << seed;
  return cached.tables[0].mapping ? actual.contents(0).counts.write_backs : 0;
}

TEST_P(MapBits, ACacheThatJustHoldsAStepTrainsAsAPlainTable) {
  int with_write_backs = 0;
  for (uint64_t seed = 0; seed < 4 * detail::count_of_names<OptimizerKind>; ++seed) {
    with_write_backs += expect_caches_match(context(), seed, Scope::small) > 0 ? 1 : 0;
  }
  EXPECT_GE(with_write_backs, 10);
}

// Rows of 16, 4 and 2 bytes' alignment, and ones that take a wave several turns.
TEST_P(MapBits, CachesOfEveryOptimizerAndDtypeRoundAsPlainTables) {
  for (size_t kind = 0; kind < detail::count_of_names<OptimizerKind>; ++kind) {
    Problem plain = random_problem({{9, 264}, {9, 67}, {9, 16, DType::bf16}, {9, 67, DType::fp16}},
                                   1, 2, static_cast<OptimizerKind>(kind));
    plain.optimizer.rounding = Rounding::stochastic;
    for (Random random(kind); plain.batches.size() < batch_count;) {
      plain.batches.push_back(plain.batches[0]);
      for (int64_t& id : plain.batches.back().ids) id = random.below(5);
    }
    Problem cached = plain;
    for (Table& table : cached.tables) table = cached_table(table, 2);
    MappedInstance actual(context(), cached);
    MappedInstance expected(reference, plain);
    EXPECT_TRUE(same_results(trained_on(actual, Schedule::each_alone),
                             trained_on(expected, Schedule::each_alone)));
    EXPECT_TRUE(same_results(actual.values(), expected.values())) << describe(plain);
  }
}

// Gives the keys from 0 up to `rows[table]` their rows, in a batch with a bag for each.
void map_all_keys(MappedInstance& instance, const Problem& problem, const Integers& rows) {
  const int64_t bags = std::max<int64_t>(*std::max_element(rows.begin(), rows.end()), 1);
  HostBatch batch{{}, {0}};
  for (const Feature& feature : problem.features) {
    for (int64_t key = bags - 1; key >= 0; --key) {
      if (key < rows[feature.table]) batch.ids.push_back(key);
      batch.offsets.push_back(count_of(batch.ids));
    }
    batch.sizes.push_back(bags);
  }
  const detail::Shape shape = output_shape(problem, batch);
  batch.gradient.resize(shape.rows * shape.width);
  instance.load_batches({batch});
  instance.map(0);
}

TEST_P(MapBits, AKeyedTableThatNeverEvictsTrainsAsAPlainOneFromTheSameRows) {
  int compared = 0;
  for (uint64_t seed = 100; seed < 100 + 3 * detail::count_of_names<OptimizerKind>; ++seed) {
    std::optional<Problem> plain = several_steps(seed, Scope::small);
    if (!plain || plain->bad_ids == BadIds::skip) continue;
    Random random(seed);
    plain->state = {};
    Problem keyed = *plain;
    Integers rows(keyed.tables.size());
    for (Table& table : plain->tables)
      table.weights = table.state3 = table.state[0] = table.state[1] = {};
    keyed.tables = plain->tables;
    for (const Feature& feature : keyed.features) {
      Table& whole = plain->tables[feature.table];
      if (whole.rows == 0 || whole.frozen) continue;
      whole.padding_id.reset();
      whole.frozen_rows = 0;
      Table& table = keyed.tables[feature.table] = whole;
      rows[feature.table] = whole.rows;
      table.rows += random.pick({1, 2, 300});
      table.mapping = {random.pick({Eviction::none, Eviction::lru, Eviction::lfu}), 1, 0, seed, 1};
      keyed.weights[feature.table] = {};
    }
    MappedInstance drawn(reference, keyed);
    map_all_keys(drawn, keyed, rows);
    plain->weights = drawn.rows(0);

    const Schedule schedule = random.pick({Schedule::each_alone, Schedule::accumulating});
    MappedInstance actual(context(), keyed);
    MappedInstance expected(reference, *plain);
    EXPECT_TRUE(same_results(trained_on(actual, schedule), trained_on(expected, schedule)))
        << "seed " << seed << ": " << describe(keyed);
    map_all_keys(actual, keyed, rows);
    EXPECT_TRUE(same_results(actual.values(), expected.values())) << "seed " << seed;
    ++compared;
  }
  EXPECT_GE(compared, 15);
}

TEST_P(MapBits, TablesThatEvictGiveTheReferencesBits) {
  const Problem problem = evicting_problem(150, 8);
  EXPECT_TRUE(
      same_results(run_prefetching(context(), problem), run_prefetching(reference, problem)));
}

// In float32 the two small squares are lost one by one after the large, but count if they come
// first. The keys arrive in the other order, and so have their slots in that.
TEST_P(MapBits, TheNormSumsInTheOrderOfTheSignedKeys) {
  Problem problem{{keyed_table(3, 1)}, {{0}}};
  problem.batches = {{{INT64_MAX, 0, INT64_MIN}, {0, 1, 2, 3}, {4096, 1, 1}}};
  MappedInstance keyed(context(), problem);
  keyed.map(0);
  problem.tables = {{3, 1}};
  const auto plain_norm = [&](const Integers& ids) {
    problem.batches[0].ids = ids;
    Instance plain(reference, problem);
    return plain.gradient_norm(plain.plan()).squared;
  };
  ASSERT_NE(plain_norm({2, 1, 0}), plain_norm({0, 1, 2}));
  EXPECT_EQ(keyed.in.gradient_norm(keyed.in.plan()).squared, plain_norm({2, 1, 0}));
}

}  // namespace
}  // namespace rowgrad::test
