// The limits on sizes.
#pragma once

#include <cstdint>

/// The largest sizes that every back end takes. Past them a call throws Error.
namespace rowgrad::limits {

inline constexpr int64_t width = 65536;                   ///< Elements in a table's row.
inline constexpr int64_t rows = int64_t{1} << 33;         ///< Rows in one table.
inline constexpr int64_t row_stride = int64_t{1} << 31;   ///< Elements from one row to the next.
inline constexpr int64_t elements = int64_t{1} << 56;     ///< Elements in one buffer.
inline constexpr int64_t tables = 65536;                  ///< Tables in one Tables.
inline constexpr int64_t features = int64_t{1} << 20;     ///< Features in one Tables.
inline constexpr int64_t ids = (int64_t{1} << 31) - 1;    ///< Ids in all the batches of one call.
inline constexpr int64_t bags = (int64_t{1} << 31) - 2;   ///< Bags in all the batches of one call.
inline constexpr int64_t batches = 64;                    ///< Batches in one plan.
inline constexpr int64_t slots = (int64_t{1} << 31) - 1;  ///< Slots of a keyed or cached table.
inline constexpr int64_t threads = 1024;                  ///< CPU workers in one call.

}  // namespace rowgrad::limits
