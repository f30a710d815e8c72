// Runs a grid. Blocks run one after another, a wave runs until its block's next barrier, and a
// lane until its wave's next collective; each of the three goes in a shuffled order.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <typeinfo>

#include "simulator/fiber.hpp"

namespace rowgrad::simulator {

inline constexpr int max_wave_size = 64;
inline constexpr int max_threads = 1024;

// A place in a kernel's source. As a default argument, `Site::here()` is the caller's.
struct Site {
  const char* file;
  int line;

  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
  bool operator==(const Site& other) const {
    return line == other.line && (file == other.file || std::strcmp(file, other.file) == 0);
  }
  std::string text() const;
};

struct Launch {
  const char* name;
  int64_t blocks;
  int threads;
  int64_t argument_bytes;
  int64_t shared_bytes;
  void (*body)(const void* kernel, void* shared);
  const std::type_info* type = nullptr;  // of the kernel
};

// The running thread.
struct Position {
  int wave_size;
  int thread;
  int block;
  int blocks;

  int lane() const { return thread & (wave_size - 1); }
};
extern Position position;

// Throws Error, naming the kernel, block and thread, at the first check that fails.
void run_grid(const Launch& launch, const void* kernel, int wave_size, uint64_t seed);

// Ends the launch from within a kernel.
[[noreturn]] void fail(const std::string& what);

enum class Meeting : uint8_t {
  exchange,    // of a wave; orders no memory
  block_sync,  // of a block; orders its accesses to shared memory
  exit,
};

// All lanes must come with equal values of each field.
struct Collective {
  const char* name;
  Site site;
  int64_t argument = 0;
  Meeting meeting = Meeting::exchange;
};

// What the lanes of a wave brought to a collective. Valid until the lane's next one.
struct Deposits {
  std::array<uint64_t, max_wave_size> bits;
  uint64_t nonzero;  // a bit for each lane

  template <class T>
  T of(int lane) const {
    T value;
    std::memcpy(&value, &bits[lane], sizeof value);
    return value;
  }
};

// The jump that a lane must make once it has left its value at a collective.
struct Arrival {
  Fiber& self;
  Fiber& next;
  const Deposits& deposits;
};
Arrival arrive(const Collective& collective, uint64_t bits);

// The way to write a collective: deposits this lane's value, waits for the rest of the wave, and
// returns the values of all.
template <class T>
__attribute__((always_inline)) inline const Deposits& meet(const Collective& collective, T value) {
  static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const Arrival arrival = arrive(collective, bits);
  arrival.self.jump_to(arrival.next);
  return arrival.deposits;
}

}  // namespace rowgrad::simulator
