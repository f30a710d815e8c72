// What the shared kernels need from a platform: CUDA, HIP, or the tests' lane simulator.
//
// Each platform compiles the sources of this folder with its own "primitives.hpp" on the include
// path. That header defines the macros below, and the rest in rowgrad::detail::ROWGRAD_GPU. The
// namespace differs by platform, or the linker would merge their copies of a template.
//
//   ROWGRAD_GPU        the name of the namespace
//   ROWGRAD_DEVICE     marks an always inlined device function
//   ROWGRAD_UNROLL     goes before a loop of constant length
//   ROWGRAD_NO_UNROLL  goes before a loop that must stay one. Copies of its body would cost
//                      registers and code, and add no loads in flight. Without it, a kernel of the
//                      map takes 96 registers for 78 on sm_90, and the lookup's 92 for 86 on gfx942
//
// On the device. Grids and blocks have one dimension.
//
//   int wave_size(), thread_index(), block_index(), block_count()
//   LaneMask                              an unsigned type with a bit for each lane
//   gpu::Tuning compiled_tuning           the row of the target that is being compiled
//
// Every lane of a wave must reach these, and every thread of a block `sync_block`:
//
//   uint32_t shuffle(uint32_t, int lane)  that lane's value
//   float shuffle_xor(float, int mask)
//   LaneMask ballot(bool), bool any(bool)
//   int uniform(int)                      a value that all lanes agree on, as a scalar
//   void sync_block()                     also orders the block's accesses to memory
//
// Any lane may call these alone:
//
//   T atomic_add(T*, T)                   uint32_t or uint64_t; returns the old value
//   uint32_t atomic_exchange(uint32_t*, uint32_t)
//   uint32_t atomic_fill(uint32_t*, uint32_t)     stores only over a 0; returns the old value
//   void atomic_max(uint64_t*, uint64_t)
//   T read(const T*), void write(T*, const T&)    scratch or shared memory
//   T read_constant(const T*)             global memory that this launch does not write, at an
//                                         address that all active lanes agree on; or a const T&
//   Words<Bytes> load_if<Bytes, Reuse>(bool, const void*)    part of a row in global memory,
//   void store_if<Bytes, Reuse>(bool, void*, const Words&)   aligned to Bytes; an idle lane loads 0
//   Words<Bytes> load_always<Bytes>(const void*)             8 or 16 bytes
//   void prefetch(const void*)
//   float half_to_float(uint32_t pair, bool is_high)
//   uint32_t floats_to_halves(float low, float high)         to nearest even
//   int count_bits(LaneMask), lowest_bit(LaneMask), highest_bit(LaneMask)    the last two not of 0
//   void expect(bool, const char* what)   checked only in the simulator
//
// So may these, which only steer the compiler. Each platform says what it gains by them:
//
//   uint32_t opaque(uint32_t)             the same value, which the compiler cannot see through
//   T* in_global(T*)                      the same pointer, known not to be to shared memory
//   void either(bool, yes, no)            an if-else on which all lanes agree
//
// On the host. Every call throws Error if the vendor's does not succeed.
//
//   class Runtime : public Memory
//   class Stream {                        // makes the queue's device current while it lives
//     Stream(const Runtime&, Queue);
//     const gpu::Device& device() const;
//     void launch(int64_t blocks, const Kernel&);    from 1 to max_blocks
//     void zero(void*, int64_t bytes);
//     void sort(gpu::SortJob<SortKey>&, Span<std::byte> scratch);
//     void mark_unwritten(Span<std::byte>);          the simulator then refuses to read it
//   };
//
// None of these allocates, copies to the host or waits. A Kernel is a struct of at most 4,096 bytes
// that holds its arguments, with:
//
//   static constexpr const char* name;
//   static constexpr int threads;         in a block: a multiple of 64
//   static constexpr int least_blocks;    optional: see Tuning::sum_blocks
//   using Shared = ...;                   its shared memory, uninitialized
//   ROWGRAD_DEVICE void operator()(Shared&) const;
#pragma once

#include "gpu/device.hpp"
#include "primitives.hpp"
