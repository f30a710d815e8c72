// The sort, by CUB. It queues kernels and memsets on the stream, and neither allocates nor waits.
#include <cub/device/device_radix_sort.cuh>

#include "cuda/calls.hpp"

namespace rowgrad::detail::cuda {
namespace {

// CUB reports the thread's last error, which may be an old one of the caller's.
void forget_old_errors() { static_cast<void>(cudaGetLastError()); }

template <class Key>
Reply sort_pairs(gpu::SortJob<Key>& job, void* scratch, size_t& bytes, void* stream) {
  forget_old_errors();
  cub::DoubleBuffer<Key> keys(job.keys[0], job.keys[1]);
  cub::DoubleBuffer<uint32_t> payloads(job.payloads[0], job.payloads[1]);
  const cudaError_t error = cub::DeviceRadixSort::SortPairs(
      scratch, bytes, keys, payloads, job.count, 0, job.bits, as_stream(stream));
  job.result = keys.selector;
  return reply_to(error);
}

}  // namespace

Reply Calls::sort(gpu::SortJob<uint32_t>& job, void* scratch, size_t& bytes, void* stream) const {
  return sort_pairs(job, scratch, bytes, stream);
}

Reply Calls::sort(gpu::SortJob<uint64_t>& job, void* scratch, size_t& bytes, void* stream) const {
  return sort_pairs(job, scratch, bytes, stream);
}

}  // namespace rowgrad::detail::cuda
