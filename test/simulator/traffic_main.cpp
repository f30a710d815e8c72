// Prints the simulator's counts for each workload as a Markdown table.
#include <cmath>
#include <cstdio>
#include <string>

#include "simulator/traffic.hpp"

namespace rowgrad::simulator {
namespace {

constexpr const char* heading =
    "Counts from the lane simulator, for fp32 and row-wise Adagrad. They are not timings.\n"
    "Table, state, gradient and output: bytes / 32-byte sectors asked for, over the minimum. No\n"
    "cache is modelled. Scratch: the same for each lookup, without the vendor's sort.\n\n"
    "| Workload | Lanes | Call | Table | State | Gradient | Output | Scratch | Busy lanes "
    "| Busiest block | Launches |\n"
    "|---|---|---|---|---|---|---|---|---|---|---|\n";

void print_ratios(const Traffic& moved, const Traffic& unit) {
  if (moved.bytes == 0) {
    std::printf(" |");
    return;
  }
  std::printf(" %.2f / %.2f |", static_cast<double>(moved.bytes) / static_cast<double>(unit.bytes),
              static_cast<double>(moved.sectors) / static_cast<double>(unit.sectors));
}

void print_percent(double fraction) {
  std::isnan(fraction) ? std::printf(" |") : std::printf(" %.1f%% |", 100 * fraction);
}

void print_step(const kit::Workload& workload, int wave_size) {
  const StepCounts step = count_step(workload, wave_size);
  for (const CallCounts* call : {&step.forward, &step.plan, &step.update}) {
    std::printf("| %s | %d | %s |", workload.name.c_str(), wave_size, call->call);
    for (const Role role : {Role::table, Role::state, Role::gradient, Role::output}) {
      print_ratios(call->moved(role), call->least(role));
    }
    print_ratios(call->moved(Role::scratch), {step.lookups, step.lookups});
    print_percent(call->busy_lanes());
    print_percent(call->busiest_block_fraction());
    std::printf(" %zu |\n", call->launches.size());
  }
}

}  // namespace
}  // namespace rowgrad::simulator

int main() {
  using namespace rowgrad::simulator;  // NOLINT(google-build-using-namespace)
  add_metered_devices();
  std::printf("%s", heading);
  for (const rowgrad::kit::Workload& workload : small_workloads()) {
    for (const int wave_size : {32, 64}) print_step(workload, wave_size);
  }
}
