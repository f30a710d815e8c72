// rowgrad_bench: times every operation on every workload.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <functional>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kit/arguments.hpp"
#include "kit/gpu/memory.hpp"
#include "summary.hpp"
#include "timer.hpp"

namespace rowgrad::bench {
namespace {

struct Settings {
  Context context;
  kit::RunnerOptions runner;
  double scale = 1;
  int rounds = 5;
};

void print_help() {
  std::cout << R"(Times WORKLOAD/OPERATION for each workload of kit/workloads.ini, and for
forward, plan, update, backward (plan and update), step (forward and backward), floor, and on
the CPU gradient_floor, which also reads each lookup's gradient.
A GPU gets the workloads' GPU sizes and is timed by its own events. Its floor is not run: it is
the least traffic of a backward pass at the copy bandwidth that was measured.

  --backend=NAME    a back end or kernel from `rowgrad info` (default: ROWGRAD_BACKEND, or cpu)
  --threads=N       CPU threads (default: OpenMP's)
  --optimizer=NAME  (default: rowwise_adagrad)
  --dtype=NAME      of the tables: fp32 (default), fp16 or bf16
  --scale=X         a fraction of each table's rows and of the batch size (default: 1)
  --rounds=N        interleaved repetitions of a workload's operations (default: 5)

Google Benchmark's flags work too, such as --benchmark_filter=uniform:
)" << std::flush;
  benchmark::PrintDefaultHelp();
}

Settings parse_settings(const std::vector<std::string>& arguments) {
  Settings settings;
  for (const std::string& argument : arguments) {
    const size_t equals = argument.find('=');
    detail::require(equals != std::string::npos, "'", argument,
                    "' is not of the form --flag=value; see --help");
    const std::string flag = argument.substr(0, equals);
    const std::string value = argument.substr(equals + 1);
    if (flag == "--backend") {
      settings.context.backend = value;
    } else if (flag == "--threads") {
      settings.context.threads =
          static_cast<int>(kit::parse_integer(flag, value, 0, limits::threads));
    } else if (flag == "--optimizer") {
      settings.runner.optimizer.kind = detail::parse<OptimizerKind>(value, "optimizer");
    } else if (flag == "--dtype") {
      settings.runner.dtype = detail::parse<DType>(value, "dtype");
    } else if (flag == "--scale") {
      settings.scale = kit::parse_scale(value);
    } else if (flag == "--rounds") {
      settings.rounds = static_cast<int>(kit::parse_integer(flag, value, 1, 1000));
    } else {
      throw Error(ErrorKind::argument, detail::join("unknown flag '", flag, "'; see --help"));
    }
  }
  return settings;
}

// Builds a workload when it is first timed, after freeing the one before.
class Suite {
 public:
  explicit Suite(Settings settings)
      : settings_(std::move(settings)),
        workloads_(kit::standard_workloads(kit::sizes_for(settings_.context))) {
    if (kit::sizes_for(settings_.context) == kit::Sizes::cpu) return;
    gpu_ = kit::open_gpu(settings_.context);
    settings_.context.stream = gpu_->stream();
    settings_.runner.copy = kit::copy_on(*gpu_);
    bandwidth_ = kit::median(kit::copy_bandwidth(*gpu_, settings_.context));
    benchmark::AddCustomContext("gpu", gpu_->facts().name);
    benchmark::AddCustomContext("copy_gb_per_s", kit::describe({bandwidth_ / 1e9}));
  }

  // Google Benchmark repeats one benchmark back to back, or shuffles all of them, which would
  // rebuild gigabytes each time. So each round is registered anew, under the same names.
  void register_benchmarks() {
    for (const kit::Workload& full : workloads_) {
      if (!fits(full)) continue;
      for (int round = 0; round < settings_.rounds; ++round) {
        for (size_t index = 0; index < kit::operation_names.size(); ++index) {
          add(full.name + "/" + kit::operation_names[index],
              [this, &full, index](benchmark::State& state) {
                timer_for(full).time(static_cast<kit::Operation>(index), state);
              });
        }
        add(full.name + "/floor", [this, &full](benchmark::State& state) {
          timer_for(full).time_floor(Floor::Reads::rows, state);
        });
        if (gpu_) continue;
        add(full.name + "/gradient_floor", [this, &full](benchmark::State& state) {
          timer_for(full).time_floor(Floor::Reads::gradients_too, state);
        });
      }
    }
  }

 private:
  kit::Workload timed(const kit::Workload& full) const {
    return kit::scaled(full, {settings_.scale, settings_.scale});
  }

  bool fits(const kit::Workload& full) const {
    if (!gpu_) return true;
    const std::string why_not = kit::why_no_room(
        *gpu_, kit::bytes_needed(settings_.context, timed(full), settings_.runner));
    if (!why_not.empty())
      std::cerr << "rowgrad_bench: leaving out " << full.name << ": " << why_not << '\n';
    return why_not.empty();
  }

  void add(const std::string& name, const std::function<void(benchmark::State&)>& body) const {
    auto* const registered = benchmark::RegisterBenchmark(name.c_str(), body);
    (gpu_ ? registered->UseManualTime() : registered->UseRealTime())->Unit(benchmark::kMillisecond);
  }

  Timer& timer_for(const kit::Workload& full) {
    if (held_ != &full) {
      timer_.reset();
      const kit::Scale small{std::min(settings_.scale, kit::comparison_scale.rows),
                             std::min(settings_.scale, kit::comparison_scale.batch)};
      kit::compare_with_reference(settings_.context, kit::scaled(full, small), settings_.runner);
      timer_.emplace(kit::Runner(settings_.context, timed(full), settings_.runner), gpu_.get(),
                     bandwidth_);
      held_ = &full;
    }
    return *timer_;
  }

  Settings settings_;
  std::vector<kit::Workload> workloads_;
  std::unique_ptr<kit::Gpu> gpu_;  // null on the CPU
  double bandwidth_ = 0;
  const kit::Workload* held_ = nullptr;
  std::optional<Timer> timer_;
};

void record_settings(const Settings& settings) {
  const OptimizerKind optimizer = settings.runner.optimizer.kind;
  const DType dtype = settings.runner.dtype;
  benchmark::AddCustomContext("kernel", explain(settings.context, {"", optimizer, dtype}).kernel);
  benchmark::AddCustomContext("threads", detail::join(threads_of(settings.context)));
  benchmark::AddCustomContext("optimizer", detail::name_of(optimizer));
  benchmark::AddCustomContext("dtype", detail::name_of(dtype));
  benchmark::AddCustomContext("scale", detail::join(static_cast<float>(settings.scale)));
}

int run(std::vector<char*> arguments) {
  // Ahead of the user's flags, so that theirs wins.
  std::string default_time = "--benchmark_min_time=0.08" ROWGRAD_SECONDS_SUFFIX;
  arguments.insert(arguments.begin() + 1, default_time.data());
  int count = static_cast<int>(arguments.size());
  benchmark::Initialize(&count, arguments.data(), print_help);
  const Settings settings = parse_settings({arguments.begin() + 1, arguments.begin() + count});

  Suite suite(settings);
  suite.register_benchmarks();
  record_settings(settings);
  SummaryReporter reporter;
  const size_t matched = benchmark::RunSpecifiedBenchmarks(&reporter);
  benchmark::Shutdown();
  return matched > 0 ? 0 : 1;
}

}  // namespace
}  // namespace rowgrad::bench

int main(int argc, char** argv) {
  try {
    return rowgrad::bench::run({argv, argv + argc});
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const rowgrad::Error*>(&error);
    const bool skipped = ours != nullptr && ours->kind() == rowgrad::ErrorKind::unavailable;
    std::cerr << "rowgrad_bench: " << (skipped ? "skipped: " : "") << error.what() << '\n';
    return skipped ? 0 : 1;
  }
}
