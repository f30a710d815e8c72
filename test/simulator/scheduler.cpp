#include "simulator/scheduler.hpp"

#include <algorithm>
#include <deque>
#include <exception>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "rowgrad/error.hpp"
#include "simulator/access.hpp"

namespace rowgrad::simulator {

Position position;

namespace {

using detail::join;

constexpr Collective kernel_exit{"the end of the kernel", {"", 0}, 0, Meeting::exit};

std::string text_of(const Collective& collective) {
  if (collective.meeting == Meeting::exit) return collective.name;
  return join(collective.name, " at ", collective.site.text());
}

bool same_call(const Collective& a, const Collective& b) {
  return a.site == b.site && (a.name == b.name || std::strcmp(a.name, b.name) == 0);
}

class Scheduler {
 public:
  void run(const Launch& launch, const void* kernel, int wave_size, uint64_t seed) {
    launch_ = launch;
    kernel_ = kernel;
    random_.seed(seed);
    position = {wave_size, 0, 0, static_cast<int>(launch.blocks)};
    blocks_.resize(launch.blocks);
    std::iota(blocks_.begin(), blocks_.end(), 0);
    std::shuffle(blocks_.begin(), blocks_.end(), random_);
    waves_.resize(launch.threads / wave_size);
    std::iota(waves_.begin(), waves_.end(), 0);
    shared_ = watch_launch(launch);
    begin_block();
    host_.jump_to(fiber_of_thread());
    if (failure_) {
      // The other lanes are stuck in the middle of the kernel.
      fibers_.clear();
      idle_.clear();
      running_.fill(nullptr);
      std::rethrow_exception(std::exchange(failure_, nullptr));
    }
  }

  Arrival arrive(const Collective& collective, uint64_t bits) {
    Fiber& self = *running_[position.thread];
    Deposits& deposits = deposits_[round_ % 2];
    check_in(collective, deposits, bits);
    advance();
    return {self, fiber_of_thread(), deposits};
  }

  const char* kernel_name() const { return launch_.name; }

 private:
  static void work();

  // A fiber goes on to run each thread that has none, so threads that meet nobody cost no jump.
  void run_threads() {
    Fiber& self = *running_[position.thread];
    try {
      while (true) {
        launch_.body(kernel_, shared_);
        check_in(kernel_exit, deposits_[round_ % 2], 0);
        running_[position.thread] = nullptr;
        idle_.push_back(&self);
        self.jump_to(advance() ? fiber_of_thread() : host_);
      }
    } catch (...) {
      failure_ = std::current_exception();
    }
    self.jump_to(host_);
  }

  Fiber& fiber_of_thread() {
    Fiber*& fiber = running_[position.thread];
    if (fiber != nullptr) return *fiber;
    if (idle_.empty()) idle_.push_back(&fibers_.emplace_back(&work));
    fiber = idle_.back();
    idle_.pop_back();
    return *fiber;
  }

  void check_in(const Collective& collective, Deposits& deposits, uint64_t bits) {
    if (arrived_++ == 0) {
      awaited_ = collective;
      deposits.nonzero = 0;
    } else if (!same_call(collective, awaited_)) {
      fail(join("reached ", text_of(collective), ", but another lane of its wave reached ",
                text_of(awaited_)));
    } else if (collective.argument != awaited_.argument) {
      fail(join("lanes disagree in ", text_of(collective), ": ", collective.argument, " and ",
                awaited_.argument));
    }
    deposits.bits[position.lane()] = bits;
    deposits.nonzero |= uint64_t{bits != 0} << position.lane();
  }

  // Moves `position` to the thread that runs next. False at the end of the grid.
  bool advance() {
    if (arrived_ < position.wave_size) {
      enter((position.lane() + stride_) & (position.wave_size - 1));
      return true;
    }
    watch_meeting();
    if (awaited_.meeting == Meeting::exchange) {
      begin_round();
      return true;
    }
    if (waves_done_++ == 0) barrier_ = awaited_;
    if (!same_call(awaited_, barrier_)) {
      fail(join("reached ", text_of(awaited_), ", but another wave of its block reached ",
                text_of(barrier_)));
    }
    if (waves_done_ < waves_.size()) {
      begin_round();
    } else if (barrier_.meeting == Meeting::block_sync) {
      watch_barrier();
      begin_waves();
    } else if (!blocks_.empty()) {
      begin_block();
    } else {
      watch_end();
      return false;
    }
    return true;
  }

  void begin_block() {
    position.block = blocks_.back();
    blocks_.pop_back();
    watch_block();
    begin_waves();
  }

  void begin_waves() {
    std::shuffle(waves_.begin(), waves_.end(), random_);
    waves_done_ = 0;
    begin_round();
  }

  // An odd stride visits every lane, and puts any two in either order.
  void begin_round() {
    const auto draw = static_cast<int>(random_() >> 8);
    ++round_;
    arrived_ = 0;
    stride_ = draw >> 8 | 1;
    enter(draw & (position.wave_size - 1));
  }

  void enter(int lane) { position.thread = waves_[waves_done_] * position.wave_size + lane; }

  Launch launch_{};
  const void* kernel_ = nullptr;
  void* shared_ = nullptr;
  std::minstd_rand random_;
  std::exception_ptr failure_;

  std::vector<int> blocks_;  // those still to run
  std::vector<int> waves_;
  size_t waves_done_ = 0;  // at the barrier
  Collective barrier_{};

  uint64_t round_ = 0;
  int arrived_ = 0;
  int stride_ = 1;
  Collective awaited_{};
  // Two, since the first lane to leave one collective reaches the next before the last has left.
  std::array<Deposits, 2> deposits_{};

  Fiber host_;
  std::deque<Fiber> fibers_;
  std::vector<Fiber*> idle_;
  std::array<Fiber*, max_threads> running_{};
};

Scheduler scheduler;

void Scheduler::work() { scheduler.run_threads(); }

}  // namespace

std::string Site::text() const {
  const char* const slash = std::strrchr(file, '/');
  return join(slash != nullptr ? slash + 1 : file, ":", line);
}

void run_grid(const Launch& launch, const void* kernel, int wave_size, uint64_t seed) {
  scheduler.run(launch, kernel, wave_size, seed);
}

Arrival arrive(const Collective& collective, uint64_t bits) {
  return scheduler.arrive(collective, bits);
}

void fail(const std::string& what) {
  throw Error(ErrorKind::device, join("kernel '", scheduler.kernel_name(), "', block ",
                                      position.block, ", thread ", position.thread, ": ", what));
}

}  // namespace rowgrad::simulator
