// The first stage of the plan, which turns a table's ids into lookups.
//
// The payloads are written first, bag by bag, and the rows are put above them in a second, flat
// loop. So only the cheap loop depends on the bags' lengths, and the one that checks the ids
// vectorises.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "cpu/screen.hpp"
#include "cpu/workspace.hpp"

namespace rowgrad::detail::cpu {

// Of a table's ids with the indices [begin, end), those that belong to one feature, if any.
class FeaturePart {
 public:
  FeaturePart(const Call& call, const PlanData& plan, const TablePlan& table, const FeatureIds& ids,
              int32_t begin, int32_t end)
      : call_(call),
        batch_(plan.batches[ids.batch]),
        table_(table),
        ids_(ids),
        begin_(begin),
        end_(end) {}

  // Writes the lookups whose rows are trained, in order and without gaps, and returns their number.
  int32_t gather(Lookup* to, BadIdCount& bad) const {
    if (layout_.frozen) {
      count_bad_ids(bad);
      return 0;
    }
    if (table_.by_id_index || call_.layout.unpooled) {
      std::iota(to, to + size_, first_id_);
    } else {
      for_each_bag([&](int64_t sample, int64_t begin, int64_t end) {
        const Lookup gradient_row = ids_.first_gradient_row + sample;
        for (int64_t at = begin; at < end; ++at) to[at] = gradient_row;
      });
    }
    if (table_.by_id_index) {
      describe_ids();
    } else if (table_.has_mean) {
      describe_bags();
    }

    const bool all_good = with_indices(batch_.ids, batch_.ids_are_int64, [&](const auto* ids) {
      return screen_ids(Span(ids + position_, size_), layout_.rows, layout_.padding_id,
                        [to](int64_t at, uint64_t id) { to[at] |= id << payload_bits; });
    });
    if (all_good && layout_.frozen_rows == 0) return size_;
    if (!all_good) count_bad_ids(bad);
    int32_t kept = 0;
    for (int32_t at = 0; at < size_; ++at) {
      to[kept] = to[at];
      kept += is_trained(layout_, id_at(batch_, position_ + at)) ? 1 : 0;
    }
    return kept;
  }

 private:
  // Calls visit(sample, begin, end) for each bag, with the range that it has of this part's ids.
  template <class Visit>
  void for_each_bag(const Visit& visit) const {
    with_indices(batch_.offsets, batch_.offsets_are_int64, [&](const auto* offsets) {
      const auto* const ends = offsets + first_bag_ + 1;
      const int64_t first = position_, size = size_;
      int64_t sample = std::upper_bound(ends, ends + ids_.gradient_rows, first) - ends;
      for (int64_t begin = 0; begin < size; ++sample) {
        const int64_t end = lesser<int64_t>(ends[sample] - first, size);
        visit(sample, begin, end);
        begin = end;
      }
    });
  }

  void describe_ids() const {
    const float* const weights = pooling_ == Pooling::max ? nullptr : batch_.sample_weights;
    int32_t* const gradient_rows = table_.id_gradient_rows + first_id_;
    float* const scales = table_.scales + first_id_;
    for_each_bag([&](int64_t sample, int64_t begin, int64_t end) {
      const float scale = scale_of(sample);
      for (int64_t at = begin; at < end; ++at) {
        gradient_rows[at] = static_cast<int32_t>(ids_.first_gradient_row + sample);
        scales[at] = weights != nullptr ? weights[position_ + at] * scale : scale;
      }
    });
  }

  // A bag may straddle two chunks of ids, and an empty one lies in none. So that each scale has one
  // writer, a chunk takes the same fraction of every feature's bags as it has of the table's ids.
  void describe_bags() const {
    const int64_t bags = ids_.gradient_rows, end = bags * end_ / table_.id_count;
    for (int64_t sample = bags * begin_ / table_.id_count; sample < end; ++sample) {
      table_.scales[ids_.first_gradient_row + sample] = scale_of(sample);
    }
  }

  float scale_of(int64_t sample) const {
    const int64_t begin = offset_at(batch_, first_bag_ + sample);
    const int64_t end = offset_at(batch_, first_bag_ + sample + 1);
    if (pooling_ == Pooling::mean && every_id_counts_) return mean_scale(end - begin);
    return bag_scale(layout_, pooling_, batch_, begin, end);
  }

  void count_bad_ids(BadIdCount& bad) const {
    int64_t count = 0;
    for (int32_t at = 0; at < size_; ++at)
      count += in_table(layout_, id_at(batch_, position_ + at)) ? 0 : 1;
    bad.add(count);
  }

  const Call& call_;
  const BatchView& batch_;
  const TablePlan& table_;
  const FeatureIds ids_;
  const int32_t begin_;
  const int32_t end_;
  const int32_t first_id_ = std::clamp(begin_, ids_.first_id, ids_.first_id + ids_.id_count);
  const int32_t size_ = std::clamp(end_, first_id_, ids_.first_id + ids_.id_count) - first_id_;
  const int64_t position_ = int64_t{ids_.first_position} + first_id_ - ids_.first_id;
  const int64_t first_bag_ = first_bag(batch_, ids_.feature);
  const Pooling pooling_ = call_.layout.features[ids_.feature].pooling;
  const TableLayout& layout_ = call_.layout.tables[call_.layout.features[ids_.feature].table];
  // Under BadIds::fail, a bad id fails the plan whatever its bag's scale.
  const bool every_id_counts_ = layout_.padding_id < 0 && call_.context.bad_ids == BadIds::fail;
};

}  // namespace rowgrad::detail::cpu
