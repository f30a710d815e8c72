// Arrays in a back end's memory. Bytes that no kernel should touch hold a known value, the poison,
// so that a stray write shows.
//
//   | guard | lead | row 0 | gap | row 1 | gap | ... | guard |     all but the rows is poison
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "kit/problem.hpp"
#include "kit/random.hpp"

namespace rowgrad::kit {

// This byte makes a large finite number in every dtype. A NaN would pass for a computed NaN.
inline constexpr std::byte poison{0x7b};
float poison_value(DType dtype);

enum class Use : uint8_t {
  // The array starts as poison, so that a value that was never written shows too.
  checking,
  // The array may have gigabytes. Only its guards are poisoned, the rest is zeros that nothing has
  // touched yet, and it lies in its pages and cache lines as a user's Buffer would.
  timing,
};

// A sanitizer also sees stray reads, which a guard would hide from it. So there are no guards under
// AddressSanitizer, or where ROWGRAD_KIT_NO_GUARDS is set, as gpu-check's stage `sanitizer` does.
int64_t guard_bytes(Use use);

// Copies within a GPU's memory, on its stream. It spares most of the upload of a large array.
using DeviceCopy = std::function<void(void* target, const void* source, int64_t bytes)>;

struct Range {
  double least;
  double most;
};

// Rows within a buffer, in elements.
struct Region {
  DType dtype = DType::fp32;
  int64_t offset = 0;
  int64_t rows = 0;
  int64_t width = 0;
  int64_t stride = 0;
};

// Bytes with a guard at each end.
class Guarded {
 public:
  Guarded() = default;
  // The bytes start `lead` past an aligned address.
  Guarded(const Context& context, int64_t size, int64_t lead = 0, Use use = Use::checking);

  std::byte* data() { return buffer_.data() + front_; }
  int64_t size() const { return size_; }
  void write(const std::vector<std::byte>& bytes, int64_t first = 0) {
    buffer_.write(bytes, front_ + first);
  }
  std::vector<std::byte> read() const { return buffer_.read(front_, size_); }
  // Counts the bytes of the guards that are no longer poison.
  int64_t stray_bytes() const;

 private:
  Buffer<std::byte> buffer_;
  int64_t front_ = 0;
  int64_t size_ = 0;
};

// Regions of one buffer, such as the weights of all tables.
class Arrays {
 public:
  Arrays() = default;
  // A region without values keeps what `use` starts it with. For timing, there may be no gaps.
  Arrays(const Context& context, std::vector<Region> regions, const TableValues& values = {},
         int64_t least_bytes = 0, Use use = Use::checking);
  // A single region.
  Arrays(const Context& context, const Format& format, const detail::Shape& shape,
         const TableValues& values = {});

  // Repeats one short random pattern from end to end, which is as quick as copying. The regions
  // must have one dtype. `copy` may be empty.
  void fill_randomly(Random& random, Range range, const DeviceCopy& copy);

  int64_t bytes() const { return bytes_.size(); }
  Weights as_weights() { return {bytes_.data(), bytes_.size()}; }
  Span<float> as_floats();
  Output as_rows();

  TableValues read() const;
  // Counts the bytes outside the regions that are no longer poison.
  int64_t stray_bytes() const;

 private:
  std::vector<Region> regions_;
  Guarded bytes_;
};

}  // namespace rowgrad::kit
