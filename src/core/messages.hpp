// What any layer may have to tell the user: errors for bad data, and the log.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "rowgrad/detail/layout.hpp"

namespace rowgrad::detail {

// Returns "table 3", or "table 3 ('users')".
std::string table_label(const Layout& layout, int64_t table);

// Puts what a kernel has found into words, so that every back end throws the same error.
[[noreturn]] void throw_fault(const Layout& layout, ErrorKind kind, const Fault& fault);
[[noreturn]] void throw_stale_plan();

// Reads the text of a variable that is on or off, and throws if it is neither.
bool parse_switch(std::string_view variable, std::string_view text);

// Whether ROWGRAD_LOG is on. It is read once, and without allocating, since a step may be first.
bool is_logging();
// Prints a line to stderr, unless the same line has been printed before.
void log_once(const std::string& line);

}  // namespace rowgrad::detail
