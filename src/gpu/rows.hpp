// The last kernel of every reduction: it sums each distinct row and hands it to a sink.
#pragma once

#include "gpu/reduce.hpp"
#include "gpu/seating.hpp"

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

// How the slots of a step reach their stewards and their rows. The tuned HIP kernel has its own
// way.
struct GroupLanes {
  template <class T>
  static ROWGRAD_DEVICE T from(const T& value, int steward) {
    return from_lane(value, steward);
  }

  static ROWGRAD_DEVICE float add_across(const Groups& groups, const float (&values)[slots]) {
    return groups.add_across(values);
  }

  template <Reuse Hint, bool Near>
  static ROWGRAD_DEVICE void request(const Columns& columns, uintptr_t origin, Format format,
                                     const Start<Near> (&starts)[slots], Bits (&bits)[slots]) {
    Place places[slots];
    find(columns, origin, format.dtype, starts, places);
    ROWGRAD_GPU::request<Hint>(format, places, bits);
  }

  template <Reuse Hint, bool Near>
  static ROWGRAD_DEVICE void store(const Columns& columns, uintptr_t origin, Format format,
                                   const Start<Near> (&starts)[slots], const Bits (&bits)[slots]) {
    Place places[slots];
    find(columns, origin, format.dtype, starts, places);
    ROWGRAD_GPU::store<Hint>(format, places, bits);
  }

 private:
  template <bool Near>
  static ROWGRAD_DEVICE void find(const Columns& columns, uintptr_t origin, DType dtype,
                                  const Start<Near> (&starts)[slots], Place (&places)[slots]) {
    const uintptr_t own = opaque_address(origin + uint64_t{element_bytes(dtype)} *
                                                      static_cast<uint32_t>(columns.first));
    unrolled<slots>([&](int s) { places[s] = starts[s].place(own, dtype, columns.rooms[s]); });
  }
};

// Consecutive distinct rows of one table, which a wave takes in steps: see seating.hpp. The lean
// form takes only rows that fit one tile.
template <bool Lean, class Lanes = GroupLanes>
class RowTask {
 public:
  static constexpr bool is_lean = Lean;
  using Tile = Quad[slots];

  const Seating& seating;

  ROWGRAD_DEVICE RowTask(const Reducer& reducer, const Gradients<Lean>& gradients,
                         const Seating& seats, int64_t first_sort_key, Range rows)
      : seating(seats),
        workspace_(reducer.workspace),
        gradients_(gradients),
        rank_(rows.begin + seating.stewarded_row()),
        steward_(seating.groups.first_lane()),
        lanes_to_go_(seating.groups.seat()),
        columns_(seating, 0) {
    if (rank_ < rows.end) {
      const Range lookups = workspace_.lookups_of(rank_);
      first_lookup_ = lookups.begin;
      lookups_ = lookups.size();
      id_ = workspace_.keys.get(first_lookup_) - first_sort_key;
    }
    first_term_ = term(0, gradients.may_have_max() ? 0 : short_lookups());
  }

  ROWGRAD_DEVICE int tiles() const { return Lean ? 1 : seating.tiles(); }

  // These are of the row whose steward this lane is.
  ROWGRAD_DEVICE bool has_row() const { return lookups_ > 0; }
  // A row that takes several slots has several stewards. The first writes what the row has one of.
  ROWGRAD_DEVICE bool leads() const { return has_row() && own_column() == 0; }
  ROWGRAD_DEVICE int own_column() const { return seating.slot_column(lane()); }
  ROWGRAD_DEVICE bool is_in_step() const { return lanes_to_go_ < slots; }
  ROWGRAD_DEVICE int64_t id() const { return Lean ? int64_t{static_cast<uint32_t>(id_)} : id_; }
  // Among the distinct rows of all tables.
  ROWGRAD_DEVICE uint32_t rank() const { return rank_; }
  // Of the slot, if the row is number `row` of the matrix.
  template <bool Near = Lean>
  ROWGRAD_DEVICE Start<Near> start_in(const Matrix& matrix, int64_t row) const {
    return has_row() ? Start<Near>(row * matrix.stride + own_column()) : Start<Near>();
  }

  // Returns whether there is another.
  ROWGRAD_DEVICE bool next_step() {
    steward_ += slots;
    lanes_to_go_ -= slots;
    return any(is_in_step() && has_row());
  }

  template <class T>
  ROWGRAD_DEVICE T from_steward(const T& value, int slot) const {
    return Lanes::from(value, steward_ + slot);
  }

  // Calls visit(tile) at each tile of the step's rows.
  template <class Visit>
  ROWGRAD_DEVICE void for_each_tile(const Visit& visit) {
    ROWGRAD_NO_UNROLL
    for (int tile = 0; tile < tiles(); ++tile) {
      if (!Lean) columns_ = {seating, tile};
      visit(tile);
    }
  }

  // From the start of a slot to this lane's quad.
  ROWGRAD_DEVICE int column() const { return columns_.first; }

  template <bool Near>
  ROWGRAD_DEVICE void share(const Start<Near>& own, Start<Near> (&starts)[slots]) const {
    unrolled<slots>([&](int s) { starts[s] = from_steward(own, s); });
  }

  template <bool Near>
  ROWGRAD_DEVICE void request_rows(const Matrix& matrix, const Start<Near> (&starts)[slots],
                                   Bits (&bits)[slots]) const {
    Lanes::template request<Reuse::unlikely>(columns_, matrix.origin, matrix.format, starts, bits);
  }

  template <bool Near>
  ROWGRAD_DEVICE void store_rows(const Matrix& matrix, const Start<Near> (&starts)[slots],
                                 const Bits (&bits)[slots]) const {
    Lanes::template store<Reuse::unlikely>(columns_, matrix.origin, matrix.format, starts, bits);
  }

  // The rows of a step take their first terms together, then their second, and so on. The terms of
  // a long row are the sums of its runs.
  ROWGRAD_DEVICE void gradient(Tile& sums) const {
    Start<Lean> starts[slots];
    load_slots(gradients_.source, first_term_, starts, sums);
    if (gradients_.may_have_max()) {
      take_winners(sums);
    } else {
      if (!any(is_in_step() && lookups_ > 1)) return;
      const uint32_t terms = is_in_step() ? short_lookups() : 0;
      add_terms(gradients_.source, {1, terms}, sums, [&](uint32_t k) { return term(k, terms); });
    }
    const bool is_long = is_in_step() && lookups_ >= long_length;
    const LaneMask long_slots = ballot(is_long);
    if (long_slots == 0) return;
    unrolled<slots>([&](int s) {
      if (((long_slots >> (steward_ + s)) & 1) != 0) sums[s] = Quad::all(identity());
    });
    const uint32_t runs = is_long ? summed_runs(lookups_) : 0;
    const Source partials{reinterpret_cast<uintptr_t>(workspace_.partials.data),
                          {DType::fp32, true},
                          seating.width,
                          false,
                          {}};
    add_terms(partials, {0, runs}, sums, [&](uint32_t run) {
      return run < runs
                 ? Term<Lean>{Start<Lean>(4 * workspace_.partial(first_lookup_, run, own_column()))}
                 : Term<Lean>{};
    });
  }

  // Gives each steward of the step the sum of its row's terms, over the tiles so far. Past the end
  // of a lean row the gradient is zero, so its squares need no mask.
  ROWGRAD_DEVICE float add_across(Tile& terms, bool are_squared_gradient, TileSum& earlier) const {
    if (!Lean || !are_squared_gradient) mask(terms);
    float sums[slots];
    unrolled<slots>([&](int s) { sums[s] = terms[s].add_pairs(); });
    float sum = Lanes::add_across(seating.groups, sums);
    if (seating.row_slots() == 1) return sum;
    sum += shuffle_xor(sum, 1);
    if (seating.row_slots() == 2) return sum;
    sum += shuffle_xor(sum, 2);
    return tiles() == 1 ? sum : earlier.add(sum, columns_.tile, columns_.tile + 1 == tiles());
  }

 private:
  ROWGRAD_DEVICE uint32_t short_lookups() const { return lookups_ < long_length ? lookups_ : 0; }

  ROWGRAD_DEVICE Term<Lean> term(uint32_t number, uint32_t terms) const {
    return gradients_.term_at(first_lookup_ + number, number < terms, own_column());
  }

  ROWGRAD_DEVICE void mask(Tile& values) const {
    unrolled<slots>([&](int s) {
      const Room& room = columns_.rooms[s];
      values[s].keep(Lean && room.limit != 0 ? 4 : (Lean ? 0 : room.count), identity());
    });
  }

  ROWGRAD_DEVICE void load_slots(const Source& source, const Term<Lean>& own,
                                 Start<Lean> (&starts)[slots], Tile& values) const {
    share(own.start, starts);
    Bits bits[slots];
    Lanes::template request<Reuse::likely>(columns_, source.origin, source.format_of(own), starts,
                                           bits);
    widen(source.format.dtype, bits, values);
    adjust(source, values, [&](int s) { return from_steward(own.scale, s); });
    if (Lean && source.changes_terms) mask(values);  // an infinite scale makes NaN of a zero
  }

  // `numbers` are those of the steward's own terms.
  template <class TermAt>
  ROWGRAD_DEVICE void add_terms(const Source& source, Range numbers, Tile& sums,
                                const TermAt& term_at) const {
    ROWGRAD_NO_UNROLL
    for (uint32_t number = numbers.begin; any(number < numbers.end); ++number) {
      Start<Lean> starts[slots];
      Tile values;
      load_slots(source, term_at(number), starts, values);
      unrolled<slots>([&](int s) {
        if (starts[s].is_present()) sums[s] += values[s];
      });
    }
  }

  ROWGRAD_DEVICE void take_winners(Tile& sums) const {
    ROWGRAD_NO_UNROLL
    for (int slot = 0; slot < slots; ++slot) {
      const Range lookups =
          from_steward(Range{first_lookup_, first_lookup_ + short_lookups()}, slot);
      const Quad sum = gradients_.sum_winners(lookups, columns_.first + seating.slot_column(slot));
      // By value: clang 19 would pick among addresses, and so put the sums on the stack.
      unrolled<slots>([&](int s) {
        unrolled<4>([&](int e) { sums[s].of[e] = choose(s == slot, sum.of[e], sums[s].of[e]); });
      });
    }
  }

  const Workspace& workspace_;
  const Gradients<Lean>& gradients_;

  // Of the steward's row.
  uint32_t rank_;
  int64_t id_ = 0;
  uint32_t first_lookup_ = 0;
  uint32_t lookups_ = 0;
  Term<Lean> first_term_;  // unless it is long

  int steward_;           // of the first slot of this lane's group, in this step
  uint32_t lanes_to_go_;  // from there to this lane
  Columns columns_;
};

// Shared memory in which each thread can leave its first tiles of a wide row's gradient.
struct Shelf {
  static constexpr int tiles = 2;

  Quad quads[tiles * slots * Dealer::threads];

  ROWGRAD_DEVICE Quad* at(int tile, int slot) {
    return quads + ((tile * slots + slot) * Dealer::threads + thread_index());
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

// A wave owns consecutive steps. A Sink has a name, the `least_blocks` of its lean kernel, and:
//
//   void take(const Reducer&, const TableLayout&, Task&, Shared&)    for all the steps of a task
template <class Sink, class Task>
struct ReduceRows {
  static constexpr const char* name = Sink::name;
  static constexpr int threads = Dealer::threads;
  [[maybe_unused]] static constexpr int least_blocks = Task::is_lean ? Sink::least_blocks : 1;
  using Shared = std::conditional_t<Task::is_lean, gpu::Nothing, Shelf>;

  Reducer reducer;
  RowForms is_lean;
  Sink sink;

  ROWGRAD_DEVICE void operator()(Shared& shelf) const {
    const Workspace& workspace = reducer.workspace;
    if (!reducer.is_current()) return;
    Dealer::take(workspace.step_deal, [&](uint32_t index, Range steps) {
      const TableLayout& table = read_constant(reducer.layout.tables + index);
      if (is_lean(table) != Task::is_lean) return;
      const Gradients<Task::is_lean> gradients(reducer, table);
      const Seating seating(table.width);
      const uint32_t first_row = workspace.table_starts.constant(index).rows;
      Range rest{first_row + steps.begin * seating.rows_in_step(),
                 lesser(first_row + steps.end * seating.rows_in_step(),
                        workspace.table_starts.constant(index + 1).rows)};
      while (rest.begin < rest.end) {
        const uint32_t end = lesser(rest.end, rest.begin + seating.rows_in_task());
        Task task(reducer, gradients, seating, table.first_sort_key, {rest.begin, end});
        sink.take(reducer, table, task, shelf);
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
  const int64_t blocks = step_dealer(device, call.layout, plan).blocks();
  const RowForms is_lean{{reducer.forms.is_aligned && is_aligned}, slots * 4 * device.wave_size};
  for_each_form(call.layout, is_lean, [&](auto form) {
    stream.launch(blocks, ReduceRows<Sink, RowTask<decltype(form)::value>>{reducer, is_lean, sink});
  });
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
