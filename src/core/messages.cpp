#include "core/messages.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>

#include "core/map.hpp"

namespace rowgrad::detail {

std::string to_text(float value) {
  char text[32];
  std::snprintf(text, sizeof text, "%g", static_cast<double>(value));
  return text;
}

std::string table_label(const Layout& layout, int64_t table) {
  const std::string& name = layout.given_tables[table].name;
  return join("table ", table, name.empty() ? "" : " ('" + name + "')");
}

void throw_fault(const Layout& layout, ErrorKind kind, const Fault& fault) {
  const int32_t table = layout.features[fault.feature].table;
  if (kind == ErrorKind::table_full || kind == ErrorKind::candidates_full) {
    const bool is_rows = kind == ErrorKind::table_full;
    throw Error(kind,
                join(table_label(layout, table), " would need ", fault.position,
                     is_rows ? " rows" : " candidates for admission", " at once, but has room for ",
                     fault.value, "; nothing has changed"),
                fault);
  }
  const std::optional<Mapping>& mapping = layout.given_tables[table].mapping;
  const int64_t rows = mapping && mapping->home ? mapping->home->rows : layout.tables[table].rows;
  const std::string where = join(" at position ", fault.position, " (feature ", fault.feature,
                                 fault.batch > 0 ? join(", batch ", fault.batch) : "", ")");
  if (kind == ErrorKind::bad_id) {
    const int64_t id = mapping && fault.value == first_id_outside ? rows : fault.value;
    throw Error(
        kind,
        join("id ", id, where, " is outside ", table_label(layout, table), ", which has ", rows,
             " rows",
             mapping && !mapping->home ? "; pass a keyed table's keys to map_keys first" : ""),
        {fault.batch, fault.feature, fault.position, id});
  }
  const bool is_sequence = layout.features[fault.feature].pooling == Pooling::sequence;
  throw Error(kind,
              join("offset ", fault.value, where, " for ", table_label(layout, table),
                   " is bad: offsets must not be negative, decrease or pass the end of the ids",
                   is_sequence ? ", and a sequence's bag holds at most one id" : ""),
              fault);
}

void throw_stale_plan() {
  throw Error(ErrorKind::argument,
              "the plan's workspace has been used for something else since; plan again");
}

bool parse_switch(std::string_view variable, std::string_view text) {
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

bool is_logging() {
  static const bool is_on = [] {
    const char* const text = std::getenv("ROWGRAD_LOG");
    return text != nullptr && *text != '\0' && parse_switch("ROWGRAD_LOG", text);
  }();
  return is_on;
}

void log_once(const std::string& line) {
  static auto* const printed = new std::set<std::string>;
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  if (printed->insert(line).second) std::fprintf(stderr, "rowgrad: %s\n", line.c_str());
}

}  // namespace rowgrad::detail
