#include "kit/generate.hpp"

#include <algorithm>
#include <limits>
#include <utility>

namespace rowgrad::kit {
namespace {

using detail::count_of;

// A bag or a row with this many lookups needs more than a run of runs, which is 4,096.
constexpr int64_t crowd = 4200;

// `rowgrad selftest --seed N` names a case by its seed, so a change to the order or the number of
// the draws below changes every case and the digest.
class Generator {
 public:
  Generator(uint64_t seed, Scope scope)
      : random_(seed), wild_(scope != Scope::well_conditioned), small_(scope == Scope::small) {
    kind_ = static_cast<OptimizerKind>(seed % detail::count_of_names<OptimizerKind>);
    usual_shapes_ = wild_ && seed / detail::count_of_names<OptimizerKind> % 3 == 0;
    crowded_ = random_.one_in(6) && !small_;
    odd_numbers_ = wild_ && random_.one_in(3);
    non_finite_ = odd_numbers_ && random_.one_in(2);
  }

  Problem run() && {
    problem_.optimizer = optimizer();
    problem_.bad_ids = random_.one_in(4) ? BadIds::skip : BadIds::fail;
    problem_.output = format();
    problem_.gradient = format();
    add_tables();
    place_tables();
    add_features();
    fill_tables();
    const int count = random_.pick({1, 1, 1, 2, 3});
    for (int index = 0; index < count; ++index) problem_.batches.push_back(batch());
    if (wild_ && random_.one_in(12)) add_faults();
    set_step();
    return std::move(problem_);
  }

 private:
  DType dtype() {
    return wild_ ? random_.pick({DType::fp32, DType::fp32, DType::fp16, DType::bf16}) : DType::fp32;
  }

  Format format() { return {dtype(), random_.pick({0, 0, 1, 8}), random_.pick({0, 0, 1, 3})}; }

  float rate() { return random_.pick({0.01f, 0.125f, 0.3f}); }

  Optimizer optimizer() {
    Optimizer result{kind_};
    for (const detail::Setting& setting : detail::optimizer_settings) {
      float& value = result.*setting.field;
      value = random_.pick({0.0f, value, 0.01f, 0.5f, 0.9f});
    }
    result.learning_rate = rate();
    result.eps = wild_ ? random_.pick({0.0f, 1e-8f, 1e-8f, 1e-3f}) : 0.05f;
    result.max_norm = random_.pick({0.0f, 0.0f, 0.5f, 3.0f});
    result.decay = random_.pick({Decay::none, Decay::l2, Decay::decoupled});
    result.rounding = random_.pick({Rounding::nearest, Rounding::stochastic});
    result.seed = random_.bits();
    return result;
  }

  Floats values(int64_t count) {
    using Limits = std::numeric_limits<float>;
    Floats result = random_.reals(count);
    if (!odd_numbers_) return result;
    // Subnormal in fp16, when squared, and in fp32; and near the greatest fp16.
    const float scale = random_.pick({1.0f, 1.0f, 0x1p-16f, 0x1p-68f, 0x1p-128f, 0x1p15f});
    for (float& value : result) {
      value *= scale;
      if (random_.one_in(8)) value = random_.pick({0.0f, -0.0f, scale, -Limits::denorm_min()});
      if (non_finite_ && random_.one_in(200)) {
        value = random_.pick(
            {Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN(), Limits::max(), 65504.f});
      }
    }
    return result;
  }

  int64_t width() {
    if (usual_shapes_ && small_) return 4 * random_.between(1, random_.pick({4, 20}));
    if (small_) return random_.between(1, random_.pick({4, 20, 70}));
    if (usual_shapes_) return 4 * random_.between(1, crowded_ ? 8 : random_.pick({32, 64, 256}));
    if (crowded_) return random_.pick({1, 3, 4, 8, 17, 32});
    if (random_.one_in(16)) return random_.pick({512, 1024, 1025, 1536, 2051, 4100});
    if (random_.one_in(3)) return random_.between(1, 300);
    return random_.pick({1, 2, 3, 4, 7, 8, 16, 32, 33, 64, 128, 256});
  }

  void add_tables() {
    const int64_t count =
        crowded_ || small_ ? random_.between(1, 3) : random_.pick({1, 1, 2, 3, 5, 9, 40});
    const bool one_width = random_.one_in(3);
    const bool one_dtype = !random_.one_in(3);
    const bool own_settings = random_.one_in(3);
    for (int64_t index = 0; index < count; ++index) {
      Table table;
      table.width = one_width && index > 0 ? problem_.tables[0].width : width();
      table.dtype = one_dtype && index > 0 ? problem_.tables[0].dtype : dtype();
      const int64_t most_rows = 2 + table_budget_ / count / table.width;
      table.rows = std::min<int64_t>(random_.pick({1, 2, 7, 50, 300, 5000, 80000}), most_rows);
      if (random_.one_in(4)) table.padding_id = random_.one_in(2) ? 0 : random_.below(table.rows);
      if (random_.one_in(40)) table = {0, table.width, table.dtype};
      table.frozen = random_.one_in(10);
      if (random_.one_in(6)) table.frozen_rows = random_.between(0, table.rows);
      if (own_settings && random_.one_in(2)) table.optimizer = optimizer();
      if (random_.one_in(4)) {
        table.origin = {static_cast<uint32_t>(random_.bits()), random_.below(limits::rows / 2),
                        random_.below(1000)};
      }
      problem_.tables.push_back(table);
    }
  }

  // Leaves gaps before and between the rows, and moves `end` past them.
  Placement with_gaps(int64_t rows, int64_t row_width, int64_t element_bytes, int64_t& end) {
    const int64_t offset = (end + element_bytes - 1) / element_bytes + random_.pick({0, 1, 3, 16});
    const int64_t stride = row_width + random_.pick({0, 0, 1, 4});
    end = (offset + rows * stride) * element_bytes;
    return {offset, stride};
  }

  void place_tables() {
    if (random_.one_in(2)) return;
    std::array<int64_t, detail::max_states + 1> ends{};
    for (Table& table : problem_.tables) {
      table.weights = with_gaps(table.rows, table.width, size_of(table.dtype), ends.back());
      for (int state_index = 0; state_index < detail::max_states; ++state_index) {
        const int64_t columns = state_width(problem_.optimizer, table, state_index);
        if (columns == 0) continue;
        detail::state_placement(table, state_index) =
            with_gaps(table.rows, columns, 4, ends[state_index]);
      }
    }
    if (random_.one_in(3)) place_side_by_side();
  }

  // Lays the tables out as the column shards of one matrix.
  void place_side_by_side() {
    int64_t stride = 0;
    int64_t rows = 0;
    for (const Table& table : problem_.tables) {
      stride += table.width;
      rows = std::max(rows, table.rows);
    }
    if (rows * stride > 4 * table_budget_) return;
    int64_t column = 0;
    for (Table& table : problem_.tables) {
      table.dtype = problem_.tables[0].dtype;
      table.weights = {column, stride};
      column += table.width;
    }
  }

  void add_features() {
    const int64_t tables = count_of(problem_.tables);
    const bool shared = random_.one_in(2);
    const bool unpooled = random_.one_in(6);
    const bool with_max = random_.one_in(3) && !usual_shapes_;
    const bool with_sequences = random_.one_in(4);
    const int64_t count = shared ? random_.between(1, tables + 3) : tables;
    for (int64_t index = 0; index < count; ++index) {
      Pooling pooling = random_.pick({Pooling::sum, Pooling::mean});
      if (with_max && random_.one_in(2)) pooling = Pooling::max;
      if (with_sequences && random_.one_in(2)) {
        pooling = random_.pick({Pooling::none, Pooling::sequence});
      }
      problem_.features.push_back(
          {shared ? random_.below(tables) : index, unpooled ? Pooling::none : pooling});
    }
  }

  // The third state counts a row's steps in a float, so the odd values lie around 2^24.
  float steps_of_a_row() {
    using Limits = std::numeric_limits<float>;
    if (odd_numbers_ && random_.one_in(8)) {
      return random_.pick({0x1p24f - 1, 0x1p24f, 0x1p40f, 2.5f, -3.0f, Limits::quiet_NaN()});
    }
    return static_cast<float>(random_.below(random_.pick({3, 50, 100000})));
  }

  void fill_tables() {
    const bool resumed = random_.one_in(2);
    for (const Table& table : problem_.tables) {
      Floats& weights = problem_.weights.emplace_back(values(table.rows * table.width));
      // LAMB and LARS treat a row of zeros apart.
      if (table.rows > 0 && random_.one_in(4)) std::fill_n(weights.begin(), table.width, 0.0f);
      for (int state_index = 0; resumed && state_index < detail::max_states; ++state_index) {
        Floats state =
            random_.reals(table.rows * state_width(problem_.optimizer, table, state_index));
        for (float& value : state) value = state_index == 2 ? steps_of_a_row() : value * value;
        problem_.state[state_index].push_back(std::move(state));
      }
    }
  }

  int64_t bad_id(const Table& table, bool is_int64) {
    // The low half of 2^32 is a valid id.
    return is_int64 ? random_.pick<int64_t>({-1, table.rows, int64_t{1} << 32, INT64_MIN})
                    : random_.pick<int64_t>({-1, table.rows, INT32_MAX, INT32_MIN});
  }

  void add_bags(HostBatch& batch, const Table& table, int64_t bags, int64_t budget, bool crowds) {
    const int64_t longest = std::min<int64_t>(random_.pick({1, 3, 10, 70, 200}),
                                              1 + 2 * budget / std::max<int64_t>(bags, 1));
    const bool one_each = random_.one_in(5);
    const int64_t crowded_bags = crowds && bags > 0 ? random_.pick<int64_t>({1, bags}) : 0;
    const int64_t hot_tenths = crowds ? random_.pick({0, 9, 10}) : random_.pick({0, 0, 5, 10});
    const int64_t hot_row = random_.below(std::max<int64_t>(table.rows, 1));
    const bool with_bad_ids = problem_.bad_ids == BadIds::skip;
    for (int64_t bag = 0; bag < bags; ++bag) {
      int64_t length = one_each ? 1 : random_.between(0, longest);
      if (bag < crowded_bags) length += random_.between(crowd, 2 * crowd) / crowded_bags + 1;
      if (table.rows == 0 && !with_bad_ids) length = 0;
      for (; length > 0; --length) {
        if (table.rows == 0 || (with_bad_ids && random_.one_in(20))) {
          batch.ids.push_back(bad_id(table, batch.ids_are_int64));
        } else {
          batch.ids.push_back(random_.below(10) < hot_tenths ? hot_row : random_.below(table.rows));
        }
      }
      batch.offsets.push_back(count_of(batch.ids));
    }
  }

  // Draws bags of several ids, and then gives each id a bag of its own. Empty bags stay.
  void add_sequence(HostBatch& batch, const Table& table, int64_t samples, int64_t budget,
                    bool crowds) {
    Integers offsets = std::exchange(batch.offsets, {});
    add_bags(batch, table, samples, budget, crowds);
    for (const int64_t end : batch.offsets) {
      do {
        offsets.push_back(std::min(offsets.back() + 1, end));
      } while (offsets.back() < end);
    }
    batch.offsets = std::move(offsets);
  }

  // Puts the features' outputs in reverse order, with gaps between them.
  Integers output_starts(const Integers& sizes) {
    Integers starts(sizes.size());
    int64_t end = 0;
    for (size_t feature = sizes.size(); feature-- > 0;) {
      starts[feature] = end + (sizes[feature] > 0 ? random_.below(3) : 0);
      end = starts[feature] + sizes[feature] * table_of(feature).width;
    }
    return starts;
  }

  const Table& table_of(size_t feature) const {
    return problem_.tables[problem_.features[feature].table];
  }

  HostBatch batch() {
    const int64_t features = count_of(problem_.features);
    int64_t widest = 1;
    for (const Table& table : problem_.tables) widest = std::max(widest, table.width);
    const int64_t budget = 2 + lookup_budget_ / features / widest;
    const int64_t samples =
        random_.one_in(30) ? 0 : std::min<int64_t>(random_.pick({1, 2, 5, 33, 100, 700}), budget);
    const bool own_sizes = random_.one_in(4);
    const bool with_sequences = has_sequences(problem_);

    HostBatch result;
    result.ids_are_int64 = random_.one_in(2);
    result.offsets_are_int64 = random_.one_in(2);
    // Ids outside the offsets are bad ones, since nothing may read them.
    result.ids.assign(random_.pick({0, 0, 0, 5}), -7);
    result.offsets = {count_of(result.ids)};
    for (int64_t feature = 0; feature < features; ++feature) {
      const int64_t bags = own_sizes ? random_.between(0, samples) : samples;
      const int64_t before = count_of(result.offsets);
      const bool crowds = crowded_ && feature < 2;
      if (is_sequence(problem_, problem_.features[feature])) {
        add_sequence(result, table_of(feature), bags, budget, crowds);
      } else {
        add_bags(result, table_of(feature), bags, budget, crowds);
      }
      if (own_sizes || with_sequences) result.sizes.push_back(count_of(result.offsets) - before);
    }
    result.ids.resize(result.ids.size() + random_.pick({0, 0, 1, 70}), -7);
    if (own_sizes && !is_unpooled(problem_) && (with_sequences || random_.one_in(2))) {
      result.output_starts = output_starts(result.sizes);
    }
    if (takes_sample_weights(problem_) && random_.one_in(2)) {
      result.sample_weights = values(count_of(result.ids));
    }
    const detail::Shape shape = output_shape(problem_, result);
    result.gradient = values(shape.rows * shape.width);
    return result;
  }

  // There are several, so that back ends must agree on which comes first.
  void add_faults() {
    for (int fault = 0; fault < 3; ++fault) {
      HostBatch& batch = problem_.batches[random_.below(count_of(problem_.batches))];
      if (batch.ids.empty() || random_.one_in(5)) {
        batch.offsets[random_.below(count_of(batch.offsets))] =
            random_.pick<int64_t>({-1, count_of(batch.ids) + 1, INT32_MAX});
      } else {
        batch.ids[random_.below(count_of(batch.ids))] = random_.pick({-1, INT32_MAX});
      }
    }
  }

  void set_step() {
    HostStep& step = problem_.step;
    step.count = random_.pick<int64_t>({0, 0, 1, 6, 1000, int64_t{1} << 33});
    step.by_address = !wild_ || !random_.one_in(3);
    step.factor = random_.pick({1.0f, 1.0f, 0.3f, 4.0f});
    step.clamp = random_.pick({0.0f, 0.0f, 0.25f});
    step.skip = wild_ && random_.one_in(30) ? 1 : 0;
    if (random_.one_in(4)) {
      step.learning_rate = rate();
    } else if (random_.one_in(4)) {
      step.table_rates.resize(problem_.tables.size());
      for (float& value : step.table_rates) value = rate();
    }
  }

  Random random_;
  bool wild_;  // with 16-bit values, extreme numbers and faults
  bool small_;
  // Roughly the elements that a problem holds in its tables, and that a batch looks up.
  int64_t table_budget_ = small_ ? 500 : 80000;
  int64_t lookup_budget_ = small_ ? 200 : 60000;
  OptimizerKind kind_;
  bool usual_shapes_ = false;  // those that the tuned HIP kernel serves
  bool crowded_;               // with rows and bags of thousands of ids
  bool odd_numbers_;           // subnormals, signed zeros and ties
  bool non_finite_;
  Problem problem_;
};

}  // namespace

Problem generate(uint64_t seed, Scope scope) { return Generator(seed, scope).run(); }

}  // namespace rowgrad::kit
