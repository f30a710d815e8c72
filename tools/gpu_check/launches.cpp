// Runs one training step of a workload, launch by launch, for scripts/kernel_times.py. On HIP, the
// environment sets the gate.
//
//   time   prints each launch's call, blocks, threads and microseconds in each round, and after a
//          tab its kernel, if the runtime names it
//   mark   runs the same step once, for a profiler
#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <memory>
#include <string>

#include "gpu_check/launch_clock.hpp"
#include "gpu_check/options.hpp"
#include "kit/gpu/memory.hpp"
#include "kit/runner.hpp"

namespace rowgrad::gpu_check {
namespace {

using kit::Operation;

// Enough to fill the chip and overflow its cache, and few enough to emulate.
constexpr double most_lookups = 1.5e6;
// Copies that hold the stream up while a step is queued. They take over a millisecond on an H100.
constexpr int64_t delay_bytes = int64_t{128} << 20;
constexpr int delay_copies = 16;

kit::Workload sized(const Options& options) {
  const kit::Workload& full = options.workloads.at(0);
  double lookups = 0;
  for (const kit::TableShape& table : full.tables) {
    lookups += static_cast<double>(full.batch_size * (table.shortest_bag + table.longest_bag)) / 2;
  }
  const double fraction = std::min(1.0, most_lookups / lookups);
  return options.shrunk(full, {fraction, fraction});
}

void step(kit::Runner& runner, int& call) {
  call = static_cast<int>(Operation::forward);
  runner.forward(0);
  call = static_cast<int>(Operation::plan);
  const Plan plan = runner.plan(0);
  call = static_cast<int>(Operation::update);
  runner.update(plan);
}

std::string demangled(const std::string& symbol) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  return name != nullptr ? name.get() : symbol;
}

void print_times(kit::Gpu& gpu, kit::Runner& runner, int rounds) {
  const auto timed_step = [&] { return time_launches([&](int& call) { step(runner, call); }); };
  const std::vector<LaunchTime> launches = timed_step();  // which loads the kernels
  std::vector<kit::Samples> times(launches.size());
  Buffer<std::byte> room(runner.instance.context, 2 * delay_bytes);
  for (int round = 0; round < rounds; ++round) {
    // The copies take the last round's rows out of the cache. Meanwhile the whole step is queued,
    // so no launch waits for the host.
    for (int copy = 0; copy < delay_copies; ++copy) {
      gpu.copy(room.data(), room.data() + delay_bytes, delay_bytes);
    }
    const std::vector<LaunchTime> latest = timed_step();
    for (size_t at = 0; at < times.size(); ++at) times[at].push_back(latest.at(at).microseconds);
  }
  runner.wait();
  for (size_t at = 0; at < times.size(); ++at) {
    std::cout << kit::operation_names.at(static_cast<size_t>(launches[at].call)) << ' '
              << launches[at].blocks << ' ' << launches[at].threads;
    for (const double time : times[at]) std::cout << ' ' << time;
    std::cout << '\t' << demangled(launches[at].kernel) << '\n';
  }
}

void mark_step(kit::Runner& runner) {
  int call = 0;
  runner.wait();
  vendor::set_profiling(true);
  step(runner, call);
  runner.wait();
  vendor::set_profiling(false);
}

void run(bool marks, const Options& options) {
  Context context{vendor::backend};
  const auto gpu = kit::open_gpu(context);
  context.stream = gpu->stream();
  kit::RunnerOptions settings;
  settings.batches = 1;
  settings.copy = kit::copy_on(*gpu);
  const kit::Workload workload = sized(options);
  kit::Runner runner(context, workload, settings);
  std::cout << "a batch of " << workload.batch_size << ", " << runner.instance.batches[0].ids.size
            << " ids, " << runner.instance.tables.weight_bytes() / 1000000 << " MB of tables\n";
  if (marks) return mark_step(runner);
  print_times(*gpu, runner, options.rounds);
}

}  // namespace
}  // namespace rowgrad::gpu_check

int main(int argc, char** argv) try {
  const std::string mode = argc > 1 ? argv[1] : "";
  if (mode != "time" && mode != "mark") {
    std::cerr << "usage: " << argv[0]
              << " time|mark [--workload NAME] [--scale FRACTION] [--rounds N]\n";
    return 2;
  }
  rowgrad::gpu_check::run(mode == "mark",
                          rowgrad::gpu_check::parse_options({argv + 2, argv + argc}));
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
