find_package(GTest REQUIRED)
find_package(Threads REQUIRED)
include(GoogleTest)

function(rowgrad_test_options target)
  rowgrad_compile_options(${target})
  # Optimizing GoogleTest's macros fully takes longer than running them.
  target_compile_options(${target} PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
endfunction()

# The arguments after the name are sources.
function(rowgrad_add_tests name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE rowgrad_test_support)
  rowgrad_test_options(${name})
  # Threads that spin while they wait starve the tests that run beside them.
  gtest_discover_tests(
    ${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 600 ENVIRONMENT OMP_WAIT_POLICY=passive
               ENVIRONMENT_MODIFICATION ROWGRAD_BACKEND=unset:)
endfunction()

# Without GoogleTest, since the fuzzer takes it too.
add_library(rowgrad_map_trial STATIC support/map_oracle.cpp support/map_script.cpp
                                     support/map_trial.cpp)
target_include_directories(rowgrad_map_trial PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(rowgrad_map_trial PUBLIC rowgrad_kit)
rowgrad_compile_options(rowgrad_map_trial)

add_library(rowgrad_test_support STATIC support/oracle.cpp support/support.cpp)
target_include_directories(rowgrad_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(rowgrad_test_support PUBLIC rowgrad_map_trial GTest::gtest Threads::Threads)
rowgrad_test_options(rowgrad_test_support)

# These run on every kernel in the catalog. A program that adds kernels before InitGoogleTest can
# link the same objects.
add_library(
  rowgrad_behaviour_objects OBJECT
  behaviour/argument_test.cpp behaviour/data_error_test.cpp behaviour/edge_test.cpp
  behaviour/extreme_test.cpp behaviour/lookup_test.cpp behaviour/map_bits_test.cpp
  behaviour/map_contents_test.cpp behaviour/map_oracle_test.cpp behaviour/map_test.cpp
  behaviour/oracle_test.cpp behaviour/order_test.cpp behaviour/pinned_test.cpp
  behaviour/rounding_test.cpp behaviour/sequence_test.cpp behaviour/training_test.cpp
  behaviour/workspace_test.cpp)
target_link_libraries(rowgrad_behaviour_objects PUBLIC rowgrad_test_support)
rowgrad_test_options(rowgrad_behaviour_objects)

rowgrad_add_tests(behaviour_tests)
target_link_libraries(behaviour_tests PRIVATE rowgrad_behaviour_objects GTest::gtest_main)

rowgrad_add_tests(host_tests host/checked_test.cpp host/main.cpp host/manual_test.cpp
                  host/fused_test.cpp host/kit_test.cpp host/select_test.cpp host/tables_test.cpp)
target_include_directories(host_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
foreach(page files cpp gpu)
  set(path ${PROJECT_SOURCE_DIR}/docs/${page}.md)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  string(REGEX MATCH "```cpp\n([^`]*)```" fragment "${text}")
  file(CONFIGURE OUTPUT manual/${page}.inc CONTENT "@CMAKE_MATCH_1@" @ONLY)
endforeach()

# All that uses threads, so that ThreadSanitizer needs only this program.
rowgrad_add_tests(cpu_tests host/concurrency_test.cpp host/cpu_test.cpp host/map_test.cpp)
target_include_directories(cpu_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(cpu_tests PRIVATE GTest::gtest_main)

# A program of its own, since it replaces malloc.
rowgrad_add_tests(allocation_tests host/allocation_count.cpp host/allocation_test.cpp
                  host/limit_test.cpp)
target_link_libraries(allocation_tests PRIVATE GTest::gtest_main)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  rowgrad_add_tests(files_tests host/allocation_count.cpp host/files_test.cpp)
  target_include_directories(files_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(files_tests PRIVATE GTest::gtest_main)
endif()

add_subdirectory(simulator)
if(NOT ROWGRAD_BUILD_FUZZER) # the sanitizers' build has no use for it
  add_subdirectory(cdna)
endif()
add_subdirectory(gpu)
add_subdirectory(random)

add_test(NAME layers
         COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/host/layers.sh ${CMAKE_NM} ${PROJECT_SOURCE_DIR}
                 $<TARGET_OBJECTS:rowgrad_host_objects> $<TARGET_OBJECTS:rowgrad>
         COMMAND_EXPAND_LISTS)
