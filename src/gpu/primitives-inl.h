// The part of platform.hpp that CUDA and HIP spell alike. Each includes it at the end of its
// primitives.hpp, in its own namespace.

ROWGRAD_DEVICE void sync_block() { __syncthreads(); }
ROWGRAD_DEVICE void expect(bool, const char*) {}

ROWGRAD_DEVICE uint32_t atomic_add(uint32_t* sum, uint32_t value) { return atomicAdd(sum, value); }

ROWGRAD_DEVICE uint64_t atomic_add(uint64_t* sum, uint64_t value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(sum), value);
}

ROWGRAD_DEVICE uint32_t atomic_exchange(uint32_t* place, uint32_t value) {
  return atomicExch(place, value);
}

ROWGRAD_DEVICE uint32_t atomic_fill(uint32_t* place, uint32_t value) {
  return atomicCAS(place, 0u, value);
}

ROWGRAD_DEVICE void atomic_max(uint64_t* place, uint64_t value) {
  atomicMax(reinterpret_cast<unsigned long long*>(place), static_cast<unsigned long long>(value));
}

// These two are plain accesses here. They are functions so that the simulator can watch them.
template <class T>
ROWGRAD_DEVICE T read(const T* place) {
  return *place;
}

template <class T>
ROWGRAD_DEVICE void write(T* place, const T& value) {
  *place = value;
}

using Runtime = gpu::VendorRuntime;

class Stream : public gpu::VendorStream {
 public:
  using VendorStream::VendorStream;

  template <class Kernel>
  void launch(int64_t blocks, const Kernel& kernel) const {
    launch_entry<Kernel>(entry<Kernel>, blocks, kernel);
  }
};
