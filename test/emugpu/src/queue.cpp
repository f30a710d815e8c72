#include "queue.hpp"

#include <list>

#include "api.hpp"

namespace emu {
namespace {

constexpr int polls_before_running = 8;

// The queues that hold work, those of destroyed streams too. The last to be given some is first.
auto& busy = *new std::list<std::shared_ptr<Queue>>;

}  // namespace

bool holding() {
  static const bool on = !setting("EMUGPU_HOLD").empty();
  return on;
}

bool Mark::reached() const { return !queue || queue->done_ >= count; }

void Mark::wait() const {
  while (!reached()) queue->run_next();
  if (sticky_error) fail(sticky_error);
}

bool Mark::poll() const {
  if (!reached() && ++queue->polls_ > polls_before_running) wait();
  return reached();
}

bool Queue::takes_turns_with(const Queue& other) const {
  return kind_ != other.kind_ && kind_ != Kind::non_blocking && other.kind_ != Kind::non_blocking;
}

void Queue::take_turn() {
  std::vector<Mark> before;
  for (const auto& other : busy) {
    if (takes_turns_with(*other)) before.push_back(other->end());
  }
  for (const Mark& mark : before) hold([mark] { mark.wait(); });
}

void Queue::push(std::function<void()> work) {
  if (!holding()) return work();
  take_turn();
  hold(std::move(work));
}

void Queue::hold(std::function<void()> work) {
  held_.push_back(std::move(work));
  const auto self = shared_from_this();
  busy.remove(self);
  busy.push_front(self);
}

// The call that gave the work has returned, so what it does wrong is a fault of the device.
void Queue::run_next() {
  try {
    if (!sticky_error) held_.front()();
  } catch (const Fault& fault) {
    if (!fault.message.empty()) warn(fault.message);
    sticky_error = cudaError_t(fault.code);
  }
  held_.pop_front();
  ++done_;
  polls_ = 0;
  if (held_.empty()) busy.remove(shared_from_this());
}

void Queue::wait_for_all() {
  while (!busy.empty()) busy.front()->end().wait();
}

}  // namespace emu
