// Models of the instructions in src/hip/cdna.hpp, after the "DPP" and "Range Checking" sections of
// AMD's ISA guides for GCN and CDNA.
#pragma once

#include "simulator/primitives.hpp"

namespace rowgrad::detail::sim {

inline bool is_cdna() { return wave_size() == 64; }

// DPP's quad_perm, with one source for all four lanes.
template <int Lane>
uint32_t quad_broadcast(uint32_t value, CallSite site = CallSite::here()) {
  const int source = (simulator::position.lane() & ~3) + Lane;
  return simulator::meet({"quad_broadcast", site, Lane}, value).of<uint32_t>(source);
}

inline uint32_t first_lane(uint32_t value, CallSite site = CallSite::here()) {
  return simulator::meet({"first_lane", site}, value).of<uint32_t>(0);
}

inline int fresh(int value) { return value; }

// Returns NaNs, so that a use of them shows.
template <class Vector>
Vector anything() {
  Vector value;
  std::memset(&value, 0xff, sizeof value);
  return value;
}

template <class Body>
void branch(bool condition, const Body& body) {
  if (condition) body();
}

// Where an access to a raw buffer goes, or null if it is out of range. The manuals leave `skip` out
// of the range check, but no access may depend on that, or lie partly in range.
inline void* buffer_address(const gpu::Words<16>& descriptor, uint32_t offset, int skip,
                            uint32_t bytes, CallSite site) {
  const auto& [low, high, range, format] = descriptor.words;
  const uint64_t base = (low | uint64_t{high & 0xffff} << 32) + skip;
  simulator::meet({"a buffer access", site, static_cast<int64_t>(mix(base, range))}, 0);
  expect(high >> 16 == 0, "the descriptor has no stride and no swizzle", site);
  expect(format == 4 << 15, "the descriptor has a 32-bit data format and no other flag", site);
  expect(skip >= 0 && uint64_t{offset} + skip + bytes <= UINT32_MAX, "an offset has 32 bits", site);
  if (offset >= range) return nullptr;
  expect(skip + bytes <= range - offset, "a buffer access is wholly in or out of range", site);
  return reinterpret_cast<void*>(base + offset);
}

template <int Bytes, gpu::Reuse>
gpu::Words<Bytes> buffer_load(const gpu::Words<16>& descriptor, uint32_t offset, int skip,
                              CallSite site = CallSite::here()) {
  const void* const from = buffer_address(descriptor, offset, skip, Bytes, site);
  return load_if<Bytes>(from != nullptr, from, site);
}

template <int Bytes, gpu::Reuse>
void buffer_store(const gpu::Words<16>& descriptor, uint32_t offset, int skip,
                  const gpu::Words<Bytes>& data, CallSite site = CallSite::here()) {
  void* const to = buffer_address(descriptor, offset, skip, Bytes, site);
  store_if<Bytes>(to != nullptr, to, data, site);
}

}  // namespace rowgrad::detail::sim
