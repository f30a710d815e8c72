// An array in the memory of any back end.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "rowgrad/context.hpp"
#include "rowgrad/detail/memory.hpp"
#include "rowgrad/detail/select.hpp"
#include "rowgrad/error.hpp"

namespace rowgrad {

/// An array that owns its memory on a Context's back end, and converts to every view of its type.
///
/// It is a convenience, since every call also takes a pointer and a count. It can be moved but not
/// copied. Large host arrays ask for huge pages. Copies in and out are ordered on the Context's
/// stream, and wait for it.
template <class T>
class Buffer {
 public:
  /// Makes an empty array.
  Buffer() = default;
  /// Allocates `size` zeros.
  Buffer(const Context& context, int64_t size)
      : allocation_(detail::backend_for(context).memory(), context, bytes(size)) {}
  /// Allocates a copy of these host values.
  Buffer(const Context& context, const std::vector<T>& values)
      : Buffer(context, detail::count_of(values)) {
    write(values);
  }
  /// Allocates a copy of these values.
  Buffer(const Context& context, std::initializer_list<T> values)
      : Buffer(context, std::vector<T>(values)) {}

  /// Returns the address of the first element, in the back end's memory.
  T* data() { return static_cast<T*>(allocation_.data()); }
  /// Returns that address for reading.
  const T* data() const { return static_cast<const T*>(allocation_.data()); }
  /// Returns the number of elements.
  int64_t size() const { return allocation_.bytes() / bytes(1); }

  /// Copies host values in, starting at element `first`. Throws unless they fit.
  void write(const std::vector<T>& values, int64_t first = 0) {
    require_within(first, detail::count_of(values));
    allocation_.write(bytes(first), values.data(), bytes(detail::count_of(values)));
  }

  /// Copies all elements to the host.
  std::vector<T> read() const { return read(0, size()); }
  /// Copies `count` elements from `first` on to the host. Throws unless they exist.
  std::vector<T> read(int64_t first, int64_t count) const {
    require_within(first, count);
    std::vector<T> values(static_cast<size_t>(count));
    allocation_.read(bytes(first), values.data(), bytes(count));
    return values;
  }

 private:
  static int64_t bytes(int64_t count) { return detail::array_bytes<T>(count, "Buffer"); }

  void require_within(int64_t first, int64_t count) const {
    detail::require(first >= 0 && count >= 0 && count <= size() - first, "Buffer: ", count,
                    " elements from ", first, " do not fit in its ", size());
  }

  detail::Allocation allocation_;
};

}  // namespace rowgrad
