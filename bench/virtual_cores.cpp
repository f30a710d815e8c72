#include "virtual_cores.hpp"

#include <algorithm>
#include <ctime>
#include <utility>

#include "cpu/threads.hpp"
#include "kit/samples.hpp"

namespace rowgrad::bench {
namespace {

constexpr size_t stack_bytes = 256 << 10;

VirtualCores* current = nullptr;

}  // namespace

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

VirtualCores::VirtualCores(int count, double (*clock)()) : clock_(clock), cores_(count) {
  for (Core& core : cores_) core.stack.resize(stack_bytes);
  kit::Samples empty(101);
  for (double& seconds : empty) seconds = lap();
  clock_cost_ = kit::median(empty);
  current = this;
  detail::cpu::after_chunk = end_chunk;
}

VirtualCores::~VirtualCores() {
  detail::cpu::after_chunk = nullptr;
  current = nullptr;
}

double VirtualCores::lap() {
  const double now = clock_();
  return std::max(now - std::exchange(last_reading_, now) - clock_cost_, 0.0);
}

void VirtualCores::start_worker() {
  Core& core = *current->running_;
  current->lap();
  current->task_(static_cast<int>(&core - current->cores_.data()));
  core.seconds += current->lap();
  core.done = true;
}

void VirtualCores::end_chunk() {
  Core* const core = current->running_;
  if (core == nullptr) return;  // a region of one worker is serial
  const double seconds = current->lap();
  core->seconds += seconds;
  current->timeline_.largest_chunk = std::max(current->timeline_.largest_chunk, seconds);
  if (core->seconds + seconds < current->head_start_) return;
  swapcontext(&core->context, &current->scheduler_);
  current->lap();
}

void VirtualCores::run(int workers, Task task) {
  timeline_.serial += lap();
  task_ = task;
  const size_t region = timeline_.barriers++;
  const bool is_known = region < mean_seconds_.size();
  head_start_ = is_known ? 0.8 * mean_seconds_[region] : 0;
  for (int worker = 0; worker < workers; ++worker) {
    Core& core = cores_.at(worker);
    getcontext(&core.context);
    core.context.uc_stack.ss_sp = core.stack.data();
    core.context.uc_stack.ss_size = core.stack.size();
    core.context.uc_link = &scheduler_;
    makecontext(&core.context, start_worker, 0);
    core.seconds = 0;
    core.done = false;
  }
  const auto is_earlier = [](const Core& a, const Core& b) {
    return std::pair{a.done, a.seconds} < std::pair{b.done, b.seconds};
  };
  while (true) {
    running_ = &*std::min_element(cores_.begin(), cores_.begin() + workers, is_earlier);
    if (running_->done) break;
    swapcontext(&scheduler_, &running_->context);
  }
  running_ = nullptr;

  double last = 0, total = 0;
  for (int worker = 0; worker < workers; ++worker) {
    last = std::max(last, cores_[worker].seconds);
    total += cores_[worker].seconds;
  }
  timeline_.elapsed += last;
  timeline_.work += total;
  if (!is_known) mean_seconds_.push_back(total / workers);
  mean_seconds_[region] = std::min(mean_seconds_[region], total / workers);
  lap();
}

Timeline VirtualCores::time(const std::function<void()>& call) {
  mean_seconds_.clear();
  for (int turn = 0; turn < 3; ++turn) {
    timeline_ = {};
    lap();
    call();
  }
  timeline_.serial += lap();
  timeline_.elapsed += timeline_.serial;
  timeline_.work += timeline_.serial;
  return timeline_;
}

}  // namespace rowgrad::bench
