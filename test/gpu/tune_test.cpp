// `./run gpu-tune`'s search and measurements, with the host in a GPU's place and a made-up clock.
#include <cstring>
#include <sstream>

#include "gpu_tune/measure.hpp"
#include "host/wrong_backend.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

using detail::gpu::Tuning;
using gpu_tune::Row;
using gpu_tune::Trial;

class Tuner : public testing::Test, public gpu_tune::Lab, public kit::Gpu {
 protected:
  static constexpr Row current{4, 5, 4, 3, 1, 32, 384, 256, 4, 8, 20};

  static void SetUpTestSuite() {
    static const WrongBackend wrong;
    detail::add_kernel({"other_bits", "reference", "debug", "", &wrong});
  }

  kit::GpuFacts facts() const override { return {}; }
  int64_t free_bytes() const override { return int64_t{1} << 30; }
  void* stream() const override { return nullptr; }
  void copy(void* target, const void* source, int64_t bytes) override {
    std::memcpy(target, source, static_cast<size_t>(bytes));
  }
  Replay capture(const std::function<void(void*)>&) override { return {}; }
  double seconds(const std::function<void()>& work) override {
    work();
    left -= 1;
    return time_of(device.tuning);
  }

  double seconds_left() const override { return left; }
  void build(std::vector<Trial>& trials, double seconds) override {
    if (gpu_tune::kernels_of(trials.back().row) == gpu_tune::kernels_of(current)) return;
    is_built = build_seconds <= seconds;
    left -= std::clamp(seconds, 0.0, build_seconds);
  }
  void measure(std::vector<Trial>& trials) override {
    std::vector<Trial*> ready;
    for (Trial& trial : trials) {
      if (is_built) ready.push_back(&trial);
    }
    // Without `streams`, the bits are wrong.
    const auto context_for = [](const Row& row) {
      return Context{gpu_tune::tuning_of(row).streams ? "reference" : "other_bits"};
    };
    const gpu_check::Options options{1, {{"mixed", {{8192, 8, 3, 3}}, 64}}, 5, 1, 1.0 / 32};
    gpu_tune::measure({*this, device, options, context_for, [this] { return left; }}, ready);
  }

  // Returns the fields that moved.
  std::string tune(const std::string& only) {
    std::ostringstream out;
    const Trial best = search(*this, current, gpu_tune::variants_of(current, only), out);
    report = out.str();
    return gpu_tune::changes(best.row, current);
  }

  detail::gpu::Device device{"none", 32, 64, gpu_tune::tuning_of(current)};
  std::function<double(const Tuning&)> time_of = [](const Tuning& row) {
    return (row.wave_runs == 8 ? 0.8 : 1) * (row.sum_blocks == 6 ? 0.9 : 1) *
           (row.streams ? 1 : 0.5);
  };
  double left = 1e6, build_seconds = 1e3;
  bool is_built = true;
  std::string report;
};

TEST_F(Tuner, CombinesFasterVariantsAndRejectsOtherBits) {
  EXPECT_EQ(tune(""), "sum_blocks=6 wave_runs=8") << report;
  EXPECT_TRUE(contains(report, {"score 1.250", "score 1.389",
                                "streams=0             rejected: other bits on mixed"}));
  EXPECT_EQ(gpu_tune::row_of(device.tuning), current);
  EXPECT_EQ(device.processors, 64);
}

TEST_F(Tuner, KeepsTheBestAloneIfTheWinnersClash) {
  time_of = [](const Tuning& row) {
    return row.wave_runs == 8 ? (row.wave_turns == 4 ? 1.1 : 0.8) : (row.wave_turns == 4 ? 0.9 : 1);
  };
  EXPECT_EQ(tune("wave_runs,wave_turns"), "wave_runs=8") << report;
}

TEST_F(Tuner, IsNotMovedByASmallGainOrByNoise) {
  time_of = [](const Tuning& row) { return row.wave_runs == 8 ? 0.995 : 1; };
  EXPECT_EQ(tune("wave_runs"), "") << report;
  // Faster in three rounds of five, and slower in the others.
  time_of = [calls = 0](const Tuning& row) mutable {
    return row.wave_runs != 8 ? 1 : calls++ % 5 < 3 ? 0.9 : 1.1;
  };
  EXPECT_EQ(tune("wave_runs=8"), "") << report;
  // Faster in the 20 timings of its first trial, and never again.
  time_of = [calls = 0](const Tuning& row) mutable {
    return row.wave_runs == 8 && calls++ < 20 ? 0.9 : 1;
  };
  EXPECT_EQ(tune("wave_runs=8"), "") << report;
  EXPECT_TRUE(contains(report, {"faster", "The best again"}));
}

TEST_F(Tuner, KeepsItsTimeLimitAndSaysWhatItLeftOut) {
  left = 500;  // too little for a build
  EXPECT_EQ(tune("wave_runs,sum_blocks"), "wave_runs=8") << report;
  EXPECT_TRUE(contains(report, {"sum_blocks=6          not tried"}));
  EXPECT_GE(left, 0);
  left = 30;  // ends within a measurement
  is_built = true;
  EXPECT_EQ(tune("wave_runs"), "") << report;
  EXPECT_TRUE(contains(report, {"wave_runs=8           not tried"}));
  EXPECT_EQ(left, 0);
}

TEST_F(Tuner, ReadsVariantsAndWritesRows) {
  EXPECT_EQ(gpu_tune::variants_of(current, "wave_runs,wave_runs=8,streams=1").size(), 2u);
  for (const char* only : {"waves", "streams=2", "rows_in_flight=6", "wave_runs=0", "wave_runs="})
    EXPECT_THROW(gpu_tune::variants_of(current, only), std::runtime_error) << only;
  EXPECT_EQ(gpu_tune::table_line("sm_90", current),
            "{\"sm_90\", {4, 5, 4, 3, true, 32, 384, 256, 4, 8, 20}},");
}

}  // namespace
}  // namespace rowgrad::test
