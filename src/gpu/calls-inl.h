// The Vendor of vendor.hpp, for both CUDA and HIP, whose runtimes differ here only by a prefix.
//
// A back end's calls.hpp includes this in its own namespace, and defines ROWGRAD_VENDOR(Malloc) as
// cudaMalloc or hipMalloc. Its calls.cpp and its sort define what is only declared here.

using gpu::Reply;
using VendorError = ROWGRAD_VENDOR(Error_t);

gpu::Outcome outcome_of(VendorError error);

// The vendors' sorts report the thread's last error, and so may the caller's own code. Clearing it
// keeps either side from taking the other's failure for its own.
inline void clear_last_error() { static_cast<void>(ROWGRAD_VENDOR(GetLastError)()); }

inline Reply reply_to(VendorError error) {
  if (error == ROWGRAD_VENDOR(Success)) return {};
  clear_last_error();
  return {outcome_of(error), ROWGRAD_VENDOR(GetErrorName)(error)};
}

inline auto as_stream(void* stream) { return static_cast<ROWGRAD_VENDOR(Stream_t)>(stream); }

// A destructor may run while any thread captures a graph, which only the relaxed mode survives.
inline Reply free_with(VendorError (*free)(void*), void* data) {
  const auto exchange_mode = ROWGRAD_VENDOR(ThreadExchangeStreamCaptureMode);
  auto mode = ROWGRAD_VENDOR(StreamCaptureModeRelaxed);
  const bool is_relaxed = exchange_mode(&mode) == ROWGRAD_VENDOR(Success);
  const VendorError freed = free(data);
  if (is_relaxed) static_cast<void>(exchange_mode(&mode));
  return reply_to(freed);
}

class Calls final : public gpu::Vendor {
 public:
  gpu::VendorFacts facts() const override;
  std::string clash() const override;
  bool runs(std::string_view target, std::string_view architecture) const override;
  Reply describe(int number, gpu::Device& device) const override;
  Reply allocate_pinned(void*& data, size_t bytes) const override;
  Reply release_pinned(void* data) const override;
  Reply sort(gpu::SortJob<uint32_t>&, void* scratch, size_t& bytes, void* stream) const override;
  Reply sort(gpu::SortJob<uint64_t>&, void* scratch, size_t& bytes, void* stream) const override;

  Reply count_devices(int& count) const override {
    return reply_to(ROWGRAD_VENDOR(GetDeviceCount)(&count));
  }
  Reply set_device(int number) const override {
    return reply_to(ROWGRAD_VENDOR(SetDevice)(number));
  }
  Reply get_device(int& number) const override {
    return reply_to(ROWGRAD_VENDOR(GetDevice)(&number));
  }
  Reply allocate(void*& data, size_t bytes) const override {
    return reply_to(ROWGRAD_VENDOR(Malloc)(&data, bytes));
  }
  Reply release(void* data) const override { return free_with(ROWGRAD_VENDOR(Free), data); }
  Reply wait(void* stream) const override {
    return reply_to(ROWGRAD_VENDOR(StreamSynchronize)(as_stream(stream)));
  }
  Reply zero(void* data, size_t bytes, void* stream) const override {
    return reply_to(ROWGRAD_VENDOR(MemsetAsync)(data, 0, bytes, as_stream(stream)));
  }
  Reply upload(void* target, const void* host, size_t bytes, void* stream) const override {
    const auto direction = ROWGRAD_VENDOR(MemcpyHostToDevice);
    return reply_to(ROWGRAD_VENDOR(MemcpyAsync)(target, host, bytes, direction, as_stream(stream)));
  }
  Reply download(void* host, const void* source, size_t bytes, void* stream) const override {
    const auto direction = ROWGRAD_VENDOR(MemcpyDeviceToHost);
    return reply_to(ROWGRAD_VENDOR(MemcpyAsync)(host, source, bytes, direction, as_stream(stream)));
  }
  Reply launch(const void* entry, unsigned blocks, unsigned threads, void** arguments,
               void* stream) const override {
    return reply_to(ROWGRAD_VENDOR(LaunchKernel)(entry, dim3(blocks), dim3(threads), arguments, 0,
                                                 as_stream(stream)));
  }
};
