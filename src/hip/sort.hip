// Sort and scan by rocPRIM. They queue kernels and memsets on the stream, and neither allocates or
// waits.
#include <hip/hip_runtime.h>

#include <cstring>   // some releases of rocPRIM use these two
#include <iostream>  // without including them
#include <rocprim/device/device_radix_sort.hpp>
#include <rocprim/device/device_scan.hpp>

#include "hip/calls.hpp"

namespace rowgrad::detail::hip {
namespace {

// rocPRIM checks its launches by the thread's last error, which from HIP 7 may be an old one.
void forget_old_errors() { static_cast<void>(hipGetLastError()); }

template <class Key>
Reply sort_pairs(const gpu::SortJob<Key>& job, void* scratch, size_t& bytes, void* stream) {
  forget_old_errors();
  return reply_to(rocprim::radix_sort_pairs(
      scratch, bytes, job.keys, job.sorted_keys, job.payloads, job.sorted_payloads,
      static_cast<unsigned>(job.count), 0u, static_cast<unsigned>(job.bits), as_stream(stream)));
}

}  // namespace

Reply Calls::sort(const gpu::SortJob<uint32_t>& job, void* scratch, size_t& bytes,
                  void* stream) const {
  return sort_pairs(job, scratch, bytes, stream);
}

Reply Calls::sort(const gpu::SortJob<uint64_t>& job, void* scratch, size_t& bytes,
                  void* stream) const {
  return sort_pairs(job, scratch, bytes, stream);
}

Reply Calls::scan(const uint64_t* values, uint64_t* sums, int32_t count, void* scratch,
                  size_t& bytes, void* stream) const {
  forget_old_errors();
  return reply_to(rocprim::exclusive_scan(scratch, bytes, values, sums, uint64_t{0},
                                          static_cast<size_t>(count), rocprim::plus<uint64_t>(),
                                          as_stream(stream)));
}

}  // namespace rowgrad::detail::hip
