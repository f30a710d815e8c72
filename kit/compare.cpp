#include "kit/compare.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>

#include "rowgrad/error.hpp"

namespace rowgrad::kit {
namespace {

using detail::join;

uint32_t bits_of(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

bool same(int64_t a, int64_t b) { return a == b; }
bool same(float a, float b) { return bits_of(a) == bits_of(b) || (std::isnan(a) && std::isnan(b)); }

std::string text_of(int64_t value) { return std::to_string(value); }
std::string text_of(float value) {
  char text[48];
  std::snprintf(text, sizeof text, "%.9g (0x%08x)", static_cast<double>(value), bits_of(value));
  return text;
}

template <class T>
std::string difference(const std::vector<T>& actual, const std::vector<T>& expected,
                       int64_t width) {
  if (actual.size() != expected.size()) {
    return join(" has ", actual.size(), " values, expected ", expected.size());
  }
  for (int64_t index = 0; index < static_cast<int64_t>(actual.size()); ++index) {
    if (same(actual[index], expected[index])) continue;
    const std::string place = width > 0 ? join("row ", index / width, ", column ", index % width)
                                        : join("element ", index);
    return join(", ", place, " is ", text_of(actual[index]), ", expected ",
                text_of(expected[index]));
  }
  return "";
}

}  // namespace

std::string first_difference(const Records& actual, const Records& expected) {
  for (size_t index = 0; index < std::min(actual.size(), expected.size()); ++index) {
    const Record& got = actual[index];
    const Record& wanted = expected[index];
    if (got.name != wanted.name) return join("got '", got.name, "', expected '", wanted.name, "'");
    const std::string text = difference(got.floats, wanted.floats, wanted.width) +
                             difference(got.integers, wanted.integers, wanted.width);
    if (!text.empty()) return got.name + text;
  }
  if (actual.size() == expected.size()) return "";
  return join("there are ", actual.size(), " results, expected ", expected.size());
}

void require_same(const Records& actual, const Records& expected, const std::string& subject) {
  const std::string text = first_difference(actual, expected);
  if (text.empty()) return;
  throw Error(ErrorKind::mismatch, subject.empty() ? text : join(subject, ": ", text));
}

uint64_t digest(const Records& records, uint64_t earlier) {
  uint64_t hash = earlier;
  const auto add = [&hash](uint64_t value) {
    hash = ((hash ^ value) + 1) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  };
  for (const Record& record : records) {
    for (const float value : record.floats) add(std::isnan(value) ? UINT32_MAX : bits_of(value));
    for (const int64_t value : record.integers) add(static_cast<uint64_t>(value));
  }
  return hash;
}

}  // namespace rowgrad::kit
