// Places the tables' rows in one of the caller's buffers.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "rowgrad/detail/layout.hpp"

namespace rowgrad::detail {

class BufferMap {
 public:
  explicit BufferMap(const char* name) : name_(name) {}

  struct Rows {
    std::string owner;  // names the table in messages
    int64_t count;
    int64_t width;
    int64_t element_bytes;
    bool written;
  };

  // Fills in what `placement` leaves unset.
  RowLayout place(const Rows& rows, Placement& placement);
  // Throws if a step could write to what another table owns.
  void require_disjoint();

  int64_t begin_bytes() const;
  int64_t end_bytes() const;

 private:
  struct Extent {
    std::string owner;
    int64_t begin;  // these four in bytes
    int64_t end;
    int64_t row;
    int64_t stride;
    bool written;
  };

  const char* name_;
  std::vector<Extent> extents_;
  int64_t next_ = 0;
};

}  // namespace rowgrad::detail
