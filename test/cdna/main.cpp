// usage: cdna_counts [--all] ARCHITECTURE ASSEMBLY...
//
// Runs the assembly of both HIP updates. It compares their results with the reference's, and prints
// what their waves execute. docs/gate.md has the measures. --all takes every optimizer and width.
#include <algorithm>
#include <cstdio>

#include "cdna/machine.hpp"
#include "simulator/tuned_problems.hpp"

namespace rowgrad::cdna {
namespace {

namespace hip_tuned = detail::hip_tuned;
using detail::name_of;
using kit::Problem;

enum Status : uint8_t { passed, wrong, misused, not_ahead, unmodelled };

constexpr double most_vector_ratio = 0.8;

// What is counted: the last launch for a row, or the first for a lookup of a long row.
struct Path {
  const char* name;
  int64_t lookups;  // of each row

  bool is_long() const { return lookups > 64; }
};
constexpr Path paths[] = {
    {"row seen once", 1}, {"row seen 3 times", 3}, {"long row's lookup", 256}};

// A table and its gradient have one dtype.
struct Case {
  OptimizerKind optimizer;
  int64_t width;
  DType dtype;
  Path path;

  // Enough to fill the turns of several waves.
  int64_t rows() const {
    return (int64_t{path.is_long() ? 1 << 11 : 1 << 16} / width + 15) / 16 * 16;
  }

  Problem problem() const {
    constexpr int64_t bag_size = 8;
    kit::Random random(1);
    Problem problem{
        {{rows(), width, dtype}}, {{0}}, {optimizer, 0.1f}, {random.reals(rows() * width)}};
    problem.gradient.dtype = dtype;
    kit::HostBatch& batch = problem.batches.emplace_back();
    for (int64_t position = 0; position <= rows() * path.lookups; ++position) {
      if (position % bag_size == 0) batch.offsets.push_back(position);
      if (position < rows() * path.lookups) batch.ids.push_back(position % rows());
    }
    batch.gradient = random.reals(rows() * path.lookups / bag_size * width);
    return problem;
  }
};

struct Cost {
  double vector;
  double scalar;
  double memory;
  double kilobytes_in_flight;
};

kit::Records after_step(const char* kernel, const Problem& problem) {
  kit::Instance instance(Context{kernel}, problem);
  instance.backward();
  return kit::snapshot(instance);
}

void require_same(const kit::Records& actual, const kit::Records& expected, const char* kernel,
                  const Problem& problem) {
  kit::require_same(actual, expected, detail::join(kernel, " (", describe(problem), ")"));
}

// By Little's law, the bytes in flight are those loaded for each stall of each resident wave.
Cost measure(Machine& machine, const char* kernel, const Case& of, const Problem& problem) {
  require_same(after_step(kernel, problem), after_step("reference", problem), kernel, problem);
  const std::vector<LaunchCounts> launches = machine.take();
  const LaunchCounts& launch = launches.end()[of.path.is_long() ? -3 : -1];
  const auto each = [&](int64_t count) {
    return static_cast<double>(count) /
           static_cast<double>(of.rows() * (of.path.is_long() ? of.path.lookups : 1));
  };
  int64_t bytes = of.width * size_of(of.dtype) * (of.path.is_long() ? 1 : 1 + of.path.lookups);
  for (int state_index = 0; state_index < detail::max_states && !of.path.is_long(); ++state_index) {
    bytes += 4 * kit::state_width(problem.optimizer, problem.tables[0], state_index);
  }
  const Counts& counts = launch.counts;
  return {each(counts.vector), each(counts.scalar), each(counts.memory),
          static_cast<double>(bytes * launch.resident_waves) / each(counts.stalls) / 1024};
}

// Returns whether the tuned kernel is ahead.
bool compare(Machine& machine, const Case& of) {
  const Problem problem = of.problem();
  const Cost shared = measure(machine, "cdna_shared", of, problem);
  const Cost tuned = measure(machine, "cdna_tuned", of, problem);
  const bool is_ahead = tuned.vector <= most_vector_ratio * shared.vector &&
                        tuned.kilobytes_in_flight >= shared.kilobytes_in_flight;
  std::printf("  %-21s %5d %s  %-17s %7.1f %7.1f %5.2f %7.1f %7.1f %6.1f %6.1f %5.0f %5.0f%s\n",
              name_of(of.optimizer), static_cast<int>(of.width), name_of(of.dtype), of.path.name,
              tuned.vector, shared.vector, tuned.vector / shared.vector, tuned.scalar,
              shared.scalar, tuned.memory, shared.memory, tuned.kilobytes_in_flight,
              shared.kilobytes_in_flight, is_ahead ? "" : "  NOT AHEAD");
  return is_ahead;
}

std::vector<Case> cases(bool all) {
  std::vector<Case> list;
  const auto add = [&](OptimizerKind optimizer, int64_t width) {
    if (hip_tuned::refusal(optimizer) != nullptr || hip_tuned::refusal(optimizer, width) != nullptr)
      return;
    for (const DType dtype : {DType::fp32, DType::fp16}) {
      for (const Path& path : paths) {
        if (path.is_long() && optimizer != OptimizerKind::rowwise_adagrad) continue;
        list.push_back({optimizer, width, dtype, path});
      }
    }
  };
  for (int kind = 0; kind < detail::count_of_names<OptimizerKind>; ++kind) {
    const auto optimizer = static_cast<OptimizerKind>(kind);
    const bool is_main = optimizer == OptimizerKind::rowwise_adagrad;
    if (!all) {
      if (is_main)
        for (const int64_t width : {16, 64, 128, 160, 256, 512}) add(optimizer, width);
      continue;
    }
    for (const int64_t width : {4, 8, 12, 20, 36, 100, 260}) add(optimizer, width);
    for (int64_t width = 16; width <= hip_tuned::max_width; width += 16) add(optimizer, width);
  }
  return list;
}

// Every operation on problems of any kind, and the update on those that the tuned kernels serve.
void check_bits(uint64_t problems) {
  for (uint64_t seed = 0; seed < problems; ++seed) {
    const Problem any = kit::generate(seed, kit::Scope::small);
    require_same(kit::run_all(Context{"cdna_shared"}, any), kit::run_all(Context{"reference"}, any),
                 "cdna_shared", any);
    const Problem served = test::varied_problem(seed);
    for (const char* kernel : {"cdna_shared", "cdna_tuned"}) {
      require_same(after_step(kernel, served), after_step("reference", served), kernel, served);
    }
  }
  std::printf("  %d generated problems give the reference's bits\n",
              static_cast<int>(2 * problems));
}

Status run(std::vector<std::string> arguments) {
  const bool all = !arguments.empty() && arguments[0] == "--all";
  if (all) arguments.erase(arguments.begin());
  if (arguments.size() < 2) {
    std::fputs("usage: cdna_counts [--all] ARCHITECTURE ASSEMBLY...\n", stderr);
    return misused;
  }
  Assembly assembly;
  std::for_each(arguments.begin() + 1, arguments.end(), [&](auto& path) { assembly.read(path); });
  Machine machine(assembly, arguments[0]);

  check_bits(uint64_t{detail::count_of_names<OptimizerKind>} * (all ? 26 : 2));
  std::printf("%69s%18s%14s%15s\n", "vector", "scalar", "memory", "KiB in flight");
  bool is_ahead = true;
  for (const Case& of : cases(all)) is_ahead &= compare(machine, of);
  return is_ahead ? passed : not_ahead;
}

}  // namespace
}  // namespace rowgrad::cdna

int main(int argc, char** argv) {
  try {
    return rowgrad::cdna::run({argv + 1, argv + argc});
  } catch (const rowgrad::cdna::Unmodelled& error) {
    std::printf("  %s\n", error.what());
    return rowgrad::cdna::unmodelled;
  } catch (const std::exception& error) {
    std::printf("  %s\n", error.what());
    return rowgrad::cdna::wrong;
  }
}
