// Puts the catalog, and the choices made from it, into words. It decides nothing itself: it asks
// `resolve` and `hip_tuned::serves`, just as a real call does.
#include "runtime/explain.hpp"

#include <algorithm>

#include "core/messages.hpp"
#include "hip/serves.hpp"
#include "rowgrad/detail/names.hpp"

namespace rowgrad {
namespace detail {
namespace {

std::string origin_of(const Choice& choice) {
  const char* const sources[] = {"the Context names '", "ROWGRAD_BACKEND names '",
                                 "the default back end is '",
                                 "no tuned kernel can run here, so the reference stands in for '"};
  const std::string named = join(sources[static_cast<int>(choice.source)], choice.name, "'");
  if (const std::optional<Gate>& gate = choice.gate) {
    return join(named, ", and ", Gate::name, gate->on ? " is on by " : " is off by ",
                gate->origin());
  }
  const bool by_backend = choice.name != choice.kernel->name && choice.source != Source::fallback;
  return join(named, by_backend ? ", and this is its first kernel that can run here" : "");
}

// As much of a Layout as `serves` reads, for tables that lie where the tuned kernel wants them.
Layout layout_for(const Query& query, bool are_keyed) {
  Layout layout;
  layout.optimizer = query.optimizer;
  layout.has_max = query.pooling == Pooling::max;
  for (const int64_t width : query.widths) {
    TableLayout& table = layout.tables.emplace_back();
    table.width = static_cast<int32_t>(width);
    table.dtype = query.dtype;
    table.is_lean = true;
    table.slots_at = are_keyed ? 1 : 0;
  }
  return layout;
}

// Returns nothing for the CPU, and for an empty name.
std::string_view gpu_backend_of(std::string_view device) {
  const auto is = [device](std::string_view prefix) {
    return device.size() >= prefix.size() + 2 && device.substr(0, prefix.size()) == prefix &&
           device.find_first_not_of("0123456789abcdef", prefix.size()) == std::string_view::npos;
  };
  if (is("sm_")) return "cuda";
  if (is("gfx")) return "hip";
  require(device.empty() || device == "cpu", "explain: unknown device '", device,
          "'; valid ones: cpu, or a GPU's architecture, such as sm_90 or gfx942");
  return {};
}

}  // namespace

Explanation explain_choice(const Choice& choice, std::string_view architecture,
                           const Layout& layout) {
  const Kernel& kernel = *choice.kernel;
  const char* const checked = choice.checked ? "; each call is checked against the reference" : "";
  if (std::string_view(kernel.name) == Gate::kernel) {
    if (const hip_tuned::Verdict verdict = hip_tuned::serves(architecture, layout); !verdict) {
      return {"gpu_generic",
              join(origin_of(choice), ", but hip_tuned does not serve ", verdict.text(), checked)};
    }
  }
  return {kernel.name, join(origin_of(choice), "; ",
                            kernel.plain != nullptr ? kernel.summary : kernel.missing, checked)};
}

Explanation explain_choice(const Choice& choice, const Query& query) {
  Explanation answer = explain_choice(choice, query.device, layout_for(query, false));
  if (answer.kernel != Gate::kernel) return answer;
  // A Query cannot say whether its tables are keyed, so the answer covers both cases.
  const hip_tuned::Verdict keyed = hip_tuned::serves(query.device, layout_for(query, true));
  if (!keyed) answer.reason += join("; but it would not serve ", keyed.text());
  return answer;
}

void log_choice(const Call& call, const Choice& choice) {
  if (!is_logging()) return;
  const std::string architecture = choice.backend().architecture(call.context);
  const Explanation answer = explain_choice(choice, architecture, call.layout);
  log_once(join("update on ", architecture, " takes ", answer.kernel, ": ", answer.reason));
}

}  // namespace detail

std::vector<KernelInfo> kernels() {
  std::vector<KernelInfo> list;
  for (const detail::Kernel& kernel : detail::catalog()) {
    list.push_back({kernel.name, kernel.backend, kernel.grade, kernel.summary, kernel.why_not()});
  }
  list.push_back({"checked", "checked", "debug",
                  "runs the chosen back end and the reference, and reports the first difference",
                  ""});
  return list;
}

std::vector<GateInfo> gates(const Context& context) {
  using detail::Gate;
  const Span<const detail::Kernel> all = detail::catalog();
  const bool compiled = std::any_of(all.begin(), all.end(), [](const detail::Kernel& kernel) {
    return std::string_view(kernel.name) == Gate::kernel && kernel.plain != nullptr;
  });
  const Gate gate = Gate::of(context, detail::environment());
  return {{Gate::name, compiled, gate.on, gate.origin()}};
}

Explanation explain(const Context& context, const Query& query) {
  using namespace detail;
  require_named(query.optimizer, "explain: the optimizer");
  require_named(query.dtype, "explain: the dtype");
  require_named(query.pooling, "explain: the pooling");
  for (const int64_t width : query.widths) {
    require_range(width, 1, limits::width, "explain: the width");
  }
  if (const std::string_view gpu = gpu_backend_of(query.device); !gpu.empty()) {
    // The GPU need not be here, so its driver is not asked.
    std::vector<Kernel> its_kernels;
    for (const Kernel& kernel : catalog()) {
      if (kernel.backend == gpu) its_kernels.emplace_back(kernel).probe = nullptr;
    }
    return explain_choice(resolve(context, environment(), its_kernels, gpu), query);
  }
  const Choice choice = resolve(context);
  Query here = query;
  here.device = choice.backend().architecture(context);
  require(query.device.empty() || here.device == "cpu", "explain: '", choice.name,
          "' does not run on the cpu");
  return explain_choice(choice, here);
}

}  // namespace rowgrad
