// Times each CUDA launch between two events. The linker sends every launch of the program through
// launch_clock.cpp, CUB's too, so this needs no profiler.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace rowgrad::gpu_check {

struct LaunchTime {
  int call;  // as `work` had last set it
  int64_t blocks;
  int64_t threads;
  double microseconds;
};

// The launches that `work` makes, in order. It waits for them.
std::vector<LaunchTime> time_launches(const std::function<void(int& call)>& work);

}  // namespace rowgrad::gpu_check
