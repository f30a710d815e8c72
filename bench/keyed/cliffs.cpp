// Looks for keys, sizes and ages at which the map is slow. Only map_keys is timed.
#include <algorithm>
#include <array>
#include <cstdio>
#include <numeric>

#include "kit/random.hpp"
#include "kit/samples.hpp"
#include "mapped.hpp"
#include "parts.hpp"

namespace rowgrad::bench {
namespace {

constexpr int64_t width = 16;
constexpr int64_t large_batch = 16384;

struct Pattern {
  const char* name;
  int64_t (*key)(int64_t number);  // distinct for numbers below 2^21
};

constexpr std::array<Pattern, 8> patterns{{
    {"random", kit::hashed},
    {"counter", [](int64_t number) { return number; }},
    {"down from the greatest", [](int64_t number) { return INT64_MAX - number; }},
    {"multiples of 2^10", [](int64_t number) { return number << 10; }},
    {"multiples of 2^32", [](int64_t number) { return number << 32; }},
    {"multiples of 2^42", [](int64_t number) { return number << 42; }},
    {"40 equal low bits", [](int64_t number) { return number << 40 | 0x5a5a5a5a5a; }},
    {"a counter and outliers",
     [](int64_t number) { return number % 1000 == 0 ? kit::hashed(number) : number; }},
}};

double map_seconds(const KeyedSettings& settings, Mapped& table, const std::vector<int64_t>& keys) {
  const std::vector<int64_t> offsets{0, detail::count_of(keys)};
  return settings.seconds_of([&] { table.map_keys({keys, offsets}); });
}

// Maps as many keys as the table holds, and returns the nanoseconds for each.
double map_a_tableful(const KeyedSettings& settings, Mapped& table, const Pattern& pattern,
                      int64_t first) {
  const int64_t count = table.instance.tables.tables()[0].rows - 1;
  double seconds = 0;
  for (int64_t done = 0; done < count;) {
    std::vector<int64_t> keys(std::min(count - done, table.slots.size()));
    for (int64_t& key : keys) key = pattern.key(first + done++);
    seconds += map_seconds(settings, table, keys);
  }
  return 1e9 * seconds / static_cast<double>(count);
}

void churn(const KeyedSettings& settings, Eviction eviction, int64_t capacity) {
  constexpr int64_t new_keys = 8, recent = 64;
  Mapped table(settings.context, {keyed_table(capacity, width, eviction)}, {large_batch, 1});
  map_a_tableful(settings, table, patterns[0], 0);
  kit::Random random(1);
  kit::Samples micros(10 * settings.scaled(100'000));
  std::vector<int64_t> keys(2 * new_keys);
  int64_t next = capacity;
  for (double& step : micros) {
    for (int64_t index = 0; index < new_keys; ++index) {
      keys[2 * index] = kit::hashed(next++);
      keys[2 * index + 1] = kit::hashed(next - 1 - random.below(recent));
    }
    step = 1e6 * map_seconds(settings, table, keys);
  }
  const int64_t evicted = table.counts().evictions;
  detail::require(evicted >= next - capacity, "only ", evicted, " keys were evicted");
  const auto tenth = static_cast<ptrdiff_t>(micros.size() / 10);
  const auto mean = [&](kit::Samples::iterator first) {
    return std::accumulate(first, first + tenth, 0.0) / static_cast<double>(tenth);
  };
  std::printf("%-9s %9s %14.1f %14.1f %12.1f %12.0f\n", detail::name_of(eviction),
              detail::join(capacity).c_str(), mean(micros.begin()), mean(micros.end() - tenth),
              kit::median(micros), *std::max_element(micros.begin(), micros.end()));
}

}  // namespace

void time_patterns(const KeyedSettings& settings) {
  const int64_t capacity = settings.scaled(1 << 20);
  const int64_t batch = settings.scaled(large_batch);
  std::array<std::array<kit::Samples, 3>, patterns.size()> nanos;
  for (int round = 0; round < settings.rounds; ++round) {
    for (size_t index = 0; index < patterns.size(); ++index) {
      Mapped table(settings.context, {keyed_table(capacity, width, Eviction::lru)}, {batch, 1});
      for (int64_t pass = 0; pass < 3; ++pass) {
        nanos[index][pass].push_back(
            map_a_tableful(settings, table, patterns[index], pass / 2 * capacity));
      }
      const MapCounts counts = table.counts();
      detail::require(counts.hits == capacity && counts.evictions == capacity, patterns[index].name,
                      ": its keys are not distinct");
    }
  }
  std::printf("%-24s %12s %12s %12s\n", "ns a key", "new", "found", "evicting");
  for (size_t index = 0; index < patterns.size(); ++index) {
    std::printf("%-24s", patterns[index].name);
    for (const kit::Samples& pass : nanos[index]) std::printf(" %12s", kit::describe(pass).c_str());
    std::puts("");
  }
}

void time_churn(const KeyedSettings& settings) {
  std::printf("%-9s %9s %14s %14s %12s %12s\n", "us a step", "capacity", "first tenth",
              "last tenth", "median", "slowest");
  for (const Eviction eviction : {Eviction::lru, Eviction::lfu}) {
    churn(settings, eviction, 1000);
    churn(settings, eviction, std::max<int64_t>(settings.scaled(8'000'000), 1000));
  }
}

}  // namespace rowgrad::bench
