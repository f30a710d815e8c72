if(NOT TARGET rowgrad_hardware)
  add_subdirectory(${PROJECT_SOURCE_DIR}/bench/hardware hardware)
endif()

add_library(rowgrad_gpu_checks STATIC cases.cpp checker.cpp report.cpp timing.cpp)
target_link_libraries(rowgrad_gpu_checks PUBLIC rowgrad_hardware rowgrad_selftest)
rowgrad_compile_options(rowgrad_gpu_checks)

add_executable(rowgrad_gpu_check main.cpp)
target_link_libraries(rowgrad_gpu_check PRIVATE rowgrad_gpu_checks)
rowgrad_compile_options(rowgrad_gpu_check)

if(ROWGRAD_BUILD_TESTS)
  include(${PROJECT_SOURCE_DIR}/test/programs/ProgramTests.cmake)
  rowgrad_program_tests(gpu_check rowgrad_gpu_check)
endif()
