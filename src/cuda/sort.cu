// The sort, by CUB. It queues kernels and memsets on the stream, and neither allocates nor waits.
#include <cub/device/device_radix_sort.cuh>

#include "cuda/calls.hpp"

namespace rowgrad::detail::cuda {
namespace {

// CUB takes 8 bits a pass, in tiles of some 8,000 sort keys. A ninth bit saves a whole pass when
// the sort keys have 25 to 27 bits, and smaller tiles spread a small batch over the device. The way
// to ask for either changes between CUB's releases, so we ask only in 3.0.
#if CUB_VERSION / 100 == 3000
#define ROWGRAD_TUNES_SORT

template <int KeysPerThread>
struct NineBits {
  using Usual = cub::detail::radix::policy_hub<uint32_t, uint32_t, uint32_t>;

  struct MaxPolicy
      : cub::ChainedPolicy<900, MaxPolicy, Usual::Policy800>,
        Usual::OnesweepSmallKeyTunedPolicy<cub::detail::radix::sm90_small_key_tuning<4, 4, 4>> {
    static constexpr int ONESWEEP_RADIX_BITS = 9;
    using HistogramPolicy = cub::AgentRadixSortHistogramPolicy<128, 16, 1, uint32_t, 9>;
    using ExclusiveSumPolicy = cub::AgentRadixSortExclusiveSumPolicy<256, 9>;
    using OnesweepPolicy = cub::AgentRadixSortOnesweepPolicy<
        512, KeysPerThread, uint32_t, 1, cub::RADIX_RANK_MATCH_EARLY_COUNTS_ANY,
        cub::BLOCK_SCAN_WARP_SCANS, cub::RADIX_SORT_STORE_DIRECT, 9>;
  };

  using Sort = cub::DispatchRadixSort<cub::SortOrder::Ascending, uint32_t, uint32_t, uint32_t,
                                      cub::detail::identity_decomposer_t, NineBits>;
};
#endif

template <class SortKey>
cudaError_t dispatch(const gpu::SortJob<SortKey>& job, cub::DoubleBuffer<SortKey>& keys,
                     cub::DoubleBuffer<uint32_t>& payloads, void* scratch, size_t& bytes,
                     cudaStream_t stream) {
#ifdef ROWGRAD_TUNES_SORT
  if constexpr (sizeof(SortKey) == 4) {
    const auto by = [&](auto sort) {
      return sort(scratch, bytes, keys, payloads, job.count, 0, job.bits, true, stream, {});
    };
    if (job.count <= 1 << 19) return by(NineBits<4>::Sort::Dispatch);
    if ((job.bits + 8) / 9 < (job.bits + 7) / 8) return by(NineBits<16>::Sort::Dispatch);
  }
#endif
  return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, payloads, job.count, 0, job.bits,
                                         stream);
}

template <class SortKey>
Reply sort_pairs(gpu::SortJob<SortKey>& job, void* scratch, size_t& bytes, void* stream) {
  clear_last_error();
  cub::DoubleBuffer<SortKey> keys(job.sort_keys[0], job.sort_keys[1]);
  cub::DoubleBuffer<uint32_t> payloads(job.payloads[0], job.payloads[1]);
  const cudaError_t error = dispatch(job, keys, payloads, scratch, bytes, as_stream(stream));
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
