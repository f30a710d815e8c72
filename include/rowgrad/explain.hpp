// What this build can run, and what a call would take.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "rowgrad/context.hpp"
#include "rowgrad/detail/names.hpp"
#include "rowgrad/detail/select.hpp"
#include "rowgrad/limits.hpp"

namespace rowgrad {

const char* version();

// Context::backend and ROWGRAD_BACKEND take `name` or `backend`.
struct KernelInfo {
  std::string name;
  std::string backend;
  std::string grade;  // "stable", "experimental" or "debug"
  std::string summary;
  std::string missing;  // why it cannot run here; empty if it can
};

inline std::vector<KernelInfo> kernels() {
  std::vector<KernelInfo> list;
  for (const detail::Kernel& kernel : detail::catalog()) {
    list.push_back({kernel.name, kernel.backend, kernel.grade, kernel.summary, kernel.missing});
  }
  list.push_back({"checked", "checked", "debug",
                  "runs the chosen back end and the reference, and reports the first difference",
                  ""});
  return list;
}

// A call, described without any memory.
struct Query {
  std::string device{};  // "cpu"; empty means whatever the Context selects
  OptimizerKind optimizer = OptimizerKind::sgd;
  DType dtype = DType::fp32;
  std::vector<int64_t> widths{};
  Pooling pooling = Pooling::sum;
};

struct Explanation {
  std::string kernel;
  std::string reason;
};

namespace detail {

inline std::string reason_for(const Choice& choice) {
  const char* const sources[] = {"the Context names '", "ROWGRAD_BACKEND names '",
                                 "the default back end is '",
                                 "this build lacks Highway, so the reference stands in for '"};
  const bool by_backend = choice.name != choice.kernel->name && choice.source != Source::fallback;
  return join(sources[static_cast<int>(choice.source)], choice.name, "'",
              by_backend ? ", and this is its first kernel that can run here" : "", "; ",
              choice.kernel->summary,
              choice.checked ? "; each call is checked against the reference" : "");
}

}  // namespace detail

// Which kernel `update` would take, and why. It needs no device.
inline Explanation explain(const Context& context, const Query& query = {}) {
  detail::require_named(query.optimizer, "explain: the optimizer");
  detail::require_named(query.dtype, "explain: the dtype");
  detail::require_named(query.pooling, "explain: the pooling");
  for (const int64_t width : query.widths) {
    detail::require_range(width, 1, limits::width, "explain: the width");
  }
  detail::require(query.device.empty() || query.device == "cpu", "explain: unknown device '",
                  query.device, "'; valid ones: cpu");
  const detail::Choice choice = detail::choose(context);
  return {choice.kernel->name, detail::reason_for(choice)};
}

}  // namespace rowgrad
