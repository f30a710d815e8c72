// How the tuned kernel's slots reach their stewards and their rows, where a slot is the whole wave.
#pragma once

// From the include path, so that the simulator can put its models here.
#include <cdna.hpp>

#include "gpu/seating.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// What a steward knows goes to scalar registers, and from there into a buffer descriptor for each
// slot. So no lane works out an address, and the hardware masks a row's tail and the idle slots.
struct WaveLanes {
  template <class T>
  static ROWGRAD_DEVICE T from(const T& value, int steward) {
    return map_words(value, [steward](uint32_t word) { return read_lane(word, steward); });
  }

  // After each round the lanes of a group agree, so a mirror pairs the same groups as the shuffles
  // of the shared kernel do. The sums end in the last lane. A DPP row is 16 lanes.
  static ROWGRAD_DEVICE float add_across(const Groups&, const float (&values)[slots]) {
    float sums[slots] = {values[0], values[1], values[2], values[3]};
    add_from<0xb1>(sums);   // quad_perm:[1,0,3,2]
    add_from<0x4e>(sums);   // quad_perm:[2,3,0,1]
    add_from<0x141>(sums);  // row_half_mirror
    add_from<0x140>(sums);  // row_mirror
    add_from<0x142>(sums);  // row_bcast:15
    add_from<0x143>(sums);  // row_bcast:31
    float own = 0;
    unrolled<slots>([&](int s) {
      const float sum = from(sums[s], wave_size() - 1);
      if (lane() % slots == s) own = sum;
    });
    return own;
  }

  template <Reuse>
  static ROWGRAD_DEVICE void request(const Columns& columns, uintptr_t origin, Format format,
                                     const Start<true> (&starts)[slots], Bits (&bits)[slots]) {
    unrolled<slots>([&](int s) { bits[s] = {}; });
    with_size(format, [&](auto size) {
      constexpr int bytes = decltype(size)::value;
      unrolled<slots>([&](int s) {
        bits[s] = pad_bits(
            buffer_load<bytes>(describe<bytes>(columns, origin, starts[s], s), lane() * bytes));
      });
    });
  }

  template <Reuse>
  static ROWGRAD_DEVICE void store(const Columns& columns, uintptr_t origin, Format format,
                                   const Start<true> (&starts)[slots], const Bits (&bits)[slots]) {
    with_size(format, [&](auto size) {
      constexpr int bytes = decltype(size)::value;
      unrolled<slots>([&](int s) {
        gpu::Chunk<bytes> chunk;
        unrolled<bytes / 4>([&](int word) { chunk.words[word] = bits[s].words[word]; });
        buffer_store(describe<bytes>(columns, origin, starts[s], s), lane() * bytes, chunk);
      });
    });
  }

 private:
  template <int Pattern>
  static ROWGRAD_DEVICE void add_from(float (&sums)[slots]) {
    unrolled<slots>([&](int s) { sums[s] += dpp<Pattern>(sums[s]); });
  }

  // Of a quad, in bytes.
  template <class Visit>
  static ROWGRAD_DEVICE void with_size(Format format, const Visit& visit) {
    either(
        format.dtype == DType::fp32, [&] { visit(std::integral_constant<int, 16>{}); },
        [&] { visit(std::integral_constant<int, 8>{}); });
  }

  // A 48-bit address, a stride of 0, a range in bytes, and a data format. Each slot has its own, so
  // a table may pass 4 GiB.
  template <int QuadBytes>
  static ROWGRAD_DEVICE gpu::Chunk<16> describe(const Columns& columns, uintptr_t origin,
                                                const Start<true>& start, int slot) {
    constexpr uint32_t format_32_bits = 4 << 15;
    const uint64_t address = start.address(origin, QuadBytes == 16 ? DType::fp32 : DType::fp16);
    const int elements = start.is_present() ? greater(columns.in_slot[slot], 0) : 0;
    return {{static_cast<uint32_t>(address), static_cast<uint32_t>(address >> 32) & 0xffff,
             static_cast<uint32_t>(elements) * (QuadBytes / 4), format_32_bits}};
  }
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
