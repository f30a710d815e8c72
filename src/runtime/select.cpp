// The resolver, which every call and `explain` go through. Its rules are:
//
// 1. The name is the Context's, or else ROWGRAD_BACKEND's, or else "cpu". A "checked" in front of
//    either of the first two asks for the comparison with the reference.
// 2. A kernel's name means that kernel, and a back end's name its best kernel that can run. What
//    was asked for is never replaced: if it cannot run, that is an error.
// 3. For "hip", the gate decides between the shared kernels and the tuned one. The tuned one still
//    leaves some updates to the shared ones: see hip/serves.hpp.
#include "rowgrad/detail/select.hpp"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>

#include "core/messages.hpp"

namespace rowgrad::detail {
namespace {

// Takes "checked" or "checked:" off the front of a name, and says whether it was there.
bool strip_checked(std::string_view& name) {
  constexpr std::string_view prefix = "checked:";
  if (name != "checked" && name.substr(0, prefix.size()) != prefix) return false;
  name.remove_prefix(name == "checked" ? name.size() : prefix.size());
  return true;
}

std::string valid_names(Span<const Kernel> kernels) {
  std::string list;
  for (const Kernel& kernel : kernels) {
    for (const char* name : {kernel.backend, kernel.name}) {
      if ((" " + list).find(join(" ", name, ",")) == std::string::npos) list += join(name, ", ");
    }
  }
  return list + "checked, checked:NAME";
}

void apply_gate(Choice& choice, Gate gate, Span<const Kernel> kernels) {
  choice.gate = gate;
  const Kernel* const kernel = find_kernel(gate.on ? Gate::kernel : Gate::backend, kernels);
  if (gate.on && kernel->plain == nullptr) {
    throw Error(ErrorKind::unavailable,
                join(Gate::name, " is turned on by ", gate.origin(), ", but ", kernel->missing));
  }
  choice.kernel = kernel;
}

}  // namespace

const Kernel* find_kernel(std::string_view name, Span<const Kernel> kernels) {
  const Kernel* unusable = nullptr;
  for (const Kernel& kernel : kernels) {
    if (name != kernel.name && name != kernel.backend) continue;
    if (kernel.can_run()) return &kernel;
    if (unusable == nullptr || (unusable->plain == nullptr && kernel.plain != nullptr)) {
      unusable = &kernel;
    }
  }
  return unusable;
}

Environment environment() {
  // The copies are never freed, since a static destructor may still make a call.
  const auto read = [](const char* name) {
    const char* const value = std::getenv(name);
    return std::string(value != nullptr ? value : "");
  };
  static const auto* const texts =
      new std::array{read("ROWGRAD_BACKEND"), read("ROWGRAD_HIP_BACKWARD")};
  return {(*texts)[0], (*texts)[1]};
}

Gate Gate::of(const Context& context, const Environment& variables) {
  if (context.hip_backward) return {*context.hip_backward, Source::context};
  if (variables.hip_backward.empty()) return {false, Source::by_default};
  return {parse_switch(name, variables.hip_backward), Source::environment};
}

const char* Gate::origin() const {
  if (source == Source::context) return "the Context";
  return source == Source::environment ? "the environment" : "default";
}

Choice resolve(const Context& context, const Environment& variables, Span<const Kernel> kernels,
               std::string_view assumed) {
  std::string_view asked = context.backend, preset = variables.backend;
  const bool asks_checked = strip_checked(asked);
  Choice choice{nullptr, strip_checked(preset) || asks_checked, Source::context, asked};
  if (asked.empty()) {
    // A variable that was set for this machine's back end says nothing about an assumed one.
    const bool is_preset =
        assumed.empty() ? !preset.empty() : find_kernel(preset, kernels) != nullptr;
    choice.source = is_preset ? Source::environment : Source::by_default;
    choice.name = is_preset ? preset : (assumed.empty() ? "cpu" : assumed);
  }

  choice.kernel = find_kernel(choice.name, kernels);
  const char* const from = choice.source == Source::environment ? " in ROWGRAD_BACKEND" : "";
  if (choice.kernel == nullptr) {
    require(assumed.empty(), "explain: this device needs the back end '", assumed,
            "' or one of its kernels, not '", choice.name, "'");
    throw Error(ErrorKind::argument, join("unknown back end '", choice.name, "'", from,
                                          "; valid names: ", valid_names(kernels)));
  }
  if (assumed.empty() && !choice.kernel->can_run()) {
    if (choice.source != Source::by_default) {
      throw Error(ErrorKind::unavailable, join("back end '", choice.name, "'", from,
                                               " is not available: ", choice.kernel->why_not()));
    }
    choice.kernel = find_kernel("reference", kernels);
    choice.source = Source::fallback;
  }

  // The gate has a say when the name is "hip", and none when a kernel is named. The exception is a
  // HIP kernel that the environment has named: the Context's switch overrides that.
  const bool overrides = choice.source == Source::environment && context.hip_backward &&
                         std::string_view(choice.kernel->backend) == Gate::backend;
  if (choice.name == Gate::backend || overrides) {
    apply_gate(choice, Gate::of(context, variables), kernels);
  }
  return choice;
}

Choice resolve(const Context& context) {
  const Choice choice = resolve(context, environment(), catalog());
  if (choice.source == Source::fallback) {
    static std::once_flag once;
    std::call_once(once, [] {
      std::fprintf(stderr, "rowgrad: warning: using the slow reference back end: %s\n",
                   find_kernel("cpu", catalog())->missing);
    });
  }
  return choice;
}

}  // namespace rowgrad::detail
