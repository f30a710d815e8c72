// The benchmarks mean something only if their floor and their models of a cache are what they claim
// to be.
#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <set>

#include "floor.hpp"
#include "keyed/exact_lru.hpp"

namespace rowgrad::bench {
namespace {

template <class Cache>
void look_up(Cache& cache, const std::vector<int64_t>& ids, bool trains) {
  cache.look_up(ids, trains);
}

TEST(ExactLru, EvictsTheLeastRecentAndSendsHomeOnlyWhatChanged) {
  ExactLru lru(9, 2);
  look_up(lru, {0, 1, 0}, true);
  EXPECT_EQ(lru.traffic.fetched, 2);
  look_up(lru, {2, 0}, false);  // 1 goes
  EXPECT_EQ(lru.traffic.fetched, 3);
  EXPECT_EQ(lru.traffic.sent_home, 1);
  look_up(lru, {8}, false);  // 2 goes, unchanged
  EXPECT_EQ(lru.traffic.sent_home, 1);
  look_up(lru, {1, 0}, false);  // 0 goes, and comes back in place of 8
  EXPECT_EQ(lru.traffic.fetched, 6);
  EXPECT_EQ(lru.traffic.sent_home, 2);
}

TEST(BatchLru, KeepsTheBatchsRowsAndBreaksTiesById) {
  BatchLru lru(9, 2);
  look_up(lru, {1, 0, 1}, true);
  look_up(lru, {2}, false);     // 0 goes
  look_up(lru, {3, 1}, false);  // 2 goes, unchanged, though 1 is older
  EXPECT_EQ(lru.traffic.fetched, 4);
  EXPECT_EQ(lru.traffic.sent_home, 1);
}

using Bytes = std::vector<uint8_t>;

Bytes bytes_of(const void* data, int64_t size) {
  const auto* const first = static_cast<const uint8_t*>(data);
  return {first, first + size};
}

// The weights and the first two states, which are in host memory.
std::array<Bytes, 3> bytes_of(const Storage& storage) {
  return {bytes_of(storage.weights.data, storage.weights.bytes),
          bytes_of(storage.state1.data, 4 * storage.state1.size),
          bytes_of(storage.state2.data, 4 * storage.state2.size)};
}

// Checks that exactly the touched rows of a buffer have every bit flipped.
void expect_flipped(const Bytes& before, const Bytes& after, size_t rows,
                    const std::set<size_t>& touched) {
  const size_t row_bytes = before.size() / rows;
  ASSERT_GT(row_bytes, 0U);
  for (size_t at = 0; at < rows * row_bytes; ++at) {
    ASSERT_EQ(before[at] ^ after[at], touched.count(at / row_bytes) * 0xff) << "byte " << at;
  }
}

TEST(Floor, ReadsTheGradientOfEachLookup) {
  constexpr int64_t samples = 128;
  const std::vector<kit::TableShape> shapes{{50, 43, 0, 5}, {1000, 32, 3, 3}};
  kit::Runner runner(Context{"reference"}, {"two_tables", shapes, samples});
  const std::vector<int64_t> offsets = runner.instance.offsets(3);
  const std::vector<float> gradient = runner.gradient.read()[0];
  uint32_t expected = 0;
  for (int64_t bag = 0; bag < 2 * samples; ++bag) {
    if ((offsets[bag + 1] - offsets[bag]) % 2 == 0) continue;
    const float* const row = &gradient[bag % samples * (43 + 32) + bag / samples * 43];
    for (int64_t column = 0; column < shapes[bag / samples].width; ++column) {
      uint32_t word = 0;
      std::memcpy(&word, row + column, sizeof word);
      expected ^= word;
    }
  }
  EXPECT_EQ(Floor(runner, Floor::Reads::gradients_too).run(3), expected);
  EXPECT_EQ(Floor(runner).run(3), 0);
}

TEST(Floor, RewritesEachTouchedRowAndItsStateOnce) {
  constexpr size_t rows = 1024;
  const kit::TableShape shape{rows, 43, 4, 4};  // 86 bytes: an access of every size
  kit::Runner runner(Context{"reference"}, {"two_tables", {shape, shape}, 128},
                     {{OptimizerKind::partial_rowwise_adam}, DType::fp16});
  const auto before = bytes_of(runner.instance.storage);
  Floor(runner).run(3, 0xff);

  const std::vector<int64_t> ids = runner.instance.ids(3);
  std::set<size_t> touched;
  for (size_t at = 0; at < ids.size(); ++at) {
    touched.insert(static_cast<size_t>(ids[at]) + (at < ids.size() / 2 ? 0 : rows));
  }
  const auto after = bytes_of(runner.instance.storage);
  for (size_t part = 0; part < after.size(); ++part) {
    expect_flipped(before[part], after[part], 2 * rows, touched);
  }
}

}  // namespace
}  // namespace rowgrad::bench
