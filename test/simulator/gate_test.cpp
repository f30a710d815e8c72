// The gate of the tuned HIP kernel: the kernel that `explain` names is the one that is launched.
#include <optional>

#include "hip/tuned.hpp"
#include "runtime/explain.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

using detail::Choice;
using detail::Kernel;

// A HIP build on a simulated GPU.
class Machine {
 public:
  Machine(const std::string& architecture, bool compiled, const char* variable)
      : runtime_({architecture, architecture.rfind("gfx9", 0) == 0 ? 64 : 32, 2,
                  simulator::small_tuning}),
        kernels_{{{"gpu_generic", "hip", "", "shared", &generic_},
                  {"hip_tuned", "hip", "", "tuned", compiled ? &tuned_ : nullptr,
                   compiled ? "" : "it is left out"}}},
        variable_(variable) {}

  Choice choose(const Context& context, const char* environment = "") const {
    return detail::resolve(context, {environment, variable_}, kernels_);
  }

 private:
  simulator::Runtime runtime_;
  detail::sim::GpuBackend generic_{runtime_};
  detail::sim::TunedBackend tuned_{runtime_};
  std::array<Kernel, 2> kernels_;
  const char* variable_;
};

// Records an update without running it.
std::string last_launch(const detail::Backend& backend, Instance& in, const Plan& plan) {
  simulator::Graph graph;
  Context context = in.context;
  context.stream = &graph;
  const detail::Dispatch dispatch("update", context, in.tables);
  backend.update(dispatch.call, dispatch.reduction(detail::data_of(plan), in.gradients, {}),
                 in.storage, in.step);
  return graph.launches().back().name;
}

struct Shape {
  Integers widths;
  Pooling pooling;
  const char* refusal;  // null if the tuned kernel serves it
  OptimizerKind optimizer = OptimizerKind::sgd;
};

TEST(Gate, EveryCombinationLaunchesTheKernelThatIsNamed) {
  const Shape shapes[] = {
      {{4, 160, 1024}, Pooling::sum, nullptr},
      {{256}, Pooling::mean, nullptr, OptimizerKind::lars},
      {{768}, Pooling::none, nullptr},
      {{256}, Pooling::max, "max pooling"},
      {{256, 6}, Pooling::sum, "width of 6"},
      {{1028}, Pooling::sum, "width of 1028"},
      {{64}, Pooling::sum, "lamb: the roots", OptimizerKind::lamb},
      {{64}, Pooling::sum, "count a step for each", OptimizerKind::rowwise_corrected_adam},
      {{48, 528}, Pooling::sum, nullptr, OptimizerKind::nesterov},
      {{64, 48}, Pooling::sum, "width of 48: with this optimizer", OptimizerKind::lars},
      {{528}, Pooling::sum, "width of 528: this optimizer's", OptimizerKind::partial_rowwise_adam}};
  const std::pair<const char*, bool> variables[] = {{"", false},     {"1", true},    {"0", false},
                                                    {"On", true},    {"OFF", false}, {"tRue", true},
                                                    {"false", false}};
  const std::pair<std::string, bool> architectures[] = {
      {"gfx908", true},  {"gfx90a", true},   {"gfx942", true},   {"gfx950", true},
      {"gfx906", false}, {"gfx1030", false}, {"gfx1100", false}, {"gfx1201", false}};
  for (const Shape& shape : shapes) {
    Integers ids(shape.widths.size(), 1);
    Problem problem = small_problem(ids, up_to(count_of(ids)), shape.pooling, shape.widths);
    problem.optimizer.kind = shape.optimizer;
    Instance in(Context{"sim64"}, problem);
    const Plan plan = in.plan();
    for (const auto& [architecture, is_cdna] : architectures) {
      for (const auto& [variable, variable_is_on] : variables) {
        for (const std::optional<bool> given : {std::optional<bool>{}, {true}, {false}}) {
          for (const bool compiled : {true, false}) {
            SCOPED_TRACE(join(architecture, ", width ", shape.widths.back(), ", variable '",
                              variable, "', override ", given ? join(*given) : "none",
                              ", compiled ", compiled));
            const Machine machine(architecture, compiled, variable);
            Context context{"hip"};
            context.hip_backward = given;
            const bool on = given.value_or(variable_is_on);
            const char* const origin =
                given ? "the Context" : (*variable ? "the environment" : "default");
            if (on && !compiled) {
              EXPECT_TRUE(throws(ErrorKind::unavailable,
                                 {"ROWGRAD_HIP_BACKWARD", origin, "left out"},
                                 [&] { machine.choose(context); }));
              continue;
            }
            const Choice choice = machine.choose(context);
            const Explanation named = explain_choice(
                choice,
                Query{architecture, shape.optimizer, DType::fp32, shape.widths, shape.pooling});
            const bool tuned = on && is_cdna && shape.refusal == nullptr;
            EXPECT_EQ(named.kernel, tuned ? "hip_tuned" : "gpu_generic");
            EXPECT_EQ(last_launch(choice.backend(), in, plan),
                      tuned ? "tuned_rows" : "update_rows");
            EXPECT_TRUE(contains(named.reason, {join(on ? "on by " : "off by ", origin)}));
            if (on && !tuned) {
              EXPECT_TRUE(contains(named.reason, {is_cdna ? shape.refusal : architecture}));
            }
          }
        }
      }
    }
  }
}

TEST(Gate, AKeyedTableOf16BitsIsRefusedByTheUpdateAndItsExplanationAlike) {
  const Machine machine("gfx942", true, "1");
  const Context on_hip{"hip"};  // the choice refers to its name
  const Choice choice = machine.choose(on_hip);
  for (const DType dtype : {DType::fp32, DType::fp16, DType::bf16}) {
    Table table = keyed_table(3, 64);
    table.dtype = dtype;
    Context context{"sim64"};
    const Tables tables(context, {table});
    Buffer<std::byte> weights(context, tables.weight_bytes()), map(context, tables.map_bytes());
    Buffer<std::byte> workspace(context, workspace_size(context, tables, Capacity{1, 1}));
    Buffer<int64_t> slots(context, {1}), offsets(context, {0, 1});
    Buffer<float> gradient(context, 64);
    const Plan planned = plan(context, tables, Batch{slots, offsets}, workspace);

    simulator::Graph graph;
    context.stream = &graph;
    const detail::Dispatch dispatch("update", context, tables);
    choice.backend().update(dispatch.call,
                            dispatch.reduction(detail::data_of(planned), gradient, {}),
                            {weights, {}, {}, {}, map}, Step{1});
    const bool tuned = dtype == DType::fp32;
    EXPECT_EQ(std::string(graph.launches().back().name), tuned ? "tuned_rows" : "update_rows");
    EXPECT_EQ(explain_choice(choice, "gfx942", dispatch.layout()).kernel,
              tuned ? "hip_tuned" : "gpu_generic");
    const Explanation asked =
        explain_choice(choice, Query{"gfx942", OptimizerKind::sgd, dtype, {64}});
    EXPECT_EQ(asked.reason.find("keyed or cached") == std::string::npos, tuned) << asked.reason;
  }
}

TEST(Gate, AnyOtherValueOfTheVariableIsAnErrorUnlessTheContextDecides) {
  for (const char* variable : {"2", "yes", "on ", "o"}) {
    const Machine machine("gfx942", true, variable);
    Context context{"hip"};
    EXPECT_TRUE(throws(ErrorKind::argument, {"ROWGRAD_HIP_BACKWARD", join("'", variable, "'")},
                       [&] { machine.choose(context); }));
    context.hip_backward = true;
    EXPECT_STREQ(machine.choose(context).kernel->name, "hip_tuned");
  }
}

TEST(Gate, NamingAKernelPassesItBy) {
  EXPECT_STREQ(Machine("gfx942", true, "1").choose({"gpu_generic"}).kernel->name, "gpu_generic");
  EXPECT_STREQ(Machine("gfx942", true, "0").choose({"hip_tuned"}).kernel->name, "hip_tuned");
}

TEST(Gate, TheOverrideWinsOverAKernelThatTheEnvironmentNames) {
  const Machine machine("gfx942", true, "");
  Context context;
  EXPECT_STREQ(machine.choose(context, "hip_tuned").kernel->name, "hip_tuned");
  context.hip_backward = false;
  EXPECT_STREQ(machine.choose(context, "hip_tuned").kernel->name, "gpu_generic");
  context.hip_backward = true;
  EXPECT_STREQ(machine.choose(context, "gpu_generic").kernel->name, "hip_tuned");
}

}  // namespace
}  // namespace rowgrad::test
