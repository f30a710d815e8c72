#include "summary.hpp"

#include <algorithm>
#include <iomanip>
#include <iostream>

#include "kit/runner.hpp"
#include "kit/samples.hpp"

namespace rowgrad::bench {
namespace {

constexpr int name_width = 15;
constexpr int cell_width = 14;

}  // namespace

void SummaryReporter::ReportRuns(const std::vector<Run>& runs) {
  display_->ReportRuns(runs);
  for (const Run& run : runs) {
    if (run.run_type != Run::RT_Iteration) continue;
    const std::string& name = run.run_name.function_name;
    const std::string workload = name.substr(0, name.find('/'));
    if (scratch_bytes_.count(workload) == 0) workloads_.push_back(workload);
    double& scratch = scratch_bytes_[workload];
    scratch = std::max(scratch, run.counters.at("scratch_bytes").value);
    milliseconds_[name].push_back(1e3 * run.real_accumulated_time /
                                  static_cast<double>(run.iterations));
  }
}

void SummaryReporter::Finalize() {
  display_->Finalize();
  // JSON and CSV keep the standard output to themselves.
  const bool for_people = dynamic_cast<benchmark::ConsoleReporter*>(display_) != nullptr;
  if (!workloads_.empty()) print(for_people ? std::cout : std::cerr);
}

void SummaryReporter::print(std::ostream& out) {
  const auto label = [&](const std::string& text) {
    out << '\n' << std::left << std::setw(name_width) << text << std::right;
  };
  const auto cell = [&](const std::string& text) { out << std::setw(cell_width) << text; };

  out << "\nMilliseconds a call: the median of the rounds ~ half their range";
  label("workload");
  for (const char* operation : kit::operation_names) cell(operation);
  cell("floor");
  cell("with gradient");
  cell("scratch MB");
  out << "  backward / floor  / with gradient";
  for (const std::string& workload : workloads_) {
    label(workload);
    for (const char* operation : kit::operation_names) {
      cell(kit::describe(milliseconds_[workload + "/" + operation]));
    }
    cell(kit::describe(milliseconds_[workload + "/floor"]));
    cell(kit::describe(milliseconds_[workload + "/gradient_floor"]));
    cell(kit::describe({scratch_bytes_[workload] / 1e6}));
    for (const char* floor : {"/floor", "/gradient_floor"}) {
      out << "    ";
      cell(kit::describe(
          kit::ratios(milliseconds_[workload + "/backward"], milliseconds_[workload + floor])));
    }
  }
  const kit::Samples skew =
      kit::ratios(milliseconds_["hot_row/backward"], milliseconds_["uniform/backward"]);
  if (!skew.empty()) out << "\n\nbackward, hot_row / uniform: " << kit::describe(skew);
  out << '\n';
}

}  // namespace rowgrad::bench
