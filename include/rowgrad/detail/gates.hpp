// Feature gates. A gate lets a back end take a kernel that it would otherwise leave alone.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>

#include "rowgrad/context.hpp"
#include "rowgrad/error.hpp"
#include "rowgrad/types.hpp"

namespace rowgrad::detail {

// Where a choice came from.
enum class Source : uint8_t { context, environment, by_default, fallback };

struct Gate {
  using Override = std::optional<bool> Context::*;

  const char* name;  // of its CMake option and its environment variable
  const char* backend;
  const char* kernel;
  Override override;
  bool by_default;
  std::string_view environment;  // the variable's text; empty if it is not set
};

// Their variables are read once.
Span<const Gate> known_gates();
// The same for ROWGRAD_LOG.
bool logs_choices();

inline bool parse_switch(std::string_view variable, std::string_view text) {
  const auto is = [text](std::string_view word) {
    return std::equal(text.begin(), text.end(), word.begin(), word.end(), [](char a, char b) {
      return (a >= 'A' && a <= 'Z' ? a - 'A' + 'a' : a) == b;
    });
  };
  if (is("1") || is("on") || is("true")) return true;
  require(is("0") || is("off") || is("false"), variable, " is '", text,
          "', but must be 1, on or true, or else 0, off or false");
  return false;
}

struct GateState {
  const Gate* gate = nullptr;
  bool on = false;
  Source source = Source::by_default;

  const char* origin() const {
    if (source == Source::context) return "the Context";
    return source == Source::environment ? "the environment" : "default";
  }
};

// Pure. The Context wins over the environment.
inline GateState state_of(const Gate& gate, const Context& context) {
  if (const std::optional<bool>& given = context.*gate.override) {
    return {&gate, *given, Source::context};
  }
  if (gate.environment.empty()) return {&gate, gate.by_default, Source::by_default};
  return {&gate, parse_switch(gate.name, gate.environment), Source::environment};
}

}  // namespace rowgrad::detail
