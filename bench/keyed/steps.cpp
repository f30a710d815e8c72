// A warm keyed step beside a plain one, and the map's memory.
#include <algorithm>
#include <cstdio>
#include <utility>

#include "kit/runner.hpp"
#include "kit/samples.hpp"
#include "mapped.hpp"
#include "parts.hpp"

namespace rowgrad::bench {
namespace {

// Gives every id of every table a slot, so that the index is at its fullest and the rows lie as far
// apart as a plain table's. Otherwise the few keys of the batches would lie side by side.
void fill(Mapped& keyed, const kit::Workload& workload) {
  const int64_t tables = detail::count_of(workload.tables);
  for (int64_t table = 0; table < tables; ++table) {
    const int64_t rows = workload.tables[table].rows;
    for (int64_t id = 0; id < rows;) {
      std::vector<int64_t> keys(std::min(rows - id, keyed.slots.size())), offsets(tables + 1);
      for (int64_t& key : keys) key = kit::hashed(id++);
      std::fill(offsets.begin() + table + 1, offsets.end(), detail::count_of(keys));
      keyed.map_keys({keys, offsets});
    }
  }
}

class Contest {
 public:
  Contest(const KeyedSettings& settings, const kit::Workload& workload)
      : settings_(settings), workload_(workload), plain_(settings.context, workload) {
    for (const Batch& batch : plain_.instance.batches) {
      std::vector<int64_t> keys = plain_.instance.ids(keys_.size());
      for (int64_t& key : keys) key = kit::hashed(key);
      keys_.emplace_back(settings.context, keys);
      capacity_ = {std::max(capacity_.ids, batch.ids.size), batch.offsets.size - 1};
    }
  }

  void run(Eviction eviction, bool is_full) {
    std::vector<Table> list;
    for (const kit::TableShape& shape : workload_.tables) {
      list.push_back(keyed_table(shape.rows, shape.width, eviction));
    }
    Mapped keyed(settings_.context, std::move(list), capacity_);
    if (is_full) fill(keyed, workload_);
    for (size_t batch = 0; batch < keys_.size(); ++batch) map_keys(keyed, batch);
    const int64_t misses = keyed.counts().misses;

    kit::Samples plain_ms, keyed_ms, map_ms;
    for (int round = 0; round < settings_.rounds; ++round) {
      plain_ms.push_back(milliseconds([&](size_t batch) {
        plain_.forward(batch);
        plain_.backward(batch);
      }));
      kit::Samples mapping;
      keyed_ms.push_back(milliseconds([&](size_t batch) {
        Batch mapped;
        mapping.push_back(1e3 * settings_.seconds_of([&] { mapped = map_keys(keyed, batch); }));
        keyed.train(mapped, plain_.output.as_rows(), Input(plain_.gradient.as_rows()));
      }));
      map_ms.push_back(kit::median(mapping));
    }
    detail::require(keyed.counts().misses == misses, workload_.name, ": a warm step missed a key");
    std::printf(
        "%-10s %-7s %-9s %12s %12s %12s %14s\n", workload_.name.c_str(), is_full ? "full" : "young",
        detail::name_of(eviction), kit::describe(plain_ms).c_str(), kit::describe(keyed_ms).c_str(),
        kit::describe(map_ms).c_str(), kit::describe(kit::ratios(keyed_ms, plain_ms)).c_str());
  }

 private:
  Batch map_keys(Mapped& keyed, size_t batch) const {
    return keyed.map_keys({keys_[batch], plain_.instance.batches[batch].offsets});
  }

  // The median step of a second pass over the batches. The first drives out the other's memory.
  template <class Step>
  double milliseconds(const Step& step) const {
    kit::Samples samples;
    for (size_t batch = 0; batch < keys_.size(); ++batch) step(batch);
    for (size_t batch = 0; batch < keys_.size(); ++batch) {
      samples.push_back(1e3 * settings_.seconds_of([&] { step(batch); }));
    }
    return kit::median(samples);
  }

  const KeyedSettings& settings_;
  const kit::Workload& workload_;
  kit::Runner plain_;
  std::vector<Buffer<int64_t>> keys_;
  Capacity capacity_;
};

}  // namespace

void time_steps(const KeyedSettings& settings) {
  std::printf("%-10s %-7s %-9s %12s %12s %12s %14s\n", "workload", "table", "eviction", "plain ms",
              "keyed ms", "its map ms", "keyed / plain");
  for (const kit::Workload& workload : settings.workloads) {
    detail::require(workload.pooling == Pooling::sum, workload.name, " is not pooled by sum");
    Contest contest(settings, workload);
    for (const bool is_full : {false, true}) {
      for (const Eviction eviction : evictions) contest.run(eviction, is_full);
    }
  }
}

void measure_memory(const KeyedSettings& settings) {
  std::printf("%-14s", "bytes a slot");
  for (const Eviction eviction : evictions) std::printf(" %8s", detail::name_of(eviction));
  for (const int64_t capacity : {1'000, 1'000'000, 1'000'000'000}) {
    std::printf("\n%-14s", detail::join(capacity).c_str());
    for (const Eviction eviction : evictions) {
      const Tables tables(settings.context, {keyed_table(capacity, 1, eviction)});
      std::printf(" %8.2f", ratio(tables.map_bytes(), capacity));
    }
  }
  std::puts("");
}

}  // namespace rowgrad::bench
