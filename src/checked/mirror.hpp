// A host copy of chosen ranges of one of a back end's buffers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rowgrad/detail/memory.hpp"
#include "rowgrad/types.hpp"

namespace rowgrad::detail {

// The ranges lie at their own offsets, so the reference can address the copy as it would the real
// buffer. What lies between is never touched, so a mirror of a huge table costs only its copied
// rows.
class Mirror {
 public:
  struct Range {
    int64_t first;  // in elements
    int64_t count;
    int64_t element_bytes;
    std::optional<DType> dtype;  // none for integers
    int32_t table = -1;          // these two only for a table's row
    int64_t row = 0;
  };

  Mirror(const Memory& memory, Queue queue, const void* real, int64_t bytes, const char* name);

  void copy(const Range& range);
  std::byte* data() const { return host_.get(); }

  // Where the real buffer first differs from this one, in words. All NaNs are equal.
  std::optional<std::string> first_difference() const;
  // Gives the real buffer back what `copy` found in it.
  void restore() const;

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* data) const;
  };

  const Memory& memory_;
  Queue queue_;
  std::byte* real_;
  const char* name_;
  std::unique_ptr<std::byte, Unmap> host_;
  std::vector<Range> ranges_;
  std::vector<std::byte> original_;
};

}  // namespace rowgrad::detail
