#include "gpu_tune/rows.hpp"

#include <algorithm>
#include <sstream>

#include "kit/arguments.hpp"
#include "rowgrad/error.hpp"

namespace rowgrad::gpu_tune {
namespace {

using detail::join;

constexpr size_t rows_in_flight = 0, streams = 4;

std::vector<int> neighbours(size_t field, int value) {
  if (field == rows_in_flight) return {value == 4 ? 8 : 4};
  if (field == streams) return {1 - value};
  if (field >= compiled_fields) return {std::max(value / 2, 1), std::max(value * 2, 1)};
  // These fields cap the registers by asking for so many resident blocks. 1 means no cap, and 2
  // would hardly be one, so the search goes from 1 straight to 4 and 6.
  return value == 1 ? std::vector{4, 6} : std::vector{value - 1, value + 1};
}

int parse_value(size_t field, const std::string& word) {
  const std::string name = field_names[field];
  const kit::Arguments given({{name, "", "", ""}}, {word});
  if (field == streams) return static_cast<int>(given.number(name, 0, 1));
  const auto value = static_cast<int>(given.number(name, 1, field < compiled_fields ? 16 : 4096));
  if (field == rows_in_flight && value != 4 && value != 8)
    throw kit::UsageError(join(name, " is ", value, ", but must be 4 or 8"));
  return value;
}

}  // namespace

Row row_of(const detail::gpu::Tuning& tuning) {
  // This stops compiling when Tuning gains a field.
  const auto& [a, b, c, d, e, f, g, h, i, j, k] = tuning;
  return {a, b, c, d, e, f, g, h, i, j, k};
}

detail::gpu::Tuning tuning_of(const Row& row) {
  const auto& [a, b, c, d, e, f, g, h, i, j, k] = row;
  return {a, b, c, d, e != 0, f, g, h, i, j, k};
}

std::string kernels_of(const Row& row) {
  std::string text = join(row[0]);
  for (size_t field = 1; field < compiled_fields; ++field) text += join("_", row[field]);
  return text;
}

std::string changes(const Row& row, const Row& current) {
  std::string text;
  for (size_t field = 0; field < row.size(); ++field) {
    if (row[field] == current[field]) continue;
    text += join(text.empty() ? "" : " ", field_names[field], "=", row[field]);
  }
  return text;
}

std::string table_line(const std::string& architecture, const Row& row) {
  std::string text = join("{\"", architecture, "\", {", row[0]);
  for (size_t field = 1; field < row.size(); ++field)
    text += field != streams ? join(", ", row[field]) : row[field] != 0 ? ", true" : ", false";
  return text + "}},";
}

std::vector<Row> variants_of(const Row& current, const std::string& only) {
  std::string all;
  for (const char* name : field_names) all += join(all.empty() ? "" : ",", name);
  std::vector<Row> rows;
  std::istringstream words(only.empty() ? all : only);
  for (std::string word; std::getline(words, word, ',');) {
    const std::string name = word.substr(0, word.find('='));
    const size_t field =
        std::find(field_names.begin(), field_names.end(), name) - field_names.begin();
    if (field == field_names.size())
      throw kit::UsageError(join("--only names '", name, "', but the fields are ", all));
    Row row = current;
    for (const int value :
         name == word ? neighbours(field, current[field]) : std::vector{parse_value(field, word)}) {
      row[field] = value;
      if (row != current && std::count(rows.begin(), rows.end(), row) == 0) rows.push_back(row);
    }
  }
  return rows;
}

}  // namespace rowgrad::gpu_tune
