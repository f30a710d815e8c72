// Command lines: options with values, and the numbers in them.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace rowgrad::kit {

// A command line that makes no sense, as opposed to a failure of what it asked for.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Both throw UsageError, and name the option in it.
int64_t parse_integer(const std::string& name, const std::string& text, int64_t least,
                      int64_t most);
// The value of --scale is a fraction above 0 and at most 1.
double parse_scale(const std::string& text);

// Every option takes a value, as `--name value` or `--name=value`.
struct Option {
  std::string name;
  std::string placeholder;
  std::string fallback;
  std::string help;
};

class Arguments {
 public:
  Arguments(const std::vector<Option>& options, const std::vector<std::string>& words);

  const std::string& text(const std::string& name) const { return values_.at(name); }
  uint64_t number(const std::string& name, uint64_t least, uint64_t most) const;
  // Separated by commas.
  std::vector<int64_t> numbers(const std::string& name, int64_t least, int64_t most) const;

 private:
  std::map<std::string, std::string> values_;
};

}  // namespace rowgrad::kit
