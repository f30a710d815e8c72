// A workload's operations under Google Benchmark.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "floor.hpp"
#include "kit/gpu/gpu.hpp"
#include "kit/runner.hpp"

namespace benchmark {
class State;
}

namespace rowgrad::bench {

class Timer {
 public:
  // `gpu` is null on the CPU. With one, the benchmarks must use manual time.
  Timer(kit::Runner runner, kit::Gpu* gpu, double copy_bandwidth)
      : runner_(std::move(runner)), gpu_(gpu), copy_bandwidth_(copy_bandwidth) {}

  void time(kit::Operation operation, benchmark::State& state);
  void time_floor(Floor::Reads reads, benchmark::State& state);

 private:
  kit::Runner runner_;
  kit::Gpu* gpu_;
  double copy_bandwidth_;
  std::array<bool, kit::operation_names.size()> warm_{};
  std::array<std::optional<Floor>, 2> cpu_floors_;  // by what they read
  std::optional<double> gpu_floor_seconds_;
};

}  // namespace rowgrad::bench
