#include "kit/gpu/memory.hpp"

#include <algorithm>
#include <vector>

namespace rowgrad::kit {
namespace {

constexpr int64_t largest_copy = int64_t{2} << 30;
constexpr int64_t page = 4096;
constexpr int copy_rounds = 7;
constexpr int copies_per_round = 4;

int64_t row_bytes(const Table& table, const Optimizer& optimizer) {
  int64_t bytes = table.width * size_of(table.dtype);
  for (int state_index = 0; state_index < detail::max_states; ++state_index) {
    bytes += state_width(optimizer, table, state_index) * int64_t{sizeof(float)};
  }
  return bytes;
}

int64_t touched_bytes(const Instance& instance, size_t batch) {
  const Tables& tables = instance.tables;
  const Integers ids = instance.ids(batch);
  const Integers offsets = instance.offsets(batch);
  const size_t samples = (offsets.size() - 1) / tables.tables().size();
  int64_t bytes = 0;
  size_t bag = 0;
  for (const Table& table : tables.tables()) {
    std::vector<bool> seen(static_cast<size_t>(table.rows));
    int64_t distinct = 0;
    std::for_each(ids.begin() + offsets[bag], ids.begin() + offsets[bag + samples],
                  [&](int64_t id) {
                    distinct += seen[static_cast<size_t>(id)] ? 0 : 1;
                    seen[static_cast<size_t>(id)] = true;
                  });
    bytes += distinct * row_bytes(table, tables.optimizer());
    bag += samples;
  }
  return bytes;
}

}  // namespace

std::string why_no_room(const Gpu& gpu, int64_t bytes) {
  const int64_t needed = bytes + bytes / 32;
  const int64_t free = gpu.free_bytes();
  if (needed <= free) return "";
  const auto gigabytes = [](int64_t count) { return describe({static_cast<double>(count) / 1e9}); };
  return detail::join("it needs ", gigabytes(needed), " GB, and ", gigabytes(free), " GB is free");
}

Samples copy_bandwidth(Gpu& gpu, const Context& context, double scale) {
  const auto wanted = std::max(page, static_cast<int64_t>(largest_copy * scale));
  // Whole pages, as a ragged size can put the runtime on a slower path.
  const int64_t bytes = std::min(wanted, gpu.free_bytes() / 4) / page * page;
  const Buffer<std::byte> source(context, bytes);
  Buffer<std::byte> target(context, bytes);
  const auto copies = [&] {
    for (int copy = 0; copy < copies_per_round; ++copy)
      gpu.copy(target.data(), source.data(), bytes);
  };
  gpu.seconds(copies);  // lets the clocks rise
  Samples rates(copy_rounds);
  for (double& rate : rates) {
    rate = 2.0 * copies_per_round * static_cast<double>(bytes) / gpu.seconds(copies);
  }
  return rates;
}

double least_backward_bytes(const Runner& runner) {
  const Instance& instance = runner.instance;
  int64_t bytes = 0;
  for (size_t batch = 0; batch < instance.batches.size(); ++batch) {
    bytes += 2 * touched_bytes(instance, batch) +
             instance.batches[batch].ids.size * int64_t{sizeof(int64_t)} + runner.gradient.bytes();
  }
  return static_cast<double>(bytes) / static_cast<double>(instance.batches.size());
}

}  // namespace rowgrad::kit
