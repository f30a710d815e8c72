// rowgrad_bench_keyed: what keyed and cached tables cost on the CPU.
#include <algorithm>
#include <array>
#include <cstdio>
#include <set>
#include <utility>

#include "kit/arguments.hpp"
#include "parts.hpp"
#include "rowgrad/rowgrad.hpp"

namespace rowgrad::bench {
namespace {

constexpr const char* usage = R"(usage: ./run bench-keyed [PARTS] [WORKLOADS] [FLAGS]

  steps     a warm keyed step beside a plain one, in tables that are young or full
  memory    the map's bytes a slot
  cache     the hit rate and traffic of a cache of a tenth, beside two models of LRU
  patterns  counters, multiples of powers of two and other regular keys, beside random ones
  churn     a million small steps of a table that is full and evicting

Without PARTS it runs them all. WORKLOADS are those of kit/workloads.ini, for `steps`
(default: zipf dlrm_v2 kaggle) and for `cache` (default: dlrm_v2).

  --threads=N  (default: OpenMP's)
  --scale=X    a fraction of the rows, the batch sizes and the steps (default: 1)
  --rounds=N   in which contenders take turns (default: 5)
  --cpu-time   times the process's CPU and not the wall, for one thread on a busy machine
)";

struct Part {
  const char* name;
  void (*run)(const KeyedSettings&);
  std::set<std::string> workloads{};
};

void run(const std::vector<std::string>& arguments) {
  const std::array<Part, 5> parts{{{"steps", time_steps, {"zipf", "dlrm_v2", "kaggle"}},
                                   {"memory", measure_memory},
                                   {"cache", measure_cache, {"dlrm_v2"}},
                                   {"patterns", time_patterns},
                                   {"churn", time_churn}}};
  const std::vector<kit::Workload> workloads = kit::standard_workloads();
  KeyedSettings settings;
  std::set<std::string> chosen_parts, chosen_workloads;
  for (const std::string& argument : arguments) {
    const std::string flag = argument.substr(0, argument.find('='));
    const std::string value = argument.substr(std::min(flag.size() + 1, argument.size()));
    const auto is_named = [&](const auto& each) { return argument == each.name; };
    if (argument == "--help") return static_cast<void>(std::fputs(usage, stdout));
    if (flag == "--threads") {
      settings.context.threads =
          static_cast<int>(kit::parse_integer(flag, value, 0, limits::threads));
    } else if (flag == "--scale") {
      settings.scale = kit::parse_scale(value);
    } else if (flag == "--rounds") {
      settings.rounds = static_cast<int>(kit::parse_integer(flag, value, 1, 1000));
    } else if (argument == "--cpu-time") {
      settings.clock = CLOCK_PROCESS_CPUTIME_ID;
    } else if (std::any_of(parts.begin(), parts.end(), is_named)) {
      chosen_parts.insert(argument);
    } else {
      detail::require(std::any_of(workloads.begin(), workloads.end(), is_named), "'", argument,
                      "' is no part, workload or flag; see --help");
      chosen_workloads.insert(argument);
    }
  }
  for (const Part& part : parts) {
    if (!chosen_parts.empty() && chosen_parts.count(part.name) == 0) continue;
    settings.workloads.clear();
    for (const kit::Workload& workload : workloads) {
      kit::Workload sized = kit::scaled(workload, {settings.scale, settings.scale});
      if ((chosen_workloads.empty() ? part.workloads : chosen_workloads).count(sized.name) > 0) {
        settings.workloads.push_back(std::move(sized));
      }
    }
    part.run(settings);
    std::puts("");
  }
}

}  // namespace
}  // namespace rowgrad::bench

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    rowgrad::bench::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "rowgrad_bench_keyed: %s\n", error.what());
    return 1;
  }
}
