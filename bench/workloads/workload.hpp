// The shapes that workloads.ini defines.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "rowgrad/tables.hpp"

namespace rowgrad::bench {

enum class Sizes : uint8_t { cpu, gpu };
enum class Distribution : uint8_t { uniform, zipf, same };

struct TableShape {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t shortest_bag = 0;
  int64_t longest_bag = 0;
};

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

// Throws Error, naming the line or the workload and key at fault.
std::vector<Workload> parse_workloads(const std::string& text, Sizes sizes);

// Those of workloads.ini, which is compiled in.
std::vector<Workload> standard_workloads(Sizes sizes = Sizes::cpu);

// Rounds up, so nothing becomes empty.
Workload scaled(Workload workload, const Scale& scale);

}  // namespace rowgrad::bench
