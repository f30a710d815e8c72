// The second half of a plan: from sorted lookups to the lists of distinct rows and of runs.
//
// A wave owns a chunk of the sorted lookups, and each lane compares one sort key with the one
// before. A wave cannot know where its part of a list starts until those before it have counted
// theirs, so there are three launches:
//
//                  wave 0         wave 1         wave 2
//   sort keys      3  3  7  9     9  9  12 15    15 20 20 21
//   starts a row   x     x  x           x  x        x     x
//   CountRows      3              2              2
//   AddCounts      0              3              5              one block
//   ListRows       0     2  3           6  7        9     11    is row_starts
//
// The runs of long rows are counted and listed in the same way, at the same time.
#include "gpu/backend.hpp"
#include "gpu/key_order.hpp"
#include "gpu/scan.hpp"
#include "gpu/sort_keys.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

// The walk that CountRows and ListRows share. Lookups that take no part have the greatest sort key,
// so they come last, where nothing reads them.
struct SortedChunks {
  static constexpr int depth = gpu::sort_keys_in_flight;

  LayoutView layout;
  Workspace workspace;
  uint32_t lookups;
  uint32_t chunk_size;  // a multiple of depth * wave_size()

  ROWGRAD_INLINE uint32_t count() const { return divide_up(lookups, chunk_size); }
  ROWGRAD_DEVICE Range chunk(uint32_t index) const {
    return {index * chunk_size, lesser(index * chunk_size + chunk_size, lookups)};
  }

  // The whole wave walks a range within a chunk, and counts on from `at`. One lane calls
  // on_row(row, start) for each row that starts there, and on_run(index, Run) for each run.
  template <class SortKey, class OnRow, class OnRun>
  ROWGRAD_DEVICE Counts walk(Range range, Counts at, const OnRow& on_row,
                             const OnRun& on_run) const {
    const Array<SortKey> sort_keys = workspace.sort_keys.as<SortKey>();
    uint32_t row_start = range.begin > 0 ? start_of_row(sort_keys, range.begin - 1) : 0;
    for (uint32_t first = range.begin; first < range.end; first += depth * wave_size()) {
      bool starts_row[depth];
      unrolled<depth>([&](int k) {
        const uint32_t own = first + k * wave_size() + lane();
        const uint32_t safe = lesser(own, range.end - 1);
        starts_row[k] = (sort_keys.get(safe) != sort_keys.get(greater(safe, 1u) - 1) || own == 0) &&
                        own == safe;
      });
      unrolled<depth>([&](int k) {
        const uint32_t begin = first + k * wave_size();
        const LaneMask starts = ballot(starts_row[k]);
        const LaneMask so_far = ~LaneMask{0} >> (8 * sizeof(LaneMask) - 1 - lane());
        const uint32_t own = begin + lane();
        const uint32_t row = at.rows + count_bits(starts & so_far) - 1;
        if (starts_row[k]) on_row(row, own);
        // `earlier` counts the row's lookups before this one. A row's first run is listed at the
        // lookup which shows that the row is long, and each later run at its own first lookup.
        const uint32_t earlier =
            own - ((starts & so_far) != 0 ? begin + highest_bit(starts & so_far) : row_start);
        const bool lists_run =
            own < range.end &&
            (earlier < run_length ? earlier == long_length - 1 : earlier % run_length == 0);
        const LaneMask runs = ballot(lists_run);
        if (lists_run)
          on_run(at.runs + count_bits(runs & so_far) - 1, Run{row, earlier / run_length});
        at.runs += count_bits(runs);
        at.rows += count_bits(starts);
        if (starts != 0) row_start = begin + highest_bit(starts);
      });
    }
    return at;
  }

  // Most rows are short, so this searches the nearest lookups first.
  template <class SortKey>
  static ROWGRAD_DEVICE uint32_t start_of_row(const Array<SortKey>& sort_keys, uint32_t lookup) {
    const SortKey sort_key = sort_keys.get(lookup);
    const uint32_t near = greater<uint32_t>(lookup, wave_size() - 1) - (wave_size() - 1);
    return search({sort_keys.get(near) == sort_key ? 0 : near, lookup},
                  [&](uint32_t index) { return sort_keys.get(index) == sort_key; });
  }
};

// Counts what starts in each chunk. The first waves have another job: each finds where one table
// starts, and counts that chunk up to there, which gives the table's first row and run.
//
//   wave   0 ... tables             tables + 1 ...
//   owns   the start of a table     a chunk
template <class SortKey>
struct CountRows {
  static constexpr const char* name = "count_rows";
  static constexpr int threads = gpu::block_threads;
  using Shared = gpu::Nothing;

  SortedChunks chunks;
  SortKey absent;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    const Workspace& workspace = chunks.workspace;
    const uint32_t wave = wave_in_grid(threads);
    const auto tables = static_cast<uint32_t>(chunks.layout.table_count);
    Range range;
    Counts* result = nullptr;
    if (wave <= tables) {
      const SortKey sort_key =
          wave < tables ? static_cast<SortKey>(chunks.layout.tables[wave].first_sort_key) : absent;
      const uint32_t start = search({0, chunks.lookups}, [&](uint32_t index) {
        return workspace.sort_keys.as<SortKey>().get(index) >= sort_key;
      });
      if (lane() == 0) workspace.table_positions.set(wave, start);
      range = {start - start % chunks.chunk_size, start};
      result = workspace.table_starts.at(wave);
    } else if (const uint32_t chunk = wave - tables - 1; chunk < chunks.count()) {
      range = chunks.chunk(chunk);
      result = workspace.chunk_starts.at(chunk);
    } else {
      return;
    }
    const Counts counts = chunks.walk<SortKey>(
        range, {}, [](uint32_t, uint32_t) {}, [](uint32_t, Run) {});
    if (lane() == 0) write(result, counts);
  }
};

// One block turns the counts into starts by a running sum, with a thread for each chunk and then
// for each table. It also publishes the schedule of SumRuns. A plan that met a fault is left empty.
//
//   thread   0   1   2   3
//   reads    3   2   2          the rows that start in its chunk
//   writes   0   3   5   7      those that start before it
struct AddCounts {
  static constexpr const char* name = "add_counts";
  static constexpr int threads = 512;
  struct Shared {
    Scan<Counts, threads> chunks;
    Scan<uint32_t, threads> turns;
  };

  SortedChunks chunks;
  RunTurns run_turns;
  uint64_t serial;

  ROWGRAD_DEVICE void operator()(Shared& shared) const {
    const Workspace& workspace = chunks.workspace;
    const int32_t tables = chunks.layout.table_count;
    const bool failed = read(&workspace.header->failed) != 0;
    shared.chunks.run(workspace.chunk_starts, static_cast<int32_t>(chunks.count()),
                      [&](int32_t chunk) { return workspace.chunk_starts.get(chunk); });
    for (int32_t table = thread_index(); table <= tables; table += threads) {
      const uint32_t position = workspace.table_positions.get(table);
      Counts start = workspace.chunk_starts.get(position / chunks.chunk_size);
      start += workspace.table_starts.get(table);
      workspace.table_starts.set(table, failed ? Counts{} : start);
      if (table < tables) continue;
      workspace.row_starts.set(start.rows, position);
      write(&workspace.header->serial, serial);
    }
    sync_block();
    run_turns.schedule.publish(shared.turns, workspace.run_schedule, [&](int32_t table) {
      const Array<Counts>& starts = workspace.table_starts;
      return run_turns.count(chunks.layout.tables[table].width,
                             starts.get(table + 1).runs - starts.get(table).runs);
    });
  }
};

// A wave walks its chunk again, and now writes the rows and runs that it counted. It also lists the
// warm and hot rows, in any order, and gives each lookup its factor. After 3 earlier rows:
//
//   lane         0   1   2   3
//   sort key     9   9   12  15     the chunk before ends in a 9
//   lists row            3   4      counted from a ballot of the lanes that start a row
template <class SortKey>
struct ListRows {
  static constexpr const char* name = "list_rows";
  static constexpr int threads = gpu::block_threads;
  using Shared = gpu::Nothing;

  SortedChunks chunks;
  Batches batches;
  bool scales;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    const Workspace& workspace = chunks.workspace;
    const uint32_t chunk = wave_in_grid(threads);
    if (chunk >= chunks.count()) return;
    Range range = chunks.chunk(chunk);
    range.end = lesser(range.end, workspace.table_positions.constant(chunks.layout.table_count));
    if (range.begin >= range.end) return;
    chunks.walk<SortKey>(
        range, workspace.chunk_starts.constant(chunk),
        [&](uint32_t row, uint32_t start) { workspace.row_starts.set(row, start); },
        [&](uint32_t index, Run run) {
          workspace.runs.set(index, run);
          if (run.number == warm_length / run_length) {
            workspace.warm_rows.set(atomic_add(&workspace.header->warm_rows, 1u), run.row);
          } else if (run.number == hot_length / run_length) {
            workspace.hot_rows.set(atomic_add(&workspace.header->hot_rows, 1u), run.row);
          }
        });
    if (!scales) return;
    for (uint32_t lookup = range.begin + lane(); lookup < range.end; lookup += wave_size()) {
      set_factor(lookup);
    }
  }

  // Where the sort carried positions, this also puts the bag in their place.
  ROWGRAD_DEVICE void set_factor(uint32_t lookup) const {
    const Workspace& workspace = chunks.workspace;
    uint32_t position = workspace.bags.get(lookup);
    const uint32_t bag = batches.by_position ? workspace.bag_at.get(position) : position;
    float weight = 1;
    if (batches.by_position) {
      const BatchView* batch = batches.views;
      for (; position >= static_cast<uint32_t>(batch->id_count); ++batch)
        position -= batch->id_count;
      if (batch->sample_weights != nullptr) weight = batch->sample_weights[position];
    }
    const float scale = workspace.bag_scales.size > 0 ? workspace.bag_scales.get(bag) : 1;
    workspace.factors.set(lookup, scale == 0 ? position : as_bits(weight * scale));
    if (batches.by_position)
      workspace.bags.set(lookup, scale == 0 ? bag | Workspace::max_flag : bag);
  }
};

template <class SortKey>
void list_rows(Stream& stream, const Layout& layout, const Batches& batches, const PlanData& plan) {
  const gpu::Device& device = stream.device();
  // More chunks would only lengthen the running sum.
  const int64_t most_chunks = lesser(device.busy_waves(), Workspace::most_chunks);
  const int64_t chunk_size = round_up<int64_t>(plan.size.ids / most_chunks + 1,
                                               int64_t{2} * SortedChunks::depth * device.wave_size);
  const SortedChunks chunks{layout.view, Workspace(layout, plan),
                            static_cast<uint32_t>(plan.size.ids),
                            static_cast<uint32_t>(chunk_size)};
  stream.launch(grid_of_waves(device, int64_t{chunks.count()} + layout.view.table_count + 1),
                CountRows<SortKey>{chunks, static_cast<SortKey>(layout.trained_rows)});
  stream.launch(1, AddCounts{chunks, RunTurns(device, layout, plan.size), plan.serial});
  stream.launch(grid_of_waves(device, chunks.count()),
                ListRows<SortKey>{chunks, batches, scales(layout, plan)});
}

}  // namespace

int64_t GpuBackend::workspace_size(const Call& call, const Capacity& capacity) const {
  return Workspace(nullptr, call.layout, capacity, false).bytes +
         key_order_bytes(call.layout, capacity);
}

void GpuBackend::plan(const Call& call, PlanData& plan) const {
  const Batches batches(call.layout, plan);
  Stream stream = open(call);
  sort_lookups(stream, call, batches, plan);
  Workspace(call.layout, plan).sort_keys.wide
      ? list_rows<uint64_t>(stream, call.layout, batches, plan)
      : list_rows<uint32_t>(stream, call.layout, batches, plan);
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
