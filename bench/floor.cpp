#include "floor.hpp"

#include <algorithm>
#include <chrono>

#ifdef _OPENMP
#include <omp.h>
#endif

// ThreadSanitizer is not yet running when the loader chooses among clones.
#if defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define ROWGRAD_NO_CLONES
#endif
#endif
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__) && \
    !defined(ROWGRAD_NO_CLONES)
#define ROWGRAD_WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define ROWGRAD_WIDEST_VECTORS
#endif

namespace rowgrad::bench {
namespace {

using Region = Floor::Region;
using Piece = Floor::Piece;

constexpr int64_t line_bytes = 64;
// Threads claim pieces as they finish: enough for balance, few enough that prefetch seldom
// restarts.
constexpr int64_t pieces_per_thread = 32;
constexpr int64_t least_piece_bytes = 32 << 10;

// Rows of 16-bit tables are only 2-byte aligned.
using Word __attribute__((may_alias, aligned(2))) = uint32_t;
using HalfWord __attribute__((may_alias)) = uint16_t;

__attribute__((always_inline)) inline void prefetch_row(const Region& region, int64_t row,
                                                        bool into_l1) {
  if (region.bytes == 0) return;
  const std::byte* first = region.first + row * region.stride;
  const auto into_line = static_cast<int64_t>(reinterpret_cast<uintptr_t>(first) % line_bytes);
  for (int64_t at = -into_line; at < region.bytes; at += line_bytes) {
    if (into_l1) {
      __builtin_prefetch(first + at, 1, 3);
    } else {
      __builtin_prefetch(first + at, 0, 2);
    }
  }
}

// Rewrites as many whole chunks as fit from `at` to `end`. A chunk compiles to whole vectors.
template <int64_t chunk_bytes>
__attribute__((always_inline)) inline void rewrite_chunks(std::byte*& at, const std::byte* end,
                                                          uint32_t mask) {
  for (; end - at >= chunk_bytes; at += chunk_bytes) {
    Word* words = reinterpret_cast<Word*>(at);
    for (int64_t index = 0; index < chunk_bytes / 4; ++index) words[index] ^= mask;
    asm volatile("" ::: "memory");  // else the outer loop is vectorised too, with shuffles
  }
}

__attribute__((always_inline)) inline void rewrite_row(const Region& region, int64_t row,
                                                       uint32_t mask) {
  if (region.bytes == 0) return;
  std::byte* at = region.first + row * region.stride;
  const std::byte* end = at + region.bytes;
  rewrite_chunks<line_bytes>(at, end, mask);
  if (at == end) return;
  rewrite_chunks<16>(at, end, mask);
  rewrite_chunks<4>(at, end, mask);
  if (at != end) *reinterpret_cast<HalfWord*>(at) ^= static_cast<uint16_t>(mask);
}

ROWGRAD_WIDEST_VECTORS void rewrite_piece(const Piece& piece, Floor::Prefetch prefetch,
                                          uint32_t mask) {
  const std::array<Region, 3> regions = piece.regions;
  const uint32_t* rows = piece.rows.data();
  const size_t count = piece.rows.size();
  for (size_t next = 0; next < count + prefetch.rows_ahead; ++next) {
    if (next < count) {
      for (const Region& region : regions) prefetch_row(region, rows[next], prefetch.into_l1);
    }
    if (next >= prefetch.rows_ahead) {
      for (const Region& region : regions) {
        rewrite_row(region, rows[next - prefetch.rows_ahead], mask);
      }
    }
  }
}

Region region_of(void* buffer, const Placement& placement, int64_t values, int64_t value_bytes) {
  return {static_cast<std::byte*>(buffer) + placement.offset.value() * value_bytes,
          placement.row_stride.value() * value_bytes, values * value_bytes};
}

std::array<Region, 3> regions_of(Fixture& fixture, const Table& table) {
  std::array<Region, 3> regions{
      region_of(fixture.weights.data(), table.weights, table.width, size_of(table.dtype))};
  for (size_t slot = 0; slot < table.state.size(); ++slot) {
    const StateShape shape = state_shape(fixture.tables.optimizer().kind, static_cast<int>(slot));
    if (shape == StateShape::none) continue;
    regions[slot + 1] = region_of(fixture.state[slot].data(), table.state[slot],
                                  shape == StateShape::row ? 1 : table.width, sizeof(float));
  }
  return regions;
}

// Rows narrower than a cache line cost a whole one.
int64_t row_cost(const Piece& piece) {
  int64_t bytes = 0;
  for (const Region& region : piece.regions) bytes += region.bytes;
  return std::max(bytes, line_bytes);
}

// One piece for each table.
std::vector<Piece> touched_rows(Fixture& fixture, const StoredBatch& batch) {
  const std::vector<Table>& tables = fixture.tables.tables();
  const std::vector<int64_t> ids = batch.ids.read();
  const std::vector<int64_t> offsets = batch.offsets.read();
  const size_t samples = (offsets.size() - 1) / tables.size();
  std::vector<Piece> pieces;
  for (size_t table = 0; table < tables.size(); ++table) {
    std::vector<uint32_t> rows(ids.begin() + offsets[table * samples],
                               ids.begin() + offsets[(table + 1) * samples]);
    std::sort(rows.begin(), rows.end());
    rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
    pieces.push_back({regions_of(fixture, tables[table]), std::move(rows)});
  }
  return pieces;
}

std::vector<Piece> cut_evenly(const std::vector<Piece>& tables, int threads) {
  int64_t total = 0;
  for (const Piece& table : tables) total += row_cost(table) * detail::count_of(table.rows);
  const int64_t piece_bytes = std::max(total / (threads * pieces_per_thread), least_piece_bytes);
  std::vector<Piece> pieces;
  for (const Piece& table : tables) {
    const int64_t length = piece_bytes / row_cost(table) + 1;
    for (auto first = table.rows.begin(); first != table.rows.end();) {
      const auto last = first + std::min<int64_t>(length, table.rows.end() - first);
      pieces.push_back({table.regions, {first, last}});
      first = last;
    }
  }
  return pieces;
}

}  // namespace

int threads_of([[maybe_unused]] const Context& context) {
#ifdef _OPENMP
  return context.threads > 0 ? context.threads : omp_get_max_threads();
#else
  return 1;
#endif
}

Floor::Floor(Fixture& fixture) : threads_(threads_of(fixture.context)) {
  detail::require(sizes_for(fixture.context) == Sizes::cpu, "the floor needs host memory");
  for (const StoredBatch& batch : fixture.batches) {
    pieces_.push_back(cut_evenly(touched_rows(fixture, batch), threads_));
  }
  choose_prefetch();
}

void Floor::run(size_t batch, uint8_t flip) const {
  const std::vector<Piece>& pieces = pieces_.at(batch);
  // Hidden from the optimizer, which could drop the stores if it knew that this is zero.
  const volatile uint32_t hidden_mask = flip * 0x01010101U;
  const uint32_t mask = hidden_mask;
#ifdef _OPENMP
#pragma omp parallel for schedule(dynamic) num_threads(threads_)
#endif
  for (size_t index = 0; index < pieces.size(); ++index) {
    rewrite_piece(pieces[index], prefetch_, mask);
  }
}

void Floor::choose_prefetch() {
  using Clock = std::chrono::steady_clock;
  Prefetch best;
  Clock::duration best_time = Clock::duration::max();
  size_t calls = 0;
  for (int round = 0; round < 3; ++round) {
    for (const size_t rows_ahead : {1U, 4U, 8U, 16U, 32U, 64U}) {
      for (const bool into_l1 : {true, false}) {
        prefetch_ = {rows_ahead, into_l1};
        const Clock::time_point start = Clock::now();
        run(calls++ % pieces_.size());
        const Clock::duration time = Clock::now() - start;
        if (time < best_time) {
          best_time = time;
          best = prefetch_;
        }
      }
    }
  }
  prefetch_ = best;
}

}  // namespace rowgrad::bench
