// The kernels of this build.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

#include "checked/checked.hpp"
#include "reference/reference.hpp"
#include "rowgrad/explain.hpp"

#ifdef ROWGRAD_WITH_HIGHWAY
#include "cpu/cpu.hpp"
#endif

namespace rowgrad {

const char* version() { return ROWGRAD_VERSION; }

namespace detail {
namespace {

struct Catalog {
  std::vector<Kernel> kernels;
  std::vector<std::unique_ptr<const Backend>> checkers;

  Catalog() {
#ifdef ROWGRAD_WITH_HIGHWAY
    for (const Kernel& kernel : cpu::kernels()) add(kernel);
#else
    add({"cpu", "cpu", "stable", "vector kernels", nullptr,
         "this build lacks Highway; install it (Debian: libhwy-dev) and build again"});
#endif
    add({"reference", "reference", "debug", "plain scalar loops that define the results",
         &reference::backend()});
  }

  void add(Kernel kernel) {
    if (kernel.plain != nullptr) {
      checkers.push_back(make_checked(kernel, reference::backend()));
      kernel.checked = checkers.back().get();
    }
    kernels.push_back(kernel);
  }
};

Catalog& the_catalog() {
  // Never destroyed: other threads and static destructors may still call in at exit.
  static auto* const catalog = new Catalog;
  return *catalog;
}

}  // namespace

Span<const Kernel> catalog() { return the_catalog().kernels; }

void add_kernel(Kernel kernel) { the_catalog().add(kernel); }

std::string_view environment_backend() {
  static const std::string* const name = [] {
    const char* const value = std::getenv("ROWGRAD_BACKEND");
    return new std::string(value != nullptr ? value : "");
  }();
  return *name;
}

void warn_of_fallback() {
  static std::once_flag once;
  std::call_once(once, [] {
    std::fprintf(stderr, "rowgrad: warning: using the slow reference back end: %s\n",
                 find_kernel("cpu", catalog())->missing);
  });
}

}  // namespace detail
}  // namespace rowgrad
