// The HIP back end's own sort, in the lane simulator.
#include "hip/digit_sort.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "support/support.hpp"

namespace rowgrad::detail::sim {
namespace {

class DigitSortTest : public testing::TestWithParam<int> {
 protected:
  // The payloads are the positions, so they show whether equal sort keys kept their order.
  template <class SortKey>
  void check(const std::vector<SortKey>& sort_keys, int bits, int64_t blocks = most_sort_blocks) {
    const int64_t count = count_of(sort_keys);
    SCOPED_TRACE(join(count, " sort keys of ", bits, " bits, in at most ", blocks, " blocks"));
    const Allocation arrays[] = {allocate(count * sizeof(SortKey)),
                                 allocate(count * sizeof(SortKey)), allocate(count * 4),
                                 allocate(count * 4)};
    gpu::SortJob<SortKey> job{
        {static_cast<SortKey*>(arrays[0].data()), static_cast<SortKey*>(arrays[1].data())},
        {static_cast<uint32_t*>(arrays[2].data()), static_cast<uint32_t*>(arrays[3].data())},
        static_cast<int32_t>(count),
        bits};
    std::copy(sort_keys.begin(), sort_keys.end(), job.sort_keys[0]);
    std::iota(job.payloads[0], job.payloads[0] + count, 0u);
    std::vector<uint32_t> order(job.payloads[0], job.payloads[0] + count);
    const SortKey mask = ~SortKey{0} >> (8 * sizeof(SortKey) - bits);
    std::stable_sort(order.begin(), order.end(), [&](uint32_t a, uint32_t b) {
      return (sort_keys[a] & mask) < (sort_keys[b] & mask);
    });

    const DigitSort<SortKey> sort(job, blocks);
    const Allocation scratch = allocate(sort.scratch_bytes());
    stream.mark_unwritten({static_cast<std::byte*>(scratch.data()), sort.scratch_bytes()});
    const int64_t blocking_calls = runtime.blocking_calls();
    sort.run(stream, scratch.data());
    EXPECT_EQ(runtime.blocking_calls(), blocking_calls);
    for (int64_t at = 0; at < count; ++at) {
      ASSERT_EQ(job.payloads[job.result][at], order[at]) << "at " << at;
      ASSERT_EQ(job.sort_keys[job.result][at], sort_keys[order[at]]) << "at " << at;
    }
  }

  // From so many distinct values, which use all the bits of a SortKey.
  template <class SortKey>
  std::vector<SortKey> draw(size_t count, size_t distinct) {
    std::vector<SortKey> values(distinct), sort_keys(count);
    for (SortKey& value : values) value = static_cast<SortKey>(random());
    for (SortKey& sort_key : sort_keys) sort_key = values[random() % distinct];
    return sort_keys;
  }

  Allocation allocate(int64_t bytes) { return {runtime, Context{}, bytes}; }

  Runtime runtime{{"sim", GetParam(), 1, simulator::small_tuning}};
  Stream stream{runtime, {}};
  std::mt19937_64 random{1};
};

INSTANTIATE_TEST_SUITE_P(, DigitSortTest, testing::Values(32, 64),
                         testing::PrintToStringParamName());

TEST_P(DigitSortTest, IsStableAtTheEdgesOfLoadsAndTurns) {
  for (const size_t count : {1, 3, 66, 4095, 4096, 4097}) check(draw<uint32_t>(count, 500), 11);
  for (const size_t count : {1, 2048, 2049}) check(draw<uint64_t>(count, 500), 11);
}

TEST_P(DigitSortTest, ReadsOnlyTheBitsThatItIsGiven) {
  for (const int bits : {1, 8, 9, 25, 32}) check(draw<uint32_t>(700, 300), bits);
  for (const int bits : {33, 64}) check(draw<uint64_t>(700, 300), bits);
}

TEST_P(DigitSortTest, KeepsTheGreatestSortKeyApartFromWhatFillsATurn) {
  check(std::vector<uint32_t>(4100, ~0u), 16);
}

TEST_P(DigitSortTest, GivesABlockSeveralTurns) {
  check(draw<uint32_t>(4 * 4096 + 5, 3000), 14, 2);
  check(draw<uint64_t>(4 * 2048 + 5, 3), 14, 2);
}

TEST_P(DigitSortTest, SpansSeveralTeams) { check(draw<uint64_t>(66 * 2048 + 1, 5000), 8); }

// Workspace::spare has two bytes an id, and 256 KiB.
TEST(DigitSortScratch, IsUnderAByteASortKey) {
  for (const int32_t count : {1, 2049, 100000, 1 << 21, (1 << 21) + 1, INT32_MAX}) {
    gpu::SortJob<uint64_t> job{{}, {}, count, 64};
    EXPECT_LE(DigitSort<uint64_t>(job).scratch_bytes(), int64_t{count} + (16 << 10)) << count;
  }
}

}  // namespace
}  // namespace rowgrad::detail::sim
