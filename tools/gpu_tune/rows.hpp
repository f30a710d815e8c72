// A row of a back end's tuning table as plain numbers, and the rows worth trying beside it.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <vector>

#include "gpu/tuning.hpp"

namespace rowgrad::gpu_tune {

inline constexpr std::array field_names{
    "rows_in_flight", "sum_blocks",   "row_blocks", "state_blocks", "streams",        "busy_waves",
    "most_blocks",    "wave_lookups", "wave_runs",  "wave_turns",   "cache_megabytes"};
inline constexpr size_t compiled_fields = 5;  // the first ones, which are compiled into the kernels

using Row = std::array<int, field_names.size()>;

Row row_of(const detail::gpu::Tuning& tuning);
detail::gpu::Tuning tuning_of(const Row& row);

// Spells the compiled fields, as in "4_5_4_3_1". Rows that agree in them share their kernels.
std::string kernels_of(const Row& row);
// Lists the fields that differ, as in "wave_runs=8 wave_turns=4".
std::string changes(const Row& row, const Row& current);
// Spells the row as the table's source does.
std::string table_line(const std::string& architecture, const Row& row);

// Each variant changes one field. `only` lists FIELD or FIELD=VALUE between commas, or is empty for
// all fields.
std::vector<Row> variants_of(const Row& current, const std::string& only);

}  // namespace rowgrad::gpu_tune
