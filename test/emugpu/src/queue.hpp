// The work that streams hold back under --hold. Without that option, all work runs at once.
#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "support.hpp"

namespace emu {

bool holding();

class Queue;

// The work that a queue had been given at some moment.
struct Mark {
  std::shared_ptr<Queue> queue;
  u64 count = 0;

  bool reached() const;
  // Runs that work, and of other queues only what it waits for.
  void wait() const;
  // Whether it has run. Work that is asked about often enough does run, so that polling ends.
  bool poll() const;
};

class Queue : public std::enable_shared_from_this<Queue> {
 public:
  // The legacy stream takes turns with each blocking one.
  enum class Kind { legacy, blocking, non_blocking };

  explicit Queue(Kind kind) : kind_(kind) {}

  // Puts what comes next behind the work of the queues with which this one takes turns.
  void take_turn();
  void push(std::function<void()> work);
  Mark end() { return {shared_from_this(), done_ + held_.size()}; }
  // The queue that was given work last goes first, which is the order least likely to be meant.
  static void wait_for_all();

 private:
  friend Mark;
  bool takes_turns_with(const Queue& other) const;
  void hold(std::function<void()> work);
  void run_next();

  Kind kind_;
  std::deque<std::function<void()>> held_;
  u64 done_ = 0;
  int polls_ = 0;
};

}  // namespace emu
