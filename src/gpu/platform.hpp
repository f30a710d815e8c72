// What the shared kernels need from a platform: CUDA, HIP, or the tests' lane simulator.
//
// Each platform compiles the sources of this folder with its own "primitives.hpp" on the include
// path. That header defines the macros below, and the rest in rowgrad::detail::ROWGRAD_GPU. The
// namespace differs by platform, or the linker would merge their copies of a template.
//
//   ROWGRAD_GPU        the name of the namespace
//   ROWGRAD_DEVICE     marks an always inlined device function
//   ROWGRAD_UNROLL     goes before a loop of constant length
//   ROWGRAD_NO_UNROLL  goes before a loop that must stay one, to spare registers
//
// On the device. Grids and blocks have one dimension.
//
//   int wave_size(), thread_index(), block_index(), block_count()
//
// Every lane of a wave must reach these, and every thread of a block `sync_block`:
//
//   float shuffle(float, int lane)        that lane's value; `lane` is the same in all
//   float shuffle_xor(float, int mask)
//   uint64_t ballot(bool)                 a bit for each lane
//   int uniform(int)                      a value that all lanes agree on, as a scalar
//   void sync_wave(), sync_block()        also order the accesses to shared memory
//
// Any lane may call these alone:
//
//   T atomic_add(T*, T)                   uint32_t or uint64_t; returns the old value
//   uint32_t atomic_exchange(uint32_t*, uint32_t)
//   T read(const T*), void write(T*, const T&)    scratch or shared memory
//   T read_constant(const T*)             global memory that this launch does not write, at an
//                                         address that all active lanes agree on; or a const T&
//   Chunk<Bytes> load_if<Bytes>(bool, const void*)    part of a row in global memory, aligned to
//   void store_if(bool, void*, const Chunk<Bytes>&)   Bytes; an idle lane loads zeros
//   float half_to_float(uint32_t), uint32_t float_to_half(float)    to nearest even
//   void expect(bool, const char* what)   checked only in the simulator
//   uint32_t opaque(uint32_t)             the same value, which the compiler must have ready here
//                                         and cannot see through
//   int count_bits(uint64_t)
//
// On the host. Every call throws Error if the vendor's does not succeed.
//
//   class Runtime : public Memory
//   class Stream {                        // makes the queue's device current while it lives
//     Stream(const Runtime&, Queue);
//     const gpu::Device& device() const;
//     void launch(int64_t blocks, const Kernel&);    from 1 to max_blocks
//     void zero(void*, int64_t bytes);
//     void sort(const gpu::SortJob<Key>&, Span<std::byte> scratch);
//     void scan(const uint64_t*, uint64_t* sums, int32_t count, Span<std::byte> scratch);
//     void forget(Span<std::byte>);       tells the simulator that this scratch is unwritten
//   };
//
// `scan` is exclusive. None of these allocates, copies to the host or waits. A Kernel is a struct
// of at most 4,096 bytes that holds its arguments, with:
//
//   static constexpr const char* name;
//   static constexpr int threads;         in a block: a multiple of 64
//   static constexpr int least_blocks;    optional: nvcc must fit so many on a multiprocessor
//   using Shared = ...;                   its shared memory, uninitialized
//   ROWGRAD_DEVICE void operator()(Shared&) const;
#pragma once

#include "gpu/device.hpp"
#include "primitives.hpp"
