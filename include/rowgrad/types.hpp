// Element types, and non-owning views of the caller's memory. Unless a comment says otherwise, a
// view points into the back end's memory: device memory on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <optional>
#include <type_traits>
#include <vector>

namespace rowgrad {

/// The type of the elements of a table, an output or a gradient.
enum class DType : uint8_t {
  fp32,  ///< `float`.
  fp16,  ///< IEEE half precision, stored as Half.
  bf16,  ///< The upper half of a `float`, stored as BFloat16.
};

/// An fp16 number. It has no arithmetic: see to_half() and to_float().
struct Half {
  uint16_t bits;  ///< Its encoding.
};

/// A bf16 number. It has no arithmetic: see to_bfloat16() and to_float().
struct BFloat16 {
  uint16_t bits;  ///< Its encoding.
};

/// Rounds to the nearest fp16, with ties to even.
Half to_half(float value);
/// Rounds to the nearest bf16, with ties to even.
BFloat16 to_bfloat16(float value);
/// Widens an fp16 exactly.
float to_float(Half value);
/// Widens a bf16 exactly.
float to_float(BFloat16 value);

/// Returns the bytes of one element.
constexpr int64_t size_of(DType dtype) { return dtype == DType::fp32 ? 4 : 2; }

namespace detail {

constexpr DType dtype_of(const float*) { return DType::fp32; }
constexpr DType dtype_of(const Half*) { return DType::fp16; }
constexpr DType dtype_of(const BFloat16*) { return DType::bf16; }

template <class Container>
using DataOf = decltype(std::data(std::declval<Container&>()));

template <class Container, class T>
using IfHolds = std::enable_if_t<std::is_convertible_v<DataOf<Container>, T*>>;

template <class Container>
using IfHoldsFloats = decltype(dtype_of(std::declval<DataOf<Container>>()));

template <class Container>
constexpr int64_t count_of(const Container& container) {
  return static_cast<int64_t>(std::size(container));
}

/// A view of rows of values, which users know as Input and Output.
template <class Void>
struct Values {
  Void* data = nullptr;       ///< The first element.
  int64_t size = 0;           ///< The number of elements, with any gaps between rows.
  DType dtype = DType::fp32;  ///< Their type.
  int64_t row_stride = 0;     ///< The elements from one row to the next. 0 means no gap.

  Values() = default;
  /// Views `count` elements of this type.
  Values(Void* first, int64_t count, DType type, int64_t stride = 0)
      : data(first), size(count), dtype(type), row_stride(stride) {}
  /// Views `count` elements of `float`, Half or BFloat16.
  template <class T, class = decltype(dtype_of(std::declval<T*>()))>
  Values(T* first, int64_t count, int64_t stride = 0)
      : Values(first, count, dtype_of(first), stride) {}
  /// Views all of a contiguous container, as rows without gaps.
  template <class C, class = IfHolds<C, Void>, class = IfHoldsFloats<C>>
  Values(C& container) : Values(std::data(container), count_of(container)) {}
  /// Makes an Input from an Output.
  template <class Other, class = std::enable_if_t<std::is_convertible_v<Other*, Void*>>>
  Values(const Values<Other>& other)
      : Values(other.data, other.size, other.dtype, other.row_stride) {}
};

/// A view of the tables' buffer, which users know as Weights and ConstWeights.
template <class Void>
struct TableBytes {
  Void* data = nullptr;        ///< The start of the buffer.
  int64_t bytes = 0;           ///< Its size.
  std::optional<DType> dtype;  ///< Known from a typed pointer, and then checked against the tables.

  TableBytes() = default;
  /// Views `count` elements of `float`, Half or BFloat16, or of `std::byte` for any dtypes.
  template <class T>
  TableBytes(T* first, int64_t count) : data(first), bytes(count * int64_t{sizeof(T)}) {
    if constexpr (!std::is_same_v<std::remove_const_t<T>, std::byte>) dtype = dtype_of(first);
  }
  /// Views all of a contiguous container of one of those types.
  template <class C, class = IfHolds<C, Void>>
  TableBytes(C& container) : TableBytes(std::data(container), count_of(container)) {}
  /// Makes ConstWeights from Weights.
  template <class Other, class = std::enable_if_t<std::is_convertible_v<Other*, Void*>>>
  TableBytes(const TableBytes<Other>& other)
      : data(other.data), bytes(other.bytes), dtype(other.dtype) {}
};

}  // namespace detail

/// A view of an array that the caller owns.
///
/// Like every view, it points into the back end's memory, which on a GPU is device memory, unless
/// the argument that takes it says otherwise.
template <class T>
struct Span {
  T* data = nullptr;  ///< The first element.
  int64_t size = 0;   ///< The number of elements.

  /// Makes an empty view.
  Span() = default;
  /// Views `count` elements from `first` on.
  Span(T* first, int64_t count) : data(first), size(count) {}
  /// Views all of a Buffer, a `std::vector` or any other contiguous container.
  template <class C, class = detail::IfHolds<C, T>>
  Span(C& container) : Span(std::data(container), detail::count_of(container)) {}
  /// Makes a read-only view from a writable one.
  template <class Other, class = std::enable_if_t<std::is_same_v<const Other, T>>>
  Span(const Span<Other>& other) : Span(other.data, other.size) {}

  /// Returns the address of the first element.
  T* begin() const { return data; }
  /// Returns the address after the last element.
  T* end() const { return data + size; }
};

/// A read-only view of rows of fp32, fp16 or bf16 values, such as a gradient. It converts from a
/// container, or is written as `{pointer, count}` with an optional row stride.
using Input = detail::Values<const void>;
/// The writable form of Input.
using Output = detail::Values<void>;

/// A view of the buffer that holds all the tables. It converts from a container, or is written as
/// `{pointer, count}`. Tables of mixed dtypes need it as `std::byte`.
using Weights = detail::TableBytes<void>;
/// The read-only form of Weights.
using ConstWeights = detail::TableBytes<const void>;

/// A read-only view of int32 or int64 values, such as ids or offsets.
struct Indices {
  const void* data = nullptr;  ///< The first value.
  int64_t size = 0;            ///< The number of values.
  bool is_int64 = true;        ///< False if they are int32.

  /// Makes an empty view.
  Indices() = default;
  /// Views `count` int32 values.
  Indices(const int32_t* first, int64_t count) : data(first), size(count), is_int64(false) {}
  /// Views `count` int64 values.
  Indices(const int64_t* first, int64_t count) : data(first), size(count) {}
  /// Views all of a contiguous container of either type.
  template <class C, class = detail::DataOf<C>>
  Indices(C& container) : Indices(std::data(container), detail::count_of(container)) {}
};

/// A number given by value, or by its address in the back end's memory. An address is read when the
/// kernel runs, so a captured graph sees each new value.
template <class T>
struct Scalar {
  std::remove_const_t<T> value{};  ///< The number, unless there is an address.
  T* address = nullptr;            ///< Where the number lies, or null.
  bool given = false;              ///< Whether either has been set.

  /// Leaves the number unset.
  Scalar() = default;
  /// Takes the number by value.
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Scalar(Number number) : value(static_cast<T>(number)), given(true) {}
  /// Takes its address. A null pointer leaves it unset.
  template <class U, class = std::enable_if_t<std::is_convertible_v<U*, T*>>>
  Scalar(U* where) : address(where), given(where != nullptr) {}
};

/// A function argument that takes one T, or a list of them in host memory. It does not copy a list,
/// so it should not outlive the call.
template <class T>
class OneOrMore {
 public:
  /// Takes one T, or anything that converts to one.
  template <class U, class = std::enable_if_t<std::is_convertible_v<U&, T>>>
  OneOrMore(U&& one) : one_(one) {}  // NOLINT(bugprone-forwarding-reference-overload)
  /// Makes one T from its parts, such as `{pointer, count}`.
  template <class A, class B, class... More,
            class = decltype(T{std::declval<A>(), std::declval<B>(), std::declval<More>()...})>
  OneOrMore(A&& first, B&& second, More&&... more) : one_{first, second, more...} {}
  /// Takes a list of `count`.
  OneOrMore(const T* first, int64_t count) : list_(first), size_(count) {}
  /// Takes a list in a vector.
  OneOrMore(const std::vector<T>& list) : OneOrMore(list.data(), detail::count_of(list)) {}
  /// Takes a list in braces.
  OneOrMore(std::initializer_list<T> list) : OneOrMore(list.begin(), detail::count_of(list)) {}

  /// Returns how many there are.
  int64_t size() const { return size_; }
  /// Returns one of them. The index is not checked.
  const T& operator[](int64_t index) const { return list_ != nullptr ? list_[index] : one_; }

 private:
  T one_{};
  const T* list_ = nullptr;
  int64_t size_ = 1;
};

}  // namespace rowgrad
