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
  explicit Needs(const bench::Fixture& fixture) {
    const std::vector<int64_t> ids = fixture.batches[0].ids.read();
    const std::vector<int64_t> offsets = fixture.batches[0].offsets.read();
    const detail::Layout& layout = detail::layout_of(fixture.tables);
    const int64_t samples = (count_of(offsets) - 1) / count_of(layout.features);
    for (int64_t bag = 0; bag + 1 < count_of(offsets); ++bag) {
      const detail::FeatureLayout& feature = layout.features[bag / samples];
      const detail::TableLayout& table = layout.tables[feature.table];
      const int64_t pooled = bag % samples * layout.output_width + feature.column;
      if (!layout.unpooled) add(Role::output, fixture.output.data(), pooled, table.width);
      for (int64_t position = offsets[bag]; position < offsets[bag + 1]; ++position) {
        const int64_t start = layout.unpooled ? position * layout.output_width : pooled;
        add(Role::output, fixture.output.data(), start, table.width);
        add(Role::gradient, fixture.gradient.data(), start, table.width);
        const int64_t seen = ++lookups_[table.first_sort_key + ids[position]];
        most_lookups = std::max(most_lookups, seen);
        if (seen == 1) add_row(fixture, table, ids[position]);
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

  void add_row(const bench::Fixture& fixture, const detail::TableLayout& table, int64_t id) {
    add(Role::table, fixture.weights.data(), table.weights.offset + id * table.weights.stride,
        table.width, table.dtype);
    for (int slot = 0; slot < detail::max_states; ++slot) {
      const StateShape shape = state_shape(table.optimizer.kind, slot);
      if (shape == StateShape::none) continue;
      add(Role::state, fixture.state[slot].data(),
          table.state[slot].offset + id * table.state[slot].stride,
          shape == StateShape::row ? 1 : table.width);
    }
  }

  std::map<int64_t, int64_t> lookups_;
  std::array<std::vector<Extent>, role_count> extents_;
};

template <class T>
void name(Meter& meter, Role role, const Buffer<T>& buffer) {
  meter.name(role, buffer.data(), buffer.size() * int64_t{sizeof(T)});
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

double CallCounts::busiest_share() const {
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

std::vector<bench::Workload> small_workloads() {
  constexpr int64_t most_lookups = 100'000;
  constexpr int64_t most_elements = 6'000'000;
  std::vector<bench::Workload> workloads = bench::standard_workloads(bench::Sizes::gpu);
  for (bench::Workload& workload : workloads) {
    int64_t lookups = 0;
    int64_t elements = 0;
    for (const bench::TableShape& table : workload.tables) {
      const int64_t own = workload.batch_size * (table.shortest_bag + table.longest_bag) / 2;
      lookups += own;
      elements += own * table.width;
    }
    const double scale =
        std::min({1.0, fraction(most_lookups, lookups), fraction(most_elements, elements)});
    workload = bench::scaled(workload, {scale, scale});
  }
  return workloads;
}

// Most workloads shrink over a hundred times, and so the device to one of an H100's processors.
void add_metered_devices() {
  constexpr auto tuning = detail::gpu::tuning_for("sm_90", detail::cuda::tuning_table);
  add_device("metered32", "metered", {"sim32", 32, 1, tuning});
  add_device("metered64", "metered", {"sim64", 64, 1, tuning});
}

StepCounts count_step(const bench::Workload& workload, int wave_size,
                      bench::FixtureOptions options) {
  options.batches = 1;
  bench::Fixture fixture(Context{detail::join("metered", wave_size)}, workload, options);
  Meter meter;
  name(meter, Role::gradient, fixture.gradient);
  name(meter, Role::table, fixture.weights);
  name(meter, Role::scratch, fixture.workspace);
  name(meter, Role::output, fixture.output);
  for (const Buffer<float>& state : fixture.state) name(meter, Role::state, state);

  Needs needs(fixture);
  fixture.forward(0);
  CallCounts forward{"forward", meter.take()};
  needs.charge(forward, Role::table, 1);
  needs.charge(forward, Role::output, 1);
  const Plan ready = fixture.plan(0, fixture.workspace);
  const CallCounts plan{"plan", meter.take()};
  fixture.update(ready);
  CallCounts update{"update", meter.take()};
  needs.charge(update, Role::table, 2);
  needs.charge(update, Role::state, 2);
  needs.charge(update, Role::gradient, 1);
  fixture.wait();
  return {fixture.batches[0].ids.size(), needs.most_lookups, forward, plan, update};
}

}  // namespace rowgrad::simulator
