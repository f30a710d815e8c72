// For the kernels that read the tables straight from a batch: which wave takes which bags, and the
// lookups of their ids.
#pragma once

#include "gpu/faults.hpp"
#include "gpu/lookups.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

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

  // A batch without bags has one offset, which no chunk reads.
  ROWGRAD_DEVICE void check_empty_batch() const {
    if (batch.bag_count > 0) return;
    Findings findings;
    findings.look_at(batch);
    report(findings, nullptr);
  }

  ROWGRAD_DEVICE void report(const Findings& findings, uint64_t* skipped) const {
    const bool has_fault = findings.report(layout, &batch, 1, policy, skipped);
    if (has_fault && faulted != nullptr) *faulted = true;
  }
};

// One table's rows, as the lookups of a batch's ids.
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

// One wave's bags of one feature, in one tile of columns.
struct BagChunk {
  int32_t feature;
  Pooling pooling;
  int32_t table;
  uint32_t first_bag;  // of the feature
  Range samples;       // at most one a lane
  int first_column;
};

// Each tile of a feature gets a chunk for every 2^shift of its bags. The chunks go through one tile
// before the next, so a cache holds more of the frequent rows. A feature has room for a few more
// than it needs, which lets a wave find its own from the layout alone.
class BagChunks {
 public:
  static constexpr int threads = 128;

  BagChunks(const gpu::Device& device, const Layout& layout, const BatchView& batch,
            int64_t output_size) {
    const int64_t tiles =
        batch.feature_bags == nullptr
            ? batch.batch_size * layout.tiles
            : lesser(output_size / tile_columns + batch.bag_count,
                     batch.bag_count * divide_up<int64_t>(layout.max_width, tile_columns));
    const int64_t side_by_side =
        int64_t{4} * device.wave_size /
        greater<int64_t>(lesser<int64_t>(layout.max_width, tile_columns), 16);
    const int64_t usual = side_by_side * device.tuning.wave_lookups /
                          greater(batch.id_count / greater(batch.bag_count, 1), 1);
    // Many rounds of waves, or the last would leave the device half empty for long.
    const int64_t busy = tiles / (int64_t{8} * device.processors * device.tuning.busy_waves);
    shift_ =
        bits_for(lesser<int64_t>(greater(lesser(usual, busy), side_by_side), device.wave_size));
    count_ = (tiles >> shift_) + layout.tiles;
  }

  int64_t blocks(const gpu::Device& device) const {
    return grid_for(count_, threads / device.wave_size);
  }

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
    ROWGRAD_NO_UNROLL
    for (int64_t own = wave_in_grid(threads); own < count_; own += waves_in_grid(threads)) {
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
