// A stable radix sort in which no block waits for another, so it ends in whatever order the blocks
// run. sort.hip says which releases of ROCm need it.
//
// A block owns a chunk of the sort keys. Each digit takes two launches, and the end of the first is
// the only barrier between blocks:
//
//                  block 0       block 1       block 2
//   digits         1  0  1       0  0  1       1  0  0
//   CountDigits    1 and 2       2 and 1       2 and 1       zeros and ones
//   MoveByDigit    5  0  6       1  2  7       8  3  4       where each sort key goes
//
// A sort key goes after all those with a lower digit, and after the earlier ones with the same
// digit.
#pragma once

#include "gpu/lanes.hpp"
#include "gpu/scan.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

inline constexpr int digit_bits = 8, digits = 1 << digit_bits;
// Counts are also summed for each band of 32 blocks. So a block finds its place from at most 64
// rows of counts: those of all bands, and those of the blocks before it in its own.
inline constexpr uint32_t band_size = 32, most_sort_blocks = band_size * band_size;

template <class SortKey>
struct SortPass {
  static constexpr int threads = digits;  // one for the counts of each digit
  static constexpr int turn_words = 16 * threads;
  static constexpr int words_each = sizeof(SortKey) / 4;
  static constexpr uint32_t turn_size = turn_words / words_each;

  Array<SortKey> sort_key_arrays[2];  // from, to
  Array<uint32_t> payload_arrays[2];
  Array<uint32_t> block_counts, band_counts;  // a row of `digits` for each
  uint32_t chunk_size;                        // a multiple of turn_size
  uint32_t shift, mask;

  ROWGRAD_DEVICE uint32_t digit_of(SortKey sort_key) const {
    return static_cast<uint32_t>(sort_key >> shift) & mask;
  }
  ROWGRAD_DEVICE Range chunk() const {
    const uint32_t begin = block_index() * chunk_size;
    return {begin, lesser(begin + chunk_size, static_cast<uint32_t>(sort_key_arrays[0].size))};
  }
};

// Counts the digits in a block's chunk. The threads load 16 bytes each, side by side, and count in
// shared memory. Thread d then adds up the counts of digit d:
//
//   thread             0        1        ...   8
//   loads sort keys    0-3      4-7            32-35
//   counts in          copy 0   copy 1         copy 0
template <class SortKey>
struct CountDigits : SortPass<SortKey> {
  using SortPass<SortKey>::threads;

  static constexpr const char* name = "count_digits";
  // Neighbours often have the same digit, and would queue for a single counter.
  static constexpr int copies = 8, in_flight = 4;
  static constexpr uint32_t per_load = 16 / sizeof(SortKey), stride = threads * per_load;

  struct Shared {
    uint32_t counts[digits * copies];
  };
  struct Loaded {
    SortKey sort_keys[per_load];
  };

  ROWGRAD_DEVICE void operator()(Shared& shared) const {
    const uint32_t own = thread_index();
    const auto count = [&](SortKey sort_key) {
      atomic_add(shared.counts + this->digit_of(sort_key) * copies + own % copies, 1u);
    };
    unrolled<copies>([&](int copy) { write(shared.counts + copy * threads + own, 0u); });
    sync_block();

    const Range range = this->chunk();
    const uint32_t whole = range.end - range.size() % per_load;
    for (uint32_t first = range.begin + own * per_load; first < whole;
         first += in_flight * stride) {
      Loaded loaded[in_flight];
      unrolled<in_flight>([&](int k) {
        const uint32_t at = first + k * stride;
        loaded[k] = bit_cast<Loaded>(load_if<16>(at < whole, this->sort_key_arrays[0].data + at));
      });
      unrolled<in_flight>([&](int k) {
        if (first + k * stride < whole)
          unrolled<per_load>([&](int j) { count(loaded[k].sort_keys[j]); });
      });
    }
    if (whole + own < range.end) count(this->sort_key_arrays[0].get(whole + own));
    sync_block();

    uint32_t sum = 0;
    unrolled<copies>([&](int copy) { sum += read(shared.counts + own * copies + copy); });
    const uint32_t block = block_index();
    this->block_counts.set(block * digits + own, sum);
    atomic_add(this->band_counts.at(block / band_size * digits + own), sum);
  }
};

// Moves a block's chunk, in turns of 4,096 sort keys, or half as many wide ones. Writing each
// straight to its target would scatter every store. So a turn is first sorted in shared memory:
//
//   load     each wave takes consecutive sort keys, so that equal digits keep their order
//   rank     ballots tell a lane how many before it in its wave have the same digit
//   sum      thread d adds up the waves' counts of digit d, which gives each sort key a place
//   store    thread k takes place k, so neighbouring lanes write neighbouring words
template <class SortKey>
struct MoveByDigit : SortPass<SortKey> {
  using SortPass<SortKey>::words_each;
  using SortPass<SortKey>::threads;

  static constexpr const char* name = "move_by_digit";
  static constexpr int per_thread = SortPass<SortKey>::turn_size / threads;

  struct Shared {
    // This holds rows of counts, then a turn's sort keys in their new order, then its payloads.
    uint32_t words[SortPass<SortKey>::turn_words];
    uint32_t of_digit[digits + 1];
    Scan<uint32_t, threads> scan;
  };

  ROWGRAD_DEVICE void operator()(Shared& shared) const {
    const Range range = this->chunk();
    uint32_t next = first_target(shared);
    ROWGRAD_NO_UNROLL
    for (uint32_t first = range.begin; first < range.end; first += this->turn_size) {
      take_turn(shared, first, lesser(range.end - first, this->turn_size), next);
    }
  }

 private:
  // Returns the sum of the earlier threads' values.
  ROWGRAD_DEVICE static uint32_t sum_before(Shared& shared, uint32_t value) {
    // The scan asks each thread only for its own value, and the last thread's adds to no sum.
    shared.scan.run({shared.of_digit, digits}, digits - 1, [&](int32_t) { return value; });
    return read(shared.of_digit + thread_index());
  }

  // Returns where the block's first sort key with this thread's digit goes.
  ROWGRAD_DEVICE uint32_t first_target(Shared& shared) const {
    constexpr uint32_t row_threads = digits / 4;
    constexpr uint32_t parts = threads / row_threads;
    const uint32_t own = thread_index(), part = own / row_threads, column = own % row_threads * 4;
    const uint32_t block = block_index(), band = block / band_size;
    const auto bands = static_cast<uint32_t>(this->band_counts.size / digits);
    uint32_t all[4]{}, earlier[4]{};
    ROWGRAD_NO_UNROLL
    for (uint32_t first = part; first < band_size; first += 4 * parts) {
      unrolled<4>([&](int k) {
        const uint32_t row = first + k * parts, mate = band * band_size + row;
        const auto of_band =
            load_if<16>(row < bands, this->band_counts.data + row * digits + column);
        const auto of_mate =
            load_if<16>(mate < block, this->block_counts.data + mate * digits + column);
        unrolled<4>([&](int j) {
          all[j] += of_band.words[j];
          earlier[j] += of_mate.words[j] + (row < band ? of_band.words[j] : 0);
        });
      });
    }
    unrolled<4>([&](int j) {
      write(shared.words + part * digits + column + j, all[j]);
      write(shared.words + (parts + part) * digits + column + j, earlier[j]);
    });
    sync_block();
    uint32_t total = 0, before = 0;
    unrolled<parts>([&](int row) {
      total += read(shared.words + row * digits + own);
      before += read(shared.words + (parts + row) * digits + own);
    });
    return sum_before(shared, total) + before;
  }

  // Returns how many sort keys with this digit the wave has met before this lane's.
  ROWGRAD_DEVICE static uint32_t rank_in_wave(uint32_t* counts, uint32_t digit) {
    LaneMask same = ballot(true);
    unrolled<digit_bits>([&](int bit) {
      const bool is_set = (digit >> bit & 1) != 0;
      const LaneMask set = ballot(is_set);
      same &= is_set ? set : ~set;
    });
    const uint32_t below = count_bits(same & ((LaneMask{1} << lane()) - 1));
    uint32_t met = 0;
    if (below == 0) met = atomic_add(counts + digit, static_cast<uint32_t>(count_bits(same)));
    return shuffle(met, lowest_bit(same)) + below;
  }

  // Finds each sort key's place within the turn. It leaves in `of_digit` what must be added to a
  // place to give the target.
  ROWGRAD_DEVICE void find_places(Shared& shared, const SortKey (&sort_keys)[per_thread],
                                  uint32_t (&places)[per_thread], uint32_t& next) const {
    const int own = thread_index(), waves = threads / wave_size();
    uint32_t* const counts = shared.words + wave_in_block() * digits;
    for (int wave = 0; wave < waves; ++wave) write(shared.words + wave * digits + own, 0u);
    sync_block();
    unrolled<per_thread>(
        [&](int k) { places[k] = rank_in_wave(counts, this->digit_of(sort_keys[k])); });
    sync_block();

    uint32_t total = 0;
    for (int wave = 0; wave < waves; ++wave) total += read(shared.words + wave * digits + own);
    uint32_t start = sum_before(shared, total);
    write(shared.of_digit + own, next - start);
    next += total;
    for (int wave = 0; wave < waves; ++wave) {
      const uint32_t count = read(shared.words + wave * digits + own);
      write(shared.words + wave * digits + own, start);
      start += count;
    }
    sync_block();
    unrolled<per_thread>([&](int k) { places[k] += read(counts + this->digit_of(sort_keys[k])); });
    sync_block();
  }

  ROWGRAD_DEVICE void take_turn(Shared& shared, uint32_t first, uint32_t size,
                                uint32_t& next) const {
    SortKey sort_keys[per_thread];
    uint32_t payloads[per_thread], places[per_thread], targets[per_thread];
    unrolled<per_thread>([&](int k) {
      const uint32_t at = (wave_in_block() * per_thread + k) * wave_size() + lane();
      const uint32_t inside = first + lesser(at, size - 1);
      // The last turn is filled up with sort keys that come after all others.
      sort_keys[k] = this->sort_key_arrays[0].get(inside) | (at < size ? 0 : ~SortKey{0});
      payloads[k] = this->payload_arrays[0].get(inside);
    });
    find_places(shared, sort_keys, places, next);

    unrolled<per_thread * words_each>([&](int k) {
      write(shared.words + places[k / words_each] * words_each + k % words_each,
            static_cast<uint32_t>(uint64_t{sort_keys[k / words_each]} >> k % words_each * 32));
    });
    sync_block();
    unrolled<per_thread>([&](int k) {
      const uint32_t place = k * threads + thread_index();
      uint64_t sort_key = read(shared.words + place * words_each);
      if (words_each == 2) sort_key |= uint64_t{read(shared.words + place * words_each + 1)} << 32;
      targets[k] = place + read(shared.of_digit + this->digit_of(static_cast<SortKey>(sort_key)));
      if (place < size) this->sort_key_arrays[1].set(targets[k], static_cast<SortKey>(sort_key));
    });
    sync_block();
    unrolled<per_thread>([&](int k) { write(shared.words + places[k], payloads[k]); });
    sync_block();
    unrolled<per_thread>([&](int k) {
      const uint32_t place = k * threads + thread_index();
      if (place < size) this->payload_arrays[1].set(targets[k], read(shared.words + place));
    });
    sync_block();
  }
};

// The sort keys and the scratch must be aligned to 16 bytes.
template <class SortKey>
class DigitSort {
 public:
  explicit DigitSort(gpu::SortJob<SortKey>& job, int64_t block_limit = most_sort_blocks)
      : job_(job),
        passes_(divide_up(job.bits, digit_bits)),
        chunk_size_(divide_up<int64_t>(job.count, block_limit * turn_size) * turn_size),
        blocks_(divide_up<int64_t>(job.count, chunk_size_)),
        band_words_(divide_up<int64_t>(blocks_, band_size) * digits) {}

  int64_t scratch_bytes() const { return 4 * (passes_ * band_words_ + blocks_ * digits); }

  // `queue` has a Stream's `zero` and `launch`.
  template <class Queue>
  void run(Queue& queue, void* scratch) const {
    auto* const words = static_cast<uint32_t*>(scratch);
    const int64_t count = job_.count;
    queue.zero(words, 4 * (passes_ * band_words_));
    for (int number = 0, shift = 0; number < passes_; ++number) {
      // With digits of equal width, the most sort keys go to the same place together.
      const int width = divide_up(job_.bits - shift, passes_ - number), from = number % 2;
      const SortPass<SortKey> pass{
          {{job_.sort_keys[from], count}, {job_.sort_keys[1 - from], count}},
          {{job_.payloads[from], count}, {job_.payloads[1 - from], count}},
          {words + passes_ * band_words_, blocks_ * digits},
          {words + number * band_words_, band_words_},
          static_cast<uint32_t>(chunk_size_),
          static_cast<uint32_t>(shift),
          (1u << width) - 1};
      queue.launch(blocks_, CountDigits<SortKey>{pass});
      queue.launch(blocks_, MoveByDigit<SortKey>{pass});
      shift += width;
    }
    job_.result = passes_ % 2;
  }

 private:
  static constexpr int64_t turn_size = SortPass<SortKey>::turn_size;

  gpu::SortJob<SortKey>& job_;
  int passes_;
  int64_t chunk_size_, blocks_, band_words_;
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
