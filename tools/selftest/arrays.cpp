#include "selftest/arrays.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#ifndef __has_feature
#define __has_feature(name) 0
#endif

namespace rowgrad::selftest {
namespace {

// AddressSanitizer also sees stray reads, which a guard would hide from it.
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
constexpr int64_t guard_bytes = 0;
#else
constexpr int64_t guard_bytes = 64;
#endif

template <class T>
T load_as(const std::byte* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

float load(const std::byte* source, DType dtype) {
  if (dtype == DType::fp32) return load_as<float>(source);
  return dtype == DType::fp16 ? to_float(load_as<Half>(source))
                              : to_float(load_as<BFloat16>(source));
}

void store(std::byte* target, DType dtype, float value) {
  if (dtype == DType::fp32) {
    std::memcpy(target, &value, sizeof value);
    return;
  }
  const uint16_t bits = dtype == DType::fp16 ? to_half(value).bits : to_bfloat16(value).bits;
  std::memcpy(target, &bits, sizeof bits);
}

// Calls visit(index without gaps, first byte) for each element.
template <class Visit>
void for_each_element(const Region& region, Visit visit) {
  for (int64_t row = 0; row < region.rows; ++row) {
    for (int64_t column = 0; column < region.width; ++column) {
      visit(row * region.width + column,
            (region.offset + row * region.stride + column) * size_of(region.dtype));
    }
  }
}

int64_t end_byte(const Region& region) {
  const int64_t span = region.rows == 0 ? 0 : (region.rows - 1) * region.stride + region.width;
  return (region.offset + span) * size_of(region.dtype);
}

int64_t count_stray(const std::vector<std::byte>& bytes) {
  return detail::count_of(bytes) - std::count(bytes.begin(), bytes.end(), poison);
}

}  // namespace

float poison_value(DType dtype) {
  return load(std::array{poison, poison, poison, poison}.data(), dtype);
}

Guarded::Guarded(const Context& context, int64_t size, int64_t lead)
    : buffer_(context, std::vector<std::byte>(guard_bytes + lead + size + guard_bytes, poison)),
      front_(guard_bytes + lead),
      size_(size) {}

int64_t Guarded::stray_bytes() const {
  return count_stray(buffer_.read(0, front_)) +
         count_stray(buffer_.read(front_ + size_, guard_bytes));
}

Arrays::Arrays(const Context& context, std::vector<Region> regions, const TableValues& values,
               int64_t least_bytes)
    : regions_(std::move(regions)) {
  for (const Region& region : regions_) least_bytes = std::max(least_bytes, end_byte(region));
  bytes_ = Guarded(context, least_bytes);
  std::vector<std::byte> bytes(least_bytes, poison);
  for (size_t index = 0; index < values.size(); ++index) {
    const Region& region = regions_.at(index);
    detail::require(detail::count_of(values[index]) == region.rows * region.width, "there are ",
                    values[index].size(), " values for ", region.rows, " rows of ", region.width);
    for_each_element(region, [&](int64_t element, int64_t at) {
      store(&bytes[at], region.dtype, values[index][element]);
    });
  }
  bytes_.write(bytes);
}

Arrays::Arrays(const Context& context, const Format& format, const detail::Shape& shape,
               const TableValues& values)
    : Arrays(context,
             {Region{format.dtype, format.lead, shape.rows, shape.width,
                     shape.width + (shape.flat ? 0 : format.gap)}},
             values) {}

Span<float> Arrays::as_floats() {
  return {reinterpret_cast<float*>(bytes_.data()), bytes_.size() / size_of(DType::fp32)};
}

Output Arrays::as_rows() {
  const Region& region = regions_.at(0);
  const int64_t element = size_of(region.dtype);
  return {bytes_.data() + region.offset * element, bytes_.size() / element - region.offset,
          region.dtype, region.stride == region.width ? 0 : region.stride};
}

TableValues Arrays::read() const {
  const std::vector<std::byte> bytes = bytes_.read();
  TableValues values;
  for (const Region& region : regions_) {
    Floats& rows = values.emplace_back(region.rows * region.width);
    for_each_element(region, [&](int64_t element, int64_t at) {
      rows[element] = load(&bytes[at], region.dtype);
    });
  }
  return values;
}

int64_t Arrays::stray_bytes() const {
  std::vector<std::byte> bytes = bytes_.read();
  for (const Region& region : regions_) {
    for_each_element(region, [&](int64_t, int64_t at) {
      std::fill_n(&bytes[at], size_of(region.dtype), poison);
    });
  }
  return count_stray(bytes) + bytes_.stray_bytes();
}

}  // namespace rowgrad::selftest
