// Steps whose gradient needs no sum, and so no plan: those of ordinary parameters. They serve the
// Python package, and give the bits of `update`.
#pragma once

#include <cstdint>

#include "rowgrad/detail/backend.hpp"

namespace rowgrad::detail {

// An update of a layout's only table, whose rows and state lie without gaps. All of it has been
// validated.
struct DirectUpdate {
  const Layout* layout;
  Storage storage;
  Step step;           // it is not skipped
  Input gradient;      // `rows` rows without gaps
  const int64_t* ids;  // of those rows, in ascending order; null if they are all of the table's
  int64_t rows;
};

// A Backend that can make such steps derives from this too.
class DirectBackend {
 public:
  // The result is that of making the updates one after another.
  virtual void update_directly(const Context& context, Span<const DirectUpdate> updates) const = 0;

 protected:
  ~DirectBackend() = default;
};

}  // namespace rowgrad::detail
