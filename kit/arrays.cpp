#include "kit/arrays.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <utility>

#ifndef __has_feature
#define __has_feature(name) 0
#endif

namespace rowgrad::kit {
namespace {

// This is prime, so that rows do not line up with the pattern of fill_randomly.
constexpr int64_t pattern_values = 262139;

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

int64_t byte_of(const Region& region, int64_t row, int64_t column = 0) {
  return (region.offset + row * region.stride + column) * size_of(region.dtype);
}

int64_t end_byte(const Region& region) {
  return region.rows == 0 ? byte_of(region, 0) : byte_of(region, region.rows - 1, region.width);
}

int64_t count_stray(const std::vector<std::byte>& bytes) {
  return detail::count_of(bytes) - std::count(bytes.begin(), bytes.end(), poison);
}

}  // namespace

#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
int64_t guard_bytes(Use) { return 0; }
#else
int64_t guard_bytes(Use use) {
  if (std::getenv("ROWGRAD_KIT_NO_GUARDS") != nullptr) return 0;
  // A guard of a whole page leaves each row where it would lie in a page without one.
  return use == Use::timing ? 4096 : 64;
}
#endif

float poison_value(DType dtype) {
  return load(std::array{poison, poison, poison, poison}.data(), dtype);
}

Guarded::Guarded(const Context& context, int64_t size, int64_t lead, Use use)
    : buffer_(context, lead + size + 2 * guard_bytes(use)),
      front_(guard_bytes(use) + lead),
      size_(size) {
  if (use == Use::checking) {
    buffer_.write(std::vector<std::byte>(buffer_.size(), poison));
  } else {
    buffer_.write(std::vector<std::byte>(front_, poison));
    write(std::vector<std::byte>(guard_bytes(use), poison), size);
  }
}

int64_t Guarded::stray_bytes() const {
  const int64_t end = front_ + size_;
  return count_stray(buffer_.read(0, front_)) +
         count_stray(buffer_.read(end, buffer_.size() - end));
}

Arrays::Arrays(const Context& context, std::vector<Region> regions, const TableValues& values,
               int64_t least_bytes, Use use)
    : regions_(std::move(regions)) {
  for (const Region& region : regions_) least_bytes = std::max(least_bytes, end_byte(region));
  bytes_ = Guarded(context, least_bytes, 0, use);
  if (values.empty()) return;
  std::vector<std::byte> bytes(least_bytes, poison);
  for (size_t index = 0; index < values.size(); ++index) {
    const Region& region = regions_.at(index);
    detail::require(detail::count_of(values[index]) == region.rows * region.width, "there are ",
                    values[index].size(), " values for ", region.rows, " rows of ", region.width);
    const float* value = values[index].data();
    for (int64_t row = 0; row < region.rows; ++row) {
      for (int64_t column = 0; column < region.width; ++column) {
        store(&bytes[byte_of(region, row, column)], region.dtype, *value++);
      }
    }
  }
  bytes_.write(bytes);
}

Arrays::Arrays(const Context& context, const Format& format, const detail::Shape& shape,
               const TableValues& values)
    : Arrays(context,
             {Region{format.dtype, format.lead, shape.rows, shape.width,
                     shape.width + (shape.flat ? 0 : format.gap)}},
             values) {}

void Arrays::fill_randomly(Random& random, Range range, const DeviceCopy& copy) {
  const DType dtype = regions_.at(0).dtype;
  for (const Region& region : regions_) {
    detail::require(region.dtype == dtype, "a random pattern needs tables of one dtype");
  }
  const int64_t size = bytes_.size();
  std::vector<std::byte> pattern(std::min(size, pattern_values * size_of(dtype)));
  for (size_t at = 0; at < pattern.size(); at += size_of(dtype)) {
    const double value = range.least + random.fraction() * (range.most - range.least);
    store(&pattern[at], dtype, static_cast<float>(value));
  }
  for (int64_t filled = 0, count = 0; filled < size; filled += count) {
    if (filled > 0 && copy) {  // doubles what the device has already
      count = std::min(filled, size - filled);
      copy(bytes_.data() + filled, bytes_.data(), count);
    } else {
      count = std::min(detail::count_of(pattern), size - filled);
      pattern.resize(count);
      bytes_.write(pattern, filled);
    }
  }
}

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
    float* value = values.emplace_back(region.rows * region.width).data();
    for (int64_t row = 0; row < region.rows; ++row) {
      for (int64_t column = 0; column < region.width; ++column) {
        *value++ = load(&bytes[byte_of(region, row, column)], region.dtype);
      }
    }
  }
  return values;
}

int64_t Arrays::stray_bytes() const {
  std::vector<std::byte> bytes = bytes_.read();
  for (const Region& region : regions_) {
    for (int64_t row = 0; row < region.rows; ++row) {
      std::fill_n(bytes.data() + byte_of(region, row), region.width * size_of(region.dtype),
                  poison);
    }
  }
  return count_stray(bytes) + bytes_.stray_bytes();
}

}  // namespace rowgrad::kit
