// rowgrad_bench: times every operation on every workload.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <iostream>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "operations.hpp"
#include "summary.hpp"

namespace rowgrad::bench {
namespace {

// Small tables, but enough ids that a hot row needs every level of the summation tree.
constexpr Scale comparison_scale{1.0 / 128, 1.0 / 8};

struct Settings {
  Context context;
  FixtureOptions fixture;
  double scale = 1;
  int rounds = 5;
};

void print_help() {
  std::cout
      << R"(Times WORKLOAD/OPERATION for each workload of bench/workloads/workloads.ini, and for
forward, plan, update, backward (plan and update), step (forward and backward) and floor.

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

template <class Number>
Number parse_number(const std::string& flag, const std::string& text) {
  Number value{};
  std::istringstream stream(text);
  detail::require(stream >> value && stream.eof(), flag, " cannot be '", text, "'");
  return value;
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
      settings.context.threads = parse_number<int>(flag, value);
      detail::require_range(settings.context.threads, 0, limits::threads, flag);
    } else if (flag == "--optimizer") {
      settings.fixture.optimizer.kind = detail::parse<OptimizerKind>(value, "optimizer");
    } else if (flag == "--dtype") {
      settings.fixture.dtype = detail::parse<DType>(value, "dtype");
    } else if (flag == "--scale") {
      settings.scale = parse_number<double>(flag, value);
    } else if (flag == "--rounds") {
      settings.rounds = parse_number<int>(flag, value);
      detail::require_range(settings.rounds, 1, 1000, flag);
    } else {
      throw Error(ErrorKind::argument, detail::join("unknown flag '", flag, "'; see --help"));
    }
  }
  return settings;
}

// Builds a workload when it is first timed, after freeing the one before.
class Suite {
 public:
  explicit Suite(const Settings& settings)
      : settings_(settings),
        sizes_(sizes_for(settings.context)),
        workloads_(standard_workloads(sizes_)) {}

  // Google Benchmark repeats one benchmark back to back, or shuffles all of them, which would
  // rebuild gigabytes each time. So each round is registered anew, under the same names.
  void register_benchmarks() {
    for (const Workload& full : workloads_) {
      const Workload timed = scaled(full, {settings_.scale, settings_.scale});
      for (int round = 0; round < settings_.rounds; ++round) {
        for (size_t index = 0; index < operation_names.size(); ++index) {
          const auto operation = static_cast<Operation>(index);
          if (operation == Operation::floor && sizes_ == Sizes::gpu) continue;
          benchmark::RegisterBenchmark((full.name + "/" + operation_names[index]).c_str(),
                                       [this, &full, timed, operation](benchmark::State& state) {
                                         runner_for(full, timed).time(operation, state);
                                       })
              ->UseRealTime()
              ->Unit(benchmark::kMillisecond);
        }
      }
    }
  }

 private:
  Runner& runner_for(const Workload& full, const Workload& timed) {
    if (held_ != &full) {
      runner_.reset();
      const Scale small{std::min(settings_.scale, comparison_scale.rows),
                        std::min(settings_.scale, comparison_scale.batch)};
      compare_with_reference(settings_.context, scaled(full, small), settings_.fixture);
      runner_.emplace(settings_.context, timed, settings_.fixture);
      held_ = &full;
    }
    return *runner_;
  }

  Settings settings_;
  Sizes sizes_;
  std::vector<Workload> workloads_;
  const Workload* held_ = nullptr;
  std::optional<Runner> runner_;
};

void record_settings(const Settings& settings) {
  const OptimizerKind optimizer = settings.fixture.optimizer.kind;
  const DType dtype = settings.fixture.dtype;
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
