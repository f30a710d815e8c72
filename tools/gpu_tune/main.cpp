// The program behind `./run gpu-tune`, which starts it in the build folder.
#include <dlfcn.h>
#include <sys/wait.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <set>

#include "gpu/vendor_runtime.hpp"
#include "gpu_check/checker.hpp"
#include "gpu_tune/measure.hpp"
#include "kit/arguments.hpp"
#include "rowgrad/detail/select.hpp"

namespace rowgrad::gpu_tune {
namespace {

using detail::join;
using detail::gpu::VendorRuntime;
using Clock = std::chrono::steady_clock;

// Other kernels come as modules that share the library's runtime, so that all rows can take turns
// on one set of tables.
class Card final : public Lab {
 public:
  Card(Context context, Clock::time_point deadline, const gpu_check::Options& options)
      : context_(std::move(context)), deadline_(deadline), options_(options) {
    gpu = kit::open_gpu(context_);
    context_.stream = gpu->stream();
    runtime_ = &static_cast<const VendorRuntime&>(detail::backend_for(context_).memory());
    // The runtime's own record, which is mutable. Only this program has reason to change it.
    device = const_cast<detail::gpu::Device*>(
        &detail::gpu::VendorStream(*runtime_, detail::queue_of(context_)).device());
    add(kernels_of(row_of(device->tuning)), detail::backend_for(context_));
  }

  double seconds_left() const override {
    return std::chrono::duration<double>(deadline_ - Clock::now()).count();
  }

  void build(std::vector<Trial>& trials, double seconds) override {
    std::string missing;
    for (const Trial& trial : trials) missing += is_ready(trial) ? "" : " " + kernels_of(trial.row);
    if (missing.empty() || seconds < 1) return;
    const int status =
        std::system(join("\"$ROWGRAD_BUILD_TRIALS\" ", static_cast<int>(seconds), missing).c_str());
    detail::require(WIFEXITED(status) && WEXITSTATUS(status) != 130, "the build was interrupted");
    const bool timed_out = WEXITSTATUS(status) == 124;
    for (Trial& trial : trials) {
      if (is_ready(trial)) continue;
      const std::string path = join("trials/", kernels_of(trial.row), ".so");
      if (void* const module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
        using Make = const detail::Backend*(const VendorRuntime&, bool gate);
        const auto make = reinterpret_cast<Make*>(dlsym(module, "rowgrad_trial"));
        add(kernels_of(trial.row), *make(*runtime_, context_.hip_backward.value_or(false)));
      } else if (!timed_out) {
        trial.rejection = std::filesystem::exists(path)
                              ? dlerror()
                              : "it spills registers or does not compile; see build.log";
      }
    }
  }

  void measure(std::vector<Trial>& trials) override {
    std::vector<Trial*> ready;
    for (Trial& trial : trials) {
      if (is_ready(trial)) ready.push_back(&trial);
    }
    const auto context_for = [this](const Row& row) {
      Context context = context_;
      context.backend = *names_.find(kernels_of(row));
      return context;
    };
    gpu_tune::measure({*gpu, *device, options_, context_for, [this] { return seconds_left(); }},
                      ready);
  }

  std::unique_ptr<kit::Gpu> gpu;
  detail::gpu::Device* device;

 private:
  bool is_ready(const Trial& trial) const { return names_.count(kernels_of(trial.row)) > 0; }

  void add(const std::string& name, const detail::Backend& backend) {
    detail::add_kernel({names_.insert(name).first->c_str(), runtime_->name(), "debug",
                        "the GPU kernels on trial", &backend});
  }

  Context context_;
  Clock::time_point deadline_;
  gpu_check::Options options_;
  const VendorRuntime* runtime_;
  std::set<std::string> names_;
};

gpu_check::Side side_of(const std::string& backend, bool gate) {
  Context context{backend};
  context.hip_backward = false;  // whatever the environment says
  const auto sides =
      gpu_check::sides_of(backend, detail::backend_for(context).architecture(context));
  return gate ? sides.back() : sides.front();
}

void tune(const std::vector<std::string>& words) {
  const kit::Arguments given({{"--backend", "", "cuda", ""},
                              {"--gate", "", "0", ""},
                              {"--limit", "", "300", ""},
                              {"--times", "", "measured", ""},
                              {"--only", "", "", ""},
                              {"--workload", "", "", ""},
                              {"--scale", "", "1", ""},
                              {"--rounds", "", "5", ""}},
                             words);
  std::vector<std::string> sizes;
  for (const char* name : {"--workload", "--scale", "--rounds"})
    sizes.push_back(join(name, "=", given.text(name)));
  const std::string& backend = given.text("--backend");
  const auto deadline = Clock::now() + std::chrono::seconds(given.number("--limit", 0, 1000000));
  const gpu_check::Options options = gpu_check::parse_options(sizes);
  const gpu_check::Side side = side_of(backend, given.number("--gate", 0, 1) == 1);
  if (!side.missing.empty()) {
    std::cout << "Not tuning " << side.name << ": " << side.missing << '\n';
    return;
  }
  Card card(side.context, deadline, options);
  const Row current = row_of(card.device->tuning);
  const std::vector<Row> variants = variants_of(current, given.text("--only"));
  const std::string name = card.gpu->facts().name, architecture = card.device->architecture;

  std::cout << "Tuning " << side.name << ". " << name << " has the row "
            << table_line(architecture, current)
            << "\nScores are its time over a variant's, as a geometric mean: above 1 is faster.\n";
  const Trial best = search(card, current, variants, std::cout);
  std::cout << "\nFor src/" << backend << "/tuning.hpp, above any row that matches too:\n    // "
            << name << ", by " << given.text("--times") << " times of " << side.name << ":\n    // "
            << (best.row == current ? "no variant was shown to be faster" : describe(best))
            << "\n    " << table_line(architecture, best.row) << '\n';
}

}  // namespace
}  // namespace rowgrad::gpu_tune

int main(int argc, char** argv) try {
  rowgrad::gpu_tune::tune({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::cout << "FAILED: " << error.what() << '\n';
  return 1;
}
