// For the kernels that read the tables straight from a batch: which wave takes which bags, and the
// terms of their ids.
#pragma once

#include "gpu/faults.hpp"
#include "gpu/terms.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

struct Lookups {
  LayoutView layout;
  BatchView batch;
  const void* weights;
  BadIds policy;
  bool* faulted;

  Lookups(const Call& call, const void* all_weights, const BatchView& view)
      : layout(call.layout.view),
        batch(view),
        weights(all_weights),
        policy(call.context.bad_ids),
        faulted(call.faulted) {}

  ROWGRAD_DEVICE void report(Findings& findings, uint64_t* skipped) const {
    findings.look_at(batch);
    const bool has_fault = findings.report(layout, &batch, 1, policy, skipped);
    if (has_fault && faulted != nullptr) *faulted = true;
  }
};

// One table's rows, as the terms of a batch's ids.
template <bool Lean>
class Members {
 public:
  const Source source;

  ROWGRAD_DEVICE Members(const Lookups& lookups, const TableLayout& table, bool weighted)
      : Members(lookups.batch, table,
                Matrix(lookups.weights, table.weights, table.width, table.dtype, Lean), weighted) {}

  // Without pooling, a padding id gives its row too.
  ROWGRAD_DEVICE void include_padding() { padding_id_ = -1; }

  ROWGRAD_DEVICE Term<Lean> term_at(uint32_t position, bool is_inside, uint32_t& bad_ids) const {
    if (!is_inside) return {};
    const int64_t id = id_at(batch_, position);
    const float scale = source.scales ? batch_.sample_weights[position] : 1;
    const bool in_table = static_cast<uint64_t>(id) < static_cast<uint64_t>(rows_);
    bad_ids += in_table ? 0 : 1;
    if (!in_table || id == padding_id_) return {};
    return {Start<Lean>((Lean ? int64_t{static_cast<uint32_t>(id)} : id) * stride_), scale};
  }

 private:
  ROWGRAD_DEVICE Members(const BatchView& batch, const TableLayout& table, const Matrix& rows,
                         bool weighted)
      : source{rows.origin, rows.format, table.width, weighted, {}},
        batch_(batch),
        stride_(rows.stride),
        rows_(table.rows),
        padding_id_(table.padding_id) {}

  const BatchView& batch_;
  const uint32_t stride_;
  const int64_t rows_;
  int64_t padding_id_;
};

// One wave's part of one feature.
struct Share {
  int32_t feature;
  Pooling pooling;
  int32_t table;
  uint32_t first_bag;
  uint32_t bags;
  uint32_t index;  // among the feature's shares
  uint32_t count;

  // Its samples, if `part` of `parts` takes an equal number of the groups' turns.
  ROWGRAD_DEVICE Range samples(const Groups& groups, uint32_t part, uint32_t parts) const {
    const uint32_t each = divide_up(groups.turns(bags), parts) * groups.count();
    const auto bound = [&](uint32_t k) {
      return static_cast<uint32_t>(lesser<uint64_t>(uint64_t{k} * each, bags));
    };
    return {bound(part), bound(part + 1)};
  }
};

// A feature gets a share for every 2^shift of its cost, and at least one. So a wave finds its own
// from the layout alone, and narrow features waste no waves.
class Shares {
 public:
  static constexpr int threads = 128;

  // `room` is the size of the output.
  Shares(const gpu::Device& device, const Layout& layout, const BatchView& batch, int64_t room) {
    const int64_t values = batch.blocks == nullptr
                               ? batch.batch_size * layout.output_width
                               : lesser(room, batch.bag_count * layout.max_width);
    const int64_t cost = values + bag_cost * batch.bag_count;
    const int64_t mean_length = greater(batch.id_count / greater(batch.bag_count, 1), 4);
    const int64_t turn = 4 * device.wave_size;
    const int64_t usual = turn * device.tuning.wave_lookups / mean_length;
    const int64_t busy = cost / (int64_t{device.processors} * device.tuning.busy_waves);
    shift_ = bits_for(greater(greater(lesser(usual, busy), turn), 2 * cost / gpu::max_blocks));
    count_ = static_cast<uint32_t>((cost >> shift_) + layout.view.feature_count);
  }

  int64_t blocks(const gpu::Device& device) const {
    return grid_for(count_, threads / device.wave_size);
  }

  template <class Visit>
  ROWGRAD_DEVICE void visit_own(const Lookups& lookups, const Visit& visit) const {
    const LayoutView& layout = lookups.layout;
    const BatchView& batch = lookups.batch;
    const auto first_of = [&](uint32_t feature) {
      if (feature == static_cast<uint32_t>(layout.feature_count)) return count_;
      const int64_t values = batch.blocks != nullptr
                                 ? batch.blocks[feature].values_before
                                 : layout.features[feature].column * batch.batch_size;
      return static_cast<uint32_t>((values + bag_cost * first_bag(batch, feature)) >> shift_) +
             feature;
    };
    const uint32_t own = wave_in_grid(threads);
    if (own >= count_) return;
    const uint32_t feature = search({0, static_cast<uint32_t>(layout.feature_count - 1)},
                                    [&](uint32_t index) { return first_of(index + 1) > own; });
    const FeatureLayout found = read_constant(layout.features + feature);
    const uint32_t first = first_of(feature);
    const auto bag = static_cast<uint32_t>(first_bag(batch, feature));
    visit(Share{static_cast<int32_t>(feature), found.pooling, found.table, bag,
                static_cast<uint32_t>(first_bag(batch, feature + 1)) - bag, own - first,
                first_of(feature + 1) - first});
  }

 private:
  // A cost is in values of the output. However narrow a bag is, it takes a group of lanes.
  static constexpr int64_t bag_cost = 16;

  int shift_;
  uint32_t count_;
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
