// The last kernel of every reduction: it sums each distinct row's gradient and hands it to a sink.
//
// A wave owns a chunk of consecutive rows of one table, so each row has one writer and needs no
// atomics. Most rows have only a lookup or two, so what counts is the work for each row. Every lane
// therefore prepares a different row, as its leader. For rows of 128 elements on 32 lanes:
//
//             lane 0    lane 1    lane 2    lane 3    lane 4    ...    lane 31
//   prepare   row 0     row 1     row 2     row 3     row 4            row 31
//   turn 0    every lane holds its quad of rows 0 to 3, which lanes 0 to 3 lead
//   turn 1    every lane holds its quad of rows 4 to 7, which lanes 4 to 7 lead
//
// wave_layout.hpp has the other widths.
#pragma once

#include "gpu/reduce.hpp"
#include "gpu/wave_layout.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// Adds the sums of a wide row's tiles in pairs. It is a binary counter whose digit k lies in
// lane k, so it costs one register.
class TileSum {
 public:
  // After the last tile, returns the total.
  ROWGRAD_DEVICE float add(float sum, int tile, bool is_last) {
    int digit = 0;
    for (; (is_last ? tile >> digit : (tile >> digit) & 1) != 0; ++digit) {
      if (((tile >> digit) & 1) != 0) sum = from_lane(digit_, digit) + sum;
    }
    if (lane() == digit) digit_ = sum;
    return sum;
  }

 private:
  float digit_ = 0;
};

// A chunk of rows, as one lane sees it. A sink goes through its turns, and in each asks for the
// gradient. The lean form takes only rows that fit one tile.
template <bool Lean>
class RowChunk {
 public:
  using Tile = Quad[lane_quads];

  const WaveLayout& wave_layout;

  ROWGRAD_DEVICE RowChunk(const Reducer& reducer, const Gradients<Lean>& gradients,
                          const WaveLayout& layout, int64_t first_sort_key, Range rows)
      : wave_layout(layout),
        workspace_(reducer.workspace),
        gradients_(gradients),
        rank_(rows.begin + wave_layout.led_row()),
        leader_(wave_layout.groups.first_lane()),
        lanes_to_go_(wave_layout.groups.lane_in_group()),
        columns_(wave_layout, 0) {
    if (rank_ < rows.end) {
      const Range lookups = workspace_.lookups_of(rank_);
      first_lookup_ = lookups.begin;
      lookups_ = lookups.size();
      id_ = workspace_.sort_keys.get(first_lookup_) - first_sort_key;
    }
    first_ = lookup(0, gradients.may_have_max() ? 0 : short_lookups());
  }

  ROWGRAD_DEVICE int tiles() const { return Lean ? 1 : wave_layout.tiles(); }

  // The next few describe the row that this lane leads.
  ROWGRAD_DEVICE bool has_row() const { return lookups_ > 0; }
  // A row that takes several quads has several leaders. Only the first writes the row's own values.
  ROWGRAD_DEVICE bool is_first_leader() const { return has_row() && own_column() == 0; }
  ROWGRAD_DEVICE int own_column() const { return wave_layout.quad_column(lane()); }
  ROWGRAD_DEVICE bool is_in_turn() const { return lanes_to_go_ < lane_quads; }
  ROWGRAD_DEVICE int64_t id() const { return Lean ? int64_t{static_cast<uint32_t>(id_)} : id_; }
  // The row's place among the distinct rows of all tables.
  ROWGRAD_DEVICE uint32_t rank() const { return rank_; }
  // Every leader passes its row's number in the matrix, and every lane gets the starts of the four
  // quads that it holds in this turn.
  template <bool IsLean>
  ROWGRAD_DEVICE void find_rows(const Matrix& matrix, int64_t row,
                                Start<IsLean> (&starts)[lane_quads], bool is_needed = true) const {
    const auto own = is_needed && has_row() ? Start<IsLean>(row * matrix.stride + own_column())
                                            : Start<IsLean>();
    from_leaders(own, starts);
  }

  // Moves on, and returns whether the chunk has another turn.
  ROWGRAD_DEVICE bool next_turn() {
    leader_ += lane_quads;
    lanes_to_go_ -= lane_quads;
    return any(is_in_turn() && has_row());
  }

  // Returns the value that the leader of this quad passed in.
  template <class T>
  ROWGRAD_DEVICE T from_leader(const T& value, int quad) const {
    return from_lane(value, leader_ + quad);
  }

  // Calls visit(tile) at each tile of the turn's rows.
  template <class Visit>
  ROWGRAD_DEVICE void for_each_tile(const Visit& visit) {
    ROWGRAD_NO_UNROLL
    for (int tile = 0; tile < tiles(); ++tile) {
      if (!Lean) columns_ = {wave_layout, tile};
      visit(tile);
    }
  }

  // From the column at which a leader's quad starts to this lane's part of it.
  ROWGRAD_DEVICE int column() const { return columns_.first; }

  // Rows and their state are touched once in a step, so the cache may drop them first.
  ROWGRAD_DEVICE void request_rows(const Matrix& matrix, const Start<Lean> (&starts)[lane_quads],
                                   Bits (&bits)[lane_quads]) const {
    Place places[lane_quads];
    find_places(matrix.origin, matrix.format.dtype, starts, places);
    request<Reuse::unlikely>(matrix.format, places, bits);
  }

  template <bool IsLean>
  ROWGRAD_DEVICE void store_rows(const Matrix& matrix, const Start<IsLean> (&starts)[lane_quads],
                                 const Bits (&bits)[lane_quads]) const {
    Place places[lane_quads];
    find_places(matrix.origin, matrix.format.dtype, starts, places);
    store<Reuse::unlikely>(matrix.format, places, bits);
  }

  // Sums the gradients of this turn's rows. The rows load their first lookups together, then their
  // second, and so on. A long row adds its run sums in place of its lookups.
  ROWGRAD_DEVICE void gradient(Tile& sums) const {
    Start<Lean> starts[lane_quads];
    load_quads(gradients_.source, first_, starts, sums);
    if (gradients_.may_have_max()) {
      take_winners(sums);
    } else {
      if (!any(is_in_turn() && lookups_ > 1)) return;
      const uint32_t count = is_in_turn() ? short_lookups() : 0;
      add_rest(gradients_.source, {1, count}, sums, [&](uint32_t k) { return lookup(k, count); });
    }
    const bool is_long = is_in_turn() && lookups_ >= long_length;
    const LaneMask long_rows = ballot(is_long);
    if (long_rows == 0) return;
    unrolled<lane_quads>([&](int q) {
      if (((long_rows >> (leader_ + q)) & 1) != 0) sums[q] = Quad::all(identity());
    });
    const uint32_t runs = is_long ? summed_runs(lookups_) : 0;
    const Source run_sums{reinterpret_cast<uintptr_t>(workspace_.run_sums.data),
                          {DType::fp32, true},
                          wave_layout.width,
                          false,
                          {}};
    add_rest(run_sums, {0, runs}, sums, [&](uint32_t run) {
      return run < runs ? Lookup<Lean>{Start<Lean>(
                              4 * workspace_.run_sum_index(first_lookup_, run, own_column()))}
                        : Lookup<Lean>{};
    });
  }

  // Sums `values` across each row, over the tiles so far, and returns the sum to the row's leader.
  // Past the end of a lean row the gradient is zero, so its squares need no mask.
  ROWGRAD_DEVICE float add_across(Tile& values, bool are_squared_gradient, TileSum& earlier) const {
    if (!Lean || !are_squared_gradient) mask(values);
    float sums[lane_quads];
    unrolled<lane_quads>([&](int q) { sums[q] = values[q].add_pairs(); });
    float sum = wave_layout.groups.add_across(sums);
    if (wave_layout.quads_of_row() == 1) return sum;
    sum += shuffle_xor(sum, 1);
    if (wave_layout.quads_of_row() == 2) return sum;
    sum += shuffle_xor(sum, 2);
    return tiles() == 1 ? sum : earlier.add(sum, columns_.tile, columns_.tile + 1 == tiles());
  }

 private:
  template <bool IsLean>
  ROWGRAD_DEVICE void from_leaders(const Start<IsLean>& own,
                                   Start<IsLean> (&starts)[lane_quads]) const {
    unrolled<lane_quads>([&](int q) { starts[q] = from_leader(own, q); });
  }

  template <bool IsLean>
  ROWGRAD_DEVICE void find_places(uintptr_t origin, DType dtype,
                                  const Start<IsLean> (&starts)[lane_quads],
                                  Place (&places)[lane_quads]) const {
    const uintptr_t own = address_of_column(origin, dtype, columns_.first);
    unrolled<lane_quads>(
        [&](int q) { places[q] = starts[q].place(own, dtype, columns_.rooms[q]); });
  }

  ROWGRAD_DEVICE uint32_t short_lookups() const { return lookups_ < long_length ? lookups_ : 0; }

  ROWGRAD_DEVICE Lookup<Lean> lookup(uint32_t number, uint32_t count) const {
    return gradients_.lookup_at(first_lookup_ + number, number < count, own_column());
  }

  // Puts the identity of addition in the elements that lie past the end of their row.
  ROWGRAD_DEVICE void mask(Tile& values) const {
    unrolled<lane_quads>([&](int q) {
      const Room& room = columns_.rooms[q];
      values[q].keep(Lean && room.limit != 0 ? 4 : (Lean ? 0 : room.count), identity());
    });
  }

  ROWGRAD_DEVICE void load_quads(const Source& source, const Lookup<Lean>& own,
                                 Start<Lean> (&starts)[lane_quads], Tile& values) const {
    from_leaders(own.start, starts);
    const Format format = source.format_of(own);
    Place places[lane_quads];
    find_places(source.origin, format.dtype, starts, places);
    load<Reuse::likely>(format, places, values);
    adjust(source, values, [&](int q) { return from_leader(own.scale, q); });
    if (Lean && source.changes_values) mask(values);  // an infinite scale makes NaN of a zero
  }

  // Each leader passes the numbers of its row's remaining lookups, and prepares one in each round.
  template <class LookupAt>
  ROWGRAD_DEVICE void add_rest(const Source& source, Range numbers, Tile& sums,
                               const LookupAt& lookup_at) const {
    for (uint32_t number = numbers.begin; any(number < numbers.end); ++number) {
      Start<Lean> starts[lane_quads];
      Tile values;
      load_quads(source, lookup_at(number), starts, values);
      unrolled<lane_quads>([&](int q) {
        if (starts[q].is_present()) sums[q] += values[q];
      });
    }
  }

  ROWGRAD_DEVICE void take_winners(Tile& sums) const {
    ROWGRAD_NO_UNROLL
    for (int quad = 0; quad < lane_quads; ++quad) {
      const Range lookups =
          from_leader(Range{first_lookup_, first_lookup_ + short_lookups()}, quad);
      const Quad sum =
          gradients_.sum_winners(lookups, columns_.first + wave_layout.quad_column(quad));
      // This chooses among values. Given an `if`, clang 19 would choose among addresses, and so put
      // the sums on the stack.
      unrolled<lane_quads>([&](int q) {
        unrolled<4>([&](int e) { sums[q].of[e] = choose(q == quad, sum.of[e], sums[q].of[e]); });
      });
    }
  }

  const Workspace& workspace_;
  const Gradients<Lean>& gradients_;

  // The row that this lane leads.
  uint32_t rank_;
  int64_t id_ = 0;
  uint32_t first_lookup_ = 0;
  uint32_t lookups_ = 0;
  Lookup<Lean> first_;  // prepared ahead, since most rows have no other

  int leader_;            // the lane that leads this group's first quad in this turn
  uint32_t lanes_to_go_;  // from that lane to this one
  Columns columns_;
};

// Shared memory in which each thread keeps the first tiles of a wide row's gradient between passes.
struct SavedTiles {
  static constexpr int tiles = 2;

  Quad quads[tiles * lane_quads * gpu::block_threads];

  ROWGRAD_DEVICE Quad* at(int tile, int quad) {
    return quads + ((tile * lane_quads + quad) * gpu::block_threads + thread_index());
  }
};

// Which of a reduction's tables the lean form takes.
struct RowForms {
  Forms forms;
  int32_t tile_width;

  ROWGRAD_INLINE bool operator()(const TableLayout& table) const {
    return forms.is_lean(table) && table.width <= tile_width;
  }
};

// The kernel. A Sink has the kernel's `name`, the `least_blocks` of its lean form, and:
//
//   void take(const Reducer&, const TableLayout&, RowChunk<Lean>&, Shared&)
template <class Sink, bool Lean>
struct ReduceRows {
  static constexpr const char* name = Sink::name;
  static constexpr int threads = gpu::block_threads;
  [[maybe_unused]] static constexpr int least_blocks = Lean ? Sink::least_blocks : 1;
  using Shared = std::conditional_t<Lean, gpu::Nothing, SavedTiles>;

  Reducer reducer;
  RowForms is_lean;
  Sink sink;

  ROWGRAD_DEVICE void operator()(Shared& saved) const {
    const Workspace& workspace = reducer.workspace;
    if (!reducer.is_current()) return;
    Schedule::take(workspace.row_schedule, [&](uint32_t index, Range turns) {
      const TableLayout& table = read_constant(reducer.layout.tables + index);
      if (is_lean(table) != Lean) return;
      const Gradients<Lean> gradients(reducer, table);
      const WaveLayout wave_layout(table.width);
      const Range rows = workspace.rows_of_table(index);
      Range rest{rows.begin + turns.begin * wave_layout.rows_in_turn(),
                 lesser(rows.begin + turns.end * wave_layout.rows_in_turn(), rows.end)};
      while (rest.begin < rest.end) {
        const uint32_t end = lesser(rest.end, rest.begin + wave_layout.rows_in_chunk());
        RowChunk<Lean> chunk(reducer, gradients, wave_layout, table.first_sort_key,
                             {rest.begin, end});
        sink.take(reducer, table, chunk, saved);
        rest.begin = end;
      }
    });
  }
};

// `is_aligned` says whether the sink's own buffers suit the lean form.
template <class Sink>
void reduce_rows(Stream& stream, const Call& call, const PlanData& plan, const Reducer& reducer,
                 const Sink& sink, bool is_aligned = true) {
  const gpu::Device& device = stream.device();
  const int64_t blocks = schedule_of_rows(device, call.layout, plan).blocks();
  const RowForms is_lean{{reducer.forms.is_aligned && is_aligned},
                         lane_quads * 4 * device.wave_size};
  for_each_form(call.layout, is_lean, [&](auto form) {
    stream.launch(blocks, ReduceRows<Sink, decltype(form)::value>{reducer, is_lean, sink});
  });
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
