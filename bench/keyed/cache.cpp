// Caches of a tenth of each table, beside two models of LRU that see the same ids.
#include <algorithm>
#include <cstdio>
#include <utility>

#include "exact_lru.hpp"
#include "kit/workload.hpp"
#include "mapped.hpp"
#include "parts.hpp"

namespace rowgrad::bench {
namespace {

constexpr int64_t rows_per_slot = 10;
constexpr size_t warm_batches = 64;
constexpr size_t counted_batches = 32;

// Some batches only read, so that some evicted rows have not changed.
bool trains(size_t batch) { return batch % 4 != 3; }

struct Outcome {
  int64_t lookups = 0;
  Traffic traffic;
  double seconds = 0;

  int64_t moved() const { return traffic.fetched + traffic.sent_home; }
};

class Trace {
 public:
  explicit Trace(const kit::Workload& workload) : workload_(workload) {
    for (size_t seed = 0; seed < warm_batches + counted_batches; ++seed) {
      batches_.push_back(kit::draw_batch(workload, seed));
      size_.ids = std::max(size_.ids, detail::count_of(batches_.back().ids));
    }
    size_.bags = detail::count_of(batches_[0].offsets) - 1;
    for (size_t table = 0; table < workload.tables.size(); ++table) {
      const int64_t tenth = workload.tables[table].rows / rows_per_slot;
      capacities_.push_back(most_distinct(table) <= tenth ? tenth : 0);
    }
  }

  // Returns whether any table is cached.
  bool describe() const {
    int64_t tables = 0, rows = 0, all_rows = 0;
    for (size_t table = 0; table < capacities_.size(); ++table) {
      all_rows += workload_.tables[table].rows;
      tables += capacities_[table] > 0 ? 1 : 0;
      rows += capacities_[table] > 0 ? workload_.tables[table].rows : 0;
    }
    std::printf(
        "%s: a tenth holds a batch in %s tables, with %.1f%% of the rows; others are plain\n",
        workload_.name.c_str(), detail::join(tables).c_str(), 100 * ratio(rows, all_rows));
    return tables > 0;
  }

  template <class Model>
  Outcome model() const {
    Outcome outcome;
    for (size_t table = 0; table < capacities_.size(); ++table) {
      if (capacities_[table] == 0) continue;
      Model cache(workload_.tables[table].rows, capacities_[table]);
      for (size_t batch = 0; batch < batches_.size(); ++batch) {
        if (batch == warm_batches) cache.traffic = {};
        if (batch >= warm_batches) outcome.lookups += ids_of(batch, table).size;
        cache.look_up(ids_of(batch, table), trains(batch));
      }
      outcome.traffic.fetched += cache.traffic.fetched;
      outcome.traffic.sent_home += cache.traffic.sent_home;
    }
    return outcome;
  }

  Outcome run(const KeyedSettings& settings, Eviction eviction) const {
    std::vector<Table> list;
    for (const int64_t capacity : capacities_) {
      const kit::TableShape& shape = workload_.tables[list.size()];
      const Table whole{shape.rows, shape.width};
      list.push_back(capacity > 0 ? cached_table(whole, capacity, eviction) : whole);
    }
    Mapped cached(settings.context, std::move(list), size_);
    const auto map_batches = [&](size_t begin, size_t end) {
      for (size_t batch = begin; batch < end; ++batch) {
        cached.map_keys({batches_[batch].ids, batches_[batch].offsets}, trains(batch));
      }
    };
    map_batches(0, warm_batches);
    const MapCounts before = cached.counts();
    const double seconds = settings.seconds_of([&] { map_batches(warm_batches, batches_.size()); });
    const MapCounts after = cached.counts();
    return {after.hits + after.misses - before.hits - before.misses,
            {after.insertions - before.insertions, after.write_backs - before.write_backs},
            seconds};
  }

 private:
  Span<const int64_t> ids_of(size_t batch, size_t table) const {
    const int64_t* const offsets = &batches_[batch].offsets[table * workload_.batch_size];
    return {batches_[batch].ids.data() + offsets[0], offsets[workload_.batch_size] - offsets[0]};
  }

  int64_t most_distinct(size_t table) const {
    std::vector<size_t> last_seen(workload_.tables[table].rows, batches_.size());
    int64_t most = 1;
    for (size_t batch = 0; batch < batches_.size(); ++batch) {
      int64_t count = 0;
      for (const int64_t id : ids_of(batch, table)) {
        count += std::exchange(last_seen[id], batch) != batch ? 1 : 0;
      }
      most = std::max(most, count);
    }
    return most;
  }

  const kit::Workload& workload_;
  std::vector<kit::HostBatch> batches_;
  Capacity size_;
  std::vector<int64_t> capacities_;  // 0 for a table that stays plain
};

}  // namespace

void measure_cache(const KeyedSettings& settings) {
  for (const kit::Workload& workload : settings.workloads) {
    const Trace trace(workload);
    if (!trace.describe()) continue;
    std::printf("%-22s %9s %12s %12s %12s %10s\n", "", "hit rate", "fetched", "sent home",
                "over model's", "map ms");
    const Outcome least = trace.model<BatchLru>();
    const auto print = [&](const char* name, const Outcome& outcome) {
      detail::require(outcome.lookups == least.lookups, name, " counted other lookups");
      std::printf("%-22s %8.2f%% %12s %12s %12.3f", name,
                  100 - 100 * ratio(outcome.traffic.fetched, outcome.lookups),
                  detail::join(outcome.traffic.fetched).c_str(),
                  detail::join(outcome.traffic.sent_home).c_str(),
                  ratio(outcome.moved(), least.moved()));
      if (outcome.seconds > 0) std::printf(" %10.2f", 1e3 * outcome.seconds / counted_batches);
      std::puts("");
    };
    print("model: LRU by batch", least);
    print("model: LRU by lookup", trace.model<ExactLru>());
    print("rowgrad: lru", trace.run(settings, Eviction::lru));
    print("rowgrad: lfu", trace.run(settings, Eviction::lfu));
  }
}

}  // namespace rowgrad::bench
