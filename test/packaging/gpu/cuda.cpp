// Hands rowgrad a stream of the program's own.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <rowgrad/rowgrad.hpp>

int main() try {
  cudaStream_t stream = nullptr;
  std::printf("stream: %s\n", cudaGetErrorName(cudaStreamCreate(&stream)));
  const rowgrad::Buffer<float> buffer({"cuda", 0, stream}, {7.0f});
  std::printf("read back %.0f\n", buffer.read()[0]);
} catch (const rowgrad::Error& error) {
  std::printf("rowgrad: %s\n", error.what());
}
