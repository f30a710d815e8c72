// From a Context to the kernel that serves its calls. src/runtime/select.cpp has the rules.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "rowgrad/context.hpp"
#include "rowgrad/detail/backend.hpp"

namespace rowgrad::detail {

// One implementation of the calls. The catalog lists those that were not built too, so that asking
// for one gets a helpful error.
struct Kernel {
  const char* name;
  const char* backend;
  const char* grade;  // "stable", "experimental" or "debug"
  const char* summary;
  const Backend* plain = nullptr;    // null if it was not built, or this CPU cannot run it
  const char* missing = "";          // and then why not
  const Backend* checked = nullptr;  // the same, compared with the reference at each call
  // Asks a GPU's driver why no device can be used. A program that names no GPU never starts one.
  const char* (*probe)() = nullptr;

  const char* why_not() const { return plain != nullptr && probe != nullptr ? probe() : missing; }
  bool can_run() const { return plain != nullptr && *why_not() == '\0'; }
};

// All kernels, with each back end's best first.
Span<const Kernel> catalog();
// Adds a kernel from outside the library, such as the tests' simulator.
void add_kernel(Kernel kernel);
// Fills in a GPU kernel that the catalog lists as not built, since the Python package links those
// apart from the library. Other threads may be making calls.
void supply_kernel(std::string_view backend, std::string_view name, const Backend& plain,
                   const char* (*probe)());

// Of the kernels with this name or back end, returns the first that can run, or else the first that
// was built, or else the first. Returns null if there is none.
const Kernel* find_kernel(std::string_view name, Span<const Kernel> kernels);

// The variables that choose a kernel. One that is not set is empty.
struct Environment {
  std::string_view backend{};       // ROWGRAD_BACKEND
  std::string_view hip_backward{};  // ROWGRAD_HIP_BACKWARD
};

// This process's variables, which are read once.
Environment environment();

// Who made a choice. `fallback` is the reference standing in for a CPU back end that was not built.
enum class Source : uint8_t { context, environment, by_default, fallback };

// The switch that lets the back end "hip" take its tuned kernel.
struct Gate {
  static constexpr const char* name = "ROWGRAD_HIP_BACKWARD";
  static constexpr const char* backend = "hip";
  static constexpr const char* kernel = "hip_tuned";

  bool on;
  Source source;

  static Gate of(const Context& context, const Environment& variables);
  const char* origin() const;
};

struct Choice {
  const Kernel* kernel;
  bool checked;
  Source source;
  std::string_view name;       // as it was asked for
  std::optional<Gate> gate{};  // if the gate had a say

  const Backend& backend() const { return checked ? *kernel->checked : *kernel->plain; }
};

// Picks one of `kernels`, or throws. `explain` can name a back end as `assumed`: that is then the
// default, and its kernels count as able to run, since the question is about another machine.
Choice resolve(const Context& context, const Environment& variables, Span<const Kernel> kernels,
               std::string_view assumed = {});
// The same, with this process's variables and the catalog. Only its first call allocates.
Choice resolve(const Context& context);

inline const Backend& backend_for(const Context& context) { return resolve(context).backend(); }

// Under ROWGRAD_LOG, prints which kernel an update takes and why.
void log_choice(const Call& call, const Choice& choice);

}  // namespace rowgrad::detail
