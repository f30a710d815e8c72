find_package(benchmark 1.7 REQUIRED)
find_package(OpenMP COMPONENTS CXX)

add_library(rowgrad_floor STATIC floor.cpp)
target_link_libraries(rowgrad_floor
  PUBLIC rowgrad_kit
  PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
target_include_directories(rowgrad_floor PRIVATE ${PROJECT_SOURCE_DIR}/src)
rowgrad_compile_options(rowgrad_floor)
# A slow floor would flatter the kernels, and GCC vectorises it fully only at this level.
target_compile_options(rowgrad_floor PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>)

# Google Benchmark wants a unit on times from 1.8, and refuses one before.
set(seconds "")
if(benchmark_VERSION VERSION_GREATER_EQUAL 1.8)
  set(seconds s)
endif()

add_executable(rowgrad_bench main.cpp summary.cpp timer.cpp)
target_link_libraries(rowgrad_bench PRIVATE rowgrad_floor rowgrad_kit_gpu benchmark::benchmark)
target_compile_definitions(rowgrad_bench PRIVATE ROWGRAD_SECONDS_SUFFIX="${seconds}")
rowgrad_compile_options(rowgrad_bench)

add_executable(rowgrad_sweep sweep.cpp)
target_link_libraries(rowgrad_sweep PRIVATE rowgrad_floor)
rowgrad_compile_options(rowgrad_sweep)

add_executable(rowgrad_bench_keyed
  keyed/cache.cpp keyed/cliffs.cpp keyed/main.cpp keyed/mapped.cpp keyed/steps.cpp)
target_link_libraries(rowgrad_bench_keyed PRIVATE rowgrad_kit)
rowgrad_compile_options(rowgrad_bench_keyed)

add_library(rowgrad_virtual_cores STATIC virtual_cores.cpp)
target_include_directories(rowgrad_virtual_cores PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(rowgrad_virtual_cores PUBLIC rowgrad_kit)
rowgrad_compile_options(rowgrad_virtual_cores)

add_executable(rowgrad_scaling scaling.cpp)
target_link_libraries(rowgrad_scaling PRIVATE rowgrad_virtual_cores)
rowgrad_compile_options(rowgrad_scaling)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_executable(rowgrad_files_bench files.cpp)
  target_link_libraries(rowgrad_files_bench PRIVATE rowgrad_kit)
  rowgrad_compile_options(rowgrad_files_bench)
endif()

if(ROWGRAD_BUILD_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  add_executable(rowgrad_bench_test bench_test.cpp)
  target_link_libraries(rowgrad_bench_test PRIVATE rowgrad_floor GTest::gtest_main)
  rowgrad_compile_options(rowgrad_bench_test)
  add_test(NAME bench.floor_and_cache_models COMMAND rowgrad_bench_test)

  add_test(NAME bench.sweep COMMAND rowgrad_sweep batch)
  set_tests_properties(bench.sweep PROPERTIES PASS_REGULAR_EXPRESSION "\n16384 +[0-9]")

  # Each part checks that its tables did what it claims to measure, and churn comes last.
  add_test(NAME bench.keyed COMMAND rowgrad_bench_keyed --scale=0.004 --rounds=1)
  set_tests_properties(bench.keyed PROPERTIES
    PASS_REGULAR_EXPRESSION "\nkaggle +full +lfu +[0-9].*\nlfu +32000 +[0-9]")

  if(TARGET rowgrad_files_bench)
    add_test(NAME bench.files COMMAND rowgrad_files_bench . --scale=0.002 kaggle)
    set_tests_properties(bench.files PROPERTIES PASS_REGULAR_EXPRESSION "\nkaggle +1 +[0-9]"
                         SKIP_REGULAR_EXPRESSION "the pages stay resident")
  endif()

  # Without Highway there are no threads to play.
  if(ROWGRAD_HIGHWAY_FROM)
    add_executable(rowgrad_virtual_cores_test virtual_cores_test.cpp)
    target_link_libraries(rowgrad_virtual_cores_test PRIVATE rowgrad_virtual_cores GTest::gtest_main)
    rowgrad_compile_options(rowgrad_virtual_cores_test)
    add_test(NAME bench.virtual_cores COMMAND rowgrad_virtual_cores_test)

    add_test(NAME bench.scaling COMMAND rowgrad_scaling tokens)
    set_tests_properties(bench.scaling PROPERTIES
      PASS_REGULAR_EXPRESSION "\ntokens +backward +64 +[0-9]")
  endif()

  # The summary comes last, so it shows that every workload ran and agreed with the reference.
  add_test(NAME bench.smoke
    COMMAND rowgrad_bench --scale=0.002 --rounds=1 --benchmark_min_time=0.0001${seconds})
  foreach(backend cuda hip)
    add_test(NAME bench.smoke_${backend}
      COMMAND rowgrad_bench --backend=${backend} --scale=0.002 --rounds=1
              --benchmark_min_time=0.0001${seconds})
  endforeach()
  set_tests_properties(bench.smoke bench.smoke_cuda bench.smoke_hip PROPERTIES
    PASS_REGULAR_EXPRESSION "\ntokens +[0-9].*hot_row / uniform: [0-9]"
    SKIP_REGULAR_EXPRESSION "rowgrad_bench: skipped")
endif()
