// What this build can run, and what a call would take.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "rowgrad/context.hpp"
#include "rowgrad/optimizer.hpp"
#include "rowgrad/tables.hpp"

namespace rowgrad {

/// Returns the library's version, as `major.minor.patch`.
const char* version();

/// One implementation of the calls. Context::backend and `ROWGRAD_BACKEND` take its `name`, or its
/// `backend` for the best kernel of that back end that can run.
struct KernelInfo {
  std::string name;     ///< The kernel's own name, such as `gpu_generic`.
  std::string backend;  ///< The back end that it belongs to, such as `cuda`.
  std::string grade;    ///< One of `stable`, `experimental` and `debug`.
  std::string summary;  ///< A description in one line.
  std::string missing;  ///< Why it cannot run here, or empty if it can.
};

/// Lists every kernel, also those that cannot run here. It starts the driver of each GPU back end
/// in the build.
std::vector<KernelInfo> kernels();

/// A switch that lets a back end take a kernel which it otherwise leaves alone.
struct GateInfo {
  std::string name;    ///< The name of its CMake option and of its environment variable.
  bool compiled;       ///< Whether this build has the kernel.
  bool on;             ///< Whether the switch is on.
  std::string source;  ///< What decided that: `default`, `the environment` or `the Context`.
};

/// Lists the gates as this Context sees them. There is one, `ROWGRAD_HIP_BACKWARD`.
std::vector<GateInfo> gates(const Context& context = {});

/// A call of update(), described without any memory.
struct Query {
  /// `cpu`, or a GPU's architecture such as `sm_90` or `gfx942`. Empty means the Context's device.
  std::string device{};
  OptimizerKind optimizer = OptimizerKind::sgd;  ///< The tables' optimizer.
  DType dtype = DType::fp32;                     ///< The dtype of the tables that are trained.
  std::vector<int64_t> widths{};                 ///< The widths of the tables that are trained.
  Pooling pooling = Pooling::sum;                ///< The features' pooling: `max` if any has it.
};

/// The answer of explain().
struct Explanation {
  std::string kernel;  ///< A KernelInfo::name.
  std::string reason;  ///< Why it is taken, in words.
};

/// Says which kernel update() would take, and why.
///
/// A query that names its device needs no such device, nor a build for it. It sees no buffers, so
/// it assumes that they suit the kernel. `ROWGRAD_LOG=1` prints the choices of a running program.
Explanation explain(const Context& context, const Query& query = {});

}  // namespace rowgrad
