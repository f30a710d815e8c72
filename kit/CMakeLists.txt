# What the tests, the tools and the benchmarks have in common. It needs only the library.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS workloads.ini)
file(READ workloads.ini definitions)
file(CONFIGURE OUTPUT workloads_ini.inc CONTENT "R\"ini(@definitions@)ini\"\n" @ONLY)

find_package(Threads REQUIRED)
add_library(
  rowgrad_kit STATIC
  arguments.cpp arrays.cpp batch.cpp compare.cpp draw.cpp generate.cpp instance.cpp mapped.cpp
  problem.cpp random.cpp runner.cpp samples.cpp selftest.cpp workload.cpp)
target_include_directories(rowgrad_kit PUBLIC ${PROJECT_SOURCE_DIR}
                                       PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(rowgrad_kit PUBLIC rowgrad::rowgrad PRIVATE Threads::Threads)
rowgrad_compile_options(rowgrad_kit)

# Timing and graph capture on a GPU. It is a library apart because it links the vendors' runtimes.
add_library(rowgrad_kit_gpu STATIC EXCLUDE_FROM_ALL gpu/gpu.cpp gpu/memory.cpp)
target_link_libraries(rowgrad_kit_gpu PUBLIC rowgrad_kit)
rowgrad_compile_options(rowgrad_kit_gpu)

foreach(language CUDA HIP)
  if(ROWGRAD_${language})
    string(TOLOWER ${language} platform)
    target_sources(rowgrad_kit_gpu PRIVATE gpu/${platform}.cpp)
    target_link_libraries(rowgrad_kit_gpu PRIVATE rowgrad::${platform})
    target_compile_definitions(rowgrad_kit_gpu PRIVATE ROWGRAD_WITH_${language})
  endif()
endforeach()
