#include "support/map_oracle.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "kit/mapped.hpp"

namespace rowgrad::test {

using detail::count_of;
using kit::Floats;
using kit::Integers;
using kit::is_cached;
using kit::is_keyed;

bool MapOracle::is_key(int64_t id) const {
  if (is_keyed(table_)) return true;
  if (!is_cached(table_)) return id >= 0 && id < table_.rows && id != table_.padding_id;
  const Home& home = *table_.mapping->home;
  return id >= 0 && id < home.rows && id != home.padding_id;
}

std::map<int64_t, int64_t> MapOracle::times_of(const Integers& ids) const {
  std::map<int64_t, int64_t> times;
  for (const int64_t id : ids) {
    if (is_key(id)) ++times[id];
  }
  return times;
}

MapOracle::Entries MapOracle::make_room(Entries& entries, int64_t capacity, int64_t added,
                                        Eviction eviction, int64_t held, int64_t& needed) const {
  const int64_t excess = count_of(entries) + added - capacity;
  if (excess <= 0) return {};
  std::vector<std::pair<int64_t, int64_t>> idle;
  for (const auto& [key, entry] : entries) {
    if (eviction == Eviction::none || counts_.clock - entry.last_used <= held) continue;
    idle.emplace_back(eviction == Eviction::lfu ? entry.lookups : entry.last_used, key);
  }
  if (count_of(idle) < excess) {
    needed = count_of(entries) - count_of(idle) + added;
    return {};
  }
  std::partial_sort(idle.begin(), idle.begin() + excess, idle.end());
  Entries gone;
  for (int64_t index = 0; index < excess; ++index) gone.insert(entries.extract(idle[index].second));
  return gone;
}

std::optional<MapOracle::Overflow> MapOracle::look_up(const Integers& ids,
                                                      const MapOptions& options) {
  const int64_t clock = ++counts_.clock;
  const bool will_change = options.trains && !table_.frozen;
  if (!table_.mapping || (is_keyed(table_) && !will_change)) return {};
  const Mapping& mapping = *table_.mapping;

  Entries admitted;
  Entries waiting;
  const int64_t counted = options.renews ? 0 : 1;
  counts_.hits += counted * count_of(ids);
  for (const auto& [key, times] : times_of(ids)) {
    if (has_row(key)) {
      Entry& entry = rows_[key];
      entry = {clock, entry.lookups + counted * times, entry.is_changed || will_change};
      continue;
    }
    if (options.renews && is_keyed(table_)) continue;
    counts_.hits -= counted * times;
    counts_.misses += counted * times;
    const auto known = candidates_.find(key);
    const int64_t lookups = times + (known != candidates_.end() ? known->second.lookups : 0);
    const bool is_admitted = lookups >= mapping.admit_after;
    if (is_admitted) admitted[key] = {clock, lookups, will_change};
    if (known != candidates_.end()) {
      known->second = {clock, is_admitted ? 0 : lookups};
    } else if (!is_admitted) {
      waiting[key] = {clock, lookups};
    }
  }

  int64_t needed = 0;
  const int64_t capacity = table_.rows - 1;
  for (const auto& [key, entry] :
       make_room(rows_, capacity, count_of(admitted), mapping.eviction, options.held, needed)) {
    ++counts_.evictions;
    counts_.write_backs += is_cached(table_) && entry.is_changed ? 1 : 0;
    if (is_keyed(table_)) sums_.erase(key);
  }
  if (needed != 0) return Overflow{ErrorKind::table_full, needed, capacity};
  counts_.insertions += count_of(admitted);
  rows_.merge(admitted);

  const int64_t room = mapping.candidates != 0 ? mapping.candidates : capacity;
  const Eviction order = mapping.eviction == Eviction::none ? Eviction::none : Eviction::lru;
  counts_.forgotten += count_of(make_room(candidates_, room, count_of(waiting), order, 0, needed));
  if (needed != 0) return Overflow{ErrorKind::candidates_full, needed, room};
  candidates_.merge(waiting);
  return {};
}

void MapOracle::train(const Integers& ids) {
  for (const auto& [key, times] : times_of(ids)) {
    if (!is_keyed(table_) || has_row(key)) sums_[key] += static_cast<float>(times * times);
  }
}

MapContents MapOracle::contents() const {
  const auto listed = [](const Entries& entries, bool has_lookups) {
    MapEntries lists;
    for (const auto& [key, entry] : entries) {
      lists.keys.push_back(key);
      lists.last_used.push_back(entry.last_used);
      lists.lookups.push_back(has_lookups ? entry.lookups : 0);
    }
    return lists;
  };
  MapContents contents{listed(rows_, table_.mapping->eviction == Eviction::lfu),
                       listed(candidates_, true), counts_};
  contents.counts.size = count_of(rows_);
  contents.counts.candidates = count_of(candidates_);
  return contents;
}

Floats MapOracle::sums() const {
  Floats sums;
  if (table_.frozen) return sums;
  const auto add = [&](int64_t key) {
    const auto found = sums_.find(key);
    sums.insert(sums.end(), table_.width, found != sums_.end() ? found->second : 0);
  };
  if (is_keyed(table_)) {
    for (const auto& row : rows_) add(row.first);
  } else {
    const int64_t rows = is_cached(table_) ? table_.mapping->home->rows : table_.rows;
    for (int64_t id = 0; id < rows; ++id) add(id);
  }
  return sums;
}

}  // namespace rowgrad::test
