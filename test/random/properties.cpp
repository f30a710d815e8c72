// Every kernel gives the reference's bits on generated problems, and writes nothing else. Its maps
// follow the oracle.
#include <algorithm>
#include <iostream>
#include <limits>

#include "kit/arguments.hpp"
#include "kit/generate.hpp"
#include "kit/selftest.hpp"
#include "random/kernels.hpp"
#include "support/map_script.hpp"

namespace rowgrad::test {
namespace {

using namespace kit;  // NOLINT(google-build-using-namespace)

// Problems of full size cost dozens of times as much, so they are rare. The interval is a prime, so
// that they meet every optimizer.
constexpr uint64_t full_size_every = 251;

bool wrote_out_of_place(const Records& records) {
  return std::any_of(records.begin(), records.end(), [](const Record& record) {
    return record.name.find("out of place") != std::string::npos && record.integers != Integers{0};
  });
}

bool holds(uint64_t seed, const std::vector<Context>& contexts) {
  const bool is_full_size = seed % full_size_every == 0;
  const Problem problem = generate(seed, is_full_size ? Scope::everything : Scope::small);
  const Records expected = run_all(Context{"reference"}, problem);
  bool held = true;
  const auto fail = [&](const std::string& kernel, const std::string& why) {
    std::cout << "seed " << seed << " (" << describe(problem) << ")\n  " << kernel << ": " << why
              << std::endl;
    held = false;
  };
  if (wrote_out_of_place(expected)) fail("reference", "it wrote outside its arrays");
  Random random(~seed);
  // The simulator takes most of the time, so a small problem gets just one of its devices.
  const std::string device = random.pick({"sim32", "sim64", "sim_tuned"});
  for (Context context : contexts) {
    const bool is_simulated = context.backend.rfind("sim", 0) == 0;
    if (is_simulated && !is_full_size && context.backend != device) continue;
    context.threads = random.pick({1, 2, 3, 7});
    const std::string difference = first_difference(run_all(context, problem), expected);
    if (!difference.empty()) fail(context.backend, difference);
  }
  const Context& mapping = contexts[random.below(detail::count_of(contexts))];
  const std::string difference =
      play(mapping, choose_script([&](int64_t end) { return random.below(end); }));
  if (!difference.empty()) fail(mapping.backend + ", with the seed's maps", difference);
  return held;
}

int run(const std::vector<std::string>& words) {
  const kit::Arguments arguments({{"--cases", "N", "500", ""}, {"--seed", "N", "1", ""}}, words);
  constexpr uint64_t most = std::numeric_limits<uint64_t>::max();
  const uint64_t cases = arguments.number("--cases", 1, most);
  const uint64_t first = arguments.number("--seed", 0, most);
  const std::vector<Context> contexts = start_kernels();
  uint64_t passed = 0;
  for (uint64_t index = 0; index < cases; ++index) passed += holds(first + index, contexts) ? 1 : 0;
  std::cout << passed << " of " << cases << " cases match the reference bit for bit; kernels:";
  for (const Context& context : contexts) std::cout << ' ' << context.backend;
  std::cout << '\n';
  return passed == cases ? 0 : 1;
}

}  // namespace
}  // namespace rowgrad::test

int main(int argc, char** argv) try {
  return rowgrad::test::run({argv + 1, argv + argc});
} catch (const rowgrad::kit::UsageError& error) {
  std::cerr << error.what() << "\nusage: property_tests [--cases N] [--seed N]\n";
  return 2;
}
