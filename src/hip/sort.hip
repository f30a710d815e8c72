// The sort. It queues kernels and memsets on the stream, and neither allocates nor waits.
#include <hip/hip_runtime.h>

#include <rocprim/rocprim_version.hpp>

#include "hip/calls.hpp"

// In rocPRIM's onesweep sort, a block waits for those with lower numbers. Where other work shares
// an MI300, those may never get to run, and the GPU hangs. So we bring our own sort for the
// releases that have this fault. From 4.2, in ROCm 7.2, blocks take their numbers as they start,
// and 2.10 has no onesweep sort.
#if ROCPRIM_VERSION >= 201100 && ROCPRIM_VERSION < 400200
#define ROWGRAD_OWN_SORT
#include "hip/digit_sort.hpp"
#else
#include <cstring>   // some releases of rocPRIM use these two
#include <iostream>  // without including them
#include <rocprim/device/device_radix_sort.hpp>
#endif

namespace rowgrad::detail::hip {
namespace {

#ifdef ROWGRAD_OWN_SORT

// The part of a Stream that DigitSort needs. After a failure it queues nothing more.
struct SortQueue {
  void* stream;
  Reply reply{};

  void zero(void* data, int64_t bytes) { reply = Calls{}.zero(data, bytes, stream); }

  template <class Kernel>
  void launch(int64_t blocks, Kernel kernel) {
    if (reply.outcome != gpu::Outcome::success) return;
    void (*const function)(Kernel) = entry<Kernel>;
    void* arguments[] = {&kernel};
    reply = Calls{}.launch(reinterpret_cast<const void*>(function), static_cast<unsigned>(blocks),
                           Kernel::threads, arguments, stream);
  }
};

template <class SortKey>
Reply sort_pairs(gpu::SortJob<SortKey>& job, void* scratch, size_t& bytes, void* stream) {
  const DigitSort<SortKey> sort(job);
  SortQueue queue{stream};
  bytes = sort.scratch_bytes();
  if (scratch != nullptr) sort.run(queue, scratch);
  return queue.reply;
}

#else

template <class SortKey>
Reply sort_pairs(gpu::SortJob<SortKey>& job, void* scratch, size_t& bytes, void* stream) {
  clear_last_error();
  rocprim::double_buffer<SortKey> keys(job.sort_keys[0], job.sort_keys[1]);
  rocprim::double_buffer<uint32_t> payloads(job.payloads[0], job.payloads[1]);
  const hipError_t error =
      rocprim::radix_sort_pairs(scratch, bytes, keys, payloads, static_cast<unsigned>(job.count),
                                0u, static_cast<unsigned>(job.bits), as_stream(stream));
  job.result = keys.current() == job.sort_keys[0] ? 0 : 1;
  return reply_to(error);
}

#endif

}  // namespace

Reply Calls::sort(gpu::SortJob<uint32_t>& job, void* scratch, size_t& bytes, void* stream) const {
  return sort_pairs(job, scratch, bytes, stream);
}

Reply Calls::sort(gpu::SortJob<uint64_t>& job, void* scratch, size_t& bytes, void* stream) const {
  return sort_pairs(job, scratch, bytes, stream);
}

}  // namespace rowgrad::detail::hip
