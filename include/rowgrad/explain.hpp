// What this build can run, and what a call would take.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "rowgrad/context.hpp"
#include "rowgrad/optimizer.hpp"
#include "rowgrad/tables.hpp"

namespace rowgrad {

const char* version();

// Context::backend and ROWGRAD_BACKEND take `name` or `backend`.
struct KernelInfo {
  std::string name;
  std::string backend;
  std::string grade;  // "stable", "experimental" or "debug"
  std::string summary;
  std::string missing;  // why it cannot run here; empty if it can
};

// It starts the driver of each GPU back end in the build.
std::vector<KernelInfo> kernels();

struct GateInfo {
  std::string name;  // of its CMake option and its environment variable
  bool compiled;
  bool on;
  std::string source;  // "default", "the environment" or "the Context"
};

std::vector<GateInfo> gates(const Context& context = {});

// A call, described without any memory.
struct Query {
  std::string device{};  // "cpu", or such as "sm_90" or "gfx942"; empty means the Context's
  OptimizerKind optimizer = OptimizerKind::sgd;
  DType dtype = DType::fp32;
  std::vector<int64_t> widths{};  // of the tables that are trained
  Pooling pooling = Pooling::sum;
};

struct Explanation {
  std::string kernel;
  std::string reason;
};

// Which kernel `update` would take, and why. A query that names its device needs none.
Explanation explain(const Context& context, const Query& query = {});

}  // namespace rowgrad
