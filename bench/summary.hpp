// The table that ends rowgrad_bench's output.
#pragma once

#include <benchmark/benchmark.h>

#include <map>
#include <string>
#include <vector>

namespace rowgrad::bench {

// Passes each run on to Google Benchmark's own reporter, then prints medians and ratios.
class SummaryReporter : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& context) override { return display_->ReportContext(context); }
  void ReportRuns(const std::vector<Run>& runs) override;
  void Finalize() override;

 private:
  void print(std::ostream& out);

  BenchmarkReporter* display_ = benchmark::CreateDefaultDisplayReporter();  // the library owns it
  std::vector<std::string> workloads_;                                      // as they ran
  std::map<std::string, std::vector<double>> milliseconds_;                 // by name, then round
  std::map<std::string, double> scratch_bytes_;                             // by workload
};

}  // namespace rowgrad::bench
