// The forward pass, with pooling and without. Read lookups.hpp first, for leaders and groups.
#include "gpu/backend.hpp"
#include "gpu/bags.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

struct OutputView {
  void* data;
  DType dtype;
  int64_t stride;
  int64_t width;
  bool fits_cache;  // then it is left there, for whatever reads it next
};

// Copies the row of lane k's lookup to row `rows.begin + k` of the output. Each group copies four
// rows in a turn, and writes zeros where a lookup is absent or its row is narrower than the output.
template <bool Lean>
ROWGRAD_DEVICE void copy_rows(const Source& source, const Groups& groups,
                              const Lookup<Lean>& lookup, const Matrix& output, Range rows,
                              int column, int32_t width) {
  const Room room = Room::of(source.width - column);
  const auto count = static_cast<int>(rows.size());
  const uint64_t pitch = uint64_t{output.stride} * element_bytes(output.format.dtype);
  for (int done = 0; done < count; done += 4 * groups.count()) {
    const int first = done + 4 * groups.index();
    Place places[4];
    Quad values[4];
    load_lookups(source, lookup, first, source.origin_at(column), room, places, values);
    const uintptr_t address = output.address(rows.begin + first, column);
    unrolled<4>([&](int q) {
      values[q].keep(!places[q].is_active ? 0 : (Lean ? 4 : room.count), 0);
      places[q] = Place::at(address + q * pitch, first + q < count ? width - column : 0);
    });
    store<Reuse::unlikely>(output.format, places, values);
  }
}

// Pools each bag's rows. A wave owns a chunk of bags (see BagChunks), and each group of its lanes
// sums one bag at a time in registers. So an output has one writer, and needs no atomics. For rows
// of 64 elements on 32 lanes:
//
//             lanes 0-15    lanes 16-31
//   prepare   lane k reads and checks the offsets of bag k
//   turn 0    bag 0         bag 1           each through for_each_lookup
//   turn 1    bag 2         bag 3
//
// If no bag of the chunk has more than one id, as in a sequence, that would keep only one load in
// flight. The wave then copies rows instead, four to a group.
template <bool Lean>
struct PoolBags {
  static constexpr const char* name = "pool_bags";
  static constexpr int threads = gpu::block_threads;
  [[maybe_unused]] static constexpr int least_blocks = Lean ? compiled_tuning.sum_blocks : 1;
  static constexpr int depth = compiled_tuning.rows_in_flight;
  using Shared = gpu::Nothing;

  LookupCall call;
  OutputView output;
  Forms forms;
  BagChunks chunks;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    chunks.visit_own(call, [&](const BagChunk& chunk) { take(chunk); });
    call.check_empty_batch();
  }

  ROWGRAD_DEVICE void take(const BagChunk& chunk) const {
    const BatchView& batch = call.batch;
    const TableLayout& table = read_constant(call.layout.tables + chunk.table);
    if (forms.is_lean(table) != Lean) return;
    const bool is_max = !Lean && chunk.pooling == Pooling::max;
    const BatchLookups<Lean> lookups(call, table, chunk.pooling,
                                     batch.sample_weights != nullptr && !is_max);
    const int32_t width = lookups.source.width;
    // The last tile of a row may be narrower, and then has smaller groups.
    const Groups groups =
        Groups(lesser(width - chunk.first_column, int{tile_columns}), depth).in_register();
    const int column = chunk.first_column + 4 * groups.lane_in_group();
    const auto rows_in = [&](const void* base, int64_t stride, DType dtype, bool is_whole) {
      return Matrix(base, rows_of(call.layout, batch.feature_bags, chunk.feature, stride), width,
                    dtype, is_whole);
    };
    const Matrix to = rows_in(output.data, output.stride, output.dtype, Lean);
    const Range samples = chunk.samples;
    const uint32_t sample = samples.begin + lane();
    Findings of_offsets;
    const Range own =
        sample < samples.end ? of_offsets.bag(batch, chunk.first_bag + sample) : Range{};
    of_offsets.check_length(own, chunk.pooling);
    call.report(of_offsets, nullptr);
    uint32_t bad_ids = 0;
    if (!is_max && !any(own.size() > 1)) {
      const Lookup<Lean> lookup = lookups.lookup_at(own.begin, own.size() == 1, bad_ids);
      copy_rows(lookups.source, groups, lookup, to, samples, column, width);
    } else {
      prefetch_ids(batch,
                   {shuffle(own.begin, 0), shuffle(own.end, static_cast<int>(samples.size() - 1))});
      for (uint32_t done = 0; done < samples.size(); done += groups.count()) {
        const uint32_t leader = done + groups.index();
        const Range bag = from_lane(own, static_cast<int>(leader));
        const auto place_in = [&](const Matrix& rows) {
          return Place::at(rows.address(samples.begin + leader, column),
                           leader < samples.size() ? width - column : 0);
        };
        Quad result[1];
        if (is_max) {
          Bits winners[1];
          result[0] = pool_max(lookups, groups, bag, column, winners[0], bad_ids);
          const Matrix list = rows_in(batch.winners, output.width, DType::fp32, false);
          store<Reuse::unlikely>(list.format, {place_in(list)}, winners);
        } else {
          result[0] = pool_sum(lookups, groups, bag, column, chunk.pooling, bad_ids);
        }
        output.fits_cache ? store<Reuse::likely>(to.format, {place_in(to)}, result)
                          : store<Reuse::unlikely>(to.format, {place_in(to)}, result);
      }
    }
    if (chunk.first_column == 0) call.report({bad_ids}, &call.layout.status->skipped_by_forward);
  }

  // Sums a bag in the order of core/summation.hpp. Most bags are a single run.
  static ROWGRAD_DEVICE Quad pool_sum(const BatchLookups<Lean>& lookups, const Groups& groups,
                                      Range bag, int column, Pooling pooling, uint32_t& bad_ids) {
    int32_t count = 0;
    const auto sum_run = [&](Range run) {
      return sum_lookups<depth>(
          lookups.source, groups, run, column, [&](uint32_t at, bool is_inside) {
            const Lookup<Lean> lookup = lookups.lookup_at(at, is_inside, bad_ids);
            count += groups.count_votes(lookup.start.is_present());
            return lookup;
          });
    };
    const auto for_each_run = [&](const auto& visit) {
      for (Range rest = bag; any(rest.size() > 0);) {
        const Range run{rest.begin, lesser(rest.begin + run_length, rest.end)};
        visit(sum_run(run));
        rest.begin = run.end;
      }
    };
    Quad sum{};
    if (!any(bag.size() > run_length)) {
      sum = sum_run(bag);
    } else if (!Lean || !any(bag.size() > run_length * run_of_runs_length)) {
      TreeSum<run_length, Lean ? 2 : max_run_levels - 1> runs[4];
      for_each_run([&](const Quad& run) { unrolled<4>([&](int e) { runs[e].add(run.of[e]); }); });
      unrolled<4>([&](int e) { sum.of[e] = runs[e].total(); });
    } else {
      // A bag this long needs every level of the tree. Those fit the lean form's registers only if
      // the quad's four elements take a pass each. The results rotate into `sum`, since an index
      // that varies would put it on the stack.
      const uint32_t counted = bad_ids;
      ROWGRAD_NO_UNROLL
      for (int e = 0; e < 4; ++e) {
        count = 0;
        bad_ids = counted;
        TreeSum<run_length, max_run_levels - 1> runs;
        for_each_run([&](const Quad& run) {
          runs.add(e < 2 ? (e == 0 ? run.of[0] : run.of[1]) : (e == 2 ? run.of[2] : run.of[3]));
        });
        sum = {{sum.of[1], sum.of[2], sum.of[3], runs.total()}};
      }
    }
    if (pooling == Pooling::mean) sum *= mean_scale(count);
    return count > 0 ? sum : Quad::all(0);
  }

  // Also records, for each element, the position of the lookup that won.
  static ROWGRAD_DEVICE Quad pool_max(const BatchLookups<Lean>& lookups, const Groups& groups,
                                      Range bag, int column, Bits& winners, uint32_t& bad_ids) {
    constexpr uint32_t none = ~0u;
    Quad best = Quad::all(0);
    winners = {{none, none, none, none}};
    for_each_lookup<4>(
        lookups.source, groups, bag, column,
        [&](uint32_t at, bool is_inside) { return lookups.lookup_at(at, is_inside, bad_ids); },
        [&](uint32_t at, const Quad& row) {
          unrolled<4>([&](int e) {
            if (winners.words[e] != none && !beats(row.of[e], best.of[e])) return;
            best.of[e] = row.of[e];
            winners.words[e] = at;
          });
        });
    return best;
  }
};

// Copies one row for each id, where no feature pools. Bags do not matter here, so a wave owns a
// chunk of consecutive ids, which may cross features. For rows of 64 elements on 32 lanes:
//
//             lanes 0-15    lanes 16-31
//   prepare   lane k reads and checks id k
//   turn 0    ids 0-3       ids 4-7         four loads in flight, then four stores
//   turn 1    ids 8-11      ids 12-15
//
// The offsets must still be valid, so the grid's threads check one each.
template <bool Lean>
struct GatherRows {
  static constexpr const char* name = "gather_rows";
  static constexpr int threads = gpu::block_threads;
  [[maybe_unused]] static constexpr int least_blocks = Lean ? compiled_tuning.sum_blocks : 1;
  using Shared = gpu::Nothing;

  LookupCall call;
  OutputView output;
  Forms forms;
  uint32_t chunk_size;
  bool clears_unused_rows;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    const BatchView& batch = call.batch;
    Findings findings;
    findings.check_if_empty(batch);
    for (int64_t bag = int64_t{block_index()} * threads + thread_index(); bag < batch.bag_count;
         bag += int64_t{block_count()} * threads) {
      findings.bag(batch, bag);
    }
    const auto features = static_cast<uint32_t>(call.layout.feature_count);
    const auto start = [&](uint32_t feature) {
      return position_of(batch, first_bag(batch, feature));
    };
    const Range used{start(0), start(features)};
    const Range all = clears_unused_rows ? Range{0, static_cast<uint32_t>(batch.id_count)} : used;
    const auto first = static_cast<uint32_t>(
        lesser<uint64_t>(uint64_t{wave_in_grid(threads)} * chunk_size, batch.id_count));
    Range rest{greater(first, all.begin), lesser(first + chunk_size, all.end)};
    while (rest.begin < rest.end) {
      const uint32_t feature =
          search({0, features - 1}, [&](uint32_t index) { return start(index + 1) > rest.begin; });
      const uint32_t end = feature + 1 < features ? lesser(rest.end, start(feature + 1)) : rest.end;
      copy(read_constant(call.layout.features + feature).table, {rest.begin, end}, used, findings);
      rest.begin = end;
    }
    call.report(findings, &call.layout.status->skipped_by_forward);
  }

  ROWGRAD_DEVICE void copy(int32_t index, Range positions, Range used, Findings& findings) const {
    const TableLayout& table = read_constant(call.layout.tables + index);
    if (forms.is_lean(table) != Lean) return;
    const BatchLookups<Lean> lookups(call, table, Pooling::none, false);
    const auto width = static_cast<int32_t>(output.width);
    const Groups groups(width, 4);
    const Matrix to(output.data, {0, output.stride}, width, output.dtype, Lean);
    for (uint32_t first = positions.begin; first < positions.end; first += wave_size()) {
      const Range held{first, lesser(first + wave_size(), positions.end)};
      const uint32_t own = first + lane();
      const Lookup<Lean> lookup = lookups.lookup_at(
          own, own >= used.begin && own < lesser(held.end, used.end), findings.bad_ids);
      for (int column = 0; column < width; column += groups.columns()) {
        copy_rows(lookups.source, groups, lookup, to, held, column + 4 * groups.lane_in_group(),
                  width);
      }
    }
  }
};

template <bool Lean>
void gather(Stream& stream, const LookupCall& call, const OutputView& output, Forms forms,
            bool clears) {
  const gpu::Device& device = stream.device();
  const int64_t ids = call.batch.id_count;
  const int64_t waves = gpu::block_threads / device.wave_size;
  // A chunk is smaller for wide rows and for small batches, but the grid has a limit.
  const int64_t usual =
      int64_t{device.wave_size} * device.tuning.wave_lookups / greater<int64_t>(output.width, 16);
  const int64_t wanted = greater<int64_t>(lesser(usual, ids / device.busy_waves()), 4);
  const int64_t chunk_size = int64_t{1}
                             << bits_for(greater(wanted, divide_up(ids, waves * gpu::max_blocks)));
  const int64_t blocks = greater(grid_for(ids, chunk_size * waves),
                                 grid_for(call.batch.bag_count, int64_t{16} * gpu::block_threads));
  stream.launch(blocks,
                GatherRows<Lean>{call, output, forms, static_cast<uint32_t>(chunk_size), clears});
}

}  // namespace

void GpuBackend::forward(const Call& call, const void* weights, const BatchView& batch,
                         const Output& output) const {
  const LookupCall lookup_call(call, weights, batch);
  Stream stream = open(call);
  const OutputView view{
      output.data, output.dtype, output.row_stride, call.layout.output_width,
      output.size * size_of(output.dtype) >> 20 < stream.device().tuning.cache_megabytes};
  const Layout& layout = call.layout;
  const bool is_flat = batch.feature_bags != nullptr && !layout.unpooled;
  const Forms forms{Forms::suits(weights) &&
                    Forms::suits(output.data, is_flat ? 0 : output.row_stride) &&
                    (layout.unpooled ? layout.output_width % 4 == 0 : batch.has_aligned_bags)};
  for_each_form(
      layout, [&](const TableLayout& table) { return forms.is_lean(table); },
      [&](auto form) {
        constexpr bool lean = decltype(form)::value;
        if (layout.unpooled)
          return gather<lean>(stream, lookup_call, view, forms, call.clears_unused_rows);
        const BagChunks chunks(stream.device(), layout, batch, output.size);
        stream.launch(grid_of_waves(stream.device(), chunks.count()),
                      PoolBags<lean>{lookup_call, view, forms, chunks});
      });
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
