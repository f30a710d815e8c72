#pragma once

#include <cstdint>
#include <string>

#include "rowgrad/detail/layout.hpp"

namespace rowgrad::detail {

// "table 3", or "table 3 ('users')".
std::string table_label(const Layout& layout, int64_t table);

}  // namespace rowgrad::detail
