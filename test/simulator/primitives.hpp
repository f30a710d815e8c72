// The lane simulator as a platform for the shared kernels: see gpu/platform.hpp.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "core/scalar_lanes.hpp"
#include "gpu/device.hpp"
#include "rowgrad/error.hpp"
#include "simulator/access.hpp"
#include "simulator/runtime.hpp"
#include "simulator/scheduler.hpp"

#define ROWGRAD_GPU sim
// Forced inlining would only lengthen the build.
#define ROWGRAD_DEVICE inline
#define ROWGRAD_NO_UNROLL
#define ROWGRAD_UNROLL

namespace rowgrad::detail::sim {

using simulator::Runtime;
using simulator::Stream;
using CallSite = simulator::Site;

// It has 8 rows in flight, since the emulator runs the kernels with 4.
inline constexpr gpu::Tuning compiled_tuning{8, 1, 1, 1, false, 0, 0, 0, 0, 0, 0};

using LaneMask = uint64_t;

inline int wave_size() { return simulator::position.wave_size; }
inline int thread_index() { return simulator::position.thread; }
inline int block_index() { return simulator::position.block; }
inline int block_count() { return simulator::position.blocks; }

inline void expect(bool condition, const char* what, CallSite site = CallSite::here()) {
  if (!condition) simulator::fail(join("expected at ", site.text(), ": ", what));
}

inline uint32_t shuffle(uint32_t value, int lane, CallSite site = CallSite::here()) {
  expect(lane >= 0 && lane < wave_size(), "a shuffle's lane is in the wave", site);
  return simulator::meet({"shuffle", site}, value).of<uint32_t>(lane);
}

inline float shuffle_xor(float value, int mask, CallSite site = CallSite::here()) {
  expect(mask >= 0 && mask < wave_size(), "a shuffle's lane is in the wave", site);
  const int partner = simulator::position.lane() ^ mask;
  return simulator::meet({"shuffle_xor", site, mask}, value).of<float>(partner);
}

inline uint64_t ballot(bool vote, CallSite site = CallSite::here()) {
  return simulator::meet({"ballot", site}, vote).nonzero;
}

inline bool any(bool vote, CallSite site = CallSite::here()) { return ballot(vote, site) != 0; }

inline int uniform(int value, CallSite site = CallSite::here()) {
  simulator::meet({"uniform", site, value}, 0);
  return value;
}

inline void sync_block(CallSite site = CallSite::here()) {
  simulator::meet({"sync_block", site, 0, simulator::Meeting::block_sync}, 0);
}

template <class T>
T* watched(simulator::Access access, T* address, CallSite site) {
  simulator::watch(access, true, address, sizeof(T), alignof(T), site);
  return address;
}

template <class T>
T atomic_add(T* address, T value, CallSite site = CallSite::here()) {
  static_assert(std::is_same_v<T, uint32_t> || std::is_same_v<T, uint64_t>);
  T& target = *watched(simulator::Access::atomic, address, site);
  return std::exchange(target, target + value);
}

inline uint32_t atomic_exchange(uint32_t* address, uint32_t value,
                                CallSite site = CallSite::here()) {
  return std::exchange(*watched(simulator::Access::atomic, address, site), value);
}

inline uint32_t atomic_fill(uint32_t* address, uint32_t value, CallSite site = CallSite::here()) {
  uint32_t& target = *watched(simulator::Access::atomic, address, site);
  return std::exchange(target, target == 0 ? value : target);
}

inline void atomic_max(uint64_t* address, uint64_t value, CallSite site = CallSite::here()) {
  uint64_t& target = *watched(simulator::Access::atomic, address, site);
  target = greater(target, value);
}

template <class T>
T read(const T* address, CallSite site = CallSite::here()) {
  return *watched(simulator::Access::read, address, site);
}

template <class T>
void write(T* address, const T& value, CallSite site = CallSite::here()) {
  *watched(simulator::Access::write, address, site) = value;
}

template <class T>
T read_constant(const T* address, CallSite site = CallSite::here()) {
  return *watched(simulator::Access::constant, address, site);
}

template <int Bytes, gpu::Reuse = gpu::Reuse::likely>
gpu::Words<Bytes> load_if(bool active, const void* address, CallSite site = CallSite::here()) {
  simulator::watch(simulator::Access::load, active, address, Bytes, Bytes, site);
  gpu::Words<Bytes> data{};
  if (active) std::memcpy(&data, address, Bytes);
  return data;
}

template <int Bytes, gpu::Reuse = gpu::Reuse::likely>
void store_if(bool active, void* address, const gpu::Words<Bytes>& data,
              CallSite site = CallSite::here()) {
  simulator::watch(simulator::Access::store, active, address, Bytes, Bytes, site);
  if (active) std::memcpy(address, &data, Bytes);
}

template <int Bytes>
gpu::Words<Bytes> load_always(const void* address, CallSite site = CallSite::here()) {
  return load_if<Bytes>(true, address, site);
}

inline void prefetch(const void*) {}

inline float half_to_float(uint32_t pair, bool is_high) {
  return scalar::widen(Tag<Half>{}, is_high ? pair >> 16 : pair & 0xffff);
}

inline uint32_t floats_to_halves(float low, float high) {
  return scalar::round_nearest(Tag<Half>{}, low) | scalar::round_nearest(Tag<Half>{}, high) << 16;
}

template <class Yes, class No>
void either(bool condition, const Yes& yes, const No& no) {
  condition ? yes() : no();
}

template <class T>
T* in_global(T* pointer) {
  return pointer;
}

inline uint32_t opaque(uint32_t value) { return value; }
inline int count_bits(LaneMask bits) { return __builtin_popcountll(bits); }

inline int lowest_bit(LaneMask bits, CallSite site = CallSite::here()) {
  expect(bits != 0, "a bit is set", site);
  return __builtin_ctzll(bits);
}

inline int highest_bit(LaneMask bits, CallSite site = CallSite::here()) {
  expect(bits != 0, "a bit is set", site);
  return 63 - __builtin_clzll(bits);
}

}  // namespace rowgrad::detail::sim
