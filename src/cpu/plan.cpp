// The plan: checks the ids, and sorts each table's lookups by row.
//
//   ids     |             table 0              | table 1  | table 2 | table 3 |
//   chunks  | worker 0 | worker 1  |  worker 2 | worker 3 |     worker 4      |
//            partitioned, see partition.hpp      sorted whole, see radix_sort.hpp
//
// Lookups of different tables never meet, so most tables are gathered and sorted by one worker, in
// its own cache. Only a table with more ids than fall to one worker is partitioned among several.
// A single worker thus never partitions: at 2.6 million ids, the extra pass still cost more than it
// saved in cache misses.
#include <algorithm>
#include <utility>

#include "cpu/cpu.hpp"
#include "cpu/gather.hpp"
#include "cpu/partition.hpp"
#include "cpu/radix_sort.hpp"
#include "cpu/screen.hpp"
#include "cpu/threads.hpp"

namespace rowgrad::detail::cpu {
namespace {

constexpr int64_t worker_grain = 1024;      // ids that repay waking a worker
constexpr int64_t reduction_grain = 16384;  // floats of gradient that do so
constexpr int32_t max_tiny_table = 24;      // ids for which comparisons beat a histogram

// Describes each table's features, and gives it its part of the arrays. Returns the number of ids.
int32_t lay_out(const PlanData& plan, const Workspace& workspace) {
  const Layout& layout = workspace.layout;
  FeatureIds* features = workspace.features;
  int32_t ids = 0, bags = 0;
  for (int32_t index = 0; index < layout.view.table_count; ++index) {
    TablePlan table{};
    table.features.data = features;
    for (int32_t number = 0; number < plan.size.batches; ++number) {
      const BatchView& batch = plan.batches[number];
      for (int32_t at = layout.first_feature[index]; at < layout.first_feature[index + 1]; ++at) {
        const int32_t feature = layout.features_by_table[at];
        const Pooling pooling = layout.features[feature].pooling;
        const int64_t first = first_bag(batch, feature), last = first_bag(batch, feature + 1);
        const auto position = static_cast<int32_t>(offset_at(batch, first));
        const auto count = static_cast<int32_t>(offset_at(batch, last) - position);
        if (count == 0) continue;
        const int32_t rows = layout.unpooled ? count : static_cast<int32_t>(last - first);
        *features++ = {number, feature, position, table.id_count, count, table.gradient_rows, rows};
        ++table.features.size;
        table.id_count += count;
        table.gradient_rows += rows;
        table.has_mean |= pooling == Pooling::mean;
        table.has_max |= pooling == Pooling::max;
        table.by_id_index |= table.has_max || batch.sample_weights != nullptr;
      }
    }
    table.lookups = workspace.lookups + ids;
    table.spare = workspace.spare + ids;
    if (!layout.unpooled) {
      table.id_gradient_rows = workspace.id_gradient_rows + ids;
      table.scales = table.by_id_index ? workspace.id_scales + ids : workspace.bag_scales + bags;
      bags += table.gradient_rows;
    }
    ids += table.id_count;
    workspace.tables[index] = table;
  }
  return ids;
}

// The sort's own arrays. They follow the plan in the workspace, until the reduction's replace them.
struct SortScratch {
  Arena arena;
  int32_t tables;
  SortSizes most;  // for all the ids that the workspace has room for

  int32_t* whole_tables = arena.take<int32_t>(tables);
  InputChunk* inputs = arena.take<InputChunk>(most.max_inputs);
  Partition* partitions = arena.take<Partition>(2 * most.max_partitions);  // of two rounds
  int64_t buffer_size = most.max_partitions > 0 ? most.bucket : 0;         // for each worker
  Lookup* buffers =
      arena.take<Lookup>(buffer_size * lesser<int64_t>(most.workers, most.ids / worker_grain));
};

int64_t bytes_for(int workers, const Layout& layout, const Capacity& capacity) {
  const Workspace planned(nullptr, layout, capacity);
  const SortScratch sort{planned.arena, layout.view.table_count, {capacity.ids, workers}};
  return greater(sort.arena.bytes(),
                 planned.arena.bytes() + WorkerScratch::bytes(planned, workers) * workers);
}

// OpenMP's default differs by thread, so the workspace may have been sized for fewer workers.
int workers_that_fit(const Call& call, const PlanData& plan, int32_t ids) {
  return first_where(1, workers_for(call.context, ids, worker_grain), [&](int workers) {
    return bytes_for(workers + 1, call.layout, plan.size) > plan.workspace.size;
  });
}

class Sorter {
 public:
  Sorter(const Call& call, const PlanData& plan, const Workspace& workspace, int32_t ids)
      : call_(call),
        plan_(plan),
        tables_(workspace.tables, call.layout.view.table_count),
        sizes_{ids, workers_that_fit(call, plan, ids)},
        scratch_{workspace.arena, call.layout.view.table_count, {plan.size.ids, sizes_.workers}} {}

  void sort() {
    list_tables();
    spread_and_sort();
    count_skipped(call_.layout.view.status->skipped_by_plan,
                  bad_ids_.raise_or_count(call_, batches_of(plan_)));
    for (const InputChunk& input : inputs_) input.partition->table->lookup_count += input.count;
    whole_tables_.size = 0;
    for (int round = 1; partitions_.size > 0; ++round) {
      NextRound next{scratch_.partitions + round % 2 * scratch_.most.max_partitions};
      collect(next);
      partitions_ = {next.partitions, next.count.load()};
      // The workers added them in any order, but their ranges of chunks should follow the lookups.
      std::sort(partitions_.begin(), partitions_.end(),
                [](const Partition& a, const Partition& b) { return a.lookups < b.lookups; });
      if (partitions_.size > 0) spread_and_sort();
    }
  }

 private:
  void list_tables() {
    for (int32_t index = 0; index < tables_.size; ++index) {
      TablePlan& table = tables_.data[index];
      if (table.id_count > sizes_.per_worker) {
        partitions_.data[partitions_.size++] = {table.lookups,
                                                table.spare,
                                                table.id_count,
                                                0,
                                                bits_for(call_.layout.tables[index].rows),
                                                &table};
      } else if (table.id_count > 0) {
        whole_tables_.data[whole_tables_.size++] = index;
      }
    }
    // Taking the larger tables first keeps the last worker from finishing late.
    if (sizes_.workers == 1) return;
    std::sort(whole_tables_.begin(), whole_tables_.end(), [&](int32_t a, int32_t b) {
      return std::pair(-tables_.data[a].id_count, a) < std::pair(-tables_.data[b].id_count, b);
    });
  }

  // One parallel region takes the partitions' input chunks and then the whole tables, in order.
  void spread_and_sort() {
    inputs_.size = 0;
    for (Partition& partition : partitions_) {
      partition.cut_inputs(sizes_, inputs_.end());
      inputs_.size += partition.inputs.size;
    }
    const int64_t chunks = inputs_.size + whole_tables_.size;
    ChunkQueue queue(chunks, 1);
    run_workers(call_.context, workers_with_chunks(sizes_.workers, chunks), [&](int worker) {
      Span<Lookup> spare;
      queue.drain(worker, [&](int64_t chunk) {
        if (chunk < inputs_.size) return spread(inputs_.data[chunk], worker);
        sort_whole(whole_tables_.data[chunk - inputs_.size], spare);
      });
    });
  }

  // `spare` is the buffer of this worker's earlier sorts, which is reused as it is still cached.
  void sort_whole(int32_t index, Span<Lookup>& spare) {
    TablePlan& table = tables_.data[index];
    if (table.id_count <= max_tiny_table) {
      table.lookup_count = gather(table, 0, table.id_count, table.lookups);
      return std::sort(table.lookups, table.lookups + table.lookup_count);
    }
    if (spare.size < table.id_count) spare = {table.spare, table.id_count};
    const RadixSort radix(0, call_.layout.tables[index].rows, table.id_count);
    Lookup* const input = radix.input_buffer(table.lookups, spare.data);
    const int32_t count = table.lookup_count = gather(table, 0, table.id_count, input);
    // The test costs nothing for ids that are out of order, since it ends at the first such pair.
    if (!std::is_sorted(input, input + count)) {
      radix.sort(
          [&](const auto& visit) {
            visit({input, count});
          },
          count, table.lookups, spare.data);
    } else if (input != table.lookups) {
      std::copy_n(input, count, table.lookups);
    }
  }

  void spread(InputChunk& input, int worker) {
    const Partition& partition = *input.partition;
    Lookup* from = partition.lookups + input.begin;
    if (partition.table != nullptr) {
      if (input.count <= scratch_.buffer_size) from = buffer_of(worker);
      input.count = gather(*partition.table, input.begin, input.begin + input.count, from);
    }
    partition.spread(input, from);
  }

  // Output chunks are equal and in order, as the reduction's chunks are. So where the partitions
  // hold most of the lookups, a worker sorts the range that it will then sum.
  void collect(NextRound& next) {
    int32_t chunks = 0;
    for (Partition& partition : partitions_) {
      partition.cut_outputs(sizes_);
      partition.first_output = std::exchange(chunks, chunks + partition.outputs);
    }
    if (chunks == 0) return;
    const int workers = workers_with_chunks(sizes_.workers, chunks);
    ChunkQueue queue(chunks, workers);
    run_workers(call_.context, workers, [&](int worker) {
      queue.drain(worker, [&](int64_t chunk) {
        const Partition& partition = *std::partition_point(
            partitions_.begin(), partitions_.end(),
            [&](const Partition& each) { return each.first_output + each.outputs <= chunk; });
        partition.collect(chunk - partition.first_output, sizes_, buffer_of(worker), next);
      });
    });
  }

  // Writes the lookups of the ids with the indices [begin, end), and returns how many there are.
  int32_t gather(const TablePlan& table, int32_t begin, int32_t end, Lookup* to) {
    int32_t count = 0;
    for (const FeatureIds& ids : table.features) {
      count += FeaturePart(call_, plan_, table, ids, begin, end).gather(to + count, bad_ids_);
    }
    return count;
  }

  Lookup* buffer_of(int worker) const { return scratch_.buffers + worker * scratch_.buffer_size; }

  const Call& call_;
  const PlanData& plan_;
  const Span<TablePlan> tables_;
  const SortSizes sizes_;
  const SortScratch scratch_;
  // The work of the current round.
  Span<int32_t> whole_tables_{scratch_.whole_tables, 0};
  Span<Partition> partitions_{scratch_.partitions, 0};
  Span<InputChunk> inputs_{scratch_.inputs, 0};
  BadIdCount bad_ids_;
};

// The lookups in one chunk of the reduction. Prefetch starts cold in each chunk, so a table with
// plenty of lookups gets larger ones, as long as each worker still has several.
int32_t chunk_size(int32_t lookups, int32_t width, int64_t per_worker) {
  constexpr int32_t least_floats = 1 << 16, most_floats = 1 << 18, usual_least = 64;
  constexpr int32_t per_table = 16, chunks_per_worker = 8;
  const int64_t size = std::clamp(lookups / per_table, least_floats / width, most_floats / width);
  const int64_t limit = greater<int64_t>(
      per_worker / chunks_per_worker, std::clamp(least_floats / 4 / width, min_chunk, usual_least));
  return static_cast<int32_t>(lesser(std::clamp<int64_t>(size, usual_least, max_chunk), limit));
}

// Cuts the sorted tables into the chunks of the reduction, and decides which rows count as hot.
void cut_chunks(const Call& call, const Workspace& workspace) {
  const int32_t tables = call.layout.view.table_count;
  int64_t floats = 0;
  for (int32_t index = 0; index < tables; ++index) {
    floats += int64_t{workspace.tables[index].lookup_count} * call.layout.tables[index].width;
  }
  const int workers = workers_for(call.context, floats, reduction_grain);
  int64_t chunks = 0;
  for (int32_t index = 0; index < tables; ++index) {
    TablePlan& table = workspace.tables[index];
    const int32_t width = call.layout.tables[index].width;
    // How many lookups of this width make one worker's work.
    const int64_t per_worker = workers > 1 ? floats / (int64_t{workers} * width) : limits::ids;
    table.chunk_size = chunk_size(table.lookup_count, width, per_worker);
    static_assert(max_chunk <= run_of_runs_length);
    const auto least_hot = greater<int64_t>(table.chunk_size, workspace.interval_length);
    table.hot_length =
        static_cast<int32_t>(std::clamp<int64_t>(per_worker / 2, least_hot, run_of_runs_length));
    table.first_chunk = chunks;
    chunks += divide_up<int64_t>(table.lookup_count, table.chunk_size);
  }
  workspace.tables[tables].first_chunk = chunks;
}

}  // namespace

int64_t Cpu::workspace_size(const Call& call, const Capacity& capacity) const {
  return bytes_for(max_workers(call.context), call.layout, capacity);
}

int64_t Cpu::least_workspace_size(const Call& call, const Capacity& capacity) const {
  return bytes_for(1, call.layout, capacity);
}

void Cpu::plan(const Call& call, PlanData& plan) const {
  const Workspace workspace(plan.workspace.data, call.layout, plan.size);
  *workspace.serial = 0;  // if the ids are bad, the workspace holds no plan
  screen_offsets(call, batches_of(plan));
  Sorter(call, plan, workspace, lay_out(plan, workspace)).sort();
  cut_chunks(call, workspace);
  *workspace.serial = plan.serial;
}

}  // namespace rowgrad::detail::cpu
