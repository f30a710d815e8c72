// Cuts a workspace into arrays.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/scalar.hpp"

namespace rowgrad::detail {

// Over a null workspace it only measures, so one function serves both to size a workspace and to
// lay it out.
class Arena {
 public:
  static constexpr int64_t alignment = 256;

  explicit Arena(std::byte* base = nullptr)
      : base_(base == nullptr ? nullptr : base + (-reinterpret_cast<uintptr_t>(base) % alignment)) {
  }

  template <class T>
  T* take(int64_t count) {
    T* const array = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + used_);
    used_ += round_up(count * int64_t{sizeof(T)}, alignment);
    return array;
  }

  // Enough for what was taken, at any address.
  int64_t bytes() const { return used_ + alignment; }

 private:
  std::byte* base_;
  int64_t used_ = 0;
};

}  // namespace rowgrad::detail
