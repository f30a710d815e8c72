// The parts of rowgrad_bench_keyed. Each prints a table.
#pragma once

#include <cstdint>
#include <ctime>
#include <string>
#include <vector>

#include "kit/workload.hpp"
#include "rowgrad/context.hpp"

namespace rowgrad::bench {

struct KeyedSettings {
  Context context{"cpu"};
  std::vector<kit::Workload> workloads{};  // scaled already
  double scale = 1;
  int rounds = 5;
  clockid_t clock = CLOCK_MONOTONIC;

  int64_t scaled(int64_t count) const {
    return 1 + static_cast<int64_t>(static_cast<double>(count) * scale - 0.5);
  }

  template <class Call>
  double seconds_of(const Call& call) const {
    timespec start{}, end{};
    clock_gettime(clock, &start);
    call();
    clock_gettime(clock, &end);
    return static_cast<double>(end.tv_sec - start.tv_sec) +
           static_cast<double>(end.tv_nsec - start.tv_nsec) / 1e9;
  }
};

void time_steps(const KeyedSettings& settings);
void measure_memory(const KeyedSettings& settings);
void measure_cache(const KeyedSettings& settings);
void time_patterns(const KeyedSettings& settings);
void time_churn(const KeyedSettings& settings);

inline double ratio(int64_t above, int64_t below) {
  return static_cast<double>(above) / static_cast<double>(below);
}

}  // namespace rowgrad::bench
