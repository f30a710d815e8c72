// batch.hpp and random.hpp as C functions, which draw.py calls through ctypes.
#include <algorithm>

#include "kit/batch.hpp"
#include "kit/random.hpp"

namespace rowgrad::kit {
extern "C" {

// Draws a benchmark's batch of this number. `ranks` needs room for every bag at its longest.
void rowgrad_draw_ranks(const TableShape* tables, int64_t table_count, int64_t samples,
                        int64_t distribution, double exponent, int64_t number, int64_t* ranks,
                        int64_t* offsets) {
  const HostBatch batch =
      draw_ranks({tables, tables + table_count}, samples, static_cast<Distribution>(distribution),
                 exponent, batch_seed(number));
  std::copy(batch.ids.begin(), batch.ids.end(), ranks);
  std::copy(batch.offsets.begin(), batch.offsets.end(), offsets);
}

void rowgrad_ranks_to_ids(int64_t distribution, int64_t table, int64_t rows, int64_t* ranks,
                          int64_t count) {
  ranks_to_ids(static_cast<Distribution>(distribution), table, rows, ranks, count);
}

void rowgrad_hash_ids(int64_t* ids, int64_t count) {
  std::transform(ids, ids + count, ids, hashed);
}

}  // extern "C"
}  // namespace rowgrad::kit
