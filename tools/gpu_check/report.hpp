// The text that a user sends, and its verdict.
#pragma once

#include <functional>
#include <ostream>
#include <stdexcept>
#include <string>

namespace rowgrad::gpu_check {

// Thrown by a step that cannot run here, with the reason.
struct Skip : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Everything is flushed as it is written: a fault on a GPU can end the process, and the last line
// must then name the step.
class Report {
 public:
  explicit Report(std::ostream& out) : out_(out) {}

  void line(const std::string& text);
  // A step fails by throwing, and the next still runs. Returns false if it failed.
  bool step(const std::string& name, const std::function<void()>& work);
  // A step whose line begins with `start`, and ends with what `work` returns.
  bool measure(const std::string& start, const std::function<std::string()>& work);
  // Writes the verdict. A report in which nothing passed has failed.
  bool finish();

 private:
  std::ostream& out_;
  int passed_ = 0;
  int failed_ = 0;
  int skipped_ = 0;
};

// With spaces after it up to `width`, and at least one.
std::string padded(std::string text, size_t width);

}  // namespace rowgrad::gpu_check
