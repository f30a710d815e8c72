# Each platform compiles these itself: see platform.hpp.
set(ROWGRAD_GPU_SOURCES
  forward.cpp gradients.cpp key_order.cpp long_rows.cpp map.cpp plan.cpp sample_weights.cpp
  sort_keys.cpp update.cpp)
list(TRANSFORM ROWGRAD_GPU_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
