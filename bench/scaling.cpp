// rowgrad_scaling: estimates the speed-up that the CPU back end's division of work allows on more
// cores than this machine has.
#include <algorithm>
#include <cstdio>
#include <exception>
#include <iostream>
#include <string>
#include <vector>

#include "kit/runner.hpp"
#include "kit/samples.hpp"
#include "virtual_cores.hpp"

namespace rowgrad::bench {
namespace {

constexpr int rounds = 9;

// Rounds take turns between one worker and many, so that a drift in the machine's speed cancels.
void report(const std::string& name, kit::Runner& runner, VirtualCores& cores,
            kit::Operation operation, int workers) {
  const auto time = [&](int threads) {
    runner.instance.context.threads = threads;
    return cores.time([&] { runner.run_next(operation); });
  };
  kit::Samples alone, serial, barriers, largest, work, speed_up;
  for (int round = 0; round < rounds; ++round) {
    const double one = time(1).elapsed;
    const Timeline many = time(workers);
    alone.push_back(one * 1e3);
    serial.push_back(many.serial / one * 100);
    barriers.push_back(many.barriers);
    largest.push_back(many.largest_chunk / one * 100);
    work.push_back(many.work / one);
    speed_up.push_back(one / many.elapsed);
  }
  std::printf("%-16s %-9s %7d %10.2f %9.2f %9.0f %10.2f %7.2f %9.1f\n", name.c_str(),
              kit::operation_names[static_cast<size_t>(operation)], workers, kit::median(alone),
              kit::median(serial), kit::median(barriers), kit::median(largest), kit::median(work),
              kit::median(speed_up));
  std::fflush(stdout);
}

int run(const std::vector<std::string>& names) {
  const std::vector<kit::Workload> workloads = kit::standard_workloads();
  for (const std::string& name : names) {
    const auto has_name = [&](const kit::Workload& workload) { return workload.name == name; };
    if (std::any_of(workloads.begin(), workloads.end(), has_name)) continue;
    std::cerr << "usage: rowgrad_scaling [WORKLOADS], which are among:";
    for (const kit::Workload& workload : workloads) std::cerr << ' ' << workload.name;
    std::cerr << '\n';
    return name == "--help" ? 0 : 2;
  }

  std::puts(
      "An estimate: it leaves out memory bandwidth, traffic between cores and the cost of "
      "barriers.\nSerial time, the largest chunk and all work are set against one worker's "
      "time.\n");
  std::printf("%-16s %-9s %7s %10s %9s %9s %10s %7s %9s\n", "workload", "call", "workers",
              "alone, ms", "serial, %", "barriers", "largest, %", "work", "speed-up");
  constexpr int most_workers = 64;
  VirtualCores cores(most_workers);
  for (const kit::Workload& workload : workloads) {
    if (!names.empty() && std::count(names.begin(), names.end(), workload.name) == 0) continue;
    Context context;
    context.threads = most_workers;
    context.parallel_for = [&](int workers, Task task) { cores.run(workers, task); };
    kit::Runner runner(context, workload);
    for (const kit::Operation operation : {kit::Operation::forward, kit::Operation::backward}) {
      for (const int workers : {16, most_workers}) {
        report(workload.name, runner, cores, operation, workers);
      }
    }
  }
  return 0;
}

}  // namespace
}  // namespace rowgrad::bench

int main(int count, char** arguments) {
  try {
    return rowgrad::bench::run({arguments + 1, arguments + count});
  } catch (const std::exception& error) {
    std::cerr << "rowgrad_scaling: " << error.what() << '\n';
    return 1;
  }
}
