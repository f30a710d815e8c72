#include "kit/batch.hpp"

#include <algorithm>
#include <iterator>

#include "kit/random.hpp"

namespace rowgrad::kit {

HostBatch draw_ranks(const std::vector<TableShape>& tables, int64_t samples,
                     Distribution distribution, double exponent, uint64_t seed) {
  Random random(seed);
  HostBatch batch{{}, {0}};
  for (const TableShape& table : tables) {
    const Zipf zipf(table.rows, exponent);
    const auto draw_rank = [&]() -> int64_t {
      if (distribution == Distribution::uniform) return random.below(table.rows);
      return distribution == Distribution::zipf ? zipf(random) - 1 : 0;
    };
    for (int64_t sample = 0; sample < samples; ++sample) {
      const int64_t length = random.between(table.shortest_bag, table.longest_bag);
      std::generate_n(std::back_inserter(batch.ids), length, draw_rank);
      batch.offsets.push_back(static_cast<int64_t>(batch.ids.size()));
    }
  }
  return batch;
}

void ranks_to_ids(Distribution distribution, int64_t table, int64_t rows, int64_t* ranks,
                  int64_t count) {
  if (distribution == Distribution::uniform) return;  // no row is more popular than another
  std::transform(ranks, ranks + count, ranks, Scatter(rows, table));
}

uint64_t batch_seed(int64_t number) {
  Random seeds(1);
  for (; number > 0; --number) seeds.bits();
  return seeds.bits();
}

}  // namespace rowgrad::kit
