#include "simulator/meter.hpp"

#include <algorithm>

namespace rowgrad::simulator {

Meter* Meter::current = nullptr;

Traffic covered_by(std::vector<Extent>& extents) {
  std::sort(extents.begin(), extents.end());
  const auto units = [&](uintptr_t unit) {
    uintptr_t count = 0;
    uintptr_t reached = 0;
    for (const auto& [first, last] : extents) {
      const uintptr_t start = std::max(reached, first / unit);
      reached = std::max(start, (last + unit - 1) / unit);
      count += reached - start;
    }
    return static_cast<int64_t>(count);
  };
  return {units(1), units(sector_bytes)};
}

void Meter::name(Role role, const void* data, int64_t bytes) {
  const auto first = reinterpret_cast<uintptr_t>(data);
  buffers_.push_back({{first, first + bytes}, role});
}

Role Meter::role_of(uintptr_t address) const {
  for (const auto& [extent, role] : buffers_) {
    if (address >= extent.first && address < extent.second) return role;
  }
  return Role::other;
}

void Meter::begin_launch(const Launch& launch) {
  launches_.push_back({launch.name});
  launches_.back().blocks.resize(launch.blocks);
}

void Meter::count(Access access, bool active, const void* address, int bytes) {
  auto series = std::find_if(series_.begin(), series_.end(), [&](const Series& each) {
    return each.access == access && each.bytes == bytes;
  });
  if (series == series_.end()) series = series_.insert(series, {access, bytes});
  if (std::exchange(series->thread, position.thread) != position.thread) series->next = 0;
  const size_t index = series->next++;
  series->used = std::max(series->used, series->next);
  if (series->requests.size() < series->used) series->requests.emplace_back();
  if (!active) return;
  const auto first = reinterpret_cast<uintptr_t>(address);
  series->requests[index].emplace_back(first, first + bytes);
  BlockCounts& block = launches_.back().blocks[position.block];
  block.bytes += bytes;
  if (role_of(first) == Role::gradient) block.gradient_bytes += bytes;
}

void Meter::end_round() {
  for (Series& series : series_) {
    for (size_t index = 0; index < series.used; ++index) {
      issue(series.access, series.requests[index]);
    }
    series.used = 0;
    series.thread = -1;
  }
}

// Leaves the request empty.
void Meter::issue(Access access, std::vector<Extent>& request) {
  if (request.empty()) return;
  LaunchCounts& launch = launches_.back();
  if (access == Access::load && role_of(request[0].first) != Role::other) {
    launch.row_load_lanes += position.wave_size;
    launch.busy_row_load_lanes += detail::count_of(request);
  }
  std::vector<Extent> part;
  while (!request.empty()) {
    const Role role = role_of(request.back().first);
    const auto first = std::partition(request.begin(), request.end(), [&](const Extent& extent) {
      return role_of(extent.first) != role;
    });
    part.assign(first, request.end());
    request.erase(first, request.end());
    launch.moved[static_cast<size_t>(role)] += covered_by(part);
  }
}

}  // namespace rowgrad::simulator
