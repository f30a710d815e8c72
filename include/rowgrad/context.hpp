#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace rowgrad {

// One worker's share of a CPU call. It never throws, and never waits for another worker.
struct Task {
  void (*function)(void* state, int worker);
  void* state;

  void operator()(int worker) const { function(state, worker); }
};

// Calls task(0) to task(workers - 1), each once, on any threads, and returns when all have.
using ParallelFor = std::function<void(int workers, Task task)>;

// What an id outside its table does. Bad offsets always fail.
enum class BadIds : uint8_t {
  fail,  // an error, and the step changes nothing
  skip,  // it contributes nothing and is counted: see `check`
};

// Where and how a call runs. Calls may run at once if each has its own workspace.
struct Context {
  // A name from `kernels()`, or "checked:NAME". Empty means ROWGRAD_BACKEND, or else "cpu".
  std::string backend{};
  int device = 0;
  void* stream = nullptr;      // a cudaStream_t or hipStream_t
  int threads = 0;             // at most this many CPU workers; 0 means OpenMP's default
  ParallelFor parallel_for{};  // empty means OpenMP
  BadIds bad_ids = BadIds::fail;
  // Whether "hip" takes the tuned backward kernel. Unset means ROWGRAD_HIP_BACKWARD, or else off.
  std::optional<bool> hip_backward{};
};

}  // namespace rowgrad
