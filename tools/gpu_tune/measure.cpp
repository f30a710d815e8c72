#include "gpu_tune/measure.hpp"

#include <algorithm>
#include <cmath>

#include "kit/gpu/memory.hpp"
#include "kit/runner.hpp"

namespace rowgrad::gpu_tune {
namespace {

using kit::Operation;

// Bits are read back, so they are compared on a small fraction of the batch. The grids are sized
// for the same fraction of the chip, so that a wave has as much to do as in the timings.
constexpr int reduction = 32;
constexpr kit::Scale bits_scale{1.0 / 1024, 1.0 / reduction};

struct Case {
  kit::Workload workload;
  kit::RunnerOptions settings;
};

std::vector<Case> cases_of(const Rig& rig) {
  std::vector<Case> cases;
  for (const kit::Workload& workload : rig.options.workloads) {
    kit::RunnerOptions settings{{OptimizerKind::rowwise_adagrad}, DType::fp32, 2};
    settings.copy = kit::copy_on(rig.gpu);
    cases.push_back({workload, settings});
    if (workload.name != "uniform" && workload.name != "zipf" && workload.name != "mixed") continue;
    // Only state for each element brings state_blocks into play.
    settings.optimizer = {OptimizerKind::adam};
    settings.dtype = DType::fp16;
    cases.push_back({workload, settings});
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
    kit::Runner runner(take(rig, row), rig.options.shrunk(each.workload, bits_scale),
                       each.settings);
    runner.run_next(Operation::step);
    runner.wait();
    return runner.results();
  };
  const kit::Records expected = step(current);
  const std::string subject = detail::join("other bits on ", each.workload.name, " with ",
                                           detail::name_of(each.settings.optimizer.kind));
  for (Trial* trial : trials) {
    if (!trial->rejection.empty() || rig.seconds_left() <= 0) continue;
    try {
      kit::require_same(step(trial->row), expected, subject);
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
  kit::Workload workload = rig.options.shrunk(each.workload);
  for (int halved = 0; halved < 8; ++halved) {
    if (kit::why_no_room(rig.gpu, kit::bytes_needed(context, workload, each.settings)).empty())
      break;
    workload = kit::scaled(workload, {0.5, 1});
  }
  kit::Runner runner(context, workload, each.settings);
  const auto seconds = [&](const Row& row, Operation operation) {
    runner.instance.context = take(rig, row);
    // The first call loads the kernels, and keeps the device busy while the others are queued.
    runner.run_next(operation);
    return rig.gpu.seconds([&] {
      for (int64_t call = 0; call < each.settings.batches; ++call) runner.run_next(operation);
    });
  };
  for (const Operation operation : {Operation::forward, Operation::backward}) {
    seconds(current, operation);  // or the first turn would find the caches cold
    for (int round = 0; round < rig.options.rounds; ++round) {
      // The current row takes a turn among the others, and each round starts with another, so that
      // neither drift nor a place in the order favours one.
      kit::Samples times(trials.size() + 1);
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
  runner.wait();
}

}  // namespace

void measure(const Rig& rig, const std::vector<Trial*>& trials) {
  const detail::gpu::Device whole = rig.device;
  const Row current = row_of(whole.tuning);
  const std::vector<Case> cases = cases_of(rig);
  rig.device.processors = std::max(1, whole.processors / reduction);
  for (const Case& each : cases) {
    if (!trials.empty() && rig.seconds_left() > 0) compare_bits(rig, each, current, trials);
  }
  rig.device = whole;

  std::vector<Trial> timed;
  const kit::Samples ones(rig.options.rounds, 1);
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
