// Reads, writes and grows maps between steps. It works on a host copy, so it serves every back end.
#include <algorithm>

#include "core/host_map.hpp"
#include "core/messages.hpp"
#include "rowgrad/map.hpp"

namespace rowgrad {
namespace detail {
namespace {

// The latest clock that leaves room for more calls than can ever be made.
constexpr int64_t latest_clock = int64_t{1} << 60;

// One table's maps in the caller's buffer. `which` is 0 for that of its rows, and 1 for that of its
// candidates.
class TableMaps {
 public:
  TableMaps(const Dispatch& dispatch, Span<const std::byte> map, int64_t table)
      : dispatch_(dispatch), map_(const_cast<std::byte*>(map.data)) {
    const Layout& layout = dispatch.layout();
    dispatch.in_range(table, 0, layout.view.table_count - 1, "the table");
    label_ = table_label(layout, table);
    dispatch.require(layout.given_tables[table].mapping.has_value(), label_,
                     " is neither keyed nor cached");
    dispatch.map(map);
    mapping_ = &layout.mappings[table];
  }

  MapCounts counts() const {
    const MapState rows = state(0);
    const MapState candidates = state(1);
    const auto number = [](uint64_t value) { return static_cast<int64_t>(value); };
    return {clock(),
            rows.size,
            number(rows.totals.hits),
            number(rows.totals.misses),
            number(rows.totals.insertions),
            number(rows.totals.evictions),
            number(rows.totals.write_backs),
            candidates.size,
            number(candidates.totals.evictions)};
  }

  MapEntries entries(int which) const {
    const MapLayout& layout = mapping_->maps[which];
    const uint32_t size = state(which).size;
    MapEntries result;
    if (size == 0) return result;
    for (const Slot& slot : read<Slot>(layout.slots_at + int64_t{sizeof(Slot)}, size)) {
      result.keys.push_back(slot.key);
      result.last_used.push_back(static_cast<int64_t>(clock_of(slot.stamp)));
    }
    result.lookups.resize(size);
    if (layout.lookups_at == 0) return result;
    const std::vector<uint32_t> lookups = read<uint32_t>(layout.lookups_at + 4, size);
    std::transform(lookups.begin(), lookups.end(), result.lookups.begin(),
                   [](uint32_t count) { return std::min(count, most_lookups); });
    return result;
  }

  MapContents contents() const { return {entries(0), entries(1), counts()}; }

  // Both maps are built on the host first, so nothing is written unless all of it is good.
  void replace(const MapContents& contents) const {
    const MapCounts& counts = contents.counts;
    dispatch_.in_range(counts.clock, 0, latest_clock, "the clock");
    const auto total = [](int64_t value) { return static_cast<uint64_t>(value); };
    int64_t clock = std::max(this->clock(), counts.clock);
    const Allocation images[] = {
        image(0, contents.rows, clock,
              {total(counts.hits), total(counts.misses), total(counts.insertions),
               total(counts.evictions), total(counts.write_backs)}),
        image(1, contents.candidates, clock, {0, 0, 0, total(counts.forgotten), 0})};
    for (int which = 0; which < 2; ++which) {
      write(mapping_->maps[which].state_at, images[which].data(), images[which].bytes());
    }
    write(0, &clock, sizeof clock);
  }

 private:
  template <class T>
  std::vector<T> read(int64_t at, int64_t count) const {
    std::vector<T> values(count);
    dispatch_.backend().memory().read(queue_of(dispatch_.call.context), map_ + at, values.data(),
                                      count * int64_t{sizeof(T)});
    return values;
  }

  void write(int64_t at, const void* values, int64_t bytes) const {
    if (bytes == 0) return;
    dispatch_.backend().memory().write(queue_of(dispatch_.call.context), map_ + at, values, bytes);
  }

  int64_t clock() const { return read<int64_t>(0, 1)[0]; }

  MapState state(int which) const {
    const MapLayout& layout = mapping_->maps[which];
    if (layout.capacity == 0) return {};
    const MapState found = read<MapState>(layout.state_at, 1)[0];
    dispatch_.require(found.size <= layout.capacity,
                      "the map is not one of these tables': ", label_, " would have ", found.size,
                      " keys in ", layout.capacity, " slots");
    return found;
  }

  // Builds the bytes of one map, with its arrays counted from 0. It advances `clock` to the latest
  // use.
  Allocation image(int which, const MapEntries& entries, int64_t& clock,
                   const MapTotals& totals) const {
    MapLayout layout = mapping_->maps[which];
    const char* const what = which == 0 ? " keys" : " candidates";
    const size_t size = entries.keys.size();
    dispatch_.require(entries.last_used.size() == size && entries.lookups.size() == size,
                      "there are ", size, what, ", but ", entries.last_used.size(),
                      " last uses and ", entries.lookups.size(), " counts of lookups");
    dispatch_.require(size <= layout.capacity, "there are ", size, what, ", but ", label_,
                      " has room for ", layout.capacity);
    if (layout.capacity == 0) return {};

    const int64_t start = layout.state_at;
    Allocation bytes(host_memory(), {}, layout.end - start);
    for (int64_t* at :
         {&layout.state_at, &layout.slots_at, &layout.buckets_at, &layout.lookups_at}) {
      *at = std::max<int64_t>(*at - start, 0);
    }
    const host::Map map(static_cast<std::byte*>(bytes.data()), layout);
    for (uint32_t index = 0; index < size; ++index) {
      const int64_t key = entries.keys[index];
      const int64_t last_used = entries.last_used[index];
      dispatch_.require(map.find(key) == 0, "the key ", key, " is there twice");
      dispatch_.require(!mapping_->is_cached || takes_part(mapping_->home, key), "the key ", key,
                        " is outside ", label_, ", or is its padding");
      dispatch_.in_range(last_used, 1, latest_clock, "a key's last use");
      dispatch_.in_range(entries.lookups[index], 0, most_lookups, "a key's count of lookups");
      // A cached row that is not known to equal its home's must go back there.
      const bool may_differ = mapping_->is_cached && !mapping_->home.frozen;
      map.assign(index + 1, false, {key, stamp_of(last_used, may_differ)});
      if (map.counts()) *map.lookups(index + 1) = static_cast<uint32_t>(entries.lookups[index]);
      clock = std::max(clock, last_used);
    }
    map.state()->size = static_cast<uint32_t>(size);
    map.state()->totals = totals;
    return bytes;
  }

  const Dispatch& dispatch_;
  std::byte* map_;
  const MappingLayout* mapping_ = nullptr;
  std::string label_;
};

// Copies a table's rows in one buffer through the host, 16 MiB at a time. What lies between the
// rows is left alone.
void copy_rows(const Dispatch& dispatch, const std::byte* source, const RowBytes& from,
               std::byte* target, const RowBytes& to, int64_t rows) {
  if (from.width == 0) return;
  const bool has_gaps = from.rows.stride != from.width || to.rows.stride != from.width;
  const int64_t most_rows = has_gaps ? 1 : (int64_t{16} << 20) / from.width;
  std::vector<std::byte> staging(std::min(rows, most_rows) * from.width);
  const Memory& memory = dispatch.backend().memory();
  const Queue queue = queue_of(dispatch.call.context);
  for (int64_t row = 0; row < rows; row += most_rows) {
    const int64_t bytes = std::min(most_rows, rows - row) * from.width;
    memory.read(queue, source + start_of(from.rows, row), staging.data(), bytes);
    memory.write(queue, target + start_of(to.rows, row), staging.data(), bytes);
  }
}

void require_larger(const Dispatch& smaller, const Layout& larger) {
  const Layout& layout = smaller.layout();
  smaller.require(larger.tables.size() == layout.tables.size(), "there are ", layout.tables.size(),
                  " tables, but ", larger.tables.size(), " larger ones");
  smaller.require(larger.optimizer == layout.optimizer, "the optimizer is ",
                  name_of(layout.optimizer), ", but the larger tables' is ",
                  name_of(larger.optimizer));
  const auto kind = [](const Table& table) {
    return !table.mapping ? "plain" : (table.mapping->home ? "cached" : "keyed");
  };
  const auto described = [&](const Table& table) {
    return join(table.frozen ? "frozen " : "", kind(table), " ", name_of(table.dtype), " of width ",
                table.width);
  };
  for (size_t index = 0; index < layout.tables.size(); ++index) {
    const Table& before = layout.given_tables[index];
    const Table& after = larger.given_tables[index];
    smaller.require(described(before) == described(after) && before.rows <= after.rows,
                    table_label(layout, static_cast<int64_t>(index)), " is ", described(before),
                    " with ", before.rows, " rows, but would become ", described(after), " with ",
                    after.rows);
  }
}

}  // namespace
}  // namespace detail

MapCounts map_counts(const Context& context, const Tables& tables, Span<const std::byte> map,
                     int64_t table) {
  const detail::Dispatch dispatch("map_counts", context, tables);
  return detail::TableMaps(dispatch, map, table).counts();
}

MapContents read_map(const Context& context, const Tables& tables, Span<const std::byte> map,
                     int64_t table) {
  const detail::Dispatch dispatch("read_map", context, tables);
  return detail::TableMaps(dispatch, map, table).contents();
}

void write_map(const Context& context, const Tables& tables, Span<std::byte> map, int64_t table,
               const MapContents& contents) {
  const detail::Dispatch dispatch("write_map", context, tables);
  detail::TableMaps(dispatch, map, table).replace(contents);
}

void grow(const Context& context, const Tables& tables, const Storage& storage,
          const Tables& larger_tables, const Storage& larger_storage) {
  using namespace detail;
  const Dispatch from("grow", context, tables);
  const Dispatch to("grow", context, larger_tables);
  require_larger(from, to.layout());
  from.storage(storage);
  to.storage(larger_storage);
  from.apart_from_target(storage, to.layout(), larger_storage);
  for (const TableLayout& table : from.layout().tables) {
    const TableLayout& larger = to.layout().tables[table.index];
    for (int buffer = 0; buffer < row_buffers; ++buffer) {
      copy_rows(from, buffer_in(storage, buffer), {from.layout(), table, buffer},
                buffer_in(larger_storage, buffer), {to.layout(), larger, buffer}, table.rows);
    }
    if (table.slots_at == 0) continue;
    TableMaps(to, larger_storage.map, table.index)
        .replace(TableMaps(from, storage.map, table.index).contents());
  }
}

}  // namespace rowgrad
