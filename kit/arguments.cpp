#include "kit/arguments.hpp"

#include <algorithm>
#include <charconv>
#include <sstream>
#include <string_view>

#include "rowgrad/error.hpp"

namespace rowgrad::kit {
namespace {

using detail::join;

template <class Number>
Number parse_number(const std::string& name, std::string_view text, Number least, Number most) {
  Number value = 0;
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || stop != end || value < least || value > most) {
    throw UsageError(
        join(name, " is '", text, "', but must be a whole number from ", least, " to ", most));
  }
  return value;
}

}  // namespace

int64_t parse_integer(const std::string& name, const std::string& text, int64_t least,
                      int64_t most) {
  return parse_number(name, text, least, most);
}

double parse_scale(const std::string& text) {
  std::istringstream stream(text);
  double scale = 0;
  if (stream >> scale && stream.eof() && scale > 0 && scale <= 1) return scale;
  throw UsageError(join("--scale is '", text, "', but must be above 0 and at most 1"));
}

Arguments::Arguments(const std::vector<Option>& options, const std::vector<std::string>& words) {
  for (const Option& option : options) values_[option.name] = option.fallback;
  for (auto word = words.begin(); word != words.end(); ++word) {
    const size_t equals = word->find('=');
    const auto found = values_.find(word->substr(0, equals));
    if (found == values_.end()) throw UsageError(join("unknown option '", *word, "'"));
    if (equals != std::string::npos) {
      found->second = word->substr(equals + 1);
    } else if (++word != words.end() && word->rfind("--", 0) != 0) {
      found->second = *word;
    } else {
      throw UsageError(join(found->first, " needs a value"));
    }
  }
}

uint64_t Arguments::number(const std::string& name, uint64_t least, uint64_t most) const {
  return parse_number(name, text(name), least, most);
}

std::vector<int64_t> Arguments::numbers(const std::string& name, int64_t least,
                                        int64_t most) const {
  const std::string_view list = text(name);
  std::vector<int64_t> values;
  for (size_t start = 0; start <= list.size();) {
    const size_t end = std::min(list.find(',', start), list.size());
    values.push_back(parse_number(name, list.substr(start, end - start), least, most));
    start = end + 1;
  }
  return values;
}

}  // namespace rowgrad::kit
