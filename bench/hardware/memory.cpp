#include "hardware/memory.hpp"

#include <algorithm>
#include <vector>

namespace rowgrad::bench {
namespace {

constexpr int64_t largest_copy = int64_t{2} << 30;
constexpr int64_t page = 4096;
constexpr int copy_rounds = 7;
constexpr int copies_per_round = 4;

int64_t row_bytes(const Table& table, OptimizerKind optimizer) {
  int64_t bytes = table.width * size_of(table.dtype);
  for (int slot = 0; slot < detail::max_states; ++slot) {
    const StateShape shape = state_shape(optimizer, slot);
    if (shape == StateShape::none) continue;
    bytes += (shape == StateShape::row ? 1 : table.width) * int64_t{sizeof(float)};
  }
  return bytes;
}

int64_t touched_bytes(const Tables& tables, const StoredBatch& batch) {
  const std::vector<int64_t> ids = batch.ids.read();
  const std::vector<int64_t> offsets = batch.offsets.read();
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
    bytes += distinct * row_bytes(table, tables.optimizer().kind);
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

double least_backward_bytes(const Fixture& fixture) {
  int64_t bytes = 0;
  for (const StoredBatch& batch : fixture.batches) {
    bytes += 2 * touched_bytes(fixture.tables, batch) +
             batch.ids.size() * int64_t{sizeof(int64_t)} +
             fixture.gradient.size() * int64_t{sizeof(float)};
  }
  return static_cast<double>(bytes) / static_cast<double>(fixture.batches.size());
}

}  // namespace rowgrad::bench
