// The last kernel of every reduction: it sums each distinct row and hands it to a sink.
#pragma once

#include "gpu/terms.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// The rows that a wave holds at once, as one lane sees them.
template <int N>
class RowTask {
 public:
  static constexpr int pack = N;
  static constexpr int slots = TermSum<N>::slots;
  static constexpr int keeps = slots;  // each seat keeps what its row has one of
  using Tile = float[slots][N];

  ROWGRAD_DEVICE RowTask(const Reducer& reducer, const TermSum<N>& terms, int64_t first_key,
                         int32_t first_row, int32_t rows)
      : reducer_(reducer), terms_(terms), first_row_(first_row), size_(rows) {
    seating().forget();
    const Array<Row>& list = reducer.workspace.rows;
    all_ = {list.constant(first_row).first_term, list.constant(first_row + rows).first_term};
    bool is_long = false;
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      const Row own = listed(s);
      ids_[s] = own.key - first_key;
      owned_[s] = (own.first_term - all_.begin) << 16 | (is_active(s) ? greater(own.terms, 0) : 0);
      is_long |= own.terms < 0;
    }
    has_long_ = ballot(is_long) != 0;
  }

  ROWGRAD_DEVICE const Seating<N, slots>& seating() const { return terms_.seating; }
  ROWGRAD_DEVICE int tiles() const { return seating().tiles(); }

  ROWGRAD_DEVICE bool is_active(int slot) const { return row(slot) < size_; }
  // Whether this seat writes what the row has one of.
  ROWGRAD_DEVICE bool leads(int slot) const {
    return is_active(slot) && seating().seat_in_row(slot) == 0;
  }
  ROWGRAD_DEVICE int64_t id(int slot) const { return awaited(ids_[slot]); }
  // Among the distinct rows of all tables.
  ROWGRAD_DEVICE int64_t rank(int slot) const { return int64_t{first_row_} + row(slot); }
  ROWGRAD_DEVICE int column(int slot, int tile) const { return seating().column(slot, tile); }
  ROWGRAD_DEVICE int count(int slot, int tile) const {
    return is_active(slot) ? seating().count(slot, tile) : 0;
  }

  template <class Value>
  ROWGRAD_DEVICE Value for_slot(const Value (&kept)[keeps], int slot) const {
    return kept[slot];
  }

  template <class T>
  ROWGRAD_DEVICE void load_rows(const void* base, const RowLayout& layout, int tile, bool needed,
                                Pack<T, N> (&packs)[slots]) const {
    seating().forget();
    Place places[slots];
    find(base, layout, tile, needed, places);
    load(places, packs);
  }

  template <class T>
  ROWGRAD_DEVICE void store_rows(void* base, const RowLayout& layout, int tile,
                                 const Pack<T, N> (&packs)[slots]) const {
    seating().forget();
    Place places[slots];
    find(base, layout, tile, true, places);
    store(places, packs);
  }

  ROWGRAD_DEVICE void gradient(int tile, Tile& sums) const {
    const auto owned = [&](int slot) {
      const uint32_t packed = opaque(owned_[slot]);
      const uint32_t begin = all_.begin + (packed >> 16);
      return Range{begin, begin + (packed & 0xffff)};
    };
    const bool one_each = !has_long_ && all_.size() == static_cast<uint32_t>(size_);
    terms_.sum(all_, owned, one_each, tile, sums);
    seating().forget();
    if (has_long_) take_long_rows(tile, sums);
  }

  // From each element's term to its row's sum over the tiles so far. Changes `terms`.
  ROWGRAD_DEVICE void add_across(Tile& terms, int tile, TileSum& earlier,
                                 float (&sums)[slots]) const {
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      ROWGRAD_UNROLL
      for (int e = 0; e < N; ++e) terms[s][e] = e < count(s, tile) ? terms[s][e] : identity();
      sums[s] = add_pairs<N>(terms[s]);
    }
    seating().fold(sums);
    if (tiles() == 1) return;
    const float total = earlier.add(sums[0], tile, tile + 1 == tiles());
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) sums[s] = total;
  }

 private:
  ROWGRAD_DEVICE int row(int slot) const { return seating().row(slot); }

  // Idle seats repeat the last row, which keeps their unused addresses sound.
  ROWGRAD_DEVICE Row listed(int slot) const {
    return reducer_.workspace.rows.get(first_row_ + lesser(row(slot), size_ - 1));
  }

  // A partial sum is padded to whole quads.
  ROWGRAD_DEVICE void take_long_rows(int tile, Tile& sums) const {
    int32_t terms[slots];
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) terms[s] = listed(s).terms;
    for_each_element<slots, N / 4>([&](int s, int quad) {
      const bool is_long = terms[s] < 0;
      const Place place =
          reducer_.partial(is_long ? ~terms[s] : 0, column(s, tile), count(s, tile));
      const gpu::Chunk<16> chunk =
          load_if<16>(is_long && quad * 4 < place.count, place.address<float>(quad * 4));
      ROWGRAD_UNROLL
      for (int e = 0; e < 4; ++e) {
        if (is_long) sums[s][quad * 4 + e] = as_float(chunk.words[e]);
      }
    });
  }

  ROWGRAD_DEVICE void find(const void* base, const RowLayout& layout, int tile, bool needed,
                           Place (&places)[slots]) const {
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      places[s] = {base, start_of(layout, id(s)) + column(s, tile), needed ? count(s, tile) : 0};
    }
  }

  const Reducer& reducer_;
  const TermSum<N>& terms_;
  const int32_t first_row_;
  const int32_t size_;
  int64_t ids_[slots];
  // A row's first term within `all_`, above its number of terms. A task has at most 256 rows, so
  // each fits 16 bits.
  uint32_t owned_[slots];
  Range all_;
  bool has_long_;
};

// A wave owns a task: as many consecutive rows of one table as fit its seats. A Sink has a name, a
// number of elements a seat (`pack`), its kernel's `least_blocks`, and:
//
//   bool serves(const TableLayout&)       other tables are left to another launch
//   void take(const TableLayout&, const Rule&, const RowTask<pack>&)
template <class Sink>
struct ReduceRows {
  static constexpr const char* name = Sink::name;
  static constexpr int threads = 128;
  [[maybe_unused]] static constexpr int least_blocks = Sink::least_blocks;
  using Shared = Stage<threads>;

  Reducer reducer;
  Sink sink;

  ROWGRAD_DEVICE void operator()(Shared& stage) const {
    const Array<Quad> own_stage = stage.of_wave(wave_in_block());
    for_each_table(reducer, threads, [&](int32_t index, const Tasks& tasks) {
      const TableLayout& table = read_constant(reducer.layout.tables + index);
      if (!sink.serves(table)) return;
      const Rule& rule = rule_of(index);
      const TermSum<Sink::pack> terms(reducer, own_stage, table.width);
      const int32_t rows = terms.seating.rows();
      for (uint32_t task = tasks.first; task < tasks.end; task += tasks.stride) {
        const int32_t first = tasks.first_row + static_cast<int32_t>(task) * rows;
        sink.take(table, rule,
                  RowTask<Sink::pack>(reducer, terms, table.first_key, first,
                                      lesser(rows, tasks.end_row - first)));
      }
    });
  }

  ROWGRAD_DEVICE decltype(auto) rule_of(int32_t table) const {
    if constexpr (Sink::optimizes) {
      return reducer.workspace.rules.constant(table);
    } else {
      return plain_rule();
    }
  }
};

template <class Sink>
void reduce_rows(Stream& stream, const PlanData& plan, const Reducer& reducer, const Sink& sink) {
  stream.launch(row_grid(stream, plan, ReduceRows<Sink>::threads), ReduceRows<Sink>{reducer, sink});
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
