// The one exception that the library throws, and the helpers that word it.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace rowgrad {

/// What went wrong.
enum class ErrorKind : uint8_t {
  argument,     ///< A mistake that the host can see, such as a wrong size. Nothing was written.
  bad_offsets,  ///< Offsets are negative, decrease, overrun the ids or overfill a sequence's bag.
  bad_id,       ///< An id is outside its table.
  unavailable,  ///< A back end, device, driver, file or memory cannot be had.
  device,       ///< A call into the GPU's runtime failed. The step may have run in part.
  mismatch,     ///< The `checked` back end saw a difference from the reference.
  table_full,   ///< The rows in use would pass a keyed or cached table's capacity.
  candidates_full,  ///< The keys that are being counted for admission would pass theirs.
};

/// Where a batch is wrong. Bad offsets are reported before bad ids, and the first by position wins,
/// so every back end reports the same fault.
struct Fault {
  int32_t batch = 0;    ///< The batch's index in the list that plan() was given.
  int32_t feature = 0;  ///< The feature at fault, or the first feature of a full table.
  /// The index of the bad offset or the bad id. For a full table, the number of slots needed.
  int64_t position = 0;
  int64_t value = 0;  ///< The bad offset or the bad id. For a full table, the slots that it has.
};

/// The exception that every call throws. Its message names the value at fault.
class Error : public std::runtime_error {
 public:
  /// Makes an error whose `what()` is `message`.
  Error(ErrorKind kind, const std::string& message, const Fault& fault = {})
      : std::runtime_error(message), kind_(kind), fault_(fault) {}

  /// Returns what went wrong.
  ErrorKind kind() const { return kind_; }
  /// Returns where. It is meaningful only for bad ids, bad offsets and full tables.
  const Fault& fault() const { return fault_; }

 private:
  ErrorKind kind_;
  Fault fault_;
};

namespace detail {

std::string to_text(float value);

// Concatenates strings and numbers.
template <class... Parts>
std::string join(const Parts&... parts) {
  std::string text;
  const auto append = [&text](const auto& part) {
    using Part = std::decay_t<decltype(part)>;
    if constexpr (std::is_integral_v<Part>) {
      text += std::to_string(part);
    } else if constexpr (std::is_floating_point_v<Part>) {
      text += to_text(part);
    } else {
      text += std::string_view(part);
    }
  };
  (append(parts), ...);
  return text;
}

// The message is built only on failure, so a passing check does not allocate.
template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw Error(ErrorKind::argument, join(message...));
}

template <class... Parts>
void require_range(int64_t value, int64_t least, int64_t most, const Parts&... what) {
  require(value >= least && value <= most, what..., " is ", value, ", but must be from ", least,
          " to ", most);
}

}  // namespace detail
}  // namespace rowgrad
