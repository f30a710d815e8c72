// What a GPU plan leaves in the workspace, and the scratch that goes with it.
#pragma once

#include "core/arena.hpp"
#include "gpu/lanes.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

struct Header {
  uint64_t serial;
  uint32_t failed;  // the plan met a fault, so it is empty and no step applies
  uint32_t pieces;
  uint32_t hot_rows;
};

// One lookup's part in a row's gradient. It starts at row * stride + column of its batch's
// gradient, whose stride the plan does not know. A flat gradient is cut into rows of flat_stride.
struct alignas(16) Term {
  static constexpr int64_t flat_stride = int64_t{1} << 31;

  uint32_t row;
  uint32_t column;
  uint32_t factor;  // the bits of its scale; under max pooling, its position in the ids
  uint16_t batch;
  uint16_t is_max;

  ROWGRAD_DEVICE int64_t start(uint32_t stride) const {
    return static_cast<int64_t>(uint64_t{row} * stride + column);
  }
};

// A distinct row. One with more than run_length terms is long: it is summed beforehand, in pieces
// of up to block_length terms. One with several pieces is hot.
struct alignas(16) Row {
  int64_t key;          // its id plus its table's first_key
  uint32_t first_term;  // the terms of the rows that are not long follow one another
  int32_t terms;        // for a long row, ~(its first piece)
};

// A piece and its terms, or a hot row and its pieces.
struct Stretch {
  uint32_t first;
  int32_t count;
  int32_t width;
};

// Sort keys, of 32 bits where the tables' rows allow.
struct Keys {
  Array<uint64_t> room;
  bool wide;

  ROWGRAD_DEVICE Array<uint32_t> narrow() const {
    return {reinterpret_cast<uint32_t*>(room.data), room.size};
  }
  ROWGRAD_DEVICE int64_t get(int64_t index) const {
    return static_cast<int64_t>(wide ? room.get(index) : narrow().get(index));
  }
  ROWGRAD_DEVICE void set(int64_t index, int64_t key) const {
    if (wide) return room.set(index, static_cast<uint64_t>(key));
    narrow().set(index, static_cast<uint32_t>(key));
  }
};

struct Workspace {
  static constexpr int64_t least_wave_size = 32;
  static constexpr int64_t vendor_slack = 256 << 10;

  Header* header;
  Array<int32_t> table_starts;  // in `rows`; a last entry ends each of these two lists
  Array<Row> rows;
  Array<Term> terms;
  Array<Stretch> pieces;
  Array<Stretch> hot_rows;

  // Only while planning.
  Keys keys;
  Keys sorted_keys;
  Array<uint32_t> payloads;
  Array<uint32_t> sorted_payloads;
  Array<int32_t> bag_of;
  Array<float> bag_scales;
  Array<uint64_t> counts;  // for each wave's stretch of the sorted keys
  Array<uint64_t> counts_before;
  Span<std::byte> vendor;  // for the sort and the scan; shares the room of `rows` and `terms`

  // Only while reducing.
  Array<Rule> rules;
  Array<uint32_t> task_starts;
  Array<float> partials;  // a sum for each piece; a hot row's total replaces its first
  int32_t partial_pitch;

  int64_t bytes;

  Workspace(std::byte* base, const Layout& layout, const Capacity& size) {
    Arena arena(base);
    const auto take = [&](auto& array, int64_t count) {
      array = {arena.take<std::remove_pointer_t<decltype(array.data)>>(count), count};
    };
    const int64_t tables = layout.view.table_count;
    header = arena.take<Header>(1);
    take(table_starts, tables + 1);
    const int64_t before_rows = arena.bytes();
    take(rows, size.ids + 1);
    take(terms, size.ids);
    arena.take<std::byte>(vendor_slack);
    vendor = {reinterpret_cast<std::byte*>(rows.data), arena.bytes() - before_rows};
    take(pieces, size.ids / (run_length + 1));
    take(hot_rows, size.ids / (block_length + 1));

    // The greatest key marks the lookups that take no part.
    keys.wide = sorted_keys.wide = layout.trained_rows > UINT32_MAX;
    take(keys.room, size.ids);
    take(sorted_keys.room, size.ids);
    take(payloads, size.ids);
    take(sorted_payloads, size.ids);
    take(bag_of, layout.unpooled ? 0 : size.ids);
    take(bag_scales, layout.unpooled ? 0 : size.bags);
    take(counts, size.ids / least_wave_size + 2);
    take(counts_before, counts.size);

    take(rules, tables);
    take(task_starts, tables + 1);
    partial_pitch = static_cast<int32_t>(round_up<int64_t>(layout.max_trained_width, 4));
    take(partials, pieces.size * partial_pitch);
    bytes = arena.bytes();
  }
};

template <class T>
Span<std::byte> bytes_of(const Array<T>& array) {
  return {reinterpret_cast<std::byte*>(array.data), array.size * int64_t{sizeof(T)}};
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
