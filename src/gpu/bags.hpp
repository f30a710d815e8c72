// For the kernels that read the tables straight from a batch, without a plan: how ids become
// lookups, and which wave takes which bags.
#pragma once

#include "gpu/faults.hpp"
#include "gpu/lookups.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// The arguments that these kernels share.
struct LookupCall {
  LayoutView layout;
  BatchView batch;
  const void* weights;
  BadIds policy;
  bool* faulted;

  LookupCall(const Call& call, const void* all_weights, const BatchView& view)
      : layout(call.layout.view),
        batch(view),
        weights(all_weights),
        policy(call.context.bad_ids),
        faulted(call.faulted) {}

  // A batch without bags has no chunks, so its one offset is checked here.
  ROWGRAD_DEVICE void check_empty_batch() const {
    if (batch.bag_count > 0) return;
    Findings findings;
    findings.check_if_empty(batch);
    report(findings, nullptr);
  }

  ROWGRAD_DEVICE void report(const Findings& findings, uint64_t* skipped) const {
    const bool has_fault = findings.report(layout, &batch, 1, policy, skipped);
    if (has_fault && faulted != nullptr) *faulted = true;
  }
};

// Turns a batch's ids into lookups of one table's rows.
template <bool Lean>
class BatchLookups {
 public:
  const Source source;

  ROWGRAD_DEVICE BatchLookups(const LookupCall& call, const TableLayout& table, Pooling pooling,
                              bool weighted)
      : BatchLookups(call.batch, table, pooling,
                     Matrix(call.weights, table.weights, table.width, table.dtype, Lean),
                     weighted) {}

  ROWGRAD_DEVICE Lookup<Lean> lookup_at(uint32_t position, bool is_inside,
                                        uint32_t& bad_ids) const {
    if (!is_inside) return {};
    const int64_t id = id_at(batch_, position);
    const float scale = source.scales ? batch_.sample_weights[position] : 1;
    const bool in_table = static_cast<uint64_t>(id) < static_cast<uint64_t>(rows_);
    bad_ids += in_table ? 0 : 1;
    if (!in_table || id == padding_id_) return {};
    return {Start<Lean>((Lean ? int64_t{static_cast<uint32_t>(id)} : id) * stride_), scale};
  }

 private:
  ROWGRAD_DEVICE BatchLookups(const BatchView& batch, const TableLayout& table, Pooling pooling,
                              const Matrix& rows, bool weighted)
      : source{rows.origin, rows.format, table.width, weighted, {}},
        batch_(batch),
        stride_(rows.stride),
        rows_(table.rows),
        padding_id_(is_pooled(pooling) ? table.padding_id : -1) {}

  const BatchView& batch_;
  const uint32_t stride_;
  const int64_t rows_;
  const int64_t padding_id_;  // see gives_row
};

// One wave's work: consecutive bags of one feature, in one tile of columns.
struct BagChunk {
  int32_t feature;
  Pooling pooling;
  int32_t table;
  uint32_t first_bag;  // the feature's first bag in the batch
  Range samples;       // counted from there; at most one for each lane
  int first_column;
};

// Cuts a batch into chunks of 2^shift bags, and numbers them. With three chunks to a tile:
//
//   wave      0  1  2    3  4  5    6  7  8
//   feature   0  0  0    0  0  0    1  1  1
//   tile      0  0  0    1  1  1    0  0  0
//   bags      a  b  c    a  b  c    a  b  c
//
// All bags go through one tile before the next, so the cache holds more of the frequent rows. A
// feature gets a few more numbers than it needs, which lets a wave find its chunk from the layout
// alone, with no launch to count them first.
class BagChunks {
 public:
  BagChunks(const gpu::Device& device, const Layout& layout, const BatchView& batch,
            int64_t output_size) {
    const int64_t tiles =
        batch.feature_bags == nullptr
            ? batch.batch_size * layout.tiles
            : lesser(output_size / tile_columns + batch.bag_count,
                     batch.bag_count * divide_up<int64_t>(layout.max_width, tile_columns));
    // A chunk has at least a bag for each group. It has `usual` bags, unless that makes too few
    // chunks to keep the device busy.
    const int64_t side_by_side =
        int64_t{4} * device.wave_size /
        greater<int64_t>(lesser<int64_t>(layout.max_width, tile_columns), 16);
    const int64_t usual = side_by_side * device.tuning.wave_lookups /
                          greater(batch.id_count / greater(batch.bag_count, 1), 1);
    const int64_t busy = tiles / (gpu::forward_rounds * device.busy_waves());
    shift_ =
        bits_for(lesser<int64_t>(greater(lesser(usual, busy), side_by_side), device.wave_size));
    count_ = (tiles >> shift_) + layout.tiles;
  }

  int64_t count() const { return count_; }

  template <class Visit>
  ROWGRAD_DEVICE void visit_own(const LookupCall& call, const Visit& visit) const {
    const LayoutView& layout = call.layout;
    const BatchView& batch = call.batch;
    const auto first_of = [&](uint32_t feature) {
      const int64_t tiles = layout.features[feature].first_tile;
      if (batch.feature_bags != nullptr)
        return (batch.feature_bags[feature].tiles_before >> shift_) + tiles;
      return (tiles * batch.batch_size >> shift_) + tiles;
    };
    for (int64_t own = wave_in_grid(gpu::block_threads); own < count_;
         own += waves_in_grid(gpu::block_threads)) {
      const uint32_t feature = search({0, static_cast<uint32_t>(layout.feature_count - 1)},
                                      [&](uint32_t index) { return first_of(index + 1) > own; });
      const FeatureLayout found = read_constant(layout.features + feature);
      const auto bag = static_cast<uint32_t>(first_bag(batch, feature));
      const uint32_t bags = static_cast<uint32_t>(first_bag(batch, feature + 1)) - bag;
      const uint32_t in_tile = (bags + (1 << shift_) - 1) >> shift_;
      if (in_tile == 0) continue;
      const uint64_t index = own - first_of(feature);
      const uint64_t tile = index < in_tile ? 0 : index / in_tile;
      const auto first = static_cast<uint32_t>(index - tile * in_tile) << shift_;
      if (tile * tile_columns >= static_cast<uint32_t>(layout.tables[found.table].width)) continue;
      visit(BagChunk{static_cast<int32_t>(feature),
                     found.pooling,
                     found.table,
                     bag,
                     {first, lesser(first + (1 << shift_), bags)},
                     static_cast<int>(tile * tile_columns)});
    }
  }

 private:
  int shift_;
  int64_t count_;
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
