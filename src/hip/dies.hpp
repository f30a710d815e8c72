// An order of work for a GPU of several dies, each with its own L2 cache. The hardware gives
// consecutive blocks to different dies. If the work followed the blocks' numbers, every cache would
// load every table's gradient. Here each die gets a few long chunks of the schedule instead. It
// gets more than one because tables differ in cost. With 2 dies and 3 blocks in a die's chunk:
//
//   block                     0  1  2  3  4  5  6  7  8
//   runs on die               0  1  0  1  0  1  0  1  0
//   does the work of block    0  3  1  4  2  5  6  9  7
#pragma once

#include "gpu/schedule.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

class DieOrder {
 public:
  // A die of an MI300 has 38 compute units, and one of an MI350 has 32. A wrong count costs only
  // speed.
  explicit DieOrder(const gpu::Device& device) {
    if (device.architecture == "gfx942") dies_ = divide_up(device.processors, 38);
    if (device.architecture == "gfx950") dies_ = divide_up(device.processors, 32);
    reciprocal_ = (1u << 31) / dies_ + 1;
  }

  int64_t blocks(const Schedule& schedule) const {
    return round_up<int64_t>(schedule.blocks(), int64_t{dies_} * chunks);
  }

  // Does what Schedule::take does, in this order.
  template <class Visit>
  ROWGRAD_DEVICE void take(const Array<uint32_t>& published, const Visit& visit) const {
    constexpr uint32_t waves = gpu::block_threads / 64;
    const uint32_t rounds = divide_up(Schedule::waves_with_work(published), waves * chunks);
    const uint32_t length = per_die(rounds + dies_ - 1);  // of a die's chunk, in blocks
    const uint32_t on_die = per_die(block_index());
    if (on_die >= length * chunks) return;
    uint32_t block = (block_index() - on_die * dies_) * length + on_die;
    // Each of this die's earlier chunks has those of the other dies after it.
    for (uint32_t done = 1; done < chunks; ++done) {
      block += on_die >= done * length ? (dies_ - 1) * length : 0;
    }
    Schedule::take(published, block * waves + wave_in_block(), visit);
  }

 private:
  static constexpr uint32_t chunks = 4;  // for each die

  // Divides by the number of dies, exactly for any count of blocks. The scalar unit cannot divide.
  ROWGRAD_DEVICE uint32_t per_die(uint32_t blocks) const {
    return static_cast<uint32_t>(uint64_t{blocks} * reciprocal_ >> 31);
  }

  uint32_t dies_ = 1;
  uint32_t reciprocal_;
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
