// Models of the instructions in src/hip/cdna.hpp, after the "DPP" and "Range Checking" sections of
// AMD's ISA guides for GCN and CDNA.
#pragma once

#include "simulator/primitives.hpp"

namespace rowgrad::detail::sim {

inline bool is_cdna() { return wave_size() == 64; }

// The lane that `lane` reads under a DPP control code, or -1 for none.
inline int dpp_source(int control, int lane) {
  const int row = lane / 16;
  if (control <= 0xff) return (lane & ~3) + ((control >> (2 * (lane & 3))) & 3);  // quad_perm
  if (control == 0x13c) return (lane + 63) % 64;                                  // wave_ror:1
  if (control == 0x140) return lane ^ 15;                                         // row_mirror
  if (control == 0x141) return lane ^ 7;                                          // row_half_mirror
  if (control == 0x142) return row >= 1 ? row * 16 - 1 : -1;                      // row_bcast:15
  if (control == 0x143) return row >= 2 ? 31 : -1;                                // row_bcast:31
  simulator::fail(join("DPP control ", control, " has no model"));
}

// With bound control, a lane that has no source reads 0.
template <int Control>
float dpp(float value, CallSite site = CallSite::here()) {
  expect(is_cdna(), "DPP runs on 64 lanes", site);
  const int source = dpp_source(Control, simulator::position.lane());
  const simulator::Deposits& values = simulator::meet({"dpp", site, Control}, value);
  return source >= 0 ? values.of<float>(source) : 0;
}

inline uint32_t read_lane(uint32_t value, int lane, CallSite site = CallSite::here()) {
  expect(lane >= 0 && lane < wave_size(), "the lane is in the wave", site);
  return simulator::meet({"read_lane", site, lane}, value).of<uint32_t>(lane);
}

// Where an access to a raw buffer goes, or null if it is out of range. Chips differ on an access
// that is partly in range, so that fails.
inline void* buffer_address(const gpu::Chunk<16>& descriptor, uint32_t offset, uint32_t bytes,
                            CallSite site) {
  const auto& [low, high, range, format] = descriptor.words;
  const uint64_t base = low | uint64_t{high & 0xffff} << 32;
  simulator::meet({"a buffer access", site, static_cast<int64_t>(mix(base, range))}, 0);
  expect(high >> 16 == 0, "the descriptor has no stride and no swizzle", site);
  expect(format == 4 << 15, "the descriptor has a 32-bit data format and no other flag", site);
  if (offset >= range) return nullptr;
  expect(bytes <= range - offset, "a buffer access is wholly in or out of range", site);
  return reinterpret_cast<void*>(base + offset);
}

// ROCm runs these chips in unaligned mode, so a 16-bit row needs only its own alignment.
inline constexpr int buffer_alignment = 2;

template <int Bytes>
gpu::Chunk<Bytes> buffer_load(const gpu::Chunk<16>& descriptor, uint32_t offset,
                              CallSite site = CallSite::here()) {
  const void* const from = buffer_address(descriptor, offset, Bytes, site);
  simulator::watch(simulator::Access::load, from != nullptr, from, Bytes, buffer_alignment, site);
  gpu::Chunk<Bytes> chunk{};
  if (from != nullptr) std::memcpy(&chunk, from, Bytes);
  return chunk;
}

template <int Bytes>
void buffer_store(const gpu::Chunk<16>& descriptor, uint32_t offset, const gpu::Chunk<Bytes>& chunk,
                  CallSite site = CallSite::here()) {
  void* const to = buffer_address(descriptor, offset, Bytes, site);
  simulator::watch(simulator::Access::store, to != nullptr, to, Bytes, buffer_alignment, site);
  if (to != nullptr) std::memcpy(to, &chunk, Bytes);
}

}  // namespace rowgrad::detail::sim
