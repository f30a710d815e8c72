// Loads and stores of quads, which are four adjacent elements of a row, in any dtype.
//
// A load has two halves. `request` starts it and leaves raw Bits, and `widen` waits for them and
// makes floats. Each call takes several quads, so that their loads are in flight together and the
// format is tested once for all of them.
#pragma once

#include "gpu/lanes.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

using gpu::Reuse;

struct alignas(16) Quad {
  float of[4];

  static ROWGRAD_DEVICE Quad all(float value) { return {{value, value, value, value}}; }

  ROWGRAD_DEVICE void operator+=(const Quad& other) {
    unrolled<4>([&](int e) { of[e] += other.of[e]; });
  }
  ROWGRAD_DEVICE void operator*=(float factor) {
    unrolled<4>([&](int e) { of[e] *= factor; });
  }
  // Puts `filler` in the elements from `count` on.
  ROWGRAD_DEVICE void keep(int count, float filler) {
    unrolled<4>([&](int e) { of[e] = e < count ? of[e] : filler; });
  }
  ROWGRAD_DEVICE float add_pairs() const { return (of[0] + of[1]) + (of[2] + of[3]); }
};

// A quad as it lies in memory. With 16-bit elements it takes only the first two words.
using Bits = gpu::Words<16>;

template <int Bytes>
ROWGRAD_DEVICE Bits pad_bits(const gpu::Words<Bytes>& data) {
  Bits bits{};
  unrolled<Bytes / 4>([&](int word) { bits.words[word] = data.words[word]; });
  return bits;
}

// Where a lane's quad lies: `quads` quads past `origin`. An inactive lane neither loads nor stores.
struct Place {
  uintptr_t origin;
  uint32_t quads;
  bool is_active;
  int count;  // the elements from here to the end of the row

  static ROWGRAD_DEVICE Place at(uintptr_t address, int count) {
    return {address, 0, count > 0, count};
  }

  ROWGRAD_DEVICE bool has(int element) const { return is_active && element < count; }
  // The element's size is a constant so that this is one multiply-add.
  template <int ElementBytes>
  ROWGRAD_DEVICE void* address(int element = 0) const {
    return reinterpret_cast<void*>(origin + uint64_t{quads} * (uint64_t{4} * ElementBytes) +
                                   static_cast<uint64_t>(element) * ElementBytes);
  }
};

// Unsigned, so that a product with it needs no sign extension.
ROWGRAD_DEVICE uint32_t element_bytes(DType dtype) { return dtype_bytes(dtype); }

ROWGRAD_DEVICE uintptr_t address_of_column(uintptr_t origin, DType dtype, int column) {
  return origin + uint64_t{element_bytes(dtype)} * static_cast<uint32_t>(column);
}

template <DType Value>
using Constant = std::integral_constant<DType, Value>;

// Calls visit(dtype) with a constant, so that a loop in it has no choices to make.
template <class Visit>
ROWGRAD_DEVICE void with_dtype(DType dtype, const Visit& visit) {
  if (dtype == DType::fp32) return visit(Constant<DType::fp32>{});
  dtype == DType::fp16 ? visit(Constant<DType::fp16>{}) : visit(Constant<DType::bf16>{});
}

struct Format {
  DType dtype;
  bool is_whole;  // each quad is aligned and lies inside its row, so it moves in one access
};

// Most kernels are compiled in two forms. The lean form relies on whole quads, and on rows that
// start within 2^32 quads of their origin, so an address costs one shuffle and one multiply-add.
// The general form takes the other tables, in a launch of its own.
struct Forms {
  bool is_aligned;  // whether the call's buffers suit it; TableLayout::is_lean covers the table

  static bool suits(const void* data, int64_t stride = 0) {
    return reinterpret_cast<uintptr_t>(data) % 16 == 0 && stride % 4 == 0;
  }

  ROWGRAD_INLINE bool is_lean(const TableLayout& table) const {
    return is_aligned && table.is_lean;
  }
};

// Calls visit(true_type) if some table is lean, and visit(false_type) if some is not.
template <class IsLean, class Visit>
void for_each_form(const Layout& layout, const IsLean& is_lean, const Visit& visit) {
  bool needed[2] = {};
  for (const TableLayout& table : layout.tables) needed[is_lean(table) ? 1 : 0] = true;
  if (needed[1]) visit(std::true_type{});
  if (needed[0]) visit(std::false_type{});
}

// How much of a row is left from a lane's quad on.
struct Room {
  int count;       // in elements
  uint32_t limit;  // 0 if none, else ~0, so `start < limit` tests for both a row and a column

  static ROWGRAD_DEVICE Room whole() { return {4, ~0u}; }
  // `opaque` keeps the compiler from splitting that test in two again. Without it and the votes in
  // Source and Gradients, updates take up to 5% more instructions on sm_90.
  static ROWGRAD_DEVICE Room of(int left) { return {left, opaque(left > 0 ? ~0u : 0)}; }
};

// Where a row starts, counted from some origin, or by default no row at all. It is what a leader
// passes to its group, so the lean form keeps it in one word, as a number of quads.
template <bool Lean>
class Start {
 public:
  Start() = default;
  ROWGRAD_DEVICE explicit Start(int64_t elements)
      : units_(static_cast<Units>(elements >> (Lean ? 2 : 0))) {}

  ROWGRAD_DEVICE bool is_present() const { return units_ != none; }
  ROWGRAD_DEVICE bool is_odd() const { return !Lean && is_present() && units_ % 4 != 0; }

  ROWGRAD_DEVICE uintptr_t address(uintptr_t origin, DType dtype) const {
    const uint32_t unit = element_bytes(dtype) * (Lean ? 4 : 1);
    return origin + uint64_t{units_} * unit;
  }

  ROWGRAD_DEVICE Place place(uintptr_t origin, DType dtype, const Room& room) const {
    if constexpr (Lean) {
      return {origin, units_, units_ < room.limit, room.count};
    } else {
      return Place::at(address(origin, dtype), is_present() ? room.count : 0);
    }
  }

 private:
  using Units = std::conditional_t<Lean, uint32_t, uint64_t>;
  static constexpr Units none = ~Units{0};

  Units units_ = none;
};

// Rows at equal distances: a table, its state, or an output.
struct Matrix {
  uintptr_t origin;
  uint32_t stride;
  Format format;

  // Pass `is_whole` to skip the test of alignment where it is known to pass.
  ROWGRAD_DEVICE Matrix(const void* base, const RowLayout& rows, int32_t width, DType dtype,
                        bool is_whole = false)
      : origin(reinterpret_cast<uintptr_t>(base) + rows.offset * element_bytes(dtype)),
        stride(static_cast<uint32_t>(rows.stride)),
        format{dtype, is_whole || ((origin & (4 * element_bytes(dtype) - 1)) == 0 &&
                                   (stride | width) % 4 == 0)} {}

  ROWGRAD_DEVICE uintptr_t address(uint64_t row, uint32_t column) const {
    return origin + (row * stride + column) * element_bytes(format.dtype);
  }
};

// Starts the loads. What lies past the end of a row loads as zeros.
template <Reuse Hint, int S>
ROWGRAD_DEVICE void request(Format format, const Place (&places)[S], Bits (&bits)[S]) {
  const auto each = [&](const auto& load) {
    return [&] { unrolled<S>([&](int q) { bits[q] = load(places[q]); }); };
  };
  const auto floats = [](const Place& place) {
    return load_if<16, Hint>(place.is_active, place.address<4>());
  };
  const auto halves = [](const Place& place) {
    return pad_bits(load_if<8, Hint>(place.is_active, place.address<2>()));
  };
  const auto odd_floats = [](const Place& place) {
    const auto word = [&](int e) { return load_if<4>(place.has(e), place.address<4>(e)).words[0]; };
    return Bits{{word(0), word(1), word(2), word(3)}};
  };
  const auto odd_halves = [](const Place& place) {
    const auto half = [&](int e) { return load_if<2>(place.has(e), place.address<2>(e)).words[0]; };
    return Bits{{half(0) | half(1) << 16, half(2) | half(3) << 16, 0, 0}};
  };
  unrolled<S>([&](int q) { bits[q] = {}; });
  const bool is_fp32 = format.dtype == DType::fp32;
  either(
      format.is_whole, [&] { either(is_fp32, each(floats), each(halves)); },
      [&] { either(is_fp32, each(odd_floats), each(odd_halves)); });
}

template <int S>
ROWGRAD_DEVICE void widen(DType dtype, const Bits (&bits)[S], Quad (&values)[S]) {
  unrolled<S>([&](int q) { values[q] = bit_cast<Quad>(bits[q]); });
  if (dtype == DType::fp32) return;
  const auto each = [&](const auto& convert) {
    unrolled<S>([&](int q) {
      const auto pairs = bit_cast<Bits>(values[q]);
      unrolled<4>([&](int e) { values[q].of[e] = convert(pairs.words[e / 2], e % 2 == 1); });
    });
  };
  either(
      dtype == DType::fp16,
      [&] { each([](uint32_t pair, bool is_high) { return half_to_float(pair, is_high); }); },
      [&] {
        each([](uint32_t pair, bool is_high) {
          return as_float(is_high ? pair & ~0xffffu : pair << 16);
        });
      });
}

template <Reuse Hint, int S>
ROWGRAD_DEVICE void load(Format format, const Place (&places)[S], Quad (&values)[S]) {
  Bits bits[S];
  request<Hint>(format, places, bits);
  widen(format.dtype, bits, values);
}

// Packs the 16 bits that round(quad, element) returns for each element.
template <int S, class Round>
ROWGRAD_DEVICE void pack_halves(Bits (&bits)[S], const Round& round) {
  unrolled<S>([&](int q) {
    bits[q] = {{round(q, 0) | round(q, 1) << 16, round(q, 2) | round(q, 3) << 16, 0, 0}};
  });
}

// Rounds to the nearest value of `dtype`.
template <int S>
ROWGRAD_DEVICE void narrow(DType dtype, const Quad (&values)[S], Bits (&bits)[S]) {
  if (dtype == DType::fp32) {
    unrolled<S>([&](int q) { bits[q] = bit_cast<Bits>(values[q]); });
  } else if (dtype == DType::fp16) {
    unrolled<S>([&](int q) {
      const float* const of = values[q].of;
      bits[q] = {{floats_to_halves(of[0], of[1]), floats_to_halves(of[2], of[3]), 0, 0}};
    });
  } else {
    pack_halves(bits,
                [&](int q, int e) { return round_nearest(Tag<BFloat16>{}, values[q].of[e]); });
  }
}

template <Reuse Hint, int S>
ROWGRAD_DEVICE void store(Format format, const Place (&places)[S], const Bits (&bits)[S]) {
  const auto each = [&](const auto& put) {
    unrolled<S>([&](int q) { put(places[q], bits[q].words); });
  };
  if (format.is_whole && format.dtype == DType::fp32) {
    unrolled<S>([&](int q) {
      store_if<16, Hint>(places[q].is_active, places[q].template address<4>(), bits[q]);
    });
  } else if (format.is_whole) {
    each([](const Place& place, const uint32_t* words) {
      store_if<8, Hint>(place.is_active, place.address<2>(), {{words[0], words[1]}});
    });
  } else if (format.dtype == DType::fp32) {
    each([](const Place& place, const uint32_t* words) {
      unrolled<4>([&](int e) { store_if<4>(place.has(e), place.address<4>(e), {{words[e]}}); });
    });
  } else {
    each([](const Place& place, const uint32_t* words) {
      unrolled<4>([&](int e) {
        store_if<2>(place.has(e), place.address<2>(e), {{words[e / 2] >> (e % 2 * 16)}});
      });
    });
  }
}

template <Reuse Hint, int S>
ROWGRAD_DEVICE void store(Format format, const Place (&places)[S], const Quad (&values)[S]) {
  Bits bits[S];
  narrow(format.dtype, values, bits);
  store<Hint>(format, places, bits);
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
