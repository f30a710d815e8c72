#include "gpu_check/report.hpp"

#include <algorithm>
#include <chrono>
#include <exception>
#include <sstream>

#include "rowgrad/error.hpp"

namespace rowgrad::gpu_check {
namespace {

using detail::join;

constexpr int most_lines_of_a_failure = 13;

}  // namespace

std::string padded(std::string text, size_t width) {
  text.resize(std::max(width, text.size() + 1), ' ');
  return text;
}

void Report::line(const std::string& text) { out_ << text << '\n' << std::flush; }

bool Report::step(const std::string& name, const std::function<void()>& work) {
  return measure("  " + padded(name, 56), [&] {
    const auto start = std::chrono::steady_clock::now();
    work();
    const auto taken = std::chrono::steady_clock::now() - start;
    return join("ok (", std::chrono::ceil<std::chrono::seconds>(taken).count(), " s)");
  });
}

bool Report::measure(const std::string& start, const std::function<std::string()>& work) {
  out_ << start << std::flush;
  try {
    line(work());
  } catch (const Skip& reason) {
    ++skipped_;
    line(join("skipped: ", reason.what()));
    return true;
  } catch (const std::exception& error) {
    ++failed_;
    line("FAILED");
    std::istringstream lines(error.what());
    std::string text;
    for (int count = 0; count < most_lines_of_a_failure && std::getline(lines, text); ++count) {
      line("    " + text);
    }
    return false;
  }
  ++passed_;
  return true;
}

bool Report::finish() {
  const bool passed = failed_ == 0 && passed_ > 0;
  line(join(passed ? "PASSED" : "FAILED", ": ", passed_, " steps passed, ", failed_, " failed, ",
            skipped_, " skipped"));
  return passed;
}

}  // namespace rowgrad::gpu_check
