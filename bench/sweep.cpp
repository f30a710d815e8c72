// rowgrad_sweep: varies one thing at a time on the CPU, and marks where the time per byte jumps.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <functional>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "floor.hpp"
#include "kit/runner.hpp"
#include "kit/samples.hpp"

namespace rowgrad::bench {
namespace {

constexpr std::array operations{kit::Operation::forward, kit::Operation::backward};
constexpr double cliff = 2;

struct Point {
  std::string label;
  kit::Workload workload{"", std::vector<kit::TableShape>(4, {50'000, 64, 16, 16}), 512,
                         kit::Distribution::zipf, 1.05};
  kit::RunnerOptions options{};
};

// The median of as many calls as fit in a short time.
double seconds_of(const std::function<void()>& call) {
  using Clock = std::chrono::steady_clock;
  kit::Samples samples;
  const Clock::time_point end = Clock::now() + std::chrono::milliseconds(15);
  for (Clock::time_point start = Clock::now(); start < end || samples.size() < 5;
       start = Clock::now()) {
    call();
    samples.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  return kit::median(samples);
}

// The calls take turns, so that a drift in the machine's speed reaches all alike.
std::vector<kit::Samples> time_in_turn(const std::vector<std::function<void()>>& calls) {
  std::vector<kit::Samples> seconds(calls.size());
  for (int round = 0; round < 5; ++round) {
    for (size_t at = 0; at < calls.size(); ++at) seconds[at].push_back(seconds_of(calls[at]));
  }
  return seconds;
}

// Each lookup's id and row, with state and gradient going backward, and each bag's offset and
// output.
double bytes_of(const Point& point, kit::Operation operation) {
  double bytes = 0;
  for (const kit::TableShape& table : point.workload.tables) {
    int64_t lookup = 8 + table.width * size_of(point.options.dtype);
    if (operation == kit::Operation::backward) lookup += 4 * table.width;
    for (int state_index = 0;
         state_index < detail::max_states && operation == kit::Operation::backward; ++state_index) {
      lookup +=
          4 * kit::state_width(point.options.optimizer, {table.rows, table.width}, state_index);
    }
    bytes += static_cast<double>(point.workload.batch_size *
                                 (table.longest_bag * lookup + 8 + 4 * table.width));
  }
  return bytes;
}

void sweep(const char* title, const std::vector<Point>& points) {
  std::vector<kit::Runner> runners;
  runners.reserve(points.size());
  for (const Point& point : points) runners.emplace_back(Context{}, point.workload, point.options);
  std::vector<std::function<void()>> calls;
  for (kit::Runner& runner : runners) {
    for (const kit::Operation each : operations)
      calls.emplace_back([&, each] { runner.run_next(each); });
  }
  const std::vector<kit::Samples> seconds = time_in_turn(calls);

  std::printf("\n%-30s %12s %9s %12s %9s\n", title, "forward, us", "ps/byte", "backward, us",
              "ps/byte");
  for (size_t at = 0; at < points.size(); ++at) {
    std::printf("%-30s", points[at].label.c_str());
    bool is_cliff = false;
    for (size_t which = 0; which < operations.size(); ++which) {
      const auto time = [&](size_t point) { return kit::median(seconds[point * 2 + which]); };
      const auto cost = [&](size_t point) {
        return time(point) / bytes_of(points[point], operations[which]);
      };
      std::printf(" %12.1f %9.1f", time(at) * 1e6, cost(at) * 1e12);
      is_cliff |= cost(at) > cliff * std::min(cost(at == 0 ? 0 : at - 1),
                                              cost(std::min(at + 1, points.size() - 1)));
    }
    std::puts(is_cliff ? "  over twice a neighbour's" : "");
  }
}

template <class Change>
void sweep(const char* title, const std::vector<int64_t>& values, const Change& change) {
  std::vector<Point> points;
  for (const int64_t value : values) {
    change(points.emplace_back(Point{std::to_string(value)}).workload, value);
  }
  sweep(title, points);
}

void sweep_widths() {
  sweep("width", {1,  2,  3,  4,  5,   7,   8,   9,   12,  15,  16,  17,  24,  31,  32,   33,  48,
                  63, 64, 65, 96, 127, 128, 129, 160, 255, 256, 257, 384, 511, 512, 1023, 1024},
        [](kit::Workload& workload, int64_t width) {
          for (kit::TableShape& table : workload.tables) {
            table.width = width;
            table.rows = 10'000;  // all the points are held at once
          }
        });
}

void sweep_bags() {
  sweep("ids a bag", {1, 2, 3, 4, 6, 10, 16, 30, 64, 65, 100, 200, 400, 700, 1000},
        [](kit::Workload& workload, int64_t length) {
          for (kit::TableShape& table : workload.tables)
            table.shortest_bag = table.longest_bag = length;
        });
}

void sweep_tables() {
  sweep("tables", {1, 2, 3, 5, 10, 20, 40, 80, 150, 300, 600, 1000},
        [](kit::Workload& workload, int64_t count) {
          workload.tables.assign(static_cast<size_t>(count), {2'000, 64, 4, 4});
        });
}

void sweep_batches() {
  sweep("batch", {1, 2, 3, 4, 6, 10, 16, 24, 40, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384},
        [](kit::Workload& workload, int64_t size) { workload.batch_size = size; });
}

void sweep_optimizers() {
  for (const DType dtype : {DType::fp32, DType::fp16, DType::bf16}) {
    std::vector<Point> points;
    for (size_t kind = 0; kind < detail::names(OptimizerKind{}).size(); ++kind) {
      const kit::RunnerOptions options{{static_cast<OptimizerKind>(kind)}, dtype};
      points.emplace_back(Point{detail::name_of(options.optimizer.kind)}).options = options;
    }
    sweep(detail::name_of(dtype), points);
  }
}

void scale_ids() {
  std::printf("\n%-30s %14s %14s %9s\n", "ten times the batch", "forward", "backward", "scratch");
  for (const kit::Workload& workload : kit::standard_workloads()) {
    kit::Workload larger = workload;
    larger.batch_size *= 10;
    kit::Runner few(Context{}, workload), many(Context{}, larger);
    std::printf("%-30s", workload.name.c_str());
    for (const kit::Operation each : operations) {
      const auto seconds =
          time_in_turn({[&] { many.run_next(each); }, [&] { few.run_next(each); }});
      std::printf(" %14s", kit::describe(kit::ratios(seconds[0], seconds[1])).c_str());
    }
    std::printf(" %9.1f\n", static_cast<double>(many.instance.workspace.size) /
                                static_cast<double>(few.instance.workspace.size));
  }
}

void scale_threads() {
  std::printf("\n%-30s %14s %14s %14s\n", "one thread's time over all's", "forward", "backward",
              "floor");
  const int all = threads_of({});
  for (const kit::Workload& workload : kit::standard_workloads()) {
    kit::Runner runner(Context{}, workload);
    int& threads = runner.instance.context.threads;
    const auto print_gain = [&](const std::function<void()>& call) {
      const auto seconds =
          time_in_turn({[&] { threads = 1, call(); }, [&] { threads = all, call(); }});
      std::printf(" %14s", kit::describe(kit::ratios(seconds[0], seconds[1])).c_str());
    };
    std::printf("%-30s", workload.name.c_str());
    for (const kit::Operation each : operations) print_gain([&] { runner.run_next(each); });
    const Floor together(runner);
    threads = 1;
    const Floor alone(runner);
    print_gain([&] { (threads == 1 ? alone : together).run(runner.next_batch()); });
    std::puts("");
  }
}

constexpr std::array<std::pair<const char*, void (*)()>, 7> sweeps{{{"width", sweep_widths},
                                                                    {"bag", sweep_bags},
                                                                    {"tables", sweep_tables},
                                                                    {"batch", sweep_batches},
                                                                    {"optimizer", sweep_optimizers},
                                                                    {"ids", scale_ids},
                                                                    {"threads", scale_threads}}};

void run(const std::vector<std::string>& chosen) {
  std::string names;
  for (const auto& each : sweeps) names += detail::join(" ", each.first);
  for (const std::string& name : chosen) {
    const auto has_name = [&](const auto& each) { return name == each.first; };
    detail::require(std::any_of(sweeps.begin(), sweeps.end(), has_name), "there is no sweep '",
                    name, "'; there are:", names);
  }
  detail::require(kit::sizes_for({}) == kit::Sizes::cpu, "the sweeps are for the CPU");
  for (const auto& [name, start] : sweeps) {
    if (chosen.empty() || std::count(chosen.begin(), chosen.end(), name) > 0) start();
  }
}

}  // namespace
}  // namespace rowgrad::bench

int main(int argc, char** argv) {
  try {
    rowgrad::bench::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "rowgrad_sweep: " << error.what() << '\n';
    return 1;
  }
}
