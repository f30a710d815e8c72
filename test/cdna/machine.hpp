// A back end whose kernels run as AMD's instructions, and are counted. The sort and the host's side
// are the lane simulator's.
#pragma once

#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "cdna/wave.hpp"
#include "hip/tuned.hpp"

namespace rowgrad::cdna {

// An instruction for which there is no model. Another compiler may well choose one.
struct Unmodelled : std::runtime_error {
  using runtime_error::runtime_error;
};

struct LaunchCounts {
  std::string kernel;
  int resident_waves;  // that fit a compute unit
  Counts counts;
};

// It lists the kernels "cdna_shared" and "cdna_tuned". Make one, before any call into the library.
class Machine {
 public:
  Machine(const Assembly& assembly, const std::string& architecture);
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;

  // Returns the launches since the last call.
  std::vector<LaunchCounts> take() { return std::exchange(launches_, {}); }

 private:
  void run(const simulator::Launch& launch, const void* kernel);

  const Assembly& assembly_;
  simulator::Runtime runtime_;
  detail::sim::GpuBackend shared_{runtime_};
  detail::sim::TunedBackend tuned_{runtime_};
  std::map<const Program*, std::vector<Action>> actions_;  // each made when it is first reached
  std::vector<LaunchCounts> launches_;
};

}  // namespace rowgrad::cdna
