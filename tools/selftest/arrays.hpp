// Buffers that are poisoned wherever a kernel has no business, so that a stray write shows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "selftest/problem.hpp"

namespace rowgrad::selftest {

// Makes a large finite number in every dtype. A NaN would pass for a computed NaN.
inline constexpr std::byte poison{0x7b};
float poison_value(DType dtype);

// Rows within a buffer, in elements.
struct Region {
  DType dtype = DType::fp32;
  int64_t offset = 0;
  int64_t rows = 0;
  int64_t width = 0;
  int64_t stride = 0;
};

// Poisoned bytes in a back end's memory, with a guard at each end.
class Guarded {
 public:
  Guarded() = default;
  // The bytes start `lead` past an aligned address.
  Guarded(const Context& context, int64_t size, int64_t lead = 0);

  std::byte* data() { return buffer_.data() + front_; }
  int64_t size() const { return size_; }
  void write(const std::vector<std::byte>& bytes) { buffer_.write(bytes, front_); }
  std::vector<std::byte> read() const { return buffer_.read(front_, size_); }
  // Those of the guards that are no longer poison.
  int64_t stray_bytes() const;

 private:
  Buffer<std::byte> buffer_;
  int64_t front_ = 0;
  int64_t size_ = 0;
};

// Regions of one buffer. A region without values stays poisoned.
class Arrays {
 public:
  Arrays() = default;
  Arrays(const Context& context, std::vector<Region> regions, const TableValues& values = {},
         int64_t least_bytes = 0);
  // A single region.
  Arrays(const Context& context, const Format& format, const detail::Shape& shape,
         const TableValues& values = {});

  Weights as_weights() { return {bytes_.data(), bytes_.size()}; }
  Span<float> as_floats();
  Output as_rows();

  TableValues read() const;
  // Those outside the regions that are no longer poison.
  int64_t stray_bytes() const;

 private:
  std::vector<Region> regions_;
  Guarded bytes_;
};

}  // namespace rowgrad::selftest
