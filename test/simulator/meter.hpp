// Counts what launches ask of global memory. These are counts, not timings, and model no cache.
//
// The k-th access of one kind and size that each lane makes since its wave's last collective forms
// one request. A request with no active lane is not issued. Within a request, a byte or a sector
// counts once. Plain loads and stores, which bypass the primitives, are not seen.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "rowgrad/types.hpp"
#include "simulator/access.hpp"

namespace rowgrad::simulator {

inline constexpr int64_t sector_bytes = 32;

enum class Role : uint8_t { table, state, gradient, output, scratch, other };
inline constexpr size_t role_count = 6;

struct Traffic {
  int64_t bytes = 0;
  int64_t sectors = 0;

  Traffic& operator+=(const Traffic& other) {
    bytes += other.bytes;
    sectors += other.sectors;
    return *this;
  }
};

// The addresses from `first` up to `second`.
using Extent = std::pair<uintptr_t, uintptr_t>;
// Counts each byte and each sector once. Sorts the extents.
Traffic covered_by(std::vector<Extent>& extents);

struct BlockCounts {
  // Both add up each lane's own bytes, whether or not another lane asks for the same.
  int64_t bytes = 0;
  int64_t gradient_bytes = 0;
};

struct LaunchCounts {
  std::string kernel;
  std::array<Traffic, role_count> moved{};  // loads plus stores
  int64_t row_load_lanes = 0;               // in the issued load_if requests to named buffers
  int64_t busy_row_load_lanes = 0;
  std::vector<BlockCounts> blocks{};
};

// Counts all launches while it lives.
class Meter {
 public:
  static Meter* current;

  Meter() { current = this; }
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  ~Meter() { current = nullptr; }

  void name(Role role, const void* data, int64_t bytes);
  // Returns the launches since the last call.
  std::vector<LaunchCounts> take() { return std::exchange(launches_, {}); }

  void begin_launch(const Launch& launch);
  void count(Access access, bool active, const void* address, int bytes);
  void end_round();

 private:
  // The requests of one kind and size in this round.
  struct Series {
    Access access;
    int bytes;
    int thread = -1;  // that came last
    size_t next = 0;  // and its next request
    size_t used = 0;
    std::vector<std::vector<Extent>> requests{};
  };

  Role role_of(uintptr_t address) const;
  void issue(Access access, std::vector<Extent>& request);

  std::vector<std::pair<Extent, Role>> buffers_;
  std::vector<Series> series_;
  std::vector<LaunchCounts> launches_;
};

}  // namespace rowgrad::simulator
