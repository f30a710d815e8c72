// Hands rowgrad a stream of the program's own.
#include <hip/hip_runtime_api.h>

#include <cstdio>
#include <rowgrad/rowgrad.hpp>

int main() try {
  hipStream_t stream = nullptr;
  std::printf("stream: %s\n", hipGetErrorName(hipStreamCreate(&stream)));
  const rowgrad::Buffer<float> buffer({"hip", 0, stream}, {7.0f});
  std::printf("read back %.0f\n", buffer.read()[0]);
} catch (const rowgrad::Error& error) {
  std::printf("rowgrad: %s\n", error.what());
}
