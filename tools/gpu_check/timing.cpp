#include "gpu_check/timing.hpp"

#include <array>
#include <cmath>
#include <string>

#include "kit/gpu/memory.hpp"
#include "kit/runner.hpp"

namespace rowgrad::gpu_check {
namespace {

using detail::join;
using kit::describe;
using kit::Operation;
using kit::Samples;

constexpr std::array operations{Operation::forward, Operation::plan, Operation::update,
                                Operation::backward};
// This counts device time. A slow GPU gets fewer rounds instead of a longer check.
constexpr double seconds_per_workload = 4;
constexpr size_t name_width = 21;

// The times of one workload under one Context.
struct Timing {
  std::string kernel;
  std::array<Samples, kit::operation_names.size()> milliseconds{};

  Samples& of(Operation operation) { return milliseconds[static_cast<size_t>(operation)]; }
};

std::string kernel_for(const Context& context, const Tables& tables) {
  Query query{
      "", tables.optimizer().kind, tables.tables()[0].dtype, {}, tables.features()[0].pooling};
  for (const Table& table : tables.tables()) query.widths.push_back(table.width);
  return explain(context, query).kernel;
}

std::vector<Timing> time_rounds(kit::Gpu& gpu, const std::vector<Context>& contexts,
                                kit::Runner& runner, int rounds) {
  kit::Instance& instance = runner.instance;
  std::vector<Timing> timings;
  for (const Context& context : contexts) {
    timings.push_back({kernel_for(context, instance.tables)});
    instance.context = context;
    for (const Operation operation : operations) runner.warm_up(operation);
  }
  const size_t calls = instance.batches.size();
  double spent = 0;
  for (int round = 0; round < rounds && spent < seconds_per_workload; ++round) {
    for (const Operation operation : operations) {
      for (size_t side = 0; side < contexts.size(); ++side) {
        instance.context = contexts[side];
        const double seconds = gpu.seconds([&] {
          for (size_t call = 0; call < calls; ++call) runner.run_next(operation);
        });
        timings[side].of(operation).push_back(1e3 * seconds / static_cast<double>(calls));
        spent += seconds;
      }
    }
  }
  runner.wait();
  return timings;
}

std::string row(const std::string& kernel, const std::vector<std::string>& cells) {
  std::string text = padded(kernel, 13);
  for (const std::string& cell : cells) text += padded(cell, 12);
  return text.erase(text.find_last_not_of(' ') + 1);
}

void print_heads(bool compares, Report& report) {
  report.line(
      "Milliseconds a call, with row-wise Adagrad: the median of the rounds ~ half their range.\n"
      "floor: the touched rows and their state read and written once, and the ids and gradient\n"
      "read once, at the copy bandwidth. share: floor / update.");
  std::vector<std::string> heads{"forward", "plan", "update", "backward", "floor", "share"};
  if (compares) {
    report.line("speed-up: the first kernel's update / this one's.");
    heads.emplace_back("speed-up");
  }
  report.line("\n" + padded("workload", name_width) + row("kernel", heads));
}

// A row for each Timing. The first continues a line that already has the name.
std::string rows(const std::string& name, double floor_milliseconds, std::vector<Timing> timings) {
  std::string text;
  for (Timing& timing : timings) {
    std::vector<std::string> cells;
    cells.reserve(operations.size() + 3);
    for (const Operation operation : operations) cells.push_back(describe(timing.of(operation)));
    const Samples& update = timing.of(Operation::update);
    cells.push_back(describe({floor_milliseconds}));
    cells.push_back(join(std::lround(100 * floor_milliseconds / kit::median(update)), "%"));
    if (Timing& first = timings.front(); &timing != &first) {
      cells.push_back(describe(kit::ratios(first.of(Operation::update), update)));
      text += "\n" + padded(name, name_width);
    }
    text += row(timing.kernel, cells);
  }
  return text;
}

}  // namespace

void time_workloads(kit::Gpu& gpu, const std::vector<Context>& contexts, const Options& options,
                    Report& report) {
  const Context& context = contexts.at(0);
  double bandwidth = 0;
  const bool has_bandwidth = report.measure("Copy bandwidth: ", [&] {
    Samples rates = kit::copy_bandwidth(gpu, context, options.scale);
    bandwidth = kit::median(rates);
    for (double& rate : rates) rate /= 1e9;
    return describe(rates) + " GB/s, read plus written";
  });
  if (!has_bandwidth) return;

  print_heads(contexts.size() > 1, report);
  for (const DType dtype : {DType::fp32, DType::fp16}) {
    kit::RunnerOptions settings;
    settings.dtype = dtype;
    settings.copy = kit::copy_on(gpu);
    // Many batches keep the rows out of the cache, which tables this small fit in anyway.
    if (options.scale < 0.01) settings.batches = 2;
    for (const kit::Workload& full : options.workloads) {
      const kit::Workload workload = options.shrunk(full);
      const std::string name = join(workload.name, " ", detail::name_of(dtype));
      report.measure(padded(name, name_width), [&] {
        require_room(gpu, kit::bytes_needed(context, workload, settings));
        kit::Runner runner(context, workload, settings);
        const double floor = kit::least_backward_bytes(runner) / bandwidth;
        return rows(name, 1e3 * floor, time_rounds(gpu, contexts, runner, options.rounds));
      });
    }
  }
}

void require_room(const kit::Gpu& gpu, int64_t bytes) {
  const std::string why_not = kit::why_no_room(gpu, bytes);
  if (!why_not.empty()) throw Skip(why_not);
}

}  // namespace rowgrad::gpu_check
