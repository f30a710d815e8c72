#pragma once

#include <cstdint>
#include <initializer_list>
#include <type_traits>
#include <vector>

#include "rowgrad/context.hpp"
#include "rowgrad/detail/memory.hpp"
#include "rowgrad/detail/select.hpp"
#include "rowgrad/error.hpp"
#include "rowgrad/limits.hpp"

namespace rowgrad {

// An array that owns its memory on a Context's back end. Large host arrays ask for huge pages.
// Copies in and out are ordered on the Context's stream, and wait for it.
template <class T>
class Buffer {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  Buffer() = default;
  // Filled with zeros.
  Buffer(const Context& context, int64_t size)
      : allocation_(detail::backend_for(context).memory(), context, bytes(size)) {}
  Buffer(const Context& context, const std::vector<T>& values)
      : Buffer(context, detail::count_of(values)) {
    write(values);
  }
  Buffer(const Context& context, std::initializer_list<T> values)
      : Buffer(context, std::vector<T>(values)) {}

  T* data() { return static_cast<T*>(allocation_.data()); }
  const T* data() const { return static_cast<const T*>(allocation_.data()); }
  int64_t size() const { return allocation_.bytes() / bytes(1); }

  void write(const std::vector<T>& values, int64_t first = 0) {
    require_within(first, detail::count_of(values));
    allocation_.write(bytes(first), values.data(), bytes(detail::count_of(values)));
  }

  std::vector<T> read() const { return read(0, size()); }
  std::vector<T> read(int64_t first, int64_t count) const {
    require_within(first, count);
    std::vector<T> values(static_cast<size_t>(count));
    allocation_.read(bytes(first), values.data(), bytes(count));
    return values;
  }

 private:
  static int64_t bytes(int64_t count) {
    detail::require_range(count, 0, limits::elements, "Buffer: the size");
    return count * int64_t{sizeof(T)};
  }

  void require_within(int64_t first, int64_t count) const {
    detail::require(first >= 0 && count >= 0 && count <= size() - first, "Buffer: ", count,
                    " elements from ", first, " do not fit in its ", size());
  }

  detail::Allocation allocation_;
};

}  // namespace rowgrad
