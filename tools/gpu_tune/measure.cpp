#include "gpu_tune/measure.hpp"

#include <algorithm>
#include <cmath>

#include "hardware/memory.hpp"
#include "workloads/runner.hpp"

namespace rowgrad::gpu_tune {
namespace {

using bench::Operation;

// Bits are read back, so they are compared on a small share of the batch. The grids are sized for
// the same share of the chip, so that a wave has as much to do as in the timings.
constexpr int share = 32;
constexpr bench::Scale bits_scale{1.0 / 1024, 1.0 / share};

struct Case {
  bench::Workload workload;
  bench::FixtureOptions fixture;
};

std::vector<Case> cases_of(const Rig& rig) {
  std::vector<Case> cases;
  for (const bench::Workload& workload : rig.options.workloads) {
    bench::FixtureOptions fixture{{OptimizerKind::rowwise_adagrad}, DType::fp32, 2};
    fixture.copy = bench::copy_on(rig.gpu);
    cases.push_back({workload, fixture});
    if (workload.name != "uniform" && workload.name != "zipf" && workload.name != "mixed") continue;
    // Only state for each element brings state_blocks into play.
    fixture.optimizer = {OptimizerKind::adam};
    fixture.dtype = DType::fp16;
    cases.push_back({workload, fixture});
  }
  return cases;
}

Context take(const Rig& rig, const Row& row) {
  rig.device.tuning = tuning_of(row);
  return rig.context_for(row);
}

void compare_bits(const Rig& rig, const Case& each, const Row& current,
                  const std::vector<Trial*>& trials) {
  const auto step = [&](const Row& row) {
    bench::Fixture fixture(take(rig, row), rig.options.shrunk(each.workload, bits_scale),
                           each.fixture);
    fixture.forward(0);
    fixture.backward(0);
    fixture.wait();
    return fixture;
  };
  const bench::Fixture expected = step(current);
  const std::string subject = detail::join("other bits on ", each.workload.name, " with ",
                                           detail::name_of(each.fixture.optimizer.kind));
  for (Trial* trial : trials) {
    if (!trial->rejection.empty() || rig.seconds_left() <= 0) continue;
    try {
      bench::require_same(step(trial->row), expected, subject);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::mismatch) throw;
      trial->rejection = error.what();
    }
  }
}

// Multiplies the trials' figures by this case's, to the given power.
void time_case(const Rig& rig, const Case& each, const Row& current, double power,
               std::vector<Trial>& trials) {
  const Context context = take(rig, current);
  bench::Workload workload = rig.options.shrunk(each.workload);
  for (int halved = 0; halved < 8; ++halved) {
    if (bench::why_no_room(rig.gpu, bench::bytes_needed(context, workload, each.fixture)).empty())
      break;
    workload = bench::scaled(workload, {0.5, 1});
  }
  bench::Runner runner(bench::Fixture(context, workload, each.fixture));
  const auto seconds = [&](const Row& row, Operation operation) {
    runner.fixture().context = take(rig, row);
    // The first call loads the kernels, and keeps the device busy while the others are queued.
    runner.run_next(operation);
    return rig.gpu.seconds([&] {
      for (int64_t call = 0; call < each.fixture.batches; ++call) runner.run_next(operation);
    });
  };
  for (const Operation operation : {Operation::forward, Operation::backward}) {
    seconds(current, operation);  // or the first turn would find the caches cold
    for (int round = 0; round < rig.options.rounds; ++round) {
      // The current row takes a turn among the others, and each round starts with another, so that
      // neither drift nor a place in the order favours one.
      bench::Samples times(trials.size() + 1);
      for (size_t turn = 0; turn < times.size(); ++turn) {
        if (rig.seconds_left() <= 0) return;
        const size_t at = (turn + round * times.size() / rig.options.rounds) % times.size();
        times[at] = seconds(at < trials.size() ? trials[at].row : current, operation);
        detail::require(times[at] > 0, "the GPU's events keep no time");
      }
      for (size_t at = 0; at < trials.size(); ++at) {
        auto& figures = operation == Operation::forward ? trials[at].forward : trials[at].backward;
        figures[round] *= std::pow(times.back() / times[at], power);
      }
    }
  }
  runner.fixture().wait();
}

}  // namespace

void measure(const Rig& rig, const std::vector<Trial*>& trials) {
  const detail::gpu::Device whole = rig.device;
  const Row current = row_of(whole.tuning);
  const std::vector<Case> cases = cases_of(rig);
  rig.device.processors = std::max(1, whole.processors / share);
  for (const Case& each : cases) {
    if (!trials.empty() && rig.seconds_left() > 0) compare_bits(rig, each, current, trials);
  }
  rig.device = whole;

  std::vector<Trial> timed;
  const bench::Samples ones(rig.options.rounds, 1);
  for (const Trial* trial : trials) {
    if (trial->rejection.empty()) timed.push_back({trial->row, "", ones, ones});
  }
  for (const Case& each : cases) {
    if (!timed.empty() && rig.seconds_left() > 0)
      time_case(rig, each, current, 1 / static_cast<double>(cases.size()), timed);
  }
  rig.device = whole;
  if (rig.seconds_left() <= 0) return;
  auto result = timed.begin();
  for (Trial* trial : trials) {
    if (trial->rejection.empty()) *trial = *result++;
  }
}

}  // namespace rowgrad::gpu_tune
