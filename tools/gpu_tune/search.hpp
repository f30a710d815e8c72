// Decides which rows of the tuning table to try, and which to keep. It reaches the GPU only through
// a Lab, so tests can run it on a made-up clock.
#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "gpu_tune/rows.hpp"
#include "kit/samples.hpp"

namespace rowgrad::gpu_tune {

struct Trial {
  Row row;
  std::string rejection{};
  // For each round, the current row's time over this one's. Empty if it was not timed.
  kit::Samples forward{}, backward{};
};

// Builds and times the trials. main.cpp has the real one.
class Lab {
 public:
  virtual ~Lab() = default;

  virtual double seconds_left() const = 0;
  // Makes the rows' kernels ready, as far as it gets in this time. It may reject rows.
  virtual void build(std::vector<Trial>& trials, double seconds) = 0;
  // Rejects or times each row that is ready. If the time runs out, it times none.
  virtual void measure(std::vector<Trial>& trials) = 0;
};

// Prints what became of each variant. Returns the best trial, or the current row without times.
Trial search(Lab& lab, const Row& current, const std::vector<Row>& variants, std::ostream& out);

std::string describe(const Trial& trial);

}  // namespace rowgrad::gpu_tune
