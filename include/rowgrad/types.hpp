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

enum class DType : uint8_t { fp32, fp16, bf16 };

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Conversions round to nearest even.
Half to_half(float value);
BFloat16 to_bfloat16(float value);
float to_float(Half value);
float to_float(BFloat16 value);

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

template <class Void>
struct Values {
  Void* data = nullptr;
  int64_t size = 0;  // elements
  DType dtype = DType::fp32;
  int64_t row_stride = 0;  // elements from one row to the next; 0 means no gap

  Values() = default;
  Values(Void* first, int64_t count, DType type, int64_t stride = 0)
      : data(first), size(count), dtype(type), row_stride(stride) {}
  template <class T, class = decltype(dtype_of(std::declval<T*>()))>
  Values(T* first, int64_t count, int64_t stride = 0)
      : Values(first, count, dtype_of(first), stride) {}
  template <class C, class = IfHolds<C, Void>, class = IfHoldsFloats<C>>
  Values(C& container) : Values(std::data(container), count_of(container)) {}
  template <class Other, class = std::enable_if_t<std::is_convertible_v<Other*, Void*>>>
  Values(const Values<Other>& other)
      : Values(other.data, other.size, other.dtype, other.row_stride) {}
};

template <class Void>
struct TableBytes {
  Void* data = nullptr;
  int64_t bytes = 0;
  std::optional<DType> dtype;  // known from a typed pointer, and then checked against the tables

  TableBytes() = default;
  // `count` is in elements of T: bytes, for the std::byte that holds tables of mixed dtypes.
  template <class T>
  TableBytes(T* first, int64_t count) : data(first), bytes(count * int64_t{sizeof(T)}) {
    if constexpr (!std::is_same_v<std::remove_const_t<T>, std::byte>) dtype = dtype_of(first);
  }
  template <class C, class = IfHolds<C, Void>>
  TableBytes(C& container) : TableBytes(std::data(container), count_of(container)) {}
  template <class Other, class = std::enable_if_t<std::is_convertible_v<Other*, Void*>>>
  TableBytes(const TableBytes<Other>& other)
      : data(other.data), bytes(other.bytes), dtype(other.dtype) {}
};

}  // namespace detail

// Every view converts from a Buffer, a std::vector or a std::array, or takes a pointer and a count.
template <class T>
struct Span {
  T* data = nullptr;
  int64_t size = 0;

  Span() = default;
  Span(T* first, int64_t count) : data(first), size(count) {}
  template <class C, class = detail::IfHolds<C, T>>
  Span(C& container) : Span(std::data(container), detail::count_of(container)) {}
  template <class Other, class = std::enable_if_t<std::is_same_v<const Other, T>>>
  Span(const Span<Other>& other) : Span(other.data, other.size) {}

  T* begin() const { return data; }
  T* end() const { return data + size; }
};

// Rows of fp32, fp16 or bf16 values.
using Input = detail::Values<const void>;
using Output = detail::Values<void>;

// The buffer that holds all the tables.
using Weights = detail::TableBytes<void>;
using ConstWeights = detail::TableBytes<const void>;

// int32 or int64 values.
struct Indices {
  const void* data = nullptr;
  int64_t size = 0;
  bool is_int64 = true;

  Indices() = default;
  Indices(const int32_t* first, int64_t count) : data(first), size(count), is_int64(false) {}
  Indices(const int64_t* first, int64_t count) : data(first), size(count) {}
  template <class C, class = detail::DataOf<C>>
  Indices(C& container) : Indices(std::data(container), detail::count_of(container)) {}
};

// A number given by value, or by its address in the back end's memory. An address is read when
// the kernel runs, so a captured graph sees each new value.
template <class T>
struct Scalar {
  std::remove_const_t<T> value{};
  T* address = nullptr;
  bool given = false;

  Scalar() = default;
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Scalar(Number number) : value(static_cast<T>(number)), given(true) {}
  template <class U, class = std::enable_if_t<std::is_convertible_v<U*, T*>>>
  Scalar(U* where) : address(where), given(where != nullptr) {}
};

// A function argument that takes one T, or a list of them in host memory.
template <class T>
class OneOrMore {
 public:
  template <class U, class = std::enable_if_t<std::is_convertible_v<U&, T>>>
  OneOrMore(U&& one) : one_(one) {}  // NOLINT(bugprone-forwarding-reference-overload)
  // One T from its parts, such as {pointer, count}.
  template <class A, class B, class... More,
            class = decltype(T{std::declval<A>(), std::declval<B>(), std::declval<More>()...})>
  OneOrMore(A&& first, B&& second, More&&... more) : one_{first, second, more...} {}
  OneOrMore(const T* first, int64_t count) : list_(first), size_(count) {}
  OneOrMore(const std::vector<T>& list) : OneOrMore(list.data(), detail::count_of(list)) {}
  OneOrMore(std::initializer_list<T> list) : OneOrMore(list.begin(), detail::count_of(list)) {}

  int64_t size() const { return size_; }
  const T& operator[](int64_t index) const { return list_ != nullptr ? list_[index] : one_; }

 private:
  T one_{};
  const T* list_ = nullptr;
  int64_t size_ = 1;
};

}  // namespace rowgrad
