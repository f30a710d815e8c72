// Hands out a launch's turns in order, each wave taking a few in a row. So the device works through
// one table at a time, and that table's gradient stays in the cache.
#pragma once

#include "gpu/scan.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// Only the device knows how many turns there are. So the host sizes the grid for the most that a
// plan can hold, and a block of an earlier launch writes the published: where each table's turns
// start, where they end, and how many a wave takes.
class Schedule {
 public:
  static constexpr int threads = 128;

  static constexpr int64_t published_size(int64_t tables) { return tables + 2; }

  Schedule(const gpu::Device& device, int64_t most_turns, int usual)
      : usual_(usual), busy_waves_(rounds * device.processors * device.tuning.busy_waves) {
    const int64_t waves =
        greater(divide_up<int64_t>(most_turns, usual), lesser<int64_t>(most_turns, busy_waves_));
    blocks_ = static_cast<uint32_t>(grid_for(
        waves, threads / device.wave_size, int64_t{device.processors} * device.tuning.most_blocks));
  }

  int64_t blocks() const { return blocks_; }

  template <int Threads, class TurnsOf>
  ROWGRAD_DEVICE void publish(Scan<uint32_t, Threads>& scan, const Array<uint32_t>& published,
                              const TurnsOf& turns_of) const {
    const auto tables = static_cast<int32_t>(published.size - 2);
    scan.run(published, tables, turns_of);
    if (thread_index() != 0) return;
    const uint32_t total = published.get(tables);
    const uint32_t least = divide_up<uint32_t>(total, blocks_ * (threads / wave_size()));
    published.set(tables + 1, least >= usual_
                                  ? round_up(least, usual_)
                                  : greater(least, lesser(usual_, total / busy_waves_)));
  }

  // Calls visit(table, turns) for each table in which this wave has any, numbered within the table.
  template <class Visit>
  static ROWGRAD_DEVICE void take(const Array<uint32_t>& published, const Visit& visit) {
    take(published, wave_in_grid(threads), visit);
  }

  // The same, for a kernel that numbers its waves in another order.
  template <class Visit>
  static ROWGRAD_DEVICE void take(const Array<uint32_t>& published, uint32_t wave,
                                  const Visit& visit) {
    const auto tables = static_cast<uint32_t>(published.size - 2);
    const uint32_t total = published.constant(tables);
    const uint32_t each = published.constant(tables + 1);
    const uint64_t first = uint64_t{wave} * each;
    if (first >= total) return;
    Range rest{static_cast<uint32_t>(first), lesser(static_cast<uint32_t>(first) + each, total)};
    do {
      const uint32_t table = search(
          {0, tables - 1}, [&](uint32_t index) { return published.get(index + 1) > rest.begin; });
      const uint32_t start = published.constant(table);
      const uint32_t end = lesser(rest.end, published.constant(table + 1));
      visit(table, Range{rest.begin - start, end - start});
      rest.begin = end;
    } while (rest.begin < rest.end);
  }

  static ROWGRAD_DEVICE uint32_t waves_with_work(const Array<uint32_t>& published) {
    const uint32_t total = published.constant(published.size - 2);
    return total == 0 ? 0 : (total - 1) / published.constant(published.size - 1) + 1;
  }

 private:
  // Tasks differ in cost, so with fewer rounds of waves the last would leave the device idle.
  static constexpr int rounds = 4;

  uint32_t usual_;
  uint32_t busy_waves_;
  uint32_t blocks_;
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
