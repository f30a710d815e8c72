#include "cpu/gather.hpp"

#include <algorithm>

#include "cpu/screen.hpp"

namespace rowgrad::detail::cpu {
namespace {

// The positions [begin, end) of one feature_ids. Each payload is written first, and its row put
// above it in a flat loop afterwards, so that only the cheap loop depends on the bags' lengths.
class FeaturePart {
 public:
  FeaturePart(const Call& call, const BatchView& batch, const FeatureIds& feature_ids,
              int64_t begin, int64_t end)
      : batch_(batch),
        feature_ids_(feature_ids),
        pooling_(call.layout.features[feature_ids.feature].pooling),
        table_(call.layout.tables[call.layout.features[feature_ids.feature].table]),
        all_count_(table_.padding_id < 0 && call.context.bad_ids == BadIds::fail),
        first_bag_(first_bag(batch, feature_ids.feature)),
        bags_(first_bag(batch, feature_ids.feature + 1) - first_bag_),
        begin_(begin),
        end_(end) {}

  void write_id_indices(Lookup* to) const {
    const int64_t first = begin_ + index_shift();
    for (int64_t index = 0; index < end_ - begin_; ++index) to[index] = first + index;
  }

  void write_gradient_rows(Lookup* to) const {
    // Writing a fixed at_once, to be overwritten by the next bag, spares short bags a loop.
    constexpr int64_t at_once = 4;
    const int64_t size = end_ - begin_;
    for_each_bag([&](int64_t sample, int64_t begin, int64_t end) {
      const Lookup source = feature_ids_.first_gradient_row + sample;
      int64_t at = begin - begin_;
      for (; at + at_once <= size; at += at_once) {
        std::fill_n(to + at, at_once, source);
        if (at + at_once >= end - begin_) return;
      }
      for (; at < end - begin_; ++at) to[at] = source;
    });
  }

  void describe_ids(int32_t* sources, float* scales) const {
    const float* const weights = pooling_ == Pooling::max ? nullptr : batch_.sample_weights;
    for_each_bag([&](int64_t sample, int64_t begin, int64_t end) {
      const float scale = scale_of(sample);
      for (int64_t position = begin; position < end; ++position) {
        sources[position + index_shift()] =
            static_cast<int32_t>(feature_ids_.first_gradient_row + sample);
        scales[position + index_shift()] = weights != nullptr ? weights[position] * scale : scale;
      }
    });
  }

  // Share `index` of `count` of the whole feature_ids's bags.
  void describe_bags(int32_t index, int32_t count, float* scales) const {
    for (int64_t sample = bags_ * index / count; sample < bags_ * (index + 1) / count; ++sample) {
      scales[feature_ids_.first_gradient_row + sample] = scale_of(sample);
    }
  }

  // Drops the lookups whose rows are not trained.
  Gathered add_rows(Lookup* lookups) const {
    const int64_t size = end_ - begin_;
    const bool all_good = with_indices(batch_.ids, batch_.ids_are_int64, [&](const auto* ids) {
      IdScreen screen(table_.rows, table_.padding_id);
      for (int64_t index = 0; index < size; ++index) {
        lookups[index] |= screen.pass(ids[begin_ + index]) << payload_bits;
      }
      return screen.all_good();
    });
    if (all_good && table_.frozen_rows == 0) return {static_cast<int32_t>(size), 0};
    int32_t kept = 0;
    for (int64_t index = 0; index < size; ++index) {
      lookups[kept] = lookups[index];
      kept += is_trained(table_, id_at(batch_, begin_ + index)) ? 1 : 0;
    }
    return {kept, all_good ? 0 : bad_ids()};
  }

  int64_t bad_ids() const {
    int64_t bad = 0;
    for (int64_t at = begin_; at < end_; ++at) bad += in_table(table_, id_at(batch_, at)) ? 0 : 1;
    return bad;
  }

 private:
  int64_t index_shift() const {
    return int64_t{feature_ids_.first_id} - feature_ids_.first_position;
  }

  float scale_of(int64_t sample) const {
    const int64_t begin = offset_at(batch_, first_bag_ + sample);
    const int64_t end = offset_at(batch_, first_bag_ + sample + 1);
    if (pooling_ == Pooling::mean && all_count_) return mean_scale(end - begin);
    return bag_scale(table_, pooling_, batch_, begin, end);
  }

  // Calls visit(sample, begin, end) for the part of each bag that lies in this one.
  template <class Visit>
  void for_each_bag(const Visit& visit) const {
    with_indices(batch_.offsets, batch_.offsets_are_int64, [&](const auto* all_offsets) {
      const auto* const ends = all_offsets + first_bag_ + 1;
      int64_t sample = first_where<int64_t>(0, bags_, [&](int64_t s) { return ends[s] > begin_; });
      for (int64_t begin = begin_, last = end_; begin < last; ++sample) {
        const int64_t end = lesser<int64_t>(ends[sample], last);
        visit(sample, begin, end);
        begin = end;
      }
    });
  }

  const BatchView& batch_;
  const FeatureIds feature_ids_;
  const Pooling pooling_;
  const TableLayout& table_;
  const bool all_count_;  // or else the plan fails anyway
  const int64_t first_bag_;
  const int64_t bags_;
  const int64_t begin_;
  const int64_t end_;
};

}  // namespace

Gathered gather(const Call& call, const PlanData& plan, const Workspace& workspace,
                const TablePart& part, Lookup* to) {
  const TablePlan& table = workspace.tables[part.table];
  Gathered total{0, 0};
  for (int32_t index = 0; index < table.feature_count; ++index) {
    const FeatureIds& feature_ids = table.features[index];
    const int32_t end_id =
        index + 1 < table.feature_count ? table.features[index + 1].first_id : table.ids;
    const auto position = [&](int32_t id_index) {
      return feature_ids.first_position +
             (std::clamp(id_index, feature_ids.first_id, end_id) - feature_ids.first_id);
    };
    const FeaturePart part_ids(call, plan.batches[feature_ids.batch], feature_ids,
                               position(part.begin), position(part.end));
    if (call.layout.tables[part.table].frozen) {
      total.bad_ids += part_ids.bad_ids();
      continue;
    }
    Lookup* const lookups = to + total.lookups;
    if (table.by_id_index || call.layout.unpooled) {
      part_ids.write_id_indices(lookups);
    } else {
      part_ids.write_gradient_rows(lookups);
    }
    if (table.by_id_index) {
      part_ids.describe_ids(workspace.id_gradient_rows + table.first_id,
                            workspace.id_scales + table.first_id);
    } else if (table.has_mean) {
      part_ids.describe_bags(part.index, part.count, workspace.bag_scales + table.first_bag);
    }
    const Gathered added = part_ids.add_rows(lookups);
    total = {total.lookups + added.lookups, total.bad_ids + added.bad_ids};
  }
  return total;
}

}  // namespace rowgrad::detail::cpu
