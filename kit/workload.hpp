// The named workloads of the benchmarks, which workloads.ini defines.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kit/batch.hpp"
#include "kit/problem.hpp"

namespace rowgrad::kit {

// A workload has larger tables and batches on a GPU.
enum class Sizes : uint8_t { cpu, gpu };

struct Workload {
  std::string name{};
  std::vector<TableShape> tables{};  // each has one feature
  int64_t batch_size = 0;
  Distribution distribution = Distribution::uniform;
  double exponent = 0;  // of Zipf's law
  Pooling pooling = Pooling::sum;
};

// Fractions above 0, up to 1.
struct Scale {
  double rows = 1;
  double batch = 1;
};

// Throws Error, naming the line or the workload and setting at fault.
std::vector<Workload> parse_workloads(const std::string& text, Sizes sizes);

// Those of workloads.ini, which is compiled in.
std::vector<Workload> standard_workloads(Sizes sizes = Sizes::cpu);
Workload standard_workload(const std::string& name, Sizes sizes = Sizes::cpu);

// Rounds up, so nothing becomes empty.
Workload scaled(Workload workload, const Scale& scale);

// The workload's tables and features, with no values and no batches yet.
Problem problem_of(const Workload& workload, const Optimizer& optimizer, DType dtype = DType::fp32);

// Only the ids and the offsets are set.
HostBatch draw_batch(const Workload& workload, uint64_t seed);

}  // namespace rowgrad::kit
