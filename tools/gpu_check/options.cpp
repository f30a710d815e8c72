#include "gpu_check/options.hpp"

#include <algorithm>
#include <limits>

#include "kit/arguments.hpp"
#include "rowgrad/error.hpp"

namespace rowgrad::gpu_check {
namespace {

using detail::join;
using kit::UsageError;

constexpr uint64_t most_repeats = 100000;

size_t index_of(const std::string& name, const std::vector<std::string>& names,
                const char* option) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found != names.end()) return static_cast<size_t>(found - names.begin());
  std::string message = join(option, " is '", name, "', but must be one of:");
  for (const std::string& each : names) message += " " + each;
  throw UsageError(message);
}

}  // namespace

kit::Workload Options::shrunk(const kit::Workload& workload, const kit::Scale& own) const {
  return kit::scaled(workload, {std::min(own.rows, scale), std::min(own.batch, scale)});
}

Options parse_options(const std::vector<std::string>& words) {
  Options options;
  const kit::Arguments arguments({{"--only", "", "", ""},
                                  {"--seed", "", join(options.seed), ""},
                                  {"--cases", "", join(options.cases), ""},
                                  {"--workload", "", "", ""},
                                  {"--scale", "", "1", ""},
                                  {"--rounds", "", join(options.rounds), ""}},
                                 words);
  options.seed = arguments.number("--seed", 0, std::numeric_limits<int64_t>::max());
  options.cases = static_cast<int>(arguments.number("--cases", 1, most_repeats));
  options.rounds = static_cast<int>(arguments.number("--rounds", 1, most_repeats));
  options.scale = kit::parse_scale(arguments.text("--scale"));
  if (const std::string& name = arguments.text("--only"); !name.empty()) {
    options.only = static_cast<Part>(
        index_of(name, {"cases", "workloads", "large-table", "graphs", "timings"}, "--only"));
  }
  if (const std::string& name = arguments.text("--workload"); !name.empty()) {
    std::vector<std::string> names;
    names.reserve(options.workloads.size());
    for (const kit::Workload& workload : options.workloads) names.push_back(workload.name);
    options.workloads = {options.workloads[index_of(name, names, "--workload")]};
  }
  return options;
}

}  // namespace rowgrad::gpu_check
