#include "checked/mirror.hpp"

#include <sys/mman.h>

#include <cmath>
#include <cstdio>
#include <cstring>

#include "core/batch.hpp"
#include "core/scalar_lanes.hpp"

namespace rowgrad::detail {
namespace {

std::string show(const Mirror::Range& range, const void* data, int64_t index) {
  if (!range.dtype) return std::to_string(index_at(data, range.element_bytes == 8, index));
  const float value = scalar::load(data, *range.dtype, index);
  if (std::isnan(value)) return "nan";
  char text[32];
  std::snprintf(text, sizeof text, "%.9g", static_cast<double>(value));
  return text;
}

}  // namespace

Mirror::Mirror(const Memory& memory, Queue queue, const void* real, int64_t bytes, const char* name)
    : memory_(memory),
      queue_(queue),
      real_(static_cast<std::byte*>(const_cast<void*>(real))),
      name_(name),
      host_(nullptr, Unmap{static_cast<size_t>(bytes) + 1}) {
  if (real == nullptr) return;
  void* const mapped = mmap(nullptr, host_.get_deleter().bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) {
    throw Error(ErrorKind::unavailable, join("checked: cannot map ", bytes, " bytes for ", name));
  }
  host_.reset(static_cast<std::byte*>(mapped));
}

void Mirror::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

void Mirror::copy(const Range& range) {
  if (real_ == nullptr || range.count == 0) return;
  const int64_t at = range.first * range.element_bytes;
  const int64_t bytes = range.count * range.element_bytes;
  memory_.read(queue_, real_ + at, data() + at, bytes);
  original_.insert(original_.end(), data() + at, data() + at + bytes);
  ranges_.push_back(range);
}

std::optional<std::string> Mirror::first_difference() const {
  std::vector<std::byte> actual;
  for (const Range& range : ranges_) {
    const int64_t unit = range.element_bytes;
    const std::byte* const expected = data() + range.first * unit;
    actual.resize(range.count * unit);
    memory_.read(queue_, real_ + range.first * unit, actual.data(), count_of(actual));
    for (int64_t index = 0; index < range.count; ++index) {
      if (std::memcmp(&actual[index * unit], expected + index * unit, unit) == 0) continue;
      // Nine digits tell any two floats apart, but for NaNs.
      const std::string got = show(range, actual.data(), index);
      const std::string wanted = show(range, expected, index);
      if (got == wanted) continue;
      const std::string place =
          range.table < 0 ? join("element ", range.first + index)
                          : join("table ", range.table, ", row ", range.row, ", column ", index);
      return join(name_, ", ", place, " is ", got, ", but the reference gives ", wanted);
    }
  }
  return std::nullopt;
}

void Mirror::restore() const {
  const std::byte* next = original_.data();
  for (const Range& range : ranges_) {
    const int64_t bytes = range.count * range.element_bytes;
    memory_.write(queue_, real_ + range.first * range.element_bytes, next, bytes);
    next += bytes;
  }
}

}  // namespace rowgrad::detail
