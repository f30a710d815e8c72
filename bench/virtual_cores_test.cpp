// The scaling estimate's arithmetic, on a clock that only the work itself advances.
#include "virtual_cores.hpp"

#include <gtest/gtest.h>

#include "cpu/threads.hpp"

namespace rowgrad::bench {
namespace {

double now = 0;

class FourCores : public testing::Test {
 protected:
  VirtualCores cores_{4, [] { return now; }};
  Context context_{"cpu", 0, nullptr, 4,
                   [this](int workers, Task task) { cores_.run(workers, task); }};
};

TEST_F(FourCores, SerialTimeAddsToEachRegionsLastWorker) {
  const Timeline timeline = cores_.time([&] {
    now += 3;
    detail::cpu::for_each_chunk(context_, 4, 40, [](int64_t) { now += 1; });
    detail::cpu::for_each_chunk(context_, 1, 2, [](int64_t) { now += 1; });
    detail::cpu::for_each_chunk(context_, 4, 5, [](int64_t) { now += 2; });
  });
  EXPECT_EQ(timeline.barriers, 2);
  EXPECT_EQ(timeline.serial, 3 + 2);
  EXPECT_EQ(timeline.elapsed, 5 + 10 + 4);
  EXPECT_EQ(timeline.work, 5 + 40 + 10);
  EXPECT_EQ(timeline.largest_chunk, 2);
}

TEST_F(FourCores, TheOthersTakeOverFromAWorkerWithALargeChunk) {
  const Timeline timeline = cores_.time([&] {
    detail::cpu::for_each_chunk(context_, 4, 40, [](int64_t chunk) { now += chunk == 0 ? 13 : 1; });
  });
  EXPECT_EQ(timeline.elapsed, 13);
  EXPECT_EQ(timeline.largest_chunk, 13);
}

TEST_F(FourCores, WorkThatEveryWorkerRepeatsCounts) {
  const Timeline timeline = cores_.time([&] {
    detail::cpu::ChunkQueue chunks(40, 4);
    detail::cpu::run_workers(context_, 4, [&](int worker) {
      now += 5;
      chunks.drain(worker, [](int64_t) { now += 1; });
    });
  });
  EXPECT_EQ(timeline.elapsed, 5 + 10);
  EXPECT_EQ(timeline.work, 4 * 5 + 40);
}

}  // namespace
}  // namespace rowgrad::bench
