#include "floor.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "cpu/threads.hpp"
#include "kit/samples.hpp"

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
using Regions = Floor::Regions;
using Chunk = Floor::Chunk;

constexpr int64_t line_bytes = 64;
// Threads claim chunks as they finish: enough for balance, few enough that prefetch seldom
// restarts.
constexpr int64_t chunks_per_thread = 32;
constexpr int64_t least_chunk_bytes = 32 << 10;

// Rows of 16-bit tables are only 2-byte aligned.
using Word __attribute__((may_alias, aligned(2))) = uint32_t;
using HalfWord __attribute__((may_alias)) = uint16_t;

#define ROWGRAD_FLAT __attribute__((always_inline)) inline

// `Lines` is those of a row that starts on one, or 0 for any row.
template <int Lines>
ROWGRAD_FLAT void prefetch_row(const Region& region, int64_t row, bool into_l1) {
  const std::byte* first = region.first + row * region.stride;
  const auto into_line = static_cast<int64_t>(reinterpret_cast<uintptr_t>(first) % line_bytes);
  const int64_t begin = Lines > 0 ? 0 : -into_line;
  const int64_t end = Lines > 0 ? Lines * line_bytes : region.bytes;
  if (into_l1) {
    for (int64_t at = begin; at < end; at += line_bytes) __builtin_prefetch(first + at, 1, 3);
  } else {
    for (int64_t at = begin; at < end; at += line_bytes) __builtin_prefetch(first + at, 0, 2);
  }
}

// Rewrites `Bytes` at a time, which compiles to whole vectors, for as long as that fits before
// `end`.
template <int64_t Bytes>
ROWGRAD_FLAT void rewrite_vectors(std::byte*& at, const std::byte* end, uint32_t mask) {
  for (; end - at >= Bytes; at += Bytes) {
    Word* words = reinterpret_cast<Word*>(at);
    for (int64_t index = 0; index < Bytes / 4; ++index) words[index] ^= mask;
    asm volatile("" ::: "memory");  // else the outer loop is vectorised too, with shuffles
  }
}

template <int Lines>
ROWGRAD_FLAT void rewrite_row(const Region& region, int64_t row, uint32_t mask) {
  std::byte* at = region.first + row * region.stride;
  if constexpr (Lines > 0) {
    rewrite_vectors<Lines * line_bytes>(at, at + Lines * line_bytes, mask);
  } else {
    const std::byte* end = at + region.bytes;
    rewrite_vectors<line_bytes>(at, end, mask);
    if (at == end) return;
    rewrite_vectors<16>(at, end, mask);
    rewrite_vectors<4>(at, end, mask);
    if (at != end) *reinterpret_cast<HalfWord*>(at) ^= static_cast<uint16_t>(mask);
  }
}

// The XOR of rows of the gradient, a cache line's worth of words apart.
struct Digest {
  static constexpr int64_t size = line_bytes / 4;

  uint32_t words[size] = {};
  uint32_t rest = 0;

  template <int Lines>
  ROWGRAD_FLAT void add(const Region& region, int64_t row) {
    const Word* at = reinterpret_cast<const Word*>(region.first + row * region.stride);
    int64_t left = Lines > 0 ? Lines * size : region.bytes / 4;
    for (; left >= size; left -= size, at += size) {
#pragma GCC unroll 1  // else it is unrolled first, and then not vectorised
      for (int64_t index = 0; index < size; ++index) words[index] ^= at[index];
    }
    for (; left > 0; --left) rest ^= *at++;
  }
};

// Time follows the instructions for a row, so common widths get their own loops, and state of one
// value a row takes no loop at all. The lookups are spread evenly among the rows.
template <int Lines>
ROWGRAD_FLAT uint32_t run_rows(const Chunk& chunk, Floor::Prefetch prefetch, uint32_t mask) {
  constexpr size_t pages_together = 8;
  const Regions regions = chunk.regions;
  const Region gradient = chunk.gradient;
  const bool has_row_state = regions[1].bytes == 4 && regions[2].bytes == 0;
  const bool gradient_is_alike = gradient.bytes == regions[0].bytes;
  const uint32_t* const rows = chunk.rows.data();
  const uint32_t* const bags = chunk.bags.data();
  const size_t count = chunk.rows.size();
  const size_t lookups = chunk.bags.size();
  const size_t lookups_per_row = lookups / std::max<size_t>(count, 1) + 1;
  Digest digest;
  size_t lookup = 0;
  const auto read_lookups = [&](size_t end) __attribute__((always_inline)) {
    for (end = std::min(end, lookups); lookup < end; ++lookup) {
      const uint32_t later = bags[std::min(lookup + prefetch.rows_ahead, lookups - 1)];
      __builtin_prefetch(gradient.first + later * gradient.stride);
      // NOLINTNEXTLINE(bugprone-branch-clone): they differ unless Lines is 0
      gradient_is_alike ? digest.add<Lines>(gradient, bags[lookup])
                        : digest.add<0>(gradient, bags[lookup]);
    }
  };
  for (size_t next = 0; next < count; ++next) {
    const auto row_at = [&](size_t ahead) { return rows[std::min(next + ahead, count - 1)]; };
    for (size_t at = 0; prefetch.touches_pages && next % pages_together == 0 && at < pages_together;
         ++at) {
      __builtin_prefetch(regions[0].first +
                         row_at(prefetch.rows_ahead + pages_together + at) * regions[0].stride);
    }
    const uint32_t later = row_at(prefetch.rows_ahead);
    prefetch_row<Lines>(regions[0], later, prefetch.into_l1);
    rewrite_row<Lines>(regions[0], rows[next], mask);
    if (has_row_state) {
      __builtin_prefetch(regions[1].first + later * regions[1].stride);
      *reinterpret_cast<Word*>(regions[1].first + rows[next] * regions[1].stride) ^= mask;
    }
    for (size_t state_index = 1;
         !has_row_state && state_index < regions.size() && regions[state_index].bytes > 0;
         ++state_index) {
      prefetch_row<0>(regions[state_index], later, prefetch.into_l1);
      rewrite_row<0>(regions[state_index], rows[next], mask);
    }
    if (lookup < lookups) read_lookups(lookup + lookups_per_row);
  }
  read_lookups(lookups);
  for (const uint32_t word : digest.words) digest.rest ^= word;
  return digest.rest;
}

ROWGRAD_WIDEST_VECTORS uint32_t run_chunk(const Chunk& chunk, Floor::Prefetch prefetch,
                                          uint32_t mask) {
  const Region& weights = chunk.regions[0];
  const bool is_aligned =
      (reinterpret_cast<uintptr_t>(weights.first) | weights.stride) % line_bytes == 0;
  const auto has_lines = [&](int lines) {
    return is_aligned && weights.bytes == lines * line_bytes;
  };
  if (has_lines(1)) return run_rows<1>(chunk, prefetch, mask);
  if (has_lines(2)) return run_rows<2>(chunk, prefetch, mask);
  if (has_lines(4)) return run_rows<4>(chunk, prefetch, mask);
  if (has_lines(8)) return run_rows<8>(chunk, prefetch, mask);
  return run_rows<0>(chunk, prefetch, mask);
}

Region region_of(void* buffer, const Placement& placement, int64_t values, int64_t value_bytes) {
  return {static_cast<std::byte*>(buffer) + placement.offset.value() * value_bytes,
          placement.row_stride.value() * value_bytes, values * value_bytes};
}

Regions regions_of(const kit::Instance& instance, const Table& table) {
  Regions regions{
      region_of(instance.storage.weights.data, table.weights, table.width, size_of(table.dtype))};
  for (int state_index = 0; state_index < detail::max_states; ++state_index) {
    const int64_t width = kit::state_width(instance.tables.optimizer(), table, state_index);
    if (width == 0) continue;
    regions[state_index + 1] =
        region_of(detail::state_in(instance.storage, state_index).data,
                  detail::state_placement(table, state_index), width, sizeof(float));
  }
  return regions;
}

// Rows narrower than a cache line cost a whole one. A lookup's gradient is mostly in a cache.
int64_t cost_of(const Chunk& chunk) {
  constexpr int64_t cache_discount = 8;
  int64_t bytes = 0;
  for (const Region& region : chunk.regions) bytes += region.bytes;
  return std::max(bytes, line_bytes) * detail::count_of(chunk.rows) +
         std::max(chunk.gradient.bytes, line_bytes) * detail::count_of(chunk.bags) / cache_discount;
}

// The runner's gradient, table after table. Without pooling it is that already.
Buffer<float> gradient_by_table(const kit::Runner& runner) {
  const kit::Instance& instance = runner.instance;
  const std::vector<float> gradient = runner.gradient.read()[0];
  if (instance.tables.features()[0].pooling == Pooling::none) return {instance.context, gradient};
  const int64_t stride = instance.tables.output_width();
  std::vector<float> copy;
  int64_t column = 0;
  for (const Table& table : instance.tables.tables()) {
    for (int64_t at = column; at < detail::count_of(gradient); at += stride) {
      copy.insert(copy.end(), gradient.begin() + at, gradient.begin() + at + table.width);
    }
    column += table.width;
  }
  return {instance.context, copy};
}

// One chunk for each table. `gradient` may be null.
std::vector<Chunk> touched_rows(const kit::Instance& instance, size_t batch, float* gradient) {
  const std::vector<Table>& tables = instance.tables.tables();
  const bool is_pooled = instance.tables.features()[0].pooling != Pooling::none;
  const std::vector<int64_t> ids = instance.ids(batch);
  const std::vector<int64_t> offsets = instance.offsets(batch);
  const size_t samples = (offsets.size() - 1) / tables.size();
  std::vector<Chunk> chunks;
  for (size_t table = 0; table < tables.size(); ++table) {
    std::vector<std::pair<uint32_t, uint32_t>> lookups;
    for (size_t sample = 0, bag = table * samples; sample < samples; ++sample, ++bag) {
      for (int64_t at = offsets[bag]; at < offsets[bag + 1]; ++at) {
        lookups.emplace_back(ids[at], is_pooled ? sample : at);
      }
    }
    std::sort(lookups.begin(), lookups.end());
    Chunk& chunk = chunks.emplace_back(Chunk{regions_of(instance, tables[table]), {}});
    for (const auto& [row, bag] : lookups) {
      if (chunk.rows.empty() || chunk.rows.back() != row) chunk.rows.push_back(row);
      if (gradient != nullptr) chunk.bags.push_back(bag);
    }
    if (gradient == nullptr) continue;
    const int64_t width = tables[table].width;
    chunk.gradient = region_of(gradient, {0, is_pooled ? width : instance.tables.output_width()},
                               width, sizeof(float));
    if (is_pooled) gradient += samples * width;
  }
  return chunks;
}

std::vector<Chunk> cut_evenly(const std::vector<Chunk>& tables, int threads) {
  int64_t total = 0;
  for (const Chunk& table : tables) total += cost_of(table);
  const int64_t chunk_bytes = std::max(total / (threads * chunks_per_thread), least_chunk_bytes);
  std::vector<Chunk> chunks;
  for (const Chunk& table : tables) {
    const int64_t count = cost_of(table) / chunk_bytes + 1;
    for (int64_t index = 0; index < count; ++index) {
      const auto part = [&](const std::vector<uint32_t>& all) {
        return std::vector(all.begin() + detail::count_of(all) * index / count,
                           all.begin() + detail::count_of(all) * (index + 1) / count);
      };
      chunks.push_back({table.regions, part(table.rows), table.gradient, part(table.bags)});
    }
  }
  return chunks;
}

}  // namespace

int threads_of([[maybe_unused]] const Context& context) {
#ifdef _OPENMP
  return context.threads > 0 ? context.threads : omp_get_max_threads();
#else
  return 1;
#endif
}

Floor::Floor(kit::Runner& runner, Reads reads) : threads_(threads_of(runner.instance.context)) {
  const kit::Instance& instance = runner.instance;
  detail::require(kit::sizes_for(instance.context) == kit::Sizes::cpu,
                  "the floor needs host memory");
  if (reads == Reads::gradients_too) gradient_ = gradient_by_table(runner);
  for (size_t batch = 0; batch < instance.batches.size(); ++batch) {
    chunks_.push_back(cut_evenly(touched_rows(instance, batch, gradient_.data()), threads_));
  }
  choose_prefetch();
}

uint32_t Floor::run(size_t batch, uint8_t flip) const {
  const std::vector<Chunk>& chunks = chunks_.at(batch);
  // Hidden from the optimizer, which could drop the stores if it knew that this is zero.
  const volatile uint32_t hidden_mask = flip * 0x01010101U;
  const uint32_t mask = hidden_mask;
  uint32_t digest = 0;
  // Each thread has its own range of chunks, and so its own tables' gradients, until that is done.
  detail::cpu::ChunkQueue queue(detail::count_of(chunks), threads_);
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads_) reduction(^ : digest)
#endif
  for (int thread = 0; thread < threads_; ++thread) {
    queue.drain(thread,
                [&](int64_t index) { digest ^= run_chunk(chunks[index], prefetch_, mask); });
  }
  return digest;
}

// By the median, since the machine's speed drifts by more than the settings differ.
void Floor::choose_prefetch() {
  constexpr int rounds = 5;
  std::vector<Prefetch> settings;
  for (const size_t rows_ahead : {2U, 4U, 8U, 16U, 48U}) {
    for (const bool into_l1 : {true, false}) {
      for (const bool touches_pages : {true, false})
        settings.push_back({rows_ahead, into_l1, touches_pages});
    }
  }
  std::vector<kit::Samples> times(settings.size());
  for (size_t call = 0; call < rounds * settings.size(); ++call) {
    prefetch_ = settings[call % settings.size()];
    const auto start = std::chrono::steady_clock::now();
    run(call % chunks_.size());
    times[call % settings.size()].push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  const auto best = std::min_element(times.begin(), times.end(), [](const auto& a, const auto& b) {
    return kit::median(a) < kit::median(b);
  });
  prefetch_ = settings[best - times.begin()];
}

}  // namespace rowgrad::bench
