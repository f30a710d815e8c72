// A running sum by one block, for the short lists that tell each wave where its work starts.
#pragma once

#include "gpu/lanes.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

template <class T, int Threads>
struct Scan {
  T of_waves[Threads / 32];  // in shared memory

  // Sets sums[k] to value(0) + ... + value(k - 1), for k from 0 to `count`. value(k) may read
  // sums[k]. The whole block calls this, and afterwards may read the result. Each wave sums its own
  // lanes by shuffles, and then adds the totals of the waves before it.
  template <class Value>
  ROWGRAD_DEVICE void run(const Array<T>& sums, int32_t count, const Value& value) {
    const int wave = wave_in_block();
    T earlier{};
    for (int32_t first = 0; first <= count; first += Threads) {
      const int32_t index = first + thread_index();
      const bool has_work = index - lane() < count;
      T before{};
      T through = index < count ? value(index) : T{};
      for (int distance = 1; has_work && distance < wave_size(); distance *= 2) {
        const T other = from_lane(through, greater(lane() - distance, 0));
        if (lane() >= distance) before += other;
        if (lane() >= distance) through += other;
      }
      if (lane() == wave_size() - 1) write(of_waves + wave, through);
      sync_block();
      for (int other = 0; other < Threads / wave_size(); ++other) {
        if (other == wave) before += earlier;
        earlier += read(of_waves + other);
      }
      if (index <= count) sums.set(index, before);
      sync_block();
    }
  }
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
