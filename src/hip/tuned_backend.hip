#include "hip/hip.hpp"
#include "hip/tuned.hpp"

namespace rowgrad::detail::hip {

// It shares the Runtime of the plain back end, so that tables and buffers serve both sides of the
// gate. Like that one, it is never destroyed.
const Backend& tuned_backend() {
  static const auto* const tuned =
      new TunedBackend(static_cast<const Runtime&>(backend().memory()));
  return *tuned;
}

}  // namespace rowgrad::detail::hip
