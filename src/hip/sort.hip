// The sort, by rocPRIM. It queues kernels and memsets on the stream, and neither allocates nor
// waits.
#include <hip/hip_runtime.h>

#include <cstring>   // some releases of rocPRIM use these two
#include <iostream>  // without including them
#include <rocprim/device/device_radix_sort.hpp>

#include "hip/calls.hpp"

namespace rowgrad::detail::hip {
namespace {

// rocPRIM checks its launches by the thread's last error, which from HIP 7 may be an old one.
void forget_old_errors() { static_cast<void>(hipGetLastError()); }

template <class Key>
Reply sort_pairs(gpu::SortJob<Key>& job, void* scratch, size_t& bytes, void* stream) {
  forget_old_errors();
  rocprim::double_buffer<Key> keys(job.keys[0], job.keys[1]);
  rocprim::double_buffer<uint32_t> payloads(job.payloads[0], job.payloads[1]);
  const hipError_t error =
      rocprim::radix_sort_pairs(scratch, bytes, keys, payloads, static_cast<unsigned>(job.count),
                                0u, static_cast<unsigned>(job.bits), as_stream(stream));
  job.result = keys.current() == job.keys[0] ? 0 : 1;
  return reply_to(error);
}

}  // namespace

Reply Calls::sort(gpu::SortJob<uint32_t>& job, void* scratch, size_t& bytes, void* stream) const {
  return sort_pairs(job, scratch, bytes, stream);
}

Reply Calls::sort(gpu::SortJob<uint64_t>& job, void* scratch, size_t& bytes, void* stream) const {
  return sort_pairs(job, scratch, bytes, stream);
}

}  // namespace rowgrad::detail::hip
