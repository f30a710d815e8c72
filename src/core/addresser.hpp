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

// What a map keeps for each row.
struct alignas(16) Slot {
  int64_t key;
  uint64_t stamp;  // see stamp_of
};

// A plain table's rows are their own keys, and so are those of a dense gradient, which has no map.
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
    const int64_t unit = table_.dtype == DType::fp32 ? 4 : 2;
    return {static_cast<std::byte*>(buffers_.weights) + table_.weights.offset * unit,
            table_.weights.stride * unit};
  }

  ROWGRAD_INLINE StridedRows<float> state(int slot) const {
    return {buffers_.state[slot] + table_.state[slot].offset, table_.state[slot].stride};
  }

  ROWGRAD_INLINE int64_t key(int64_t row) const { return key_of(table_, buffers_.map, row); }

 private:
  const TableLayout& table_;
  const Buffers& buffers_;
};

}  // namespace rowgrad::detail
