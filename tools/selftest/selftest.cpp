#include "selftest/selftest.hpp"

#include <string>

#include "selftest/generate.hpp"
#include "selftest/records.hpp"

namespace rowgrad::selftest {
namespace {

std::string difference_from_reference(const Context& context, const Problem& problem,
                                      uint64_t& hash) {
  const Records expected = run_all(Context{"reference"}, problem);
  try {
    const Records actual = run_all(context, problem);
    hash = digest(actual, hash);
    return first_difference(actual, expected);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::unavailable) throw;
    return error.what();
  }
}

}  // namespace

bool run(const Context& context, const Options& options, std::ostream& log) {
  detail::require(options.cases > 0, "selftest: the number of cases is ", options.cases,
                  ", but must be at least 1");
  const std::string kernel = explain(context).kernel;
  int agreed = 0;
  uint64_t hash = 0;
  for (int index = 0; index < options.cases; ++index) {
    const uint64_t seed = options.seed + static_cast<uint64_t>(index);
    const Problem problem = generate(seed);
    const std::string difference = difference_from_reference(context, problem, hash);
    if (difference.empty()) {
      ++agreed;
    } else {
      log << "seed " << seed << " (" << describe(problem) << ")\n  " << difference << '\n';
    }
  }
  log << kernel << ": " << agreed << " of " << options.cases
      << " cases match the reference bit for bit\ndigest: " << hash << '\n';
  return agreed == options.cases;
}

}  // namespace rowgrad::selftest
