#include "support/map_script.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "kit/generate.hpp"

namespace rowgrad::test {
namespace {

using namespace kit;  // NOLINT(google-build-using-namespace)
using detail::count_of;

// The first few are the extremes, and the rest are multiples of `stride`, of either sign.
int64_t key_number(int64_t number, uint64_t stride) {
  constexpr int64_t extremes[] = {0, -1, INT64_MIN, INT64_MAX, 1, INT64_MIN + 1, INT32_MIN};
  if (number < int64_t{std::size(extremes)}) return extremes[number];
  return static_cast<int64_t>(static_cast<uint64_t>(number % 2 == 0 ? number : -number) * stride);
}

// Low numbers are likelier.
int64_t draw_id(Random& random, const Table& table, int64_t spread, uint64_t stride) {
  const int64_t whole = is_cached(table) ? table.mapping->home->rows : table.rows;
  const int64_t most = is_keyed(table) ? spread * table.rows : whole;
  const int64_t number = random.below(random.one_in(2) ? most : 1 + random.below(most));
  return is_keyed(table) ? key_number(number, stride) : number;
}

class Chooser {
 public:
  explicit Chooser(const std::function<int64_t(int64_t)>& below) : below_(below) {}

  MapScript run() && {
    script_.bad_ids = one_in(3) ? BadIds::skip : BadIds::fail;
    stride_ =
        pick<uint64_t>({1, 1 << 16, uint64_t{1} << 32, uint64_t{1} << 50, 0x9e3779b97f4a7c15});
    spread_ = pick({3, 1, 2, 8});
    const int64_t tables = pick({1, 2, 3, 4});
    for (int64_t index = 0; index < tables; ++index) {
      script_.tables.push_back(index > 0 && one_in(4) ? plain() : mapped());
      script_.features.push_back({index});
    }
    for (int64_t more = pick({0, 0, 1, 3}); more > 0; --more) {
      script_.features.insert(script_.features.begin() + below_(tables), {below_(tables)});
    }
    if (one_in(8)) script_.features.pop_back();
    if (script_.features.empty()) script_.features.push_back({0});
    for (int64_t calls = pick({2, 12, 24}); calls > 0; --calls) script_.calls.push_back(call());
    return std::move(script_);
  }

 private:
  // A fuzzer's input that has ended gives zeros, for which this is false.
  bool one_in(int64_t times) const { return below_(times) == times - 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) const {
    return choices.begin()[below_(count_of(choices))];
  }

  Table plain() const {
    Table table{pick({9, 2, 100}), pick({1, 3, 8}), pick({DType::fp32, DType::fp16, DType::bf16})};
    if (one_in(3)) table.padding_id = below_(table.rows);
    table.frozen = one_in(12);
    return table;
  }

  Table mapped() const {
    const int64_t capacity = pick({4, 1, 2, 3, 7, 8, 20, 64, 270});
    Table table = plain();
    if (one_in(3)) {
      table.rows = std::max(table.rows, pick({2, 5, 1}) * capacity);
      return cached_table(table, capacity, pick({Eviction::lru, Eviction::lfu}));
    }
    Table keyed = keyed_table(
        capacity, table.width,
        pick({Eviction::lru, Eviction::lfu, Eviction::lru, Eviction::lfu, Eviction::none}),
        pick({1, 1, 2, 3, 6}));
    keyed.mapping->candidates = pick<int64_t>({0, 0, 1, capacity / 2, 4 * capacity});
    keyed.dtype = table.dtype;
    keyed.frozen = table.frozen;
    return keyed;
  }

  MapCall call() const {
    MapCall result{{}, !one_in(6), pick<int64_t>({0, 0, 0, 0, 1, 1, 2, 1000}), one_in(10)};
    HostBatch& batch = result.batch;
    Random random(below_(256) * 256 + count_of(script_.calls));
    const int64_t eighths = pick({2, 1, 1, 2, 4, 4, 8, 20});  // of a table's capacity
    const int64_t samples = random.one_in(20) ? 0 : random.between(1, 3);
    batch.ids_are_int64 = !random.one_in(4);
    batch.offsets_are_int64 = random.one_in(2);
    batch.ids.assign(random.pick({0, 0, 3}), -7);  // outside the offsets, as are the last
    batch.offsets = {count_of(batch.ids)};
    for (const Feature& feature : script_.features) {
      const Table& table = script_.tables[feature.table];
      for (int64_t sample = 0; sample < samples; ++sample) {
        int64_t length = random.between(0, (table.rows * eighths / samples + 7) / 8);
        for (; length > 0; --length) {
          const int64_t id = draw_id(random, table, spread_, stride_);
          batch.ids.push_back(batch.ids_are_int64 ? id : static_cast<int32_t>(id));
        }
        batch.offsets.push_back(count_of(batch.ids));
      }
    }
    batch.ids.resize(batch.ids.size() + random.pick({0, 0, 1, 70}), -7);
    if (one_in(8) && !batch.ids.empty()) {
      batch.ids[random.below(count_of(batch.ids))] =
          random.pick<int64_t>({-1, script_.tables[0].rows - 1, 5000, INT32_MIN});
    }
    if (one_in(16)) {
      batch.offsets[random.below(count_of(batch.offsets))] =
          random.pick<int64_t>({-1, 0, count_of(batch.ids), count_of(batch.ids) + 1, INT32_MAX});
    }
    return result;
  }

  const std::function<int64_t(int64_t)>& below_;
  MapScript script_;
  uint64_t stride_ = 1;
  int64_t spread_ = 1;  // a keyed table's vocabulary, over its rows
};

}  // namespace

MapScript choose_script(const std::function<int64_t(int64_t)>& below) {
  return Chooser(below).run();
}

MapScript churn_script(const Table& table, int64_t calls) {
  Random random(calls);
  MapScript script{{table}, {{0}}, BadIds::fail, {}};
  constexpr int64_t filling = 10;
  for (int64_t call = 0; call < filling + calls; ++call) {
    const int64_t most = random.pick<int64_t>({2, 8, 16, 16, 30, 30, 60, table.rows / 8});
    Integers ids(call < filling ? table.rows / 3 : random.between(1, most));
    for (int64_t& id : ids) id = draw_id(random, table, 3, 0x9e3779b97f4a7c15);
    script.calls.push_back({{ids, {0, count_of(ids)}}, true, call < filling ? 0 : random.below(3)});
    script.calls.back().renews = call > filling && call % 7 == 0;
    // An overflow, after which the shortlists start again.
    if (call == filling + calls / 2) script.calls.back().held = 1000;
  }
  return script;
}

std::string play(const Context& context, const MapScript& script,
                 const std::function<void(const MapTrial&)>& after_call) {
  MapTrial trial(context, script.tables, script.features, script.bad_ids);
  for (size_t index = 0; index < script.calls.size(); ++index) {
    const std::string difference = trial.call(script.calls[index]);
    if (!difference.empty()) return detail::join("call ", index, ": ", difference);
    if (after_call) after_call(trial);
  }
  return trial.instance().in.stray_bytes() == 0 ? "" : "it wrote outside its arrays";
}

}  // namespace rowgrad::test
