# The workloads and their buffers. This needs only rowgrad, so that tests and tools can link it.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS workloads.ini)
file(READ workloads.ini definitions)
file(CONFIGURE OUTPUT workloads_ini.inc CONTENT "R\"ini(@definitions@)ini\"\n" @ONLY)

find_package(Threads REQUIRED)
add_library(rowgrad_workloads STATIC fixture.cpp generate.cpp runner.cpp samples.cpp workload.cpp)
target_include_directories(rowgrad_workloads
  PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..
  PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(rowgrad_workloads PUBLIC rowgrad PRIVATE Threads::Threads)
rowgrad_compile_options(rowgrad_workloads)
