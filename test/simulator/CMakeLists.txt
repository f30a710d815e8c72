# The GPU kernels, compiled for the lane simulator.
find_package(Boost CONFIG REQUIRED COMPONENTS context)
include(${PROJECT_SOURCE_DIR}/src/gpu/Sources.cmake)

add_library(
  rowgrad_simulator STATIC
  access.cpp devices.cpp fiber.cpp heap.cpp meter.cpp runtime.cpp scheduler.cpp traffic.cpp
  ${ROWGRAD_GPU_SOURCES} ${PROJECT_SOURCE_DIR}/src/hip/tuned.cpp)
target_include_directories(rowgrad_simulator PUBLIC . .. ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(rowgrad_simulator PUBLIC rowgrad_kit Boost::context)
rowgrad_compile_options(rowgrad_simulator)
target_compile_options(rowgrad_simulator PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O2>)

rowgrad_add_tests(simulator_tests checks_test.cpp gate_test.cpp main.cpp step_test.cpp traffic_test.cpp
                  tuned_test.cpp)
target_link_libraries(simulator_tests PRIVATE rowgrad_behaviour_objects rowgrad_simulator)

add_executable(simulator_counts traffic_main.cpp)
target_link_libraries(simulator_counts PRIVATE rowgrad_simulator)
rowgrad_compile_options(simulator_counts)
