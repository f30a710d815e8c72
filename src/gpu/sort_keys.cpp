// The first half of a plan: gives each lookup its sort key and its bag, and sorts them.
#include "gpu/sort_keys.hpp"

#include "gpu/faults.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

// A wave owns a chunk of one batch's positions, whichever bags they are in, so a long bag spreads
// over many waves. To find each position's bag, every lane holds the end of one bag, and a binary
// search by shuffles counts the bags that end at or before the position:
//
//   lane               0   1   2   3   4   5
//   holds a bag's end  2   2   5   9  12  13
//   owns position      0   1   2   3   4   5
//   finds bag          0   0   2   2   2   3
//
// Each wave also validates an equal part of the offsets, and works out those bags' scales. For a
// mean that may leave ids out, one lane walks the whole bag to count them.
template <class SortKey>
struct MakeSortKeys {
  static constexpr const char* name = "make_sort_keys";
  static constexpr int threads = gpu::block_threads;
  using Shared = gpu::Nothing;

  LayoutView layout;
  Batches batches;
  Workspace workspace;
  SortKey absent;  // the sort key of a lookup whose row is not trained
  BadIds policy;
  bool unpooled;
  bool has_sequences;
  uint32_t chunk_size;

  // A batch, with the numbers of ids and bags in the batches before it.
  struct Cursor {
    const BatchView& batch;
    uint32_t ids;
    uint32_t bags;
  };

  ROWGRAD_INLINE uint32_t waves_for(const BatchView& batch) const {
    return static_cast<uint32_t>(greater(batch.id_count, batch.bag_count)) / chunk_size + 1;
  }

  ROWGRAD_DEVICE void operator()(Shared&) const {
    uint32_t wave = wave_in_grid(threads);
    uint32_t ids = 0;
    uint32_t bags = 0;
    int32_t number = 0;
    for (; wave >= waves_for(batches.views[number]); ++number) {
      if (number + 1 == batches.count) return;
      wave -= waves_for(batches.views[number]);
      ids += batches.views[number].id_count;
      bags += batches.views[number].bag_count;
    }
    const Cursor at{batches.views[number], ids, bags};
    const auto own = [&](uint32_t each, int32_t count) {
      return Range{wave * each, lesser<uint32_t>(wave * each + each, count)};
    };
    prefetch_ids(at.batch, own(chunk_size, at.batch.id_count));
    Findings findings;
    findings.check_if_empty(at.batch);
    const Range own_bags = own(at.batch.bag_count / waves_for(at.batch) + 1, at.batch.bag_count);
    for (uint32_t bag = own_bags.begin + lane(); bag < own_bags.end; bag += wave_size()) {
      const Range range = findings.bag(at.batch, bag);
      if (workspace.bag_scales.size > 0)
        workspace.bag_scales.set(bags + bag, scale_of(at, bag, range));
    }
    if (has_sequences) check_sequences(at.batch, own_bags, findings);
    label_positions(at, own(chunk_size, at.batch.id_count), findings);
    if (findings.report(layout, batches.views, batches.count, policy,
                        &layout.status->skipped_by_plan)) {
      write(&workspace.header->failed, 1u);
    }
  }

  // This is a loop of its own, so that layouts without sequences pay nothing for it.
  ROWGRAD_DEVICE void check_sequences(const BatchView& batch, Range bags,
                                      Findings& findings) const {
    for (uint32_t bag = bags.begin + lane(); bag < bags.end; bag += wave_size()) {
      findings.bad_offsets |= is_offset_fault(layout, batch, static_cast<int32_t>(bag + 1));
    }
  }

  ROWGRAD_DEVICE float scale_of(const Cursor& at, uint32_t bag, Range range) const {
    const FeatureLayout& feature =
        layout.features[feature_of(layout, at.batch, static_cast<int32_t>(bag))];
    if (feature.pooling != Pooling::mean) return feature.pooling == Pooling::max ? 0 : 1;
    const TableLayout& table = layout.tables[feature.table];
    if (table.padding_id < 0 && policy == BadIds::fail) return mean_scale(range.size());
    return bag_scale(table, Pooling::mean, at.batch, range.begin, range.end);
  }

  // Gives every position a sort key, even if the offsets are bad, since the sort reads them all.
  ROWGRAD_DEVICE void label_positions(const Cursor& at, Range own, Findings& findings) const {
    const BatchView& batch = at.batch;
    Range rest{greater(own.begin, position_of(batch, 0)),
               lesser(own.end, position_of(batch, batch.bag_count))};
    if (rest.begin != own.begin || rest.end != own.end) {
      for (uint32_t position = own.begin + lane(); position < own.end; position += wave_size()) {
        if (position < rest.begin || position >= rest.end) put(at, position, absent, 0);
      }
    }
    while (rest.begin < rest.end) {
      const uint32_t bag =
          search({0, static_cast<uint32_t>(batch.bag_count - 1)},
                 [&](uint32_t index) { return position_of(batch, index + 1) > rest.begin; });
      rest.begin = label_bags(at, bag, rest, findings);
    }
  }

  // Labels positions from the bag that holds `rest.begin` on, and returns where it stopped. That is
  // at the end of the feature, or at so many empty bags that a new search is quicker.
  ROWGRAD_DEVICE uint32_t label_bags(const Cursor& at, uint32_t bag, Range rest,
                                     Findings& findings) const {
    const BatchView& batch = at.batch;
    const int32_t feature = feature_of(layout, batch, static_cast<int32_t>(bag));
    const TableLayout table =
        read_constant(layout.tables + read_constant(layout.features + feature).table);
    const auto last_bag = static_cast<uint32_t>(first_bag(batch, feature + 1) - 1);
    for (; bag <= last_bag; bag += wave_size()) {
      uint32_t own_end = position_of(batch, lesser(bag + lane(), last_bag) + 1);
      // Without pooling a lookup's bag does not matter, so the rest of the feature counts as one.
      if (unpooled) own_end = greater(own_end, position_of(batch, last_bag + 1));
      const uint32_t end =
          lesser(rest.end, greater(shuffle(own_end, 0), shuffle(own_end, wave_size() - 1)));
      if (end <= rest.begin) break;
      for (; rest.begin < end; rest.begin += wave_size()) {
        const uint32_t position = rest.begin + lane();
        const int64_t id = position < end ? id_at(batch, position) : 0;
        int earlier = 0;
        ROWGRAD_UNROLL
        for (int distance = wave_size() / 2; distance > 0; distance /= 2) {
          if (shuffle(own_end, earlier + distance - 1) <= position) earlier += distance;
        }
        if (position >= end) continue;
        findings.bad_ids += in_table(table, id) ? 0 : 1;
        // This is is_trained, in the sort key's own width. Comparing 64 bits takes 52 registers on
        // sm_90 in place of 48, which costs a multiprocessor one block in ten.
        const bool trains = takes_part(table, id) && !table.frozen &&
                            static_cast<SortKey>(id) >= static_cast<SortKey>(table.frozen_rows);
        put(at, position, trains ? static_cast<SortKey>(table.first_sort_key + id) : absent,
            at.bags + lesser(bag + earlier, last_bag));
      }
      rest.begin = end;
    }
    return rest.begin;
  }

  ROWGRAD_DEVICE void put(const Cursor& at, uint32_t position, SortKey sort_key,
                          uint32_t bag) const {
    const uint32_t index = at.ids + position;
    workspace.sort_keys.template as<SortKey>().set(index, sort_key);
    workspace.bags.set(index, batches.by_position ? index : bag);
    if (batches.by_position && !unpooled) workspace.bag_at.set(index, bag);
  }
};

template <class SortKey>
void sort_by(Stream& stream, const Call& call, const Batches& batches, const Workspace& workspace,
             PlanData& plan) {
  const Layout& layout = call.layout;
  const gpu::Device& device = stream.device();
  // Each lane takes 8 positions, or 16 in a large batch, over which a wave spreads its searches.
  const int64_t busy = greater(plan.size.ids, plan.size.bags) / device.busy_waves();
  const int64_t chunk_size =
      int64_t{device.wave_size} * (busy > int64_t{8} * device.wave_size ? 16 : 8);
  const MakeSortKeys<SortKey> kernel{layout.view,
                                     batches,
                                     workspace,
                                     static_cast<SortKey>(layout.trained_rows),
                                     call.context.bad_ids,
                                     layout.unpooled,
                                     layout.has_sequences,
                                     static_cast<uint32_t>(chunk_size)};
  int64_t waves = 0;
  for (int32_t number = 0; number < batches.count; ++number) {
    waves += kernel.waves_for(batches.views[number]);
  }
  stream.launch(grid_of_waves(device, waves), kernel);
  if (plan.size.ids == 0) return;

  gpu::SortJob<SortKey> job{{reinterpret_cast<SortKey*>(workspace.sort_keys.words.data),
                             reinterpret_cast<SortKey*>(workspace.factors.data)},
                            {workspace.bags.data, workspace.row_starts.data},
                            static_cast<int32_t>(plan.size.ids),
                            greater(bits_for(layout.trained_rows + 1), 1)};
  stream.sort(job, bytes_of(workspace.spare));
  plan.in_second_pair = job.result == 1;
}

}  // namespace

void sort_lookups(Stream& stream, const Call& call, const Batches& batches, PlanData& plan) {
  plan.in_second_pair = false;
  const Workspace workspace(call.layout, plan);
  stream.mark_unwritten({plan.workspace.data, workspace.bytes});
  stream.zero(workspace.header, sizeof(Header));
  workspace.sort_keys.wide ? sort_by<uint64_t>(stream, call, batches, workspace, plan)
                           : sort_by<uint32_t>(stream, call, batches, workspace, plan);
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
