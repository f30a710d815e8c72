// How the tuned kernels reach memory, through what AMD calls a buffer. Its address lies in scalar
// registers, so a lane needs only a 32-bit offset. The hardware drops an access whose offset is out
// of range, so an idle lane needs no branch: it points `nowhere`.
#pragma once

#include "hip/packed.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// Compares in a way that keeps clang from joining two `if`s into an if-else, as `either` does in
// primitives.hpp. With a plain ==, TunedRuns takes 108 registers on gfx942 in place of 80.
template <class T>
ROWGRAD_DEVICE bool holds(T value, T constant) {
  return static_cast<int>(value) == fresh(static_cast<int>(constant));
}

struct BufferView {
  static constexpr uint32_t bytes = (1u << 31) - (1u << 16);
  // This offset stays out of range when a valid offset, or itself, is added. So a lane can add a
  // row's offset to a column's, and either may be absent.
  static constexpr uint32_t nowhere = bytes;

  uintptr_t origin;
  DType dtype = DType::fp32;

  // The logarithm of a quad's size in bytes.
  ROWGRAD_DEVICE int shift() const { return dtype == DType::fp32 ? 4 : 3; }

  template <int Bytes, Reuse Hint = Reuse::likely>
  ROWGRAD_DEVICE gpu::Words<Bytes> load(uint32_t offset, int skip = 0) const {
    return buffer_load<Bytes, Hint>(descriptor(), offset, skip);
  }

  template <int Bytes, Reuse Hint = Reuse::likely>
  ROWGRAD_DEVICE void store(const gpu::Words<Bytes>& data, uint32_t offset, int skip = 0) const {
    buffer_store<Bytes, Hint>(descriptor(), offset, skip, data);
  }

 private:
  // The descriptor has a 48-bit address, no stride, the range, and a data format of 32 bits.
  ROWGRAD_DEVICE gpu::Words<16> descriptor() const {
    return {{static_cast<uint32_t>(origin), static_cast<uint32_t>(origin >> 32) & 0xffff, bytes,
             4 << 15}};
  }
};

// The functions below move all the quads that a lane holds. `Quads` says which are in use:
//
//   void for_each(visit)                  calls visit(quad) for each of those
//   int skip(int quad, int quad_bytes)    what all lanes add to that quad's offset

// Starts the loads. Nothing waits for them until `widen`.
template <Reuse Hint, class Quads, int Count>
ROWGRAD_DEVICE void request(const Quads& used, const BufferView& view,
                            const uint32_t (&offsets)[Count], Packed (&bits)[Count]) {
  unrolled<Count>([&](int q) { bits[q] = Packed(anything<Packed::Floats>()); });
  if (holds(view.dtype, DType::fp32)) {
    used.for_each([&](int q) {
      bits[q] = bit_cast<Packed>(view.load<16, Hint>(offsets[q], used.skip(q, 16)));
    });
  }
  if (holds(view.dtype, DType::fp32)) return;
  // A quad of 16-bit elements goes in the upper two registers, where it can be widened in place.
  used.for_each([&](int q) {
    const gpu::Words<8> halves = view.load<8, Hint>(offsets[q], used.skip(q, 8));
    bits[q].of[2] = as_float(halves.words[0]);
    bits[q].of[3] = as_float(halves.words[1]);
  });
}

template <class Quads, int Count>
ROWGRAD_DEVICE void widen(const Quads& used, DType dtype, Packed (&values)[Count]) {
  const auto each = [&](DType constant) {
    used.for_each([&](int q) {
      Quad wide[1];
      widen(constant, {Bits{{as_bits(values[q].of[2]), as_bits(values[q].of[3])}}}, wide);
      values[q] = bit_cast<Packed>(wide[0]);
    });
  };
  if (holds(dtype, DType::fp16)) each(DType::fp16);
  if (holds(dtype, DType::bf16)) each(DType::bf16);
}

// Stores the first `Bytes` of each bits_of(quad), and tells the cache that they will not be reused.
template <int Bytes, class Quads, int Count, class BitsOf>
ROWGRAD_DEVICE void store_once(const Quads& used, const BufferView& view,
                               const uint32_t (&offsets)[Count], const BitsOf& bits_of) {
  used.for_each([&](int q) {
    const Bits bits = bits_of(q);
    gpu::Words<Bytes> data;
    unrolled<Bytes / 4>([&](int word) { data.words[word] = bits.words[word]; });
    view.store<Bytes, Reuse::unlikely>(data, offsets[q], used.skip(q, Bytes));
  });
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
