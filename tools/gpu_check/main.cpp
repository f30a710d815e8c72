// The program behind `./run gpu-check`'s C++ checks and timings.
#include <exception>
#include <iostream>
#include <string>

#include "gpu_check/checker.hpp"

int main(int argc, char** argv) try {
  namespace gpu_check = rowgrad::gpu_check;
  const std::string backend = argc > 1 ? argv[1] : "";
  if (backend != "cuda" && backend != "hip") {
    std::cerr << "usage: rowgrad_gpu_check cuda|hip --describe\n       rowgrad_gpu_check cuda|hip "
              << gpu_check::options_usage << '\n';
    return 2;
  }
  const bool describes = argc == 3 && std::string(argv[2]) == "--describe";
  const auto options = gpu_check::parse_options({argv + (describes ? 3 : 2), argv + argc});
  rowgrad::Context context{backend};
  context.hip_backward = false;  // whatever the environment says
  const auto gpu = rowgrad::kit::open_gpu(context);
  const auto sides =
      gpu_check::sides_of(backend, rowgrad::detail::backend_for(context).architecture(context));
  if (describes) {
    gpu_check::describe_gpu(*gpu, context, std::cout);
    // scripts/gpu-check.sh reads this.
    if (!sides.back().missing.empty()) std::cout << "idle gate: " << sides.back().missing << '\n';
    return 0;
  }
  return gpu_check::run(*gpu, sides, options, std::cout) ? 0 : 1;
} catch (const std::exception& error) {
  std::cout << "FAILED: " << error.what() << '\n';
  return 1;
}
