// The whole of `./run gpu-check`'s program, with the simulator or the host in a GPU's place.
#include "gpu_check/checker.hpp"

#include <cstring>
#include <memory>
#include <sstream>

#include "gpu/backend.hpp"
#include "gpu_check/cases.hpp"
#include "host/wrong_backend.hpp"
#include "kit/gpu/memory.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

using gpu_check::Side;

// Its clock is made up: any work takes 8 ms.
class StandIn : public kit::Gpu {
 public:
  int64_t room = int64_t{16} << 20;

  kit::GpuFacts facts() const override { return {"a stand-in, not a GPU", "none"}; }
  int64_t free_bytes() const override { return room; }
  void* stream() const override { return nullptr; }
  void copy(void* target, const void* source, int64_t bytes) override {
    std::memcpy(target, source, static_cast<size_t>(bytes));
  }
  double seconds(const std::function<void()>& work) override {
    work();
    return 0.008;
  }
  // The host cannot capture, so a replay calls again.
  Replay capture(const std::function<void(void*)>& work) override {
    return [work] { work(nullptr); };
  }
};

class Simulated final : public StandIn {
 public:
  Replay capture(const std::function<void(void*)>& work) override {
    const auto graph = std::make_shared<simulator::Graph>();
    work(graph.get());
    return [graph] { graph->replay(); };
  }
};

// Right in a plain call, wrong in a graph: it takes a number's value when the call is made.
class Hasty final : public detail::sim::GpuBackend {
 public:
  enum class Reads : uint8_t { nothing, rate, count, adams_count, roundings_count };
  using GpuBackend::GpuBackend;
  Reads reads = Reads::nothing;

  void update(const detail::Call& call, const detail::Reduction& reduction, const Storage& storage,
              const Step& given) const override {
    Step step = given;
    if (reads == Reads::rate) step.learning_rate = *step.learning_rate.address;
    if (reads == Reads::count || (reads == Reads::adams_count && storage.state2.size > 0) ||
        (reads == Reads::roundings_count && call.layout.tables[0].dtype == DType::fp16)) {
      step.count = *step.count.address;
    }
    GpuBackend::update(call, reduction, storage, step);
  }
};

class Checker : public testing::Test {
 protected:
  static inline const simulator::Runtime runtime{{"sim32", 32, 3, simulator::small_tuning}};
  static inline Hasty simulated{runtime};
  static inline const WrongBackend wrong;

  static void SetUpTestSuite() {
    detail::add_kernel({"simulated", "sim", "debug", "", &simulated});
    // Of the reference's back end, so that the two share plans as the sides of a gate do.
    detail::add_kernel({"wrong_sign", "reference", "debug", "", &wrong});
    detail::add_kernel({"twin", "reference", "debug", "", &detail::backend_for({"reference"})});
  }
  void TearDown() override { simulated.reads = Hasty::Reads::nothing; }

  bool run(kit::Gpu& gpu, const std::vector<Side>& sides) {
    std::ostringstream out;
    const bool passed = gpu_check::run(gpu, sides, options, out);
    report = out.str();
    return passed;
  }

  static Side side(const char* kernel) { return {kernel, Context{kernel}}; }

  gpu_check::Options options{3, {{"tiny", {{2048, 8, 3, 3}, {600, 4, 0, 5}}, 16}}, 2};
  std::string report;
};

TEST_F(Checker, PassesInTheSimulator) {
  Simulated gpu;
  EXPECT_TRUE(run(gpu, {side("simulated")})) << report;
  EXPECT_TRUE(contains(report, {"tiny fp32", "tiny fp16", "PASSED: 10 steps"}));
  std::ostringstream facts;
  gpu_check::describe_gpu(gpu, Context{"simulated"}, facts);
  EXPECT_TRUE(contains(facts.str(), {"not a GPU (sim32"}));
}

TEST_F(Checker, TakesEveryWorkloadAndSkipsWhatDoesNotFit) {
  StandIn gpu;
  options.workloads.clear();
  for (const kit::Workload& full : kit::standard_workloads(kit::Sizes::gpu)) {
    options.workloads.push_back(kit::scaled(full, {full.name == "zipf" ? 1e-2 : 1e-5, 1e-5}));
  }
  EXPECT_TRUE(run(gpu, {side("reference")})) << report;
  EXPECT_TRUE(contains(report, {"skipped: it needs 0.2", "\ntokens fp16 ", "0 failed, 3 skipped"}));
  EXPECT_TRUE(contains(report, {"\nzipf fp32            skipped"}));
}

TEST_F(Checker, FailsAWrongKernelAtEveryStepAndGoesOn) {
  StandIn gpu;
  gpu.room = 2 * gpu_check::large_table_bytes;
  options.workloads[0].batch_size = 256;
  options.workloads.push_back(options.workloads[0]);
  options.workloads[1].name = "next";
  options.scale = 0.01;
  EXPECT_FALSE(run(gpu, {side("wrong_sign")}));
  EXPECT_TRUE(
      contains(report, {" of 3 cases match", "seed ", "workload 'tiny': weights of table",
                        "workload 'next': weights of table", "next fp16            wrong_sign",
                        "FAILED: 5 steps passed, 11 failed"}));
  EXPECT_NO_THROW(gpu_check::check_large_table(Context{"reference"}));
}

TEST_F(Checker, RunsOneSeedAlone) {
  StandIn gpu;
  options = gpu_check::parse_options({"--only", "cases", "--seed", "12", "--cases", "1"});
  EXPECT_FALSE(run(gpu, {side("wrong_sign")}));
  EXPECT_TRUE(contains(report, {"seeds 12 to 12", "seed 12 (", "0 steps passed, 1 failed, 0"}));
  // The summary comes first, or many failing seeds would push it out of the report.
  EXPECT_TRUE(contains(report, {"FAILED\n    wrong_sign: 0 of 1 cases match"}));
}

// The 40 million rows of its full size would not fit.
TEST_F(Checker, TimesOneWorkloadAloneAtASmallSize) {
  StandIn gpu;
  options = gpu_check::parse_options({"--only=timings", "--workload=zipf", "--scale=1e-4"});
  EXPECT_TRUE(run(gpu, {side("reference")})) << report;
  EXPECT_TRUE(contains(report, {"zipf fp16            reference", "3 steps passed, 0 failed, 0"}));
}

TEST_F(Checker, FailsIfNothingWasChecked) {
  StandIn gpu;
  EXPECT_FALSE(run(gpu, {{"gated", Context{"reference"}, "compiled out"}}));
  EXPECT_TRUE(contains(report, {"skipped: compiled out"}));
}

// Four copies of 64 KiB in 8 ms are 65,536 bytes a millisecond, and 8 calls take 1 ms each. A call
// must move 2 * (1,024 + 4) bytes of one row, 8 * 8 of ids and 8 * 1,024 of gradient: 10,312.
TEST_F(Checker, SetsBothSidesBesideTheFloor) {
  StandIn gpu;
  gpu.room = 256 << 10;
  options.workloads = {{"hot", {{4, 256, 1, 1}}, 8, kit::Distribution::same}};
  EXPECT_TRUE(run(gpu, {side("reference"), side("twin")})) << report;
  const std::string times = "1.00 ~0%    1.00 ~0%    1.00 ~0%    1.00 ~0%    0.157       16%";
  EXPECT_TRUE(contains(
      report,
      {"Copy bandwidth: 0.066 ~0% GB/s", "hot fp32             reference    " + times + "\n",
       "hot fp32             twin         " + times + "         1.00 ~0%"}));
}

TEST_F(Checker, GraphReplayCatchesEachValueThatACaptureFroze) {
  Simulated gpu;
  for (const auto& [reads, message] :
       {std::pair{Hasty::Reads::rate, "new ids and rate"},
        {Hasty::Reads::count, "step count"},
        {Hasty::Reads::adams_count, "Adam: weights of table"},
        {Hasty::Reads::roundings_count, "rounding: weights of table"}}) {
    simulated.reads = reads;
    const auto replay = [&] { gpu_check::check_graph_replay(gpu, Context{"simulated"}); };
    EXPECT_TRUE(throws(ErrorKind::mismatch, {message}, replay));
    // The values must show it, and not only the count that stood still.
    EXPECT_FALSE(throws(ErrorKind::mismatch, {": step count"}, replay));
  }
}

TEST(Sides, HipHasBothOfItsGateAndSaysWhyOneIsIdle) {
  ASSERT_EQ(gpu_check::sides_of("cuda", "sm_90").size(), 1);
  const std::vector<Side> sides = gpu_check::sides_of("hip", "gfx942");
  ASSERT_EQ(sides.size(), 2);
  EXPECT_EQ(sides[0].context.hip_backward, false);
  EXPECT_EQ(sides[1].context.hip_backward, true);
  EXPECT_EQ(sides[0].missing, "");
  const bool compiled = gates(sides[0].context).at(0).compiled;
  EXPECT_EQ(sides[1].missing.empty(), compiled) << sides[1].missing;
  EXPECT_TRUE(contains(gpu_check::sides_of("hip", "gfx1100").at(1).missing,
                       {compiled ? "does not serve gfx1100" : "lacks the tuned HIP kernel"}));
}

TEST(OpenGpu, RefusesTheHost) {
  EXPECT_TRUE(throws(ErrorKind::argument, {"not a GPU"}, [] { kit::open_gpu({"reference"}); }));
}

TEST(Runner, CopiesOnTheDeviceGiveTheSameValuesAsUploads) {
  StandIn gpu;
  const Context context{"reference"};
  const kit::Workload workload{"several_patterns", {{100003, 14, 1, 3}}, 4};
  kit::RunnerOptions options;
  const kit::Runner uploaded(context, workload, options);
  options.copy = kit::copy_on(gpu);
  EXPECT_TRUE(same_results(kit::Runner(context, workload, options).results(), uploaded.results()));
}

}  // namespace
}  // namespace rowgrad::test
