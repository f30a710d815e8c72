// From a name to a kernel: the resolver, the environment, and `explain`.
#include <cstdlib>
#include <iostream>

#include "host/wrong_backend.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

using detail::Kernel;
using detail::Source;

const WrongBackend never_called;
const std::vector<Kernel> some_kernels = {
    {"cpu_wide", "cpu", "stable", "", nullptr, "this CPU lacks wide vectors"},
    {"cpu_narrow", "cpu", "stable", "", &never_called},
    {"cpu_plain", "cpu", "experimental", "", &never_called},
    {"gpu_shared", "gpu", "stable", "", nullptr, "no driver"},
    {"reference", "reference", "debug", "", &never_called}};

// A Choice refers to the Context's name, so the Context must outlive it.
detail::Choice resolve(const char* requested, const char* environment, Span<const Kernel> kernels) {
  static Context context;
  context.backend = requested;
  return detail::resolve(context, {environment}, kernels);
}

TEST(Select, TheContextWinsOverTheEnvironmentAndThatOverTheDefault) {
  struct Case {
    const char* requested;
    const char* environment;
    const char* kernel;
    Source source;
    bool checked;
  };
  const Case cases[] = {{"", "", "cpu_narrow", Source::by_default, false},
                        {"cpu", "", "cpu_narrow", Source::context, false},
                        {"cpu_plain", "reference", "cpu_plain", Source::context, false},
                        {"reference", "nonsense", "reference", Source::context, false},
                        {"", "cpu_plain", "cpu_plain", Source::environment, false},
                        {"checked", "", "cpu_narrow", Source::by_default, true},
                        {"checked", "cpu_plain", "cpu_plain", Source::environment, true},
                        {"checked:cpu_plain", "reference", "cpu_plain", Source::context, true},
                        {"cpu_plain", "checked", "cpu_plain", Source::context, true},
                        {"", "checked:reference", "reference", Source::environment, true}};
  for (const Case& given : cases) {
    SCOPED_TRACE(join("'", given.requested, "' and '", given.environment, "'"));
    const detail::Choice choice = resolve(given.requested, given.environment, some_kernels);
    EXPECT_STREQ(choice.kernel->name, given.kernel);
    EXPECT_EQ(choice.source, given.source);
    EXPECT_EQ(choice.checked, given.checked);
  }
}

TEST(Select, AnUnknownNameGetsTheValidOnes) {
  for (const char* name : {"tpu", "CPU", "cpu_", "checkedcpu"}) {
    EXPECT_TRUE(
        throws(ErrorKind::argument,
               {join("'", name, "'"),
                "cpu, cpu_wide, cpu_narrow, cpu_plain, gpu, gpu_shared, reference, checked"},
               [&] { resolve(name, "", some_kernels); }));
  }
  EXPECT_TRUE(throws(ErrorKind::argument, {"'tpu'", "ROWGRAD_BACKEND"},
                     [] { resolve("", "checked:tpu", some_kernels); }));
}

TEST(Select, AKernelThatCannotRunSaysWhyAndIsNeverReplaced) {
  EXPECT_TRUE(throws(ErrorKind::unavailable, {"cpu_wide", "lacks wide vectors"},
                     [] { resolve("cpu_wide", "", some_kernels); }));
  EXPECT_TRUE(throws(ErrorKind::unavailable, {"gpu", "ROWGRAD_BACKEND", "no driver"},
                     [] { resolve("", "gpu", some_kernels); }));
}

TEST(Select, OnlyTheDefaultFallsBackToTheReference) {
  const std::vector<Kernel> untuned = {some_kernels.front(), some_kernels.back()};
  const detail::Choice choice = resolve("", "", untuned);
  EXPECT_STREQ(choice.kernel->name, "reference");
  EXPECT_EQ(choice.source, Source::fallback);
  EXPECT_TRUE(throws(ErrorKind::unavailable, {"cpu"}, [&] { resolve("cpu", "", untuned); }));
}

TEST(Select, AnAssumedBackEndNeedNotRunHereAndIgnoresAnothersVariable) {
  const std::vector<Kernel> its = {some_kernels[3]};
  const Context unnamed;
  EXPECT_EQ(detail::resolve(unnamed, {"cpu_plain"}, its, "gpu").source, Source::by_default);
  EXPECT_EQ(detail::resolve(unnamed, {"gpu_shared"}, its, "gpu").source, Source::environment);
  EXPECT_STREQ(detail::resolve(unnamed, {}, its, "gpu").kernel->name, "gpu_shared");
  EXPECT_TRUE(throws(ErrorKind::argument, {"needs the back end 'gpu'", "'cpu'"},
                     [&] { detail::resolve({"cpu"}, {}, its, "gpu"); }));
}

// The variable is read once, so each value needs a process of its own.
class EnvironmentDeathTest : public testing::Test {
 protected:
  static constexpr const char* variable = "ROWGRAD_BACKEND";

  static void explain_then_exit(const char* value) {
    setenv(variable, value, 1);
    try {
      const Explanation first = explain(Context{});
      setenv(variable, "wrong", 1);
      std::cerr << first.kernel << ", " << explain(Context{}).kernel << ", "
                << explain(Context{"wrong"}).kernel << ": " << first.reason;
    } catch (const Error& error) {
      std::cerr << error.what();
    }
    std::_Exit(0);
  }

  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

TEST_F(EnvironmentDeathTest, NamesTheBackEndAndIsReadOnce) {
  EXPECT_EXIT(explain_then_exit("reference"), testing::ExitedWithCode(0),
              "reference, reference, wrong_sign: ROWGRAD_BACKEND");
}

TEST_F(EnvironmentDeathTest, TurnsCheckingOn) {
  EXPECT_EXIT(explain_then_exit("checked:wrong"), testing::ExitedWithCode(0),
              "wrong_sign, .*checked against the reference");
}

TEST_F(EnvironmentDeathTest, AnUnknownNameGetsTheValidOnes) {
  EXPECT_EXIT(explain_then_exit("tpu"), testing::ExitedWithCode(0),
              "'tpu' in ROWGRAD_BACKEND.*reference.*checked");
}

TEST(Explain, NamesEveryListedKernelOrSaysWhyItCannotRun) {
  for (const KernelInfo& kernel : kernels()) {
    if (kernel.name == "checked" || kernel.name == "hip_tuned") continue;
    const Context context{kernel.name == "gpu_generic" ? kernel.backend : kernel.name};
    if (kernel.missing.empty()) {
      EXPECT_EQ(explain(context).kernel, kernel.name);
      EXPECT_TRUE(contains(explain(context).reason, {"Context", kernel.summary}));
    } else {
      EXPECT_TRUE(throws(ErrorKind::unavailable, {kernel.missing}, [&] { explain(context); }));
    }
  }
}

TEST(Explain, RefusesAQueryThatNoCallCouldMake) {
  const std::pair<const char*, Query> cases[] = {
      {"abacus", {"abacus"}},
      {"99", {"", static_cast<OptimizerKind>(99)}},
      {"65537", {"", OptimizerKind::sgd, DType::fp32, {8, 65537}}}};
  for (const auto& mistake : cases) {
    EXPECT_TRUE(throws(ErrorKind::argument, {mistake.first},
                       [&] { explain(Context{"reference"}, mistake.second); }));
  }
}

}  // namespace
}  // namespace rowgrad::test
