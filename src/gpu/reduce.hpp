// What every kernel that sums gradients is given, and how it finds a sorted lookup's gradient.
//
// A reduction is three launches. SumRuns and FinishRuns (long_rows.cpp) sum the rows that have many
// lookups. ReduceRows (rows.hpp) then sums the others, and hands every row to a sink.
#pragma once

#include "gpu/lookups.hpp"
#include "gpu/workspace.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// One batch's gradient.
struct GradientView {
  int64_t start;  // in elements from the Reducer's origin
  const int32_t* winners;
  const FeatureBags* feature_bags;
  uint32_t stride;
  uint32_t first_bag;
  int32_t batch_size;
};

// The arguments that the launches of a reduction share.
struct Reducer {
  LayoutView layout;
  Workspace workspace;
  uint64_t serial;
  Scaling scaling;
  uintptr_t origin;  // at or before every gradient
  DType dtype;       // of the gradients
  Forms forms;
  bool scales;
  bool has_max;
  bool unpooled;
  uint32_t output_width;
  int32_t batches;
  GradientView gradients[limits::batches];

  // False if a later plan has taken the workspace. Then nothing may be written.
  ROWGRAD_DEVICE bool is_current() const {
    return read_constant(&workspace.header->serial) == serial;
  }
};

// Finds the gradient of each of one table's sorted lookups.
template <bool Lean>
class Gradients {
 public:
  const Source source;

  ROWGRAD_DEVICE Gradients(const Reducer& reducer, const TableLayout& table)
      : source{reducer.origin,
               {reducer.dtype, table.width % 4 == 0},
               table.width,
               reducer.scales,
               Unscale(reducer.scaling)},
        reducer_(reducer) {
    const GradientView& view = reducer.gradients[0];
    if (reducer.batches == 1 && reducer.unpooled) {
      origin_ = view.start;
      stride_ = view.stride;
    } else if (reducer.batches == 1 && table.sole_feature >= 0) {
      const RowLayout rows = rows_in(view, table.sole_feature, view.stride);
      origin_ = view.start + rows.offset;
      stride_ = static_cast<uint32_t>(rows.stride);
    }
    // The vote tells the compiler that all lanes agree. Room::of says what that saves.
    is_simple_ = any(stride_ != 0 && !reducer.scales);
  }

  ROWGRAD_DEVICE bool may_have_max() const { return !Lean && reducer_.has_max; }

  // Prepares the sorted lookup at `index`, to be read from `column` on. It is not for max pooling.
  ROWGRAD_DEVICE Lookup<Lean> lookup_at(uint32_t index, bool is_inside, int column = 0) const {
    if (!is_inside) return {};
    const Workspace& workspace = reducer_.workspace;
    const uint32_t bag = workspace.bags.get(index);
    Lookup<Lean> lookup{
        Start<Lean>(origin_ + column + static_cast<int64_t>(uint64_t{bag} * stride_))};
    if (is_simple_) return lookup;
    if (reducer_.scales) lookup.scale = as_float(workspace.factors.get(index));
    if (stride_ != 0) return lookup;
    const Bag found = find(bag);
    lookup.start = Start<Lean>(found.view.start + first_element(found, found.view.stride) + column);
    return lookup;
  }

  // The distance from the origin to a bag's gradient, in quads. The tuned HIP kernels use it.
  ROWGRAD_DEVICE uint32_t quads_before(uint32_t bag) const {
    if (stride_ != 0) return static_cast<uint32_t>(origin_ >> 2) + bag * (stride_ / 4);
    const Bag found = find(bag);
    return static_cast<uint32_t>((found.view.start + first_element(found, found.view.stride)) >> 2);
  }

  // The sum for a plan in which some feature takes the maximum. An element then gets a gradient
  // only from the lookup that won it. Each lane works alone, one lookup at a time.
  ROWGRAD_DEVICE Quad sum_winners(Range lookups, int column) const {
    Quad sum = Quad::all(identity());
    const int count = source.width - column;
    const DType dtype = source.format.dtype;
    ROWGRAD_NO_UNROLL
    for (uint32_t index = lookups.begin; index < lookups.end; ++index) {
      const uint32_t bag = reducer_.workspace.bags.get(index);
      const uint32_t factor = reducer_.workspace.factors.get(index);
      const bool is_max = (bag & Workspace::max_flag) != 0;
      const Bag found = find(bag & ~Workspace::max_flag);
      const Start<false> winner(first_element(found, reducer_.output_width) + column);
      const Start<false> start(found.view.start + first_element(found, found.view.stride) + column);
      Bits winners[1];
      Quad gradient[1];
      request<Reuse::likely>({DType::fp32, false},
                             {winner.place(reinterpret_cast<uintptr_t>(found.view.winners),
                                           DType::fp32, Room::of(is_max ? count : 0))},
                             winners);
      load<Reuse::likely>({dtype, false}, {start.place(source.origin, dtype, Room::of(count))},
                          gradient);
      unscale(source.unscale, gradient);
      if (!is_max) gradient[0] *= as_float(factor);
      unrolled<4>([&](int e) {
        if (!is_max || winners[0].words[e] == factor) sum.of[e] += gradient[0].of[e];
      });
    }
    return sum;
  }

 private:
  struct Bag {
    const GradientView& view;
    int32_t feature;
    int32_t number;  // in its batch
  };

  static ROWGRAD_DEVICE BatchView sizes_of(const GradientView& view) {
    BatchView batch{};
    batch.feature_bags = view.feature_bags;
    batch.batch_size = view.batch_size;
    return batch;
  }

  ROWGRAD_DEVICE Bag find(uint32_t bag) const {
    const GradientView& view =
        reducer_.gradients[first_where(0, reducer_.batches - 1, [&](int32_t batch) {
          return reducer_.gradients[batch + 1].first_bag > bag;
        })];
    const auto number = static_cast<int32_t>(bag - view.first_bag);
    return {view, reducer_.unpooled ? 0 : feature_of(reducer_.layout, sizes_of(view), number),
            number};
  }

  // Where a feature's gradients lie, as rows that are numbered like the batch's bags.
  ROWGRAD_DEVICE RowLayout rows_in(const GradientView& view, int32_t feature,
                                   uint32_t stride) const {
    if (reducer_.unpooled) return {0, stride};
    if (view.feature_bags != nullptr) {
      const RowLayout rows = rows_of(reducer_.layout, view.feature_bags, feature, stride);
      return {rows.offset - view.feature_bags[feature].first_bag * rows.stride, rows.stride};
    }
    const uint64_t earlier = uint64_t{static_cast<uint32_t>(feature * view.batch_size)} * stride;
    return {reducer_.layout.features[feature].column - static_cast<int64_t>(earlier), stride};
  }

  ROWGRAD_DEVICE int64_t first_element(const Bag& bag, uint32_t stride) const {
    return start_of(rows_in(bag.view, bag.feature, stride), bag.number);
  }

  const Reducer& reducer_;
  // If all the table's lookups are of one feature in one batch, their gradients lie at equal
  // distances, and no lookup has to search for its feature. Otherwise stride_ is 0.
  int64_t origin_ = 0;
  uint32_t stride_ = 0;
  bool is_simple_;  // they lie at equal distances, and have no factors
};

// The result's `forms` say whether the gradients suit the lean form.
Reducer make_reducer(const Layout& layout, const Reduction& reduction);

// The schedule of the last launch, whose turns wave_layout.hpp describes.
Schedule schedule_of_rows(const gpu::Device& device, const Layout& layout, const PlanData& plan);

// What the last kernel of a reduction needs done beforehand.
struct Preparation {
  bool optimizes = false;  // make the tables' rules from `step`, and count it
  Step step{};
  int64_t* table_starts = nullptr;  // optional: gets a copy of the plan's
  // A copy, since a kernel cannot follow the step's pointer to host memory.
  Optimizer settings = step.optimizer != nullptr ? *step.optimizer : Optimizer{};
};

// Makes the first two launches of a reduction.
Reducer prepare(Stream& stream, const Call& call, const Reduction& reduction,
                const Preparation& preparation);

// Makes only the second, for a caller that sums the runs with its own kernel.
void finish_runs(Stream& stream, const Call& call, const PlanData& plan, const Reducer& reducer,
                 const Preparation& preparation);

}  // namespace rowgrad::detail::ROWGRAD_GPU
