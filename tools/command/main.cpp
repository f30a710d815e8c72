// The rowgrad command.
#ifdef _OPENMP
#include <omp.h>
#endif

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <limits>
#include <rowgrad/rowgrad.hpp>
#include <string>
#include <vector>

#include "kit/arguments.hpp"
#include "kit/selftest.hpp"

namespace rowgrad::command {
namespace {

using detail::join;
using kit::Arguments;
using kit::Option;
using kit::UsageError;

constexpr int failure = 1, misuse = 2;

std::ostream& column(const std::string& text, int width) {
  return std::cout << std::left << std::setw(width - 1) << text << ' ';
}

std::string vector_target(const std::vector<KernelInfo>& list) {
  const auto best = std::find_if(list.begin(), list.end(), [](const KernelInfo& kernel) {
    return kernel.backend == "cpu" && kernel.missing.empty();
  });
  return best == list.end() ? "none" : best->name.substr(best->name.find('_') + 1);
}

std::string default_threads() {
#ifdef _OPENMP
  return join(omp_get_max_threads(), " (OMP_NUM_THREADS changes it)");
#else
  return "1 (this build has no OpenMP)";
#endif
}

int info(const Arguments&) {
  const std::vector<KernelInfo> list = kernels();
  const std::string_view environment = detail::environment().backend;
  std::cout << "rowgrad " << version() << '\n';
  column("build:", 17) << ROWGRAD_BUILD << '\n';
  column("vector target:", 17) << vector_target(list) << '\n';
  column("threads:", 17) << default_threads() << '\n';
  for (const GateInfo& gate : gates()) {
    column("gates:", 17) << gate.name << (gate.on ? " is on by " : " is off by ") << gate.source
                         << (gate.compiled ? ", and compiled in\n" : ", and compiled out\n");
  }
  column("ROWGRAD_BACKEND:", 17) << (environment.empty() ? "not set" : environment) << "\n\n";
  const auto print = [](const KernelInfo& kernel, const std::string& status) {
    column(kernel.name, 17);
    column(kernel.backend, 11);
    column(kernel.grade, 14) << status << '\n';
  };
  print({"kernel", "back end", "grade", "", ""}, "status");
  for (const KernelInfo& kernel : list) {
    print(kernel, kernel.missing.empty() ? "available: " + kernel.summary
                                         : "not available: " + kernel.missing);
  }
  // Last, so that a wrong ROWGRAD_BACKEND still gets the rest.
  const std::string chosen = explain(Context{}).kernel;
  std::cout << "\ndefault kernel: " << chosen << '\n';
  return 0;
}

int explain_call(const Arguments& arguments) {
  const Query query{arguments.text("--device"),
                    detail::parse<OptimizerKind>(arguments.text("--optimizer"), "optimizer"),
                    detail::parse<DType>(arguments.text("--dtype"), "dtype"),
                    arguments.numbers("--dim", 1, limits::width),
                    detail::parse<Pooling>(arguments.text("--pooling"), "pooling")};
  const Explanation explanation = explain(Context{arguments.text("--backend")}, query);
  std::cout << "kernel: " << explanation.kernel << "\nreason: " << explanation.reason << '\n';
  return 0;
}

int run_selftest(const Arguments& arguments) {
  const kit::SelftestOptions options{
      static_cast<int>(arguments.number("--cases", 1, std::numeric_limits<int>::max())),
      arguments.number("--seed", 0, std::numeric_limits<uint64_t>::max())};
  return kit::run_selftest(Context{arguments.text("--backend")}, options, std::cout) ? 0 : failure;
}

struct Command {
  std::string name;
  std::string summary;
  std::vector<Option> options;
  int (*run)(const Arguments&);
};

template <class Enum>
Option choice(const std::string& name, Enum fallback) {
  std::string valid;
  for (const char* value : detail::names(fallback)) valid += join(valid.empty() ? "" : ", ", value);
  return {name, "NAME", detail::name_of(fallback), valid};
}

std::vector<Command> commands() {
  const Query query;
  const kit::SelftestOptions options;
  const Option backend{"--backend", "NAME", "",
                       "a kernel or back end from 'rowgrad info', in place of ROWGRAD_BACKEND"};
  return {
      {"info", "show the build, its kernels, and which of them can run here", {}, info},
      {"explain",
       "say which kernel an update would take, and why",
       {{"--device", "NAME", "", "cpu, or a GPU such as sm_90 or gfx942, which need not be here"},
        choice("--optimizer", query.optimizer),
        choice("--dtype", query.dtype),
        {"--dim", "N[,N...]", "128", "the width of each table"},
        choice("--pooling", query.pooling),
        backend},
       explain_call},
      {"selftest",
       "compare a back end with the reference, bit for bit",
       {backend,
        {"--cases", "N", join(options.cases), "how many problems to generate"},
        {"--seed", "N", join(options.seed), "the seed of the first"}},
       run_selftest},
  };
}

void print_help(const std::vector<Command>& list) {
  std::cout << "usage: rowgrad COMMAND [OPTIONS]\n\n";
  for (const Command& command : list) column("  " + command.name, 13) << command.summary << '\n';
  std::cout << "\n'rowgrad COMMAND --help' lists its options; 'rowgrad --version' the version.\n";
}

void print_help(const Command& command) {
  std::cout << "usage: rowgrad " << command.name << (command.options.empty() ? "" : " [OPTIONS]")
            << "\n\n  " << command.summary << (command.options.empty() ? "\n" : "\n\n");
  for (const Option& option : command.options) {
    column(join("  ", option.name, " ", option.placeholder), 21)
        << option.help << (option.fallback.empty() ? "" : join(" (default ", option.fallback, ")"))
        << '\n';
  }
}

bool asks_for_help(const std::string& word) { return word == "--help" || word == "-h"; }

int run(const std::vector<std::string>& words) {
  if (words.empty()) throw UsageError("give a command");
  const std::vector<Command> list = commands();
  const auto command = std::find_if(list.begin(), list.end(),
                                    [&](const Command& each) { return each.name == words[0]; });
  if (asks_for_help(words[0]) || words[0] == "help") {
    print_help(list);
  } else if (words[0] == "--version") {
    std::cout << "rowgrad " << version() << '\n';
  } else if (command == list.end()) {
    throw UsageError(join("unknown command '", words[0], "'"));
  } else if (std::any_of(words.begin(), words.end(), asks_for_help)) {
    print_help(*command);
  } else {
    try {
      return command->run(Arguments(command->options, {words.begin() + 1, words.end()}));
    } catch (const UsageError& error) {
      std::cerr << "rowgrad: " << error.what() << "; see 'rowgrad " << words[0] << " --help'\n";
      return misuse;
    }
  }
  return 0;
}

}  // namespace
}  // namespace rowgrad::command

int main(int argc, char** argv) try {
  return rowgrad::command::run({argv + 1, argv + argc});
} catch (const rowgrad::kit::UsageError& error) {
  std::cerr << "rowgrad: " << error.what() << "; see 'rowgrad --help'\n";
  return rowgrad::command::misuse;
} catch (const std::exception& error) {
  std::cerr << "rowgrad: " << error.what() << '\n';
  return rowgrad::command::failure;
}
