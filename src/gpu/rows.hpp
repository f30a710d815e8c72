// The last kernel of every reduction: it sums each distinct row and hands it to a sink.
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

// How the quads of a turn reach their leaders and their rows. The tuned HIP kernel has its own
// way.
struct GroupLanes {
  template <class T>
  static ROWGRAD_DEVICE T from(const T& value, int leader) {
    return from_lane(value, leader);
  }

  static ROWGRAD_DEVICE float add_across(const Groups& groups, const float (&values)[lane_quads]) {
    return groups.add_across(values);
  }

  template <Reuse Hint, bool Near>
  static ROWGRAD_DEVICE void request(const Columns& columns, uintptr_t origin, Format format,
                                     const Start<Near> (&starts)[lane_quads],
                                     Bits (&bits)[lane_quads]) {
    Place places[lane_quads];
    find(columns, origin, format.dtype, starts, places);
    ROWGRAD_GPU::request<Hint>(format, places, bits);
  }

  template <Reuse Hint, bool Near>
  static ROWGRAD_DEVICE void store(const Columns& columns, uintptr_t origin, Format format,
                                   const Start<Near> (&starts)[lane_quads],
                                   const Bits (&bits)[lane_quads]) {
    Place places[lane_quads];
    find(columns, origin, format.dtype, starts, places);
    ROWGRAD_GPU::store<Hint>(format, places, bits);
  }

 private:
  template <bool Near>
  static ROWGRAD_DEVICE void find(const Columns& columns, uintptr_t origin, DType dtype,
                                  const Start<Near> (&starts)[lane_quads],
                                  Place (&places)[lane_quads]) {
    const uintptr_t own = opaque_address(origin + uint64_t{element_bytes(dtype)} *
                                                      static_cast<uint32_t>(columns.first));
    unrolled<lane_quads>([&](int q) { places[q] = starts[q].place(own, dtype, columns.rooms[q]); });
  }
};

// Consecutive distinct rows of one table, which a wave takes in turns: see wave_layout.hpp. The
// lean form takes only rows that fit one tile.
template <bool Lean, class Lanes = GroupLanes>
class RowChunk {
 public:
  static constexpr bool is_lean = Lean;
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

  // These are of the row whose leader this lane is.
  ROWGRAD_DEVICE bool has_row() const { return lookups_ > 0; }
  // A row that takes several quads has several leaders. The first writes what the row has one of.
  ROWGRAD_DEVICE bool is_first_leader() const { return has_row() && own_column() == 0; }
  ROWGRAD_DEVICE int own_column() const { return wave_layout.quad_column(lane()); }
  ROWGRAD_DEVICE bool is_in_turn() const { return lanes_to_go_ < lane_quads; }
  ROWGRAD_DEVICE int64_t id() const { return Lean ? int64_t{static_cast<uint32_t>(id_)} : id_; }
  // Among the distinct rows of all tables.
  ROWGRAD_DEVICE uint32_t rank() const { return rank_; }
  // Of the quad, if the row is number `row` of the matrix.
  template <bool Near = Lean>
  ROWGRAD_DEVICE Start<Near> start_in(const Matrix& matrix, int64_t row) const {
    return has_row() ? Start<Near>(row * matrix.stride + own_column()) : Start<Near>();
  }

  // Returns whether there is another.
  ROWGRAD_DEVICE bool next_turn() {
    leader_ += lane_quads;
    lanes_to_go_ -= lane_quads;
    return any(is_in_turn() && has_row());
  }

  template <class T>
  ROWGRAD_DEVICE T from_leader(const T& value, int quad) const {
    return Lanes::from(value, leader_ + quad);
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

  // From the start of a quad to this lane's quad.
  ROWGRAD_DEVICE int column() const { return columns_.first; }

  template <bool Near>
  ROWGRAD_DEVICE void from_leaders(const Start<Near>& own,
                                   Start<Near> (&starts)[lane_quads]) const {
    unrolled<lane_quads>([&](int q) { starts[q] = from_leader(own, q); });
  }

  template <bool Near>
  ROWGRAD_DEVICE void request_rows(const Matrix& matrix, const Start<Near> (&starts)[lane_quads],
                                   Bits (&bits)[lane_quads]) const {
    Lanes::template request<Reuse::unlikely>(columns_, matrix.origin, matrix.format, starts, bits);
  }

  template <bool Near>
  ROWGRAD_DEVICE void store_rows(const Matrix& matrix, const Start<Near> (&starts)[lane_quads],
                                 const Bits (&bits)[lane_quads]) const {
    Lanes::template store<Reuse::unlikely>(columns_, matrix.origin, matrix.format, starts, bits);
  }

  // The rows of a turn take their first count together, then their second, and so on. The count of
  // a long row are the sums of its runs.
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
    const Source partials{reinterpret_cast<uintptr_t>(workspace_.partials.data),
                          {DType::fp32, true},
                          wave_layout.width,
                          false,
                          {}};
    add_rest(partials, {0, runs}, sums, [&](uint32_t run) {
      return run < runs ? Lookup<Lean>{Start<Lean>(
                              4 * workspace_.partial(first_lookup_, run, own_column()))}
                        : Lookup<Lean>{};
    });
  }

  // Gives each leader of the turn the sum of its row's count, over the tiles so far. Past the end
  // of a lean row the gradient is zero, so its squares need no mask.
  ROWGRAD_DEVICE float add_across(Tile& values, bool are_squared_gradient, TileSum& earlier) const {
    if (!Lean || !are_squared_gradient) mask(values);
    float sums[lane_quads];
    unrolled<lane_quads>([&](int q) { sums[q] = values[q].add_pairs(); });
    float sum = Lanes::add_across(wave_layout.groups, sums);
    if (wave_layout.quads_of_row() == 1) return sum;
    sum += shuffle_xor(sum, 1);
    if (wave_layout.quads_of_row() == 2) return sum;
    sum += shuffle_xor(sum, 2);
    return tiles() == 1 ? sum : earlier.add(sum, columns_.tile, columns_.tile + 1 == tiles());
  }

 private:
  ROWGRAD_DEVICE uint32_t short_lookups() const { return lookups_ < long_length ? lookups_ : 0; }

  ROWGRAD_DEVICE Lookup<Lean> lookup(uint32_t number, uint32_t count) const {
    return gradients_.lookup_at(first_lookup_ + number, number < count, own_column());
  }

  ROWGRAD_DEVICE void mask(Tile& values) const {
    unrolled<lane_quads>([&](int q) {
      const Room& room = columns_.rooms[q];
      values[q].keep(Lean && room.limit != 0 ? 4 : (Lean ? 0 : room.count), identity());
    });
  }

  ROWGRAD_DEVICE void load_quads(const Source& source, const Lookup<Lean>& own,
                                 Start<Lean> (&starts)[lane_quads], Tile& values) const {
    from_leaders(own.start, starts);
    Bits bits[lane_quads];
    Lanes::template request<Reuse::likely>(columns_, source.origin, source.format_of(own), starts,
                                           bits);
    widen(source.format.dtype, bits, values);
    adjust(source, values, [&](int q) { return from_leader(own.scale, q); });
    if (Lean && source.changes_values) mask(values);  // an infinite scale makes NaN of a zero
  }

  // `numbers` are those of the leader's own count.
  template <class LookupAt>
  ROWGRAD_DEVICE void add_rest(const Source& source, Range numbers, Tile& sums,
                               const LookupAt& lookup_at) const {
    ROWGRAD_NO_UNROLL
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
      // By value: clang 19 would pick among addresses, and so put the sums on the stack.
      unrolled<lane_quads>([&](int q) {
        unrolled<4>([&](int e) { sums[q].of[e] = choose(q == quad, sum.of[e], sums[q].of[e]); });
      });
    }
  }

  const Workspace& workspace_;
  const Gradients<Lean>& gradients_;

  // Of the leader's row.
  uint32_t rank_;
  int64_t id_ = 0;
  uint32_t first_lookup_ = 0;
  uint32_t lookups_ = 0;
  Lookup<Lean> first_;  // unless it is long

  int leader_;            // of the first quad of this lane's group, in this turn
  uint32_t lanes_to_go_;  // from there to this lane
  Columns columns_;
};

// Shared memory in which each thread can leave its first tiles of a wide row's gradient.
struct Shelf {
  static constexpr int tiles = 2;

  Quad quads[tiles * lane_quads * Schedule::threads];

  ROWGRAD_DEVICE Quad* at(int tile, int quad) {
    return quads + ((tile * lane_quads + quad) * Schedule::threads + thread_index());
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

// A wave owns consecutive turns. A Sink has a name, the `least_blocks` of its lean kernel, and:
//
//   void take(const Reducer&, const TableLayout&, Chunk&, Shared&)    for all the turns of a chunk
template <class Sink, class Chunk>
struct ReduceRows {
  static constexpr const char* name = Sink::name;
  static constexpr int threads = Schedule::threads;
  [[maybe_unused]] static constexpr int least_blocks = Chunk::is_lean ? Sink::least_blocks : 1;
  using Shared = std::conditional_t<Chunk::is_lean, gpu::Nothing, Shelf>;

  Reducer reducer;
  RowForms is_lean;
  Sink sink;

  ROWGRAD_DEVICE void operator()(Shared& shelf) const {
    const Workspace& workspace = reducer.workspace;
    if (!reducer.is_current()) return;
    Schedule::take(workspace.row_schedule, [&](uint32_t index, Range turns) {
      const TableLayout& table = read_constant(reducer.layout.tables + index);
      if (is_lean(table) != Chunk::is_lean) return;
      const Gradients<Chunk::is_lean> gradients(reducer, table);
      const WaveLayout wave_layout(table.width);
      const uint32_t first_row = workspace.table_starts.constant(index).rows;
      Range rest{first_row + turns.begin * wave_layout.rows_in_turn(),
                 lesser(first_row + turns.end * wave_layout.rows_in_turn(),
                        workspace.table_starts.constant(index + 1).rows)};
      while (rest.begin < rest.end) {
        const uint32_t end = lesser(rest.end, rest.begin + wave_layout.rows_in_chunk());
        Chunk chunk(reducer, gradients, wave_layout, table.first_sort_key, {rest.begin, end});
        sink.take(reducer, table, chunk, shelf);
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
    stream.launch(blocks,
                  ReduceRows<Sink, RowChunk<decltype(form)::value>>{reducer, is_lean, sink});
  });
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
