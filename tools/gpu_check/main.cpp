// The program behind `./run gpu-check`.
#include <exception>
#include <iostream>
#include <string>

#include "gpu_check/checker.hpp"

int main(int argc, char** argv) try {
  const std::string backend = argc == 2 ? argv[1] : "";
  if (backend != "cuda" && backend != "hip") {
    std::cerr << "usage: rowgrad_gpu_check cuda|hip\n";
    return 2;
  }
  rowgrad::Context context{backend};
  context.hip_backward = false;  // whatever the environment says
  const auto gpu = rowgrad::bench::open_gpu(context);
  const auto sides = rowgrad::gpu_check::sides_of(
      backend, rowgrad::detail::backend_for(context).architecture(context));
  return rowgrad::gpu_check::run(*gpu, sides, {}, std::cout) ? 0 : 1;
} catch (const std::exception& error) {
  std::cout << "FAILED: " << error.what() << '\n';
  return 1;
}
