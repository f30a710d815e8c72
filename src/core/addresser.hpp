// Where a table's rows and their state lie, and which key each row has.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/scalar.hpp"
#include "rowgrad/detail/layout.hpp"
#include "rowgrad/step.hpp"

namespace rowgrad::detail {

// A Storage without its sizes.
struct Buffers {
  void* weights;
  float* state[max_states];
  std::byte* map = nullptr;

  static Buffers of(const Storage& storage) {
    return {storage.weights.data,
            {storage.state1.data, storage.state2.data, storage.state3.data},
            storage.map.data};
  }
};

// What a map keeps for each row. It is here because the update reads the key.
struct alignas(16) Slot {
  int64_t key;
  uint64_t stamp;  // see stamp_of
};

// Rounding and the norm go by a row's key, so that no result depends on which slot it has. A plain
// table's rows are their own keys, and so are those of a dense gradient, which has no map.
ROWGRAD_INLINE int64_t key_of(const TableLayout& table, const std::byte* map, int64_t row) {
  if (map == nullptr || table.slots_at == 0) return row;
  return reinterpret_cast<const Slot*>(map + table.slots_at)[row].key;
}

template <class Value>
struct StridedRows {
  Value* first;
  int64_t stride;

  ROWGRAD_INLINE Value* operator[](int64_t row) const { return first + row * stride; }
};

// Finds one table's rows in the caller's buffers.
class Addresser {
 public:
  ROWGRAD_INLINE Addresser(const TableLayout& table, const Buffers& buffers)
      : table_(table), buffers_(buffers) {}

  // T is of the table's dtype.
  template <class T>
  ROWGRAD_INLINE StridedRows<T> weights() const {
    return {static_cast<T*>(buffers_.weights) + table_.weights.offset, table_.weights.stride};
  }

  ROWGRAD_INLINE StridedRows<std::byte> weight_bytes() const {
    const int64_t unit = dtype_bytes(table_.dtype);
    return {static_cast<std::byte*>(buffers_.weights) + table_.weights.offset * unit,
            table_.weights.stride * unit};
  }

  ROWGRAD_INLINE StridedRows<float> state(int state_index) const {
    return {buffers_.state[state_index] + table_.state[state_index].offset,
            table_.state[state_index].stride};
  }

  ROWGRAD_INLINE int64_t key(int64_t row) const { return key_of(table_, buffers_.map, row); }

 private:
  const TableLayout& table_;
  const Buffers& buffers_;
};

// A table's rows in one of the row_buffers, for host code that treats weights and state alike.
struct RowBytes {
  RowLayout rows{};   // in bytes
  int64_t width = 0;  // in bytes too, and 0 if the table has no rows there
  DType dtype = DType::fp32;

  RowBytes() = default;
  RowBytes(const Layout& layout, const TableLayout& table, int buffer)
      : dtype(buffer == 0 ? table.dtype : DType::fp32) {
    const RowLayout& laid = buffer == 0 ? table.weights : table.state[buffer - 1];
    rows = {laid.offset * size_of(dtype), laid.stride * size_of(dtype)};
    width = (buffer == 0 ? table.width : state_width(layout, table, buffer - 1)) * size_of(dtype);
  }
};

}  // namespace rowgrad::detail
