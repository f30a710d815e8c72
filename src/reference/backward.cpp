// The backward pass in its plainest form, and the best place to start reading. `plan` lists the
// lookups and sorts them by row. `reduce` sums each row's gradient, and hands it to one of four
// sinks.
#include <algorithm>
#include <tuple>
#include <utility>

#include "core/addresser.hpp"
#include "core/arena.hpp"
#include "core/bags.hpp"
#include "core/host.hpp"
#include "core/scalar_lanes.hpp"
#include "core/summation.hpp"
#include "reference/reference.hpp"

namespace rowgrad::detail::reference {
namespace {

using scalar::Element;
using scalar::load;
using scalar::Phase;
using scalar::store;

struct Lookup {
  int64_t row;
  int32_t table;
  int32_t batch;
  int32_t position;
  int32_t feature;
  int32_t gradient_row;  // among those of its feature
  float scale;           // its sample weight, times 1 / n under mean pooling
};

struct Header {
  uint64_t serial;
  int64_t lookups;
};

struct Workspace {
  Arena arena;
  Header* header;
  Lookup* lookups;
  float* gradient;  // of the row in hand
  KeyedSquare* squares;

  Workspace(std::byte* base, const Layout& layout, const Capacity& capacity)
      : arena(base),
        header(arena.take<Header>(1)),
        lookups(arena.take<Lookup>(capacity.ids)),
        gradient(arena.take<float>(layout.max_width)),
        squares(arena.take<KeyedSquare>(layout.map_bytes > 0 ? capacity.ids : 0)) {}
};

// What a sink receives.
struct Row {
  const TableLayout& table;
  int32_t table_index;
  int64_t id;
  const float* gradient;
};

// What one lookup adds to one column of its row's gradient.
float contribution(const Layout& layout, const Reduction& reduction, const Lookup& lookup,
                   int64_t column) {
  const BatchView& batch = reduction.plan.batches[lookup.batch];
  const Input& gradient = reduction.gradients[lookup.batch];
  const auto at = [&](int64_t stride) {
    return start_of(rows_of(layout.view, batch.feature_bags, lookup.feature, stride),
                    lookup.gradient_row) +
           column;
  };
  if (layout.features[lookup.feature].pooling == Pooling::max &&
      batch.winners[at(layout.output_width)] != lookup.position) {
    return identity();
  }
  const float value = load(gradient.data, gradient.dtype, at(gradient.row_stride));
  return scalar::unscaled(value, Unscale(reduction.scaling)) * lookup.scale;
}

Workspace open(const Call& call, const PlanData& plan) {
  const Workspace workspace(plan.workspace.data, call.layout, plan.size);
  require_current(plan, workspace.header->serial);
  return workspace;
}

// Hands each distinct row, with its summed gradient, to `sink` in ascending order.
template <class Sink>
void reduce(const Call& call, const Reduction& reduction, const Sink& sink) {
  const FloatMode mode;
  const Workspace workspace = open(call, reduction.plan);
  const Lookup* const end = workspace.lookups + workspace.header->lookups;
  for (const Lookup* first = workspace.lookups; first != end;) {
    const Lookup* const last = std::find_if(first, end, [&](const Lookup& other) {
      return other.table != first->table || other.row != first->row;
    });
    const TableLayout& table = call.layout.tables[first->table];
    for (int64_t column = 0; column < table.width; ++column) {
      RunSum sum;
      for (const Lookup* lookup = first; lookup != last; ++lookup) {
        sum.add(contribution(call.layout, reduction, *lookup, column));
      }
      workspace.gradient[column] = sum.total();
    }
    sink(Row{table, first->table, first->row, workspace.gradient});
    first = last;
  }
}

// Takes one row through an optimizer's phases: see core/optimizers-inl.h.
template <class Method>
class RowUpdate {
 public:
  RowUpdate(const Buffers& buffers, const Row& row, const Rule& rule)
      : rows_(row.table, buffers), row_(row), rule_(rule) {}

  void run() {
    constexpr int state_index = scalar::row_state_index<Method>;
    if constexpr (state_index >= 0) method_.row_state = *state(state_index);
    method_.begin(rule_);
    measure<0>();
    measure<1>();
    if constexpr (state_index >= 0) *state(state_index) = method_.row_state;

    const uint32_t first_noise = row_noise_key(rule_, row_.table, rows_.key(row_.id));
    for (int32_t column = 0; column < row_.table.width; ++column) {
      Element<float> e = element(column);
      method_.apply(rule_, e);
      store(weights(), row_.table.dtype, column, e.weight, rule_.rounding,
            first_noise + static_cast<uint32_t>(column));
      if (Method::shape1 == StateShape::element) state(0)[column] = e.state1;
      if (Method::shape2 == StateShape::element) state(1)[column] = e.state2;
    }
  }

 private:
  template <int Index>
  void measure() {
    if constexpr (scalar::sums_in<Method, Index> != 0) {
      if (!Method::runs(Phase<Index>{}, rule_)) return;
      PairSum first;
      PairSum second;
      for (int32_t column = 0; column < row_.table.width; ++column) {
        const scalar::Measures<float> values =
            method_.measure(Phase<Index>{}, rule_, element(column));
        first.add(values.first);
        second.add(values.second);
      }
      method_.use_sums(Phase<Index>{}, rule_, {first.total(), second.total()});
    }
  }

  Element<float> element(int32_t column) const {
    return {load(weights(), row_.table.dtype, column), row_.gradient[column],
            Method::shape1 == StateShape::element ? state(0)[column] : 0,
            Method::shape2 == StateShape::element ? state(1)[column] : 0};
  }

  void* weights() const { return rows_.weight_bytes()[row_.id]; }
  float* state(int state_index) const { return rows_.state(state_index)[row_.id]; }

  const Addresser rows_;
  const Row& row_;
  const Rule& rule_;
  Method method_;
};

}  // namespace

int64_t Reference::workspace_size(const Call& call, const Capacity& capacity) const {
  return Workspace(nullptr, call.layout, capacity).arena.bytes();
}

void Reference::plan(const Call& call, PlanData& plan) const {
  const FloatMode mode;
  const Workspace workspace(plan.workspace.data, call.layout, plan.size);
  workspace.header->serial = 0;
  count_skipped(call.layout.view.status->skipped_by_plan, validate_data(call, batches_of(plan)));
  Lookup* next = workspace.lookups;
  for (int32_t number = 0; number < plan.size.batches; ++number) {
    const BatchView& batch = plan.batches[number];
    for_each_bag(call.layout.view, batch, [&](const Bag& bag) {
      const bool is_weighted = batch.sample_weights != nullptr && bag.pooling != Pooling::max;
      const float scale = bag_scale(bag.table, bag.pooling, batch, bag.begin, bag.end);
      for (auto position = static_cast<int32_t>(bag.begin); position < bag.end; ++position) {
        const int64_t id = id_at(batch, position);
        if (!is_trained(bag.table, id)) continue;
        const auto gradient_row = bag.pooling == Pooling::none ? position : bag.sample;
        const float weight = is_weighted ? batch.sample_weights[position] : 1;
        *next++ = {id,
                   bag.table_index,
                   number,
                   position,
                   bag.feature,
                   static_cast<int32_t>(gradient_row),
                   weight * scale};
      }
    });
  }
  std::sort(workspace.lookups, next, [](const Lookup& a, const Lookup& b) {
    return std::tie(a.table, a.row, a.batch, a.position) <
           std::tie(b.table, b.row, b.batch, b.position);
  });
  *workspace.header = {plan.serial, next - workspace.lookups};
}

void Reference::update(const Call& call, const Reduction& reduction, const Storage& storage,
                       const Step& step) const {
  open(call, reduction.plan);
  if (is_skipped(step)) return;
  const Buffers buffers = Buffers::of(storage);
  reduce(call, reduction, [&](const Row& row) {
    const Rule rule = make_rule(row.table, step);
    scalar::Optimizers::at(call.layout.optimizer, [&](auto tag) {
      RowUpdate<typename decltype(tag)::Type>(buffers, row, rule).run();
    });
  });
  if (step.count.address != nullptr) ++*step.count.address;
}

void Reference::dense_gradient(const Call& call, const Reduction& reduction, void* dense) const {
  const Buffers buffers{dense, {}};
  reduce(call, reduction,
         [&](const Row& row) { RowUpdate<scalar::Accumulate>(buffers, row, plain_rule()).run(); });
}

void Reference::sparse_gradient(const Call& call, const Reduction& reduction,
                                const SparseGradient& result) const {
  int64_t count = 0;
  int32_t next_table = 0;
  const auto start_tables_through = [&](int32_t table) {
    while (next_table <= table) result.table_starts.data[next_table++] = count;
  };
  reduce(call, reduction, [&](const Row& row) {
    start_tables_through(row.table_index);
    const SparseRows to(row.table, call.value_starts, result.values.row_stride,
                        static_cast<int32_t>(call.layout.max_width));
    for (int32_t column = 0; result.values.data != nullptr && column < to.width; ++column) {
      store(result.values.data, result.values.dtype, start_of(to.rows, count) + column,
            column < row.table.width ? row.gradient[column] : 0);
    }
    result.rows.data[count++] = row.id;
  });
  start_tables_through(call.layout.view.table_count);
}

void Reference::gradient_norm(const Call& call, const Reduction& reduction,
                              const Norm& result) const {
  const FloatMode mode;
  RunSum total;
  // A keyed or cached table's squares wait until the table ends, and are then added by key.
  KeyedSquare* const waiting = open(call, reduction.plan).squares;
  KeyedSquare* end = waiting;
  int32_t table = -1;
  const auto add_waiting = [&] {
    std::sort(waiting, end);
    std::for_each(waiting, end, [&](const KeyedSquare& row) { total.add(row.square); });
    end = waiting;
  };
  reduce(call, reduction, [&](const Row& row) {
    PairSum sum;
    for (int64_t column = 0; column < row.table.width; ++column) {
      sum.add(row.gradient[column] * row.gradient[column]);
    }
    if (std::exchange(table, row.table_index) != row.table_index) add_waiting();
    if (row.table.slots_at == 0) return total.add(sum.total());
    *end++ = {key_of(row.table, result.map.data, row.id), sum.total()};
  });
  add_waiting();
  write_norm(result, total.total());
}

}  // namespace rowgrad::detail::reference
