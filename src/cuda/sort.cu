// Sort and scan by CUB. They queue kernels and memsets on the stream, and neither allocates or
// waits.
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/calls.hpp"

namespace rowgrad::detail::cuda {
namespace {

// CUB reports the thread's last error, which may be an old one of the caller's.
void forget_old_errors() { static_cast<void>(cudaGetLastError()); }

template <class Key>
Reply sort_pairs(const gpu::SortJob<Key>& job, void* scratch, size_t& bytes, void* stream) {
  forget_old_errors();
  return reply_to(cub::DeviceRadixSort::SortPairs(scratch, bytes, job.keys, job.sorted_keys,
                                                  job.payloads, job.sorted_payloads, job.count, 0,
                                                  job.bits, as_stream(stream)));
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
  return reply_to(
      cub::DeviceScan::ExclusiveSum(scratch, bytes, values, sums, count, as_stream(stream)));
}

}  // namespace rowgrad::detail::cuda
