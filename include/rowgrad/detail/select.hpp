// From a name to a kernel.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "rowgrad/context.hpp"
#include "rowgrad/detail/backend.hpp"
#include "rowgrad/detail/gates.hpp"
#include "rowgrad/error.hpp"

namespace rowgrad::detail {

// A catalog lists these, the preferred kernel of each back end first.
struct Kernel {
  const char* name;
  const char* backend;
  const char* grade;  // "stable", "experimental" or "debug"
  const char* summary;
  const Backend* plain = nullptr;    // null where the kernel cannot run
  const char* missing = "";          // and then why not
  const Backend* checked = nullptr;  // the same, compared with the reference at each call
  // Asks a GPU's driver why no device can be used. A program that names no GPU never starts one.
  const char* (*probe)() = nullptr;

  const char* why_not() const { return plain != nullptr && probe != nullptr ? probe() : missing; }
  bool can_run() const { return plain != nullptr && *why_not() == '\0'; }
};

struct Choice {
  const Kernel* kernel;
  bool checked;
  Source source;
  std::string_view name;  // as it was asked for
  GateState gate{};       // of the back end's gate, if it has one and had a say

  const Backend& backend() const { return checked ? *kernel->checked : *kernel->plain; }
};

Span<const Kernel> catalog();
// For kernels from outside the library, such as the tests' simulator. Call it before any other.
void add_kernel(Kernel kernel);
// ROWGRAD_BACKEND, read once.
std::string_view environment_backend();
void warn_of_fallback();
// Prints which kernel an update takes and why, unless it has printed the same before.
void log_choice(const Call& call, const Choice& choice);

// Takes "checked" or "checked:" off the front of a name, and says whether it was there.
inline bool strip_checked(std::string_view& name) {
  constexpr std::string_view prefix = "checked:";
  if (name != "checked" && name.substr(0, prefix.size()) != prefix) return false;
  name.remove_prefix(name == "checked" ? name.size() : prefix.size());
  return true;
}

inline std::string valid_names(Span<const Kernel> kernels) {
  std::string list;
  for (const Kernel& kernel : kernels) {
    for (const char* name : {kernel.backend, kernel.name}) {
      if ((" " + list).find(join(" ", name, ",")) == std::string::npos) list += join(name, ", ");
    }
  }
  return list + "checked, checked:NAME";
}

// The first kernel of this name or back end that can run, else the first that was built, else the
// first, else null.
inline const Kernel* find_kernel(std::string_view name, Span<const Kernel> kernels) {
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

// Pure. The Context's name wins over the environment's; "checked" in either checks that choice.
inline Choice select(std::string_view requested, std::string_view environment,
                     Span<const Kernel> kernels) {
  const bool asked_checked = strip_checked(requested);
  Choice choice{nullptr, strip_checked(environment) || asked_checked, Source::context, requested};
  if (requested.empty()) {
    choice.source = environment.empty() ? Source::by_default : Source::environment;
    choice.name = environment.empty() ? "cpu" : environment;
  }
  choice.kernel = find_kernel(choice.name, kernels);
  const char* from = choice.source == Source::environment ? " in ROWGRAD_BACKEND" : "";
  if (choice.kernel == nullptr) {
    throw Error(ErrorKind::argument, join("unknown back end '", choice.name, "'", from,
                                          "; valid names: ", valid_names(kernels)));
  }
  if (choice.kernel->plain == nullptr && choice.source == Source::by_default) {
    choice.kernel = find_kernel("reference", kernels);
    choice.source = Source::fallback;
  }
  if (!choice.kernel->can_run()) {
    throw Error(ErrorKind::unavailable, join("back end '", choice.name, "'", from,
                                             " is not available: ", choice.kernel->why_not()));
  }
  return choice;
}

// The kernel behind a gate: one that was built, if there is one.
inline const Kernel* gated_kernel(const Gate& gate, Span<const Kernel> kernels) {
  const Kernel* found = nullptr;
  for (const Kernel& kernel : kernels) {
    const bool is_better = found == nullptr || kernel.plain != nullptr;
    if (std::string_view(kernel.name) == gate.kernel && is_better) found = &kernel;
  }
  return found;
}

// Pure. A gate has a say where a back end was named, and not one of its kernels; but an override
// in the Context wins over a kernel that the environment named.
inline Choice pass_gates(Choice choice, const Context& context, Span<const Gate> gates,
                         Span<const Kernel> kernels) {
  for (const Gate& gate : gates) {
    const bool overrides = choice.source == Source::environment && context.*gate.override &&
                           std::string_view(choice.kernel->backend) == gate.backend;
    if (choice.name != gate.backend && !overrides) continue;
    choice.gate = state_of(gate, context);
    if (!choice.gate.on) {
      if (overrides) choice.kernel = find_kernel(gate.backend, kernels);
      continue;
    }
    const Kernel* const kernel = gated_kernel(gate, kernels);
    if (kernel->plain != nullptr) {
      choice.kernel = kernel;
    } else if (choice.gate.source != Source::by_default) {
      throw Error(ErrorKind::unavailable, join(gate.name, " is turned on by ", choice.gate.origin(),
                                               ", but ", kernel->missing));
    }
  }
  return choice;
}

inline Choice choose(const Context& context) {
  const Choice choice = select(context.backend, environment_backend(), catalog());
  if (choice.source == Source::fallback) warn_of_fallback();
  return pass_gates(choice, context, known_gates(), catalog());
}

inline const Backend& backend_for(const Context& context) { return choose(context).backend(); }

}  // namespace rowgrad::detail
