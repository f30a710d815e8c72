#include "gpu_check/checker.hpp"

#include <algorithm>
#include <sstream>

#include "gpu_check/cases.hpp"
#include "gpu_check/timing.hpp"
#include "kit/selftest.hpp"

namespace rowgrad::gpu_check {
namespace {

using detail::join;

// The reference has one thread, so the workloads are compared with it at a fraction of their size.
struct Comparison {
  OptimizerKind optimizer;
  DType dtype;
  kit::Scale scale;
};
constexpr Comparison comparisons[] = {
    {OptimizerKind::rowwise_adagrad, DType::fp32, kit::comparison_scale},
    {OptimizerKind::rowwise_adagrad, DType::fp16, {1.0 / 512, 1.0 / 64}},
    {OptimizerKind::adam, DType::bf16, {1.0 / 512, 1.0 / 64}},
};

// Each step's result is written as it ends, so a crash loses few.
constexpr int cases_per_step = 100;

void require_selftest(const Context& context, const kit::SelftestOptions& options) {
  std::ostringstream stream;
  if (kit::run_selftest(context, options, stream)) return;
  // A report keeps only the first few lines. So the summary moves to the front, from its place
  // before the digest.
  std::string log = stream.str();
  log.erase(log.rfind("digest: "));
  const size_t summary = log.rfind('\n', log.size() - 2) + 1;
  throw Error(ErrorKind::mismatch, log.substr(summary) + log.substr(0, summary));
}

void check_cases(const Context& context, const Options& options, Report& report) {
  for (int done = 0; done < options.cases; done += cases_per_step) {
    const kit::SelftestOptions own{std::min(cases_per_step, options.cases - done),
                                   options.seed + static_cast<uint64_t>(done)};
    report.step(join("generated cases, seeds ", own.seed, " to ", own.seed + own.cases - 1),
                [&] { require_selftest(context, own); });
  }
  // One case is asked for to repeat a seed.
  if (options.cases == 1) return;
  report.step("keyed and cached tables",
              [&] { check_maps(context, std::min(int64_t{20} * options.cases, int64_t{20000})); });
}

void check_workloads(const Context& context, const Options& options, Report& report) {
  for (const Comparison& comparison : comparisons) {
    for (const kit::Workload& workload : options.workloads) {
      const std::string name = join(workload.name, ", ", detail::name_of(comparison.optimizer),
                                    ", ", detail::name_of(comparison.dtype));
      report.step(name, [&] {
        kit::compare_with_reference(context, options.shrunk(workload, comparison.scale),
                                    {{comparison.optimizer}, comparison.dtype});
      });
    }
  }
}

void check_side(kit::Gpu& gpu, const Context& context, const Options& options, Report& report) {
  if (options.has(Part::cases)) check_cases(context, options, report);
  if (options.has(Part::workloads)) check_workloads(context, options, report);
  if (options.has(Part::large_table)) {
    report.step("a table past 4 GiB", [&] {
      require_room(gpu, large_table_bytes);
      check_large_table(context);
    });
  }
  if (options.has(Part::graphs)) {
    report.step("graph replay", [&] { check_graph_replay(gpu, context); });
    report.step("a replayed sort",
                [&] { check_replayed_sort(gpu, context, int64_t{2000} * options.cases); });
  }
}

std::string why_gate_is_idle(const Context& open, const std::string& architecture) {
  try {
    const Explanation explanation = explain(open, {architecture});
    return explanation.kernel == detail::Gate::kernel ? "" : explanation.reason;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unavailable) throw;
    return error.what();
  }
}

}  // namespace

std::vector<Side> sides_of(const std::string& backend, const std::string& architecture) {
  if (backend != detail::Gate::backend) return {{backend, Context{backend}}};
  Side off{join(backend, " with ", detail::Gate::name, " off"), Context{backend}};
  Side on{join(backend, " with ", detail::Gate::name, " on"), Context{backend}};
  off.context.hip_backward = false;
  on.context.hip_backward = true;
  on.missing = why_gate_is_idle(on.context, architecture);
  return {off, on};
}

void describe_gpu(const kit::Gpu& gpu, const Context& context, std::ostream& out) {
  const kit::GpuFacts facts = gpu.facts();
  out << "gpu:       " << facts.name << " (" << detail::backend_for(context).architecture(context)
      << ", " << facts.multiprocessors << " multiprocessors, " << (gpu.free_bytes() >> 20)
      << " MiB free)\nruntime:   " << facts.versions << "\nrowgrad:   " << version() << '\n';
}

bool run(kit::Gpu& gpu, const std::vector<Side>& sides, const Options& options, std::ostream& out) {
  Report report(out);
  std::vector<Context> contexts;
  for (const Side& side : sides) {
    if (!side.missing.empty()) {
      report.step(side.name, [&] { throw Skip(side.missing); });
      continue;
    }
    contexts.push_back(side.context);
    contexts.back().stream = gpu.stream();
    if (options.only == Part::timings) continue;
    report.line("Checking " + side.name);
    check_side(gpu, contexts.back(), options, report);
  }
  if (options.has(Part::timings) && !contexts.empty())
    time_workloads(gpu, contexts, options, report);
  return report.finish();
}

}  // namespace rowgrad::gpu_check
