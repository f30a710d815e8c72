// The memory floor of a backward pass on the CPU.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kit/runner.hpp"

namespace rowgrad::bench {

// Reads and writes each touched row and its state once, from a ready, sorted list, in the
// runner's own buffers and with its threads. It reads no ids and does no arithmetic.
class Floor {
 public:
  // Under skew, few rows take many lookups. So a second floor also reads each lookup's gradient, in
  // the sorted order, from a ready copy in which each table's rows are adjacent.
  enum class Reads : uint8_t { rows, gradients_too };

  // Times a range of prefetch settings and keeps the fastest, so that the floor is fair on any
  // machine. The runner must be in host memory, and must outlive this.
  explicit Floor(kit::Runner& runner, Reads reads = Reads::rows);

  // Each byte is XORed with `flip`. Zero leaves the values as they were, and still stores them.
  // Returns the XOR of the words of the gradient that it read.
  uint32_t run(size_t batch, uint8_t flip = 0) const;

  // One table's rows in one buffer.
  struct Region {
    std::byte* first = nullptr;
    int64_t stride = 0;  // in bytes
    int64_t bytes = 0;   // in a row; 0 where the optimizer has no such state
  };

  using Regions = std::array<Region, 1 + detail::max_states>;  // the weights, then each state

  // A thread's unit of work: distinct rows of one table, ascending.
  struct Chunk {
    Regions regions;
    std::vector<uint32_t> rows;
    Region gradient{};
    std::vector<uint32_t> bags{};  // of the lookups
  };

  struct Prefetch {
    size_t rows_ahead = 8;
    bool into_l1 = true;         // or only as far as L2, which can have more misses in flight
    bool touches_pages = false;  // of several later rows together, so that their walks overlap
  };

 private:
  void choose_prefetch();

  int threads_;
  Prefetch prefetch_;
  Buffer<float> gradient_;
  std::vector<std::vector<Chunk>> chunks_;  // for each batch
};

// How many OpenMP threads a call with this Context gets.
int threads_of(const Context& context);

}  // namespace rowgrad::bench
