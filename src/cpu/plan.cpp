// Sorts each table's lookups by row. Most tables are sorted whole by one worker, in its own cache.
// One that exceeds a worker's share is partitioned by the high bits of its rows.
#include <algorithm>

#include "cpu/cpu.hpp"
#include "cpu/gather.hpp"
#include "cpu/partition.hpp"
#include "cpu/radix_sort.hpp"
#include "cpu/screen.hpp"
#include "cpu/threads.hpp"

namespace rowgrad::detail::cpu {
namespace {

constexpr int64_t worker_grain = 1024;      // ids that repay waking a worker
constexpr int64_t reduction_grain = 16384;  // and floats of gradient that do

// The entries in one piece of the reduction. Prefetch starts cold in each, so a table with plenty
// gets larger ones, as long as a worker's `share` of entries of this width makes many.
int32_t chunk_size(int32_t entries, int32_t width, int64_t share) {
  constexpr int32_t least_floats = 1 << 16, most_floats = 1 << 18, pieces = 16;
  constexpr int32_t usual_least = 64, pieces_a_worker = 8;
  const int64_t size = std::clamp(entries / pieces, least_floats / width, most_floats / width);
  const int64_t limit = greater<int64_t>(
      share / pieces_a_worker, std::clamp(least_floats / 4 / width, min_chunk, usual_least));
  return static_cast<int32_t>(lesser(std::clamp<int64_t>(size, usual_least, max_chunk), limit));
}

// Cuts the sorted tables into the pieces of the reduction.
void cut_chunks(const Call& call, const Workspace& workspace) {
  const int32_t tables = call.layout.view.table_count;
  int64_t floats = 0;
  for (int32_t index = 0; index < tables; ++index) {
    floats += int64_t{workspace.tables[index].entries} * call.layout.tables[index].width;
  }
  const int workers = workers_for(call.context, floats, reduction_grain);
  int64_t chunks = 0;
  for (int32_t index = 0; index < tables; ++index) {
    TablePlan& table = workspace.tables[index];
    const int32_t width = call.layout.tables[index].width;
    const int64_t share = workers > 1 ? floats / (int64_t{workers} * width) : limits::ids;
    table.chunk_size = chunk_size(table.entries, width, share);
    static_assert(max_chunk <= run_of_runs_length);
    table.hot_length = static_cast<int32_t>(std::clamp<int64_t>(
        share / 2, greater(table.chunk_size, workspace.window_length), run_of_runs_length));
    table.first_chunk = chunks;
    chunks += divide_up<int64_t>(table.entries, table.chunk_size);
  }
  workspace.tables[tables].first_chunk = chunks;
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

// One piece of a round's first step: a slice of a partition, or without one a whole table.
struct SortTask {
  int32_t table;  // or -1 after the first round, when the entries are there already
  int32_t slice;
  const Partition* partition;
};

// The sort's own arrays. They and the workers' scratch take turns at the end of the workspace.
struct SortScratch {
  SortTask* tasks;
  Slice* slices;
  uint32_t* starts;
  Partition* partitions[2];  // of this round and the next
  int64_t buffer_size;
  Entry* buffers;  // one for each worker

  SortScratch(Arena& arena, const Layout& layout, int64_t ids, int workers) {
    const int64_t most = SortSizes::max_partitions(ids, workers);
    tasks = arena.take<SortTask>(layout.view.table_count + SortSizes::max_slices(ids, workers));
    slices = arena.take<Slice>(SortSizes::max_slices(ids, workers));
    starts = arena.take<uint32_t>(SortSizes::max_slices(ids, workers) * Slice::pitch);
    for (Partition*& list : partitions) list = arena.take<Partition>(most);
    buffer_size = most > 0 ? SortSizes(ids, workers).bucket : 0;
    buffers = arena.take<Entry>(buffer_size * lesser<int64_t>(workers, ids / worker_grain));
  }
};

int64_t bytes_for(int workers, const Layout& layout, const Capacity& capacity) {
  Arena arena = Workspace(nullptr, layout, capacity).arena;
  const int64_t with_workers =
      arena.bytes() + WorkerScratch::bytes(layout, capacity, workers) * workers;
  const SortScratch measured(arena, layout, capacity.ids, workers);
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
        sizes_(slots, workers_),
        scratch_(workspace.arena, call.layout, plan.size.ids, workers_) {}

  void run() {
    list_tables();
    run_tasks();
    count_skipped(call_.layout.view.status->skipped_by_plan,
                  bad_ids_.settle(call_, batches_of(plan_)));
    for (const SortTask& task : Span<SortTask>{scratch_.tasks, slice_count_}) {
      workspace_.tables[task.table].entries += task.partition->slices().data[task.slice].count;
    }
    for (int round = 1; partitions_.size > 0; ++round) {
      Partition::List next{scratch_.partitions[round % 2]};
      collect(next);
      partitions_ = {next.items, next.count.load()};
      // In the order of the entries, which is that of the workers' stretches.
      std::sort(partitions_.begin(), partitions_.end(),
                [](const Partition& a, const Partition& b) { return a.entries() < b.entries(); });
      task_count_ = slice_count_ = 0;
      for (Partition& partition : partitions_) list_slices(partition, -1);
      if (task_count_ > 0) run_tasks();
    }
  }

 private:
  // Slices come first, and then the larger tables, which keeps the last worker from finishing late.
  void list_tables() {
    const auto for_tables = [&](int64_t above, int64_t up_to, const auto& visit) {
      for (int32_t table = 0; table < call_.layout.view.table_count; ++table) {
        const int64_t slots = workspace_.tables[table].slots;
        if (slots > above && slots <= up_to) visit(table);
      }
    };
    partitions_ = {scratch_.partitions[0], 0};
    for_tables(sizes_.share, limits::ids, [&](int32_t index) {
      const TablePlan& table = workspace_.tables[index];
      Partition& partition = partitions_.data[partitions_.size++];
      partition = {workspace_.entries + table.first_slot, workspace_.spare + table.first_slot,
                   table.slots, 0, bits_for(call_.layout.tables[index].rows)};
      list_slices(partition, index);
    });
    const auto add = [&](int32_t table) { scratch_.tasks[task_count_++] = {table, 0, nullptr}; };
    for_tables(sizes_.share / 2, sizes_.share, add);
    for_tables(sizes_.share / 8, sizes_.share / 2, add);
    for_tables(0, sizes_.share / 8, add);
  }

  void list_slices(Partition& partition, int32_t table) {
    partition.cut(sizes_, scratch_.slices + slice_count_,
                  scratch_.starts + slice_count_ * Slice::pitch);
    for (int32_t slice = 0; slice < partition.slices().size; ++slice, ++slice_count_) {
      scratch_.tasks[task_count_++] = {table, slice, &partition};
    }
  }

  void run_tasks() {
    Pieces queue(task_count_, 1);
    run_workers(call_.context, lesser(workers_, greater(task_count_, 1)), [&](int worker) {
      Span<Entry> spare;
      queue.drain(worker, [&](int64_t index) {
        const SortTask& task = scratch_.tasks[index];
        return task.partition != nullptr ? spread(task, worker) : sort_whole(task.table, spare);
      });
    });
  }

  Entry* buffer_of(int worker) const { return scratch_.buffers + worker * scratch_.buffer_size; }

  int32_t gather_into(const TablePart& part, Entry* to) {
    const Gathered gathered = gather(call_, plan_, workspace_, part, to);
    bad_ids_.add(gathered.bad_ids);
    return gathered.entries;
  }

  // `spare` is the buffer of this worker's earlier sorts, and so still in its cache.
  void sort_whole(int32_t index, Span<Entry>& spare) {
    TablePlan& table = workspace_.tables[index];
    const TablePart all{index, 0, 1, 0, table.slots};
    Entry* const result = workspace_.entries + table.first_slot;
    if (table.slots <= max_insertion_sort) {
      table.entries = gather_into(all, result);
      return insertion_sort(result, table.entries);
    }
    if (spare.size < table.slots) spare = {workspace_.spare + table.first_slot, table.slots};
    const RadixSort sort(0, call_.layout.tables[index].rows, table.slots);
    Entry* const input = sort.input_buffer(result, spare.data);
    const int32_t count = table.entries = gather_into(all, input);
    // Any other ids end this test at once.
    if (!std::is_sorted(input, input + count)) {
      sort.run([&](const auto& visit) { visit({input, count}); }, count, result, spare.data);
    } else if (input != result) {
      std::copy_n(input, count, result);
    }
  }

  void spread(const SortTask& task, int worker) {
    const Span<Slice> slices = task.partition->slices();
    Slice& slice = slices.data[task.slice];
    Entry* input = task.partition->entries() + slice.begin;
    if (task.table >= 0) {
      if (slice.count <= scratch_.buffer_size) input = buffer_of(worker);
      slice.count = gather_into({task.table, task.slice, static_cast<int32_t>(slices.size),
                                 slice.begin, slice.begin + slice.count},
                                input);
    }
    task.partition->spread(slice, input);
  }

  // Pieces are equal and in order, as the reduction's chunks are. So where the partitions hold most
  // of the entries, a worker sorts the stretch that it will then sum.
  void collect(Partition::List& next_round) {
    int32_t count = 0;
    for (Partition& partition : partitions_) {
      partition.first_piece = count;
      count += partition.close_slices(sizes_);
    }
    if (count == 0) return;
    const int workers = lesser(workers_, count);
    Pieces pieces(count, workers);
    run_workers(call_.context, workers, [&](int worker) {
      pieces.drain(worker, [&](int64_t piece) {
        const Partition& partition =
            partitions_.data[first_where<int64_t>(0, partitions_.size - 1, [&](int64_t index) {
              return partitions_.data[index + 1].first_piece > piece;
            })];
        partition.collect(static_cast<int32_t>(piece) - partition.first_piece, sizes_,
                          buffer_of(worker), next_round);
      });
    });
  }

  const Call& call_;
  const PlanData& plan_;
  const Workspace workspace_;
  const int workers_;
  const SortSizes sizes_;
  const SortScratch scratch_;
  Span<Partition> partitions_;
  int32_t task_count_ = 0;
  int32_t slice_count_ = 0;  // the first tasks are these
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
  cut_chunks(call, workspace);
  *workspace.serial = plan.serial;
}

}  // namespace rowgrad::detail::cpu
