// Sorts each table's lookups by row. Most tables are sorted whole by one worker, in its own cache.
// One that exceeds a worker's per_worker is partitioned by the high bits of its rows.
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

// The lookups in one chunk of the reduction. Prefetch starts cold in each, so a table with plenty
// gets larger ones, as long as a worker's `per_worker` of lookups of this width makes many.
int32_t chunk_size(int32_t lookups, int32_t width, int64_t per_worker) {
  constexpr int32_t least_floats = 1 << 16, most_floats = 1 << 18, chunks_a_table = 16;
  constexpr int32_t usual_least = 64, chunks_a_worker = 8;
  const int64_t size =
      std::clamp(lookups / chunks_a_table, least_floats / width, most_floats / width);
  const int64_t limit = greater<int64_t>(
      per_worker / chunks_a_worker, std::clamp(least_floats / 4 / width, min_chunk, usual_least));
  return static_cast<int32_t>(lesser(std::clamp<int64_t>(size, usual_least, max_chunk), limit));
}

// Cuts the sorted tables into the chunks of the reduction.
void cut_chunks(const Call& call, const Workspace& workspace) {
  const int32_t tables = call.layout.view.table_count;
  int64_t floats = 0;
  for (int32_t index = 0; index < tables; ++index) {
    floats += int64_t{workspace.tables[index].lookups} * call.layout.tables[index].width;
  }
  const int workers = workers_for(call.context, floats, reduction_grain);
  int64_t chunks = 0;
  for (int32_t index = 0; index < tables; ++index) {
    TablePlan& table = workspace.tables[index];
    const int32_t width = call.layout.tables[index].width;
    const int64_t per_worker = workers > 1 ? floats / (int64_t{workers} * width) : limits::ids;
    table.chunk_size = chunk_size(table.lookups, width, per_worker);
    static_assert(max_chunk <= run_of_runs_length);
    table.hot_length = static_cast<int32_t>(std::clamp<int64_t>(
        per_worker / 2, greater(table.chunk_size, workspace.pair_spacing), run_of_runs_length));
    table.first_chunk = chunks;
    chunks += divide_up<int64_t>(table.lookups, table.chunk_size);
  }
  workspace.tables[tables].first_chunk = chunks;
}

// Fills in the tables and their features. Returns the number of ids.
int32_t lay_out(const Layout& layout, const PlanData& plan, const Workspace& workspace) {
  FeatureIds* next = workspace.features;
  int32_t ids = 0;
  int32_t bags = 0;
  for (int32_t index = 0; index < layout.view.table_count; ++index) {
    TablePlan table{};
    table.features = next;
    table.first_id = ids;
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
        *next++ = {number, feature, position, table.ids, table.gradient_rows};
        ++table.feature_count;
        table.ids += count;
        table.gradient_rows += layout.unpooled ? count : static_cast<int32_t>(last - first);
        table.has_mean |= pooling == Pooling::mean;
        table.has_max |= pooling == Pooling::max;
        table.by_id_index |= table.has_max || batch.sample_weights != nullptr;
      }
    }
    workspace.tables[index] = table;
    ids += table.ids;
    bags += layout.unpooled ? 0 : table.gradient_rows;
  }
  return ids;
}

// One chunk of a round's first step: a input_chunk of a partition, or without one a whole table.
struct SortChunk {
  int32_t table;  // or -1 after the first round, when the lookups are there already
  int32_t input_chunk;
  const Partition* partition;
};

// The sort's own arrays. They and the workers' scratch take turns at the end of the workspace.
struct SortScratch {
  SortChunk* chunks;
  InputChunk* inputs;
  uint32_t* starts;
  Partition* partitions[2];  // of this round and the next
  int64_t buffer_size;
  Lookup* buffers;  // one for each worker

  SortScratch(Arena& arena, const Layout& layout, int64_t ids, int workers) {
    const int64_t most = SortSizes::max_partitions(ids, workers);
    chunks = arena.take<SortChunk>(layout.view.table_count + SortSizes::max_inputs(ids, workers));
    inputs = arena.take<InputChunk>(SortSizes::max_inputs(ids, workers));
    starts = arena.take<uint32_t>(SortSizes::max_inputs(ids, workers) * InputChunk::pitch);
    for (Partition*& list : partitions) list = arena.take<Partition>(most);
    buffer_size = most > 0 ? SortSizes(ids, workers).bucket : 0;
    buffers = arena.take<Lookup>(buffer_size * lesser<int64_t>(workers, ids / worker_grain));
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
int workers_that_fit(const Call& call, const PlanData& plan, int32_t ids) {
  return first_where(1, workers_for(call.context, ids, worker_grain), [&](int workers) {
    return bytes_for(workers + 1, call.layout, plan.size) > plan.workspace.size;
  });
}

class Sorter {
 public:
  Sorter(const Call& call, const PlanData& plan, Workspace workspace, int32_t ids)
      : call_(call),
        plan_(plan),
        workspace_(workspace),
        workers_(workers_that_fit(call, plan, ids)),
        sizes_(ids, workers_),
        scratch_(workspace.arena, call.layout, plan.size.ids, workers_) {}

  void run() {
    list_tables();
    run_chunks();
    count_skipped(call_.layout.view.status->skipped_by_plan,
                  bad_ids_.raise_or_count(call_, batches_of(plan_)));
    for (const SortChunk& chunk : Span<SortChunk>{scratch_.chunks, input_count_}) {
      workspace_.tables[chunk.table].lookups +=
          chunk.partition->inputs().data[chunk.input_chunk].count;
    }
    for (int round = 1; partitions_.size > 0; ++round) {
      Partition::List next{scratch_.partitions[round % 2]};
      collect(next);
      partitions_ = {next.numbers, next.count.load()};
      // In the order of the lookups, which is that of the workers' stretches.
      std::sort(partitions_.begin(), partitions_.end(),
                [](const Partition& a, const Partition& b) { return a.lookups() < b.lookups(); });
      chunk_count_ = input_count_ = 0;
      for (Partition& partition : partitions_) list_inputs(partition, -1);
      if (chunk_count_ > 0) run_chunks();
    }
  }

 private:
  // Slices come first, and then the larger tables, which keeps the last worker from finishing late.
  void list_tables() {
    const auto for_tables = [&](int64_t above, int64_t up_to, const auto& visit) {
      for (int32_t table = 0; table < call_.layout.view.table_count; ++table) {
        const int64_t ids = workspace_.tables[table].ids;
        if (ids > above && ids <= up_to) visit(table);
      }
    };
    partitions_ = {scratch_.partitions[0], 0};
    for_tables(sizes_.per_worker, limits::ids, [&](int32_t index) {
      const TablePlan& table = workspace_.tables[index];
      Partition& partition = partitions_.data[partitions_.size++];
      partition = {workspace_.lookups + table.first_id, workspace_.spare + table.first_id,
                   table.ids, 0, bits_for(call_.layout.tables[index].rows)};
      list_inputs(partition, index);
    });
    const auto add = [&](int32_t table) { scratch_.chunks[chunk_count_++] = {table, 0, nullptr}; };
    for_tables(sizes_.per_worker / 2, sizes_.per_worker, add);
    for_tables(sizes_.per_worker / 8, sizes_.per_worker / 2, add);
    for_tables(0, sizes_.per_worker / 8, add);
  }

  void list_inputs(Partition& partition, int32_t table) {
    partition.cut(sizes_, scratch_.inputs + input_count_,
                  scratch_.starts + input_count_ * InputChunk::pitch);
    for (int32_t input_chunk = 0; input_chunk < partition.inputs().size;
         ++input_chunk, ++input_count_) {
      scratch_.chunks[chunk_count_++] = {table, input_chunk, &partition};
    }
  }

  void run_chunks() {
    ChunkQueue queue(chunk_count_, 1);
    run_workers(call_.context, lesser(workers_, greater(chunk_count_, 1)), [&](int worker) {
      Span<Lookup> spare;
      queue.drain(worker, [&](int64_t index) {
        const SortChunk& chunk = scratch_.chunks[index];
        return chunk.partition != nullptr ? spread(chunk, worker) : sort_whole(chunk.table, spare);
      });
    });
  }

  Lookup* buffer_of(int worker) const { return scratch_.buffers + worker * scratch_.buffer_size; }

  int32_t gather_into(const TablePart& part, Lookup* to) {
    const Gathered gathered = gather(call_, plan_, workspace_, part, to);
    bad_ids_.add(gathered.bad_ids);
    return gathered.lookups;
  }

  // `spare` is the buffer of this worker's earlier sorts, and so still in its cache.
  void sort_whole(int32_t index, Span<Lookup>& spare) {
    TablePlan& table = workspace_.tables[index];
    const TablePart all{index, 0, 1, 0, table.ids};
    Lookup* const result = workspace_.lookups + table.first_id;
    if (table.ids <= max_insertion_sort) {
      table.lookups = gather_into(all, result);
      return insertion_sort(result, table.lookups);
    }
    if (spare.size < table.ids) spare = {workspace_.spare + table.first_id, table.ids};
    const RadixSort sort(0, call_.layout.tables[index].rows, table.ids);
    Lookup* const input = sort.input_buffer(result, spare.data);
    const int32_t count = table.lookups = gather_into(all, input);
    // Any other ids end this test at once.
    if (!std::is_sorted(input, input + count)) {
      sort.run([&](const auto& visit) { visit({input, count}); }, count, result, spare.data);
    } else if (input != result) {
      std::copy_n(input, count, result);
    }
  }

  void spread(const SortChunk& chunk, int worker) {
    const Span<InputChunk> inputs = chunk.partition->inputs();
    InputChunk& input_chunk = inputs.data[chunk.input_chunk];
    Lookup* input = chunk.partition->lookups() + input_chunk.begin;
    if (chunk.table >= 0) {
      if (input_chunk.count <= scratch_.buffer_size) input = buffer_of(worker);
      input_chunk.count =
          gather_into({chunk.table, chunk.input_chunk, static_cast<int32_t>(inputs.size),
                       input_chunk.begin, input_chunk.begin + input_chunk.count},
                      input);
    }
    chunk.partition->spread(input_chunk, input);
  }

  // ChunkQueue are equal and in order, as the reduction's chunks are. So where the partitions hold
  // most of the lookups, a worker sorts the stretch that it will then sum.
  void collect(Partition::List& next_round) {
    int32_t count = 0;
    for (Partition& partition : partitions_) {
      partition.first_output = count;
      count += partition.cut_output(sizes_);
    }
    if (count == 0) return;
    const int workers = lesser(workers_, count);
    ChunkQueue queue(count, workers);
    run_workers(call_.context, workers, [&](int worker) {
      queue.drain(worker, [&](int64_t chunk) {
        const Partition& partition =
            partitions_.data[first_where<int64_t>(0, partitions_.size - 1, [&](int64_t index) {
              return partitions_.data[index + 1].first_output > chunk;
            })];
        partition.collect(static_cast<int32_t>(chunk) - partition.first_output, sizes_,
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
  int32_t chunk_count_ = 0;
  int32_t input_count_ = 0;  // the first chunks are these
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
