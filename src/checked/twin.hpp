// One call's arguments again in host memory, for the reference to run on.
#pragma once

#include <cstdint>
#include <deque>
#include <set>
#include <utility>
#include <vector>

#include "checked/mirror.hpp"
#include "rowgrad/detail/backend.hpp"

namespace rowgrad::detail {

// Distinct (table, row) pairs.
using Touched = std::set<std::pair<int32_t, int64_t>>;

// Each function takes a real argument and returns a host copy of it, which the Twin keeps. Copies
// of what the call writes have a name, and `compare` looks at those.
class Twin {
 public:
  enum class Use : uint8_t { read, written };

  Twin(const Call& real, const Memory& memory);
  Twin(const Twin&) = delete;
  Twin& operator=(const Twin&) = delete;

  Call call() const { return {context_, layout_}; }

  template <class T>
  T* array(T* real, int64_t count, Use use, const char* name = "") {
    std::optional<DType> dtype;
    if (std::is_floating_point_v<T>) dtype = DType::fp32;
    return static_cast<T*>(copy(real, {0, count, sizeof(T), dtype}, use, name));
  }

  template <class T>
  Scalar<T> scalar(Scalar<T> real, Use use = Use::read, const char* name = "") {
    real.address = array(real.address, 1, use, name);
    return real;
  }

  // Copies the elements of the rows, and leaves alone what lies between them.
  template <class Void>
  Values<Void> values(Values<Void> real, const Shape& shape, Use use, const char* name = "") {
    const int64_t unit = size_of(real.dtype);
    Mirror& mirror = add(real.data, shape.rows * real.row_stride * unit, use, name);
    for (int64_t row = 0; row < shape.rows; ++row) {
      mirror.copy({row * real.row_stride, shape.width, unit, real.dtype});
    }
    real.data = mirror.data();
    return real;
  }

  Scaling scaling(const Scaling& real) { return {scalar(real.factor), real.clamp}; }
  // Copies all but the winners, which a call reads or writes later.
  BatchView batch(BatchView real);
  // Returns the rows that host copies of batches look up, or throws their first fault.
  Touched touched(Span<const BatchView> batches) const;
  // Copies only the touched rows of one of the row_buffers.
  void* rows(int buffer, const void* real, const Touched& touched, Use use, const char* name = "");
  // Copies only the keys of these rows from a map.
  Span<std::byte> keys(Span<const std::byte> real, const Touched& rows);

  // If anything written differs, restores all of it and throws.
  void compare(const char* operation, const char* kernel) const;

 private:
  Mirror& add(const void* real, int64_t bytes, Use use, const char* name);
  void* copy(const void* real, const Mirror::Range& whole, Use use, const char* name);

  const Memory& memory_;
  Queue queue_;
  Context context_;
  Layout layout_;  // the real one, but with a view of the host's arrays
  Status status_{};
  std::deque<Mirror> read_;
  std::deque<Mirror> written_;
};

}  // namespace rowgrad::detail
