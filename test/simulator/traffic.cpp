#include "simulator/traffic.hpp"

#include <algorithm>
#include <map>

#include "cuda/tuning.hpp"
#include "simulator/devices.hpp"

namespace rowgrad::simulator {
namespace {

using detail::count_of;

// The bytes that a batch needs, worked out from its ids alone.
class Needs {
 public:
  explicit Needs(kit::Runner& runner) {
    const kit::Instance& instance = runner.instance;
    const float* const output = runner.output.as_floats().data;
    const float* const gradient = runner.gradient.as_floats().data;
    const std::vector<int64_t> ids = instance.ids();
    const std::vector<int64_t> offsets = instance.offsets();
    const detail::Layout& layout = detail::layout_of(instance.tables);
    const int64_t samples = (count_of(offsets) - 1) / count_of(layout.features);
    for (int64_t bag = 0; bag + 1 < count_of(offsets); ++bag) {
      const detail::FeatureLayout& feature = layout.features[bag / samples];
      const detail::TableLayout& table = layout.tables[feature.table];
      const int64_t pooled = bag % samples * layout.output_width + feature.column;
      if (!layout.unpooled) add(Role::output, output, pooled, table.width);
      for (int64_t position = offsets[bag]; position < offsets[bag + 1]; ++position) {
        const int64_t start = layout.unpooled ? position * layout.output_width : pooled;
        add(Role::output, output, start, table.width);
        add(Role::gradient, gradient, start, table.width);
        const int64_t seen = ++lookups_[table.first_sort_key + ids[position]];
        most_lookups = std::max(most_lookups, seen);
        if (seen == 1) add_row(instance.storage, table, ids[position]);
      }
    }
  }

  void charge(CallCounts& counts, Role role, int64_t times) {
    const Traffic once = covered_by(extents_[static_cast<size_t>(role)]);
    counts.minimum[static_cast<size_t>(role)] = {times * once.bytes, times * once.sectors};
  }

  int64_t most_lookups = 0;

 private:
  void add(Role role, const void* base, int64_t first, int64_t count, DType dtype = DType::fp32) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(base) + first * size_of(dtype);
    extents_[static_cast<size_t>(role)].emplace_back(start, start + count * size_of(dtype));
  }

  void add_row(const Storage& storage, const detail::TableLayout& table, int64_t id) {
    add(Role::table, storage.weights.data, table.weights.offset + id * table.weights.stride,
        table.width, table.dtype);
    for (int state_index = 0; state_index < detail::max_states; ++state_index) {
      const StateShape shape = state_shape(table.optimizer.kind, state_index);
      if (shape == StateShape::none) continue;
      add(Role::state, detail::state_in(storage, state_index).data,
          table.state[state_index].offset + id * table.state[state_index].stride,
          shape == StateShape::row ? 1 : table.width);
    }
  }

  std::map<int64_t, int64_t> lookups_;
  std::array<std::vector<Extent>, role_count> extents_;
};

template <class T>
void name(Meter& meter, Role role, Span<T> array) {
  meter.name(role, array.data, array.size * int64_t{sizeof(T)});
}

double fraction(int64_t part, int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

}  // namespace

Traffic CallCounts::moved(Role role) const {
  Traffic total;
  for (const LaunchCounts& launch : launches) total += launch.moved[static_cast<size_t>(role)];
  return total;
}

double CallCounts::busy_lanes() const {
  int64_t busy = 0;
  int64_t all = 0;
  for (const LaunchCounts& launch : launches) {
    busy += launch.busy_row_load_lanes;
    all += launch.row_load_lanes;
  }
  return fraction(busy, all);
}

double CallCounts::busiest_block_fraction() const {
  int64_t most = 0;
  int64_t all = 0;
  for (const LaunchCounts& launch : launches) {
    for (const BlockCounts& block : launch.blocks) {
      most = std::max(most, block.bytes);
      all += block.bytes;
    }
  }
  return fraction(most, all);
}

int64_t CallCounts::most_gradient_bytes_in_a_block() const {
  int64_t most = 0;
  for (const LaunchCounts& launch : launches) {
    for (const BlockCounts& block : launch.blocks) most = std::max(most, block.gradient_bytes);
  }
  return most;
}

std::vector<kit::Workload> small_workloads() {
  constexpr int64_t most_lookups = 100'000;
  constexpr int64_t most_elements = 6'000'000;
  std::vector<kit::Workload> workloads = kit::standard_workloads(kit::Sizes::gpu);
  for (kit::Workload& workload : workloads) {
    int64_t lookups = 0;
    int64_t elements = 0;
    for (const kit::TableShape& table : workload.tables) {
      const int64_t own = workload.batch_size * (table.shortest_bag + table.longest_bag) / 2;
      lookups += own;
      elements += own * table.width;
    }
    const double scale =
        std::min({1.0, fraction(most_lookups, lookups), fraction(most_elements, elements)});
    workload = kit::scaled(workload, {scale, scale});
  }
  return workloads;
}

// Most small_workloads are under a hundredth of their full size. To match, these devices have one
// processor where an H100 has 132.
void add_metered_devices() {
  constexpr auto tuning = detail::gpu::tuning_for("sm_90", detail::cuda::tuning_table);
  add_device("metered32", "metered", {"sim32", 32, 1, tuning});
  add_device("metered64", "metered", {"sim64", 64, 1, tuning});
}

StepCounts count_step(const kit::Workload& workload, int wave_size) {
  kit::RunnerOptions options;
  options.batches = 1;
  kit::Runner runner(Context{detail::join("metered", wave_size)}, workload, options);
  Meter meter;
  const kit::Instance& instance = runner.instance;
  name(meter, Role::gradient, runner.gradient.as_floats());
  meter.name(Role::table, instance.storage.weights.data, instance.storage.weights.bytes);
  name(meter, Role::scratch, instance.workspace);
  name(meter, Role::output, runner.output.as_floats());
  for (int state_index = 0; state_index < detail::max_states; ++state_index) {
    name(meter, Role::state, detail::state_in(instance.storage, state_index));
  }

  Needs needs(runner);
  runner.forward(0);
  CallCounts forward{"forward", meter.take()};
  needs.charge(forward, Role::table, 1);
  needs.charge(forward, Role::output, 1);
  const Plan ready = runner.plan(0);
  const CallCounts plan{"plan", meter.take()};
  runner.update(ready);
  CallCounts update{"update", meter.take()};
  needs.charge(update, Role::table, 2);
  needs.charge(update, Role::state, 2);
  needs.charge(update, Role::gradient, 1);
  runner.wait();
  return {instance.batches[0].ids.size, needs.most_lookups, forward, plan, update};
}

}  // namespace rowgrad::simulator
