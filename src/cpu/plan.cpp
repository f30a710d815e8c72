// Sorts each table's lookups by row. Most tables are sorted whole by one worker, in its own cache.
// One that exceeds a worker's share is cut into slices, which take each pass together; slices are
// cut by position, so no skew in the ids can unbalance them.
#include <algorithm>

#include "cpu/cpu.hpp"
#include "cpu/gather.hpp"
#include "cpu/radix_sort.hpp"
#include "cpu/screen.hpp"
#include "cpu/threads.hpp"

namespace rowgrad::detail::cpu {
namespace {

constexpr int64_t worker_grain = 2048;  // ids that repay waking a worker
constexpr int64_t min_slice = 8192;     // and that repay the extra passes of a cut table

// The entries in one piece of the reduction. Prefetch starts cold in each, so a table with plenty
// gets larger ones.
int32_t chunk_size(int32_t entries, int32_t width) {
  constexpr int32_t least_floats = 1 << 16, most_floats = 1 << 18, pieces = 16;
  return std::clamp(std::clamp(entries / pieces, least_floats / width, most_floats / width),
                    min_chunk, max_chunk);
}

// Fills in the tables and their segments. Returns the number of slots.
int32_t lay_out(const Layout& layout, const PlanData& plan, const Workspace& workspace) {
  Segment* next = workspace.segments;
  int32_t slots = 0;
  int32_t bags = 0;
  for (int32_t index = 0; index < layout.view.table_count; ++index) {
    TablePlan table{};
    table.segments = next;
    table.first_slot = slots;
    table.first_bag = bags;
    for (int32_t number = 0; number < plan.size.batches; ++number) {
      const BatchView& batch = plan.batches[number];
      for (int32_t at = layout.first_feature[index]; at < layout.first_feature[index + 1]; ++at) {
        const int32_t feature = layout.features_by_table[at];
        const Pooling pooling = layout.features[feature].pooling;
        const int64_t first = first_bag(batch, feature);
        const int64_t last = first_bag(batch, feature + 1);
        const auto position = static_cast<int32_t>(offset_at(batch, first));
        const auto count = static_cast<int32_t>(offset_at(batch, last) - position);
        if (count == 0) continue;
        *next++ = {number, feature, position, table.slots, table.sources};
        ++table.segment_count;
        table.slots += count;
        table.sources += layout.unpooled ? count : static_cast<int32_t>(last - first);
        table.has_mean |= pooling == Pooling::mean;
        table.has_max |= pooling == Pooling::max;
        table.by_slot |= table.has_max || batch.sample_weights != nullptr;
      }
    }
    workspace.tables[index] = table;
    slots += table.slots;
    bags += layout.unpooled ? 0 : table.sources;
  }
  return slots;
}

int64_t bytes_for(int workers, const Layout& layout, const Capacity& capacity) {
  Arena arena = Workspace(nullptr, layout, capacity).arena;
  const int64_t with_workers =
      arena.bytes() + WorkerScratch::bytes(layout, capacity, workers) * workers;
  const SortScratch measured(arena, layout, workers);
  return greater(arena.bytes(), with_workers);
}

// OpenMP's default differs by thread, so the workspace may have been sized for fewer.
int workers_that_fit(const Call& call, const PlanData& plan, int32_t slots) {
  return first_where(1, workers_for(call.context, slots, worker_grain), [&](int workers) {
    return bytes_for(workers + 1, call.layout, plan.size) > plan.workspace.size;
  });
}

class Sorter {
 public:
  Sorter(const Call& call, const PlanData& plan, Workspace workspace, int32_t slots)
      : call_(call),
        plan_(plan),
        workspace_(workspace),
        workers_(workers_that_fit(call, plan, slots)),
        scratch_(workspace.arena, call.layout, workers_) {
    cut(greater(min_slice, divide_up<int64_t>(slots, workers_)));
  }

  void run() {
    std::atomic<int32_t> next{0};
    run_workers(call_.context, lesser(workers_, greater(slice_count_, 1)), [&](int) {
      Span<Entry> spare;
      for (int32_t index = next++; index < slice_count_; index = next++) {
        start(scratch_.slices[index], spare);
      }
    });
    count_skipped(call_.layout.view.status->skipped_by_plan,
                  bad_ids_.settle(call_, batches_of(plan_)));

    int passes = 0;
    for (const Slice& slice : cut_slices()) {
      workspace_.tables[slice.table].entries += slice.end - slice.begin;
      passes = greater(passes, digits(slice).passes);
    }
    for (int pass = 0; pass < passes; ++pass) {
      if (pass > 0) for_each_cut_slice(pass, [&](Slice& slice) { recount(slice, pass); });
      for_each_cut_slice(pass, [&](Slice& slice) { move(slice, pass); });
    }
  }

 private:
  // Lists the slices with the largest first, which keeps the last worker from finishing late.
  void cut(int64_t share) {
    const auto add_tables = [&](int64_t above, int64_t up_to) {
      for (int32_t table = 0; table < call_.layout.view.table_count; ++table) {
        const int64_t slots = workspace_.tables[table].slots;
        if (slots <= above || slots > up_to) continue;
        const auto count = static_cast<int32_t>(divide_up(slots, share));
        for (int32_t index = 0; index < count; ++index, ++slice_count_) {
          scratch_.slices[slice_count_] = {
              table,
              index,
              count,
              static_cast<int32_t>(slots * index / count),
              static_cast<int32_t>(slots * (index + 1) / count),
              count > 1 ? scratch_.histograms + ptrdiff_t{slice_count_} * max_buckets : nullptr};
        }
      }
    };
    add_tables(share, limits::ids);
    cut_count_ = slice_count_;
    add_tables(share / 2, share);
    add_tables(share / 8, share / 2);
    add_tables(0, share / 8);
  }

  Span<Slice> cut_slices() const { return {scratch_.slices, cut_count_}; }

  template <class Visit>
  void for_each_cut_slice(int pass, const Visit& visit) {
    for_each_piece(call_.context, workers_, cut_count_, [&](int64_t index) {
      Slice& slice = scratch_.slices[index];
      if (pass < digits(slice).passes) visit(slice);
    });
  }

  Digits digits(const Slice& slice) const {
    return {call_.layout.tables[slice.table].rows, workspace_.tables[slice.table].slots};
  }

  // Where a cut table's entries are before a pass, such that they end in `entries`.
  Entry* before(const Slice& slice, int pass) const {
    return ((digits(slice).passes - pass) % 2 == 0 ? workspace_.entries : workspace_.spare) +
           workspace_.tables[slice.table].first_slot;
  }

  int32_t gather_into(const Slice& slice, Entry* to) {
    const Gathered gathered = gather(call_, plan_, workspace_, slice, to);
    bad_ids_.add(gathered.bad_ids);
    return gathered.entries;
  }

  // `spare` is the buffer of this worker's earlier sorts, and so still in its cache.
  void start(Slice& slice, Span<Entry>& spare) {
    if (slice.count > 1) {
      Entry* const entries = before(slice, 0) + slice.begin;
      const int32_t count = gather_into(slice, entries);
      slice.end = slice.begin + count;
      return count_digits(entries, entries + count, digits(slice), 0, slice.histogram);
    }
    TablePlan& table = workspace_.tables[slice.table];
    Entry* from = workspace_.entries + table.first_slot;
    if (table.slots <= max_insertion_sort) {
      table.entries = gather_into(slice, from);
      return insertion_sort(from, table.entries);
    }
    if (spare.size < table.slots) spare = {workspace_.spare + table.first_slot, table.slots};
    Entry* to = spare.data;
    if (digits(slice).passes % 2 != 0) std::swap(from, to);
    table.entries = gather_into(slice, from);
    radix_sort(from, to, table.entries, digits(slice));
  }

  // The first pass closes the gaps between slices, so later ones are cut afresh.
  void recount(Slice& slice, int pass) const {
    const int64_t entries = workspace_.tables[slice.table].entries;
    slice.begin = static_cast<int32_t>(entries * slice.index / slice.count);
    slice.end = static_cast<int32_t>(entries * (slice.index + 1) / slice.count);
    const Entry* const from = before(slice, pass);
    count_digits(from + slice.begin, from + slice.end, digits(slice), pass, slice.histogram);
  }

  void move(const Slice& slice, int pass) const {
    const int buckets = digits(slice).buckets();
    uint32_t next[max_buckets] = {};
    const auto add_histograms = [&](int32_t count) {
      for (const Slice* other = &slice - slice.index; count > 0; --count, ++other) {
        for (int bucket = 0; bucket < buckets; ++bucket) next[bucket] += other->histogram[bucket];
      }
    };
    add_histograms(slice.count);
    counts_to_starts(next, buckets);
    add_histograms(slice.index);
    const Entry* const from = before(slice, pass);
    scatter(from + slice.begin, from + slice.end, digits(slice), pass, next,
            before(slice, pass + 1));
  }

  const Call& call_;
  const PlanData& plan_;
  const Workspace workspace_;
  const int workers_;
  const SortScratch scratch_;
  int32_t slice_count_ = 0;
  int32_t cut_count_ = 0;  // the slices of cut tables come first
  BadIdCount bad_ids_;
};

}  // namespace

int64_t Cpu::workspace_size(const Call& call, const Capacity& capacity) const {
  return bytes_for(max_workers(call.context), call.layout, capacity);
}

int64_t Cpu::least_workspace_size(const Call& call, const Capacity& capacity) const {
  return bytes_for(1, call.layout, capacity);
}

void Cpu::plan(const Call& call, PlanData& plan) const {
  const Workspace workspace(plan.workspace.data, call.layout, plan.size);
  *workspace.serial = 0;
  screen_offsets(call, batches_of(plan));
  Sorter(call, plan, workspace, lay_out(call.layout, plan, workspace)).run();

  int64_t chunks = 0;
  for (int32_t index = 0; index < call.layout.view.table_count; ++index) {
    TablePlan& table = workspace.tables[index];
    table.chunk_size = chunk_size(table.entries, call.layout.tables[index].width);
    table.first_chunk = chunks;
    chunks += divide_up<int64_t>(table.entries, table.chunk_size);
  }
  workspace.tables[call.layout.view.table_count].first_chunk = chunks;
  *workspace.serial = plan.serial;
}

}  // namespace rowgrad::detail::cpu
