#include "gpu_check/checker.hpp"

#include <sstream>

#include "gpu_check/cases.hpp"
#include "gpu_check/timing.hpp"
#include "selftest/selftest.hpp"

namespace rowgrad::gpu_check {
namespace {

using detail::join;

// The reference has one thread, which is what limits these.
struct Comparison {
  OptimizerKind optimizer;
  DType dtype;
  bench::Scale scale;
};
constexpr Comparison comparisons[] = {
    {OptimizerKind::rowwise_adagrad, DType::fp32, bench::comparison_scale},
    {OptimizerKind::rowwise_adagrad, DType::fp16, {1.0 / 512, 1.0 / 64}},
    {OptimizerKind::adam, DType::bf16, {1.0 / 512, 1.0 / 64}},
};

void describe_gpu(const bench::Gpu& gpu, const Context& context, Report& report) {
  const bench::GpuFacts facts = gpu.facts();
  report.line(join("gpu:       ", facts.name, " (",
                   detail::backend_for(context).architecture(context), ", ", facts.multiprocessors,
                   " multiprocessors, ", gpu.free_bytes() >> 20, " MiB free)"));
  report.line(join("runtime:   ", facts.versions));
  report.line(join("rowgrad:   ", version()));
}

void run_selftest(const Context& context, int cases) {
  std::ostringstream stream;
  if (selftest::run(context, {cases}, stream)) return;
  // The summary is the last line, and a report keeps only the first few.
  const std::string log = stream.str();
  const size_t summary = log.rfind('\n', log.size() - 2) + 1;
  throw Error(ErrorKind::mismatch, log.substr(summary) + log.substr(0, summary));
}

bool check_side(bench::Gpu& gpu, const Context& context, const Options& options, Report& report) {
  bool passed = report.step(join(options.cases, " generated cases against the reference"),
                            [&] { run_selftest(context, options.cases); });
  for (const Comparison& comparison : comparisons) {
    const std::string name =
        join("workloads against the reference: ", detail::name_of(comparison.optimizer), ", ",
             detail::name_of(comparison.dtype));
    passed &= report.step(name, [&] {
      for (const bench::Workload& workload : options.workloads) {
        bench::compare_with_reference(context, bench::scaled(workload, comparison.scale),
                                      {{comparison.optimizer}, comparison.dtype});
      }
    });
  }
  passed &= report.step("a table past 4 GiB", [&] {
    require_room(gpu, large_table_bytes);
    check_large_table(context);
  });
  passed &= report.step("graph replay", [&] {
    check_graph_replay(gpu, context);
    check_replayed_sort(gpu, context, int64_t{2000} * options.cases);
  });
  return passed;
}

std::string why_gate_is_idle(const detail::Gate& gate, const Context& open,
                             const std::string& architecture) {
  try {
    const Explanation explanation = explain(open, {architecture});
    return explanation.kernel == gate.kernel ? "" : explanation.reason;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unavailable) throw;
    return error.what();
  }
}

}  // namespace

std::vector<Side> sides_of(const std::string& backend, const std::string& architecture) {
  for (const detail::Gate& gate : detail::known_gates()) {
    if (backend != gate.backend) continue;
    Side off{join(backend, " with ", gate.name, " off"), Context{backend}};
    Side on{join(backend, " with ", gate.name, " on"), Context{backend}};
    off.context.*gate.override = false;
    on.context.*gate.override = true;
    on.missing = why_gate_is_idle(gate, on.context, architecture);
    return {off, on};
  }
  return {{backend, Context{backend}}};
}

bool run(bench::Gpu& gpu, const std::vector<Side>& sides, const Options& options,
         std::ostream& out) {
  Report report(out);
  describe_gpu(gpu, sides.at(0).context, report);
  std::vector<Context> correct;
  for (const Side& side : sides) {
    report.line("\nChecking " + side.name);
    Context context = side.context;
    context.stream = gpu.stream();
    if (!side.missing.empty()) {
      report.step("every check", [&] { throw Skip(side.missing); });
    } else if (check_side(gpu, context, options, report)) {
      correct.push_back(context);
    } else {
      report.line("  It failed, so it is not timed.");
    }
  }
  if (!correct.empty()) time_workloads(gpu, correct, options.workloads, options.rounds, report);
  return report.finish();
}

}  // namespace rowgrad::gpu_check
