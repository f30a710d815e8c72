// Hands out the turns of a backward launch. The tables' turns lie end to end, and each wave takes a
// chunk of consecutive ones:
//
//   table    0  0  0  0  0  1  1  2  2
//   turn     0  1  2  3  4  0  1  0  1
//   wave     0  0  0  1  1  1  2  2  2      with chunks of 3 turns
//
// Waves start in order, so the device works through one table at a time, and that table's gradient
// stays in the cache.
#pragma once

#include "gpu/scan.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// Only the device knows how many turns there are, and the host must not wait to find out. So the
// host sizes the grid for the most that a plan can hold, and a block of an earlier launch publishes
// the schedule in the workspace. That array has each table's first turn, then the total, and then
// the size of a chunk.
class Schedule {
 public:
  static constexpr int64_t published_size(int64_t tables) { return tables + 2; }

  Schedule(const gpu::Device& device, int64_t most_turns, int usual)
      : usual_(usual),
        busy_waves_(static_cast<uint32_t>(gpu::backward_rounds * device.busy_waves())) {
    const int64_t waves =
        greater(divide_up<int64_t>(most_turns, usual), lesser<int64_t>(most_turns, busy_waves_));
    blocks_ =
        static_cast<uint32_t>(grid_for(waves, gpu::block_threads / device.wave_size,
                                       int64_t{device.processors} * device.tuning.most_blocks));
  }

  int64_t blocks() const { return blocks_; }

  // One whole block calls this. turns_of(table) counts a table's turns.
  template <int Threads, class TurnsOf>
  ROWGRAD_DEVICE void publish(Scan<uint32_t, Threads>& scan, const Array<uint32_t>& published,
                              const TurnsOf& turns_of) const {
    const auto tables = static_cast<int32_t>(published.size - 2);
    scan.run(published, tables, turns_of);
    if (thread_index() != 0) return;
    const uint32_t total = published.get(tables);
    const uint32_t least = divide_up<uint32_t>(total, blocks_ * (gpu::block_threads / wave_size()));
    published.set(tables + 1, least >= usual_
                                  ? round_up(least, usual_)
                                  : greater(least, lesser(usual_, total / busy_waves_)));
  }

  // Calls visit(table, turns) for each table in this wave's chunk. The turns count from the table's
  // first.
  template <class Visit>
  static ROWGRAD_DEVICE void take(const Array<uint32_t>& published, const Visit& visit) {
    take(published, wave_in_grid(gpu::block_threads), visit);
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
  uint32_t usual_;       // turns in a chunk
  uint32_t busy_waves_;  // chunks shrink rather than be fewer than this
  uint32_t blocks_;
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
