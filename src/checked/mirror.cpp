#include "checked/mirror.hpp"

#include <sys/mman.h>

#include <cmath>
#include <cstdio>
#include <cstring>

#include "core/batch.hpp"
#include "core/scalar_lanes.hpp"

namespace rowgrad::detail {
namespace {

std::string show(const Mirror::Stretch& stretch, const void* data, int64_t index) {
  if (!stretch.dtype) return std::to_string(index_at(data, stretch.element_bytes == 8, index));
  const float value = scalar::load(data, *stretch.dtype, index);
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

void Mirror::copy(const Stretch& stretch) {
  if (real_ == nullptr || stretch.count == 0) return;
  const int64_t at = stretch.first * stretch.element_bytes;
  const int64_t bytes = stretch.count * stretch.element_bytes;
  memory_.read(queue_, real_ + at, data() + at, bytes);
  original_.insert(original_.end(), data() + at, data() + at + bytes);
  stretches_.push_back(stretch);
}

std::optional<std::string> Mirror::first_difference() const {
  std::vector<std::byte> actual;
  for (const Stretch& stretch : stretches_) {
    const int64_t unit = stretch.element_bytes;
    const std::byte* const expected = data() + stretch.first * unit;
    actual.resize(stretch.count * unit);
    memory_.read(queue_, real_ + stretch.first * unit, actual.data(), count_of(actual));
    for (int64_t index = 0; index < stretch.count; ++index) {
      if (std::memcmp(&actual[index * unit], expected + index * unit, unit) == 0) continue;
      // Nine digits tell any two floats apart, but for NaNs.
      const std::string got = show(stretch, actual.data(), index);
      const std::string wanted = show(stretch, expected, index);
      if (got == wanted) continue;
      const std::string place = stretch.table < 0 ? join("element ", stretch.first + index)
                                                  : join("table ", stretch.table, ", row ",
                                                         stretch.row, ", column ", index);
      return join(name_, ", ", place, " is ", got, ", but the reference gives ", wanted);
    }
  }
  return std::nullopt;
}

void Mirror::restore() const {
  const std::byte* next = original_.data();
  for (const Stretch& stretch : stretches_) {
    const int64_t bytes = stretch.count * stretch.element_bytes;
    memory_.write(queue_, real_ + stretch.first * stretch.element_bytes, next, bytes);
    next += bytes;
  }
}

}  // namespace rowgrad::detail
