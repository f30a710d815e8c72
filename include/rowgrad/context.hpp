// Where and how a call runs.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace rowgrad {

/// The work of a CPU call, as a ParallelFor receives it. It never throws, and never waits for
/// another worker.
struct Task {
  void (*function)(void* state, int worker);  ///< Does one worker's part.
  void* state;                                ///< The first argument of `function`.

  /// Does the part of this worker.
  void operator()(int worker) const { function(state, worker); }
};

/// Lends the library your own threads. It must call `task(0)` to `task(workers - 1)`, each once, on
/// any threads, and return when all have.
using ParallelFor = std::function<void(int workers, Task task)>;

/// What an id outside its table does. Bad offsets always fail.
enum class BadIds : uint8_t {
  fail,  ///< It is an error, and the step changes nothing.
  skip,  ///< It contributes nothing, and check() counts it.
};

/// Where and how a call runs. Calls may run at once if each has its own workspace, and they do not
/// write the same rows.
struct Context {
  /// A name from kernels(), or `checked:NAME` to compare each call with the reference. Empty means
  /// the variable `ROWGRAD_BACKEND`, or else `cpu`.
  std::string backend{};
  int device = 0;                 ///< The number of the GPU.
  void* stream = nullptr;         ///< A `cudaStream_t` or `hipStream_t`.
  int threads = 0;                ///< The most CPU workers to use. 0 means OpenMP's default.
  ParallelFor parallel_for{};     ///< What runs the CPU workers. Empty means OpenMP.
  BadIds bad_ids = BadIds::fail;  ///< What an id outside its table does.
  /// Whether the back end `hip` takes its tuned backward kernel. Unset means the variable
  /// `ROWGRAD_HIP_BACKWARD`, or else off.
  std::optional<bool> hip_backward{};
};

}  // namespace rowgrad
