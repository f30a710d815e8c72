# Programs that run for as long as you let them, on every kernel and the simulated GPUs.
add_executable(property_tests properties.cpp)
target_link_libraries(property_tests PRIVATE rowgrad_map_trial rowgrad_simulator)
rowgrad_test_options(property_tests)
add_test(NAME properties COMMAND property_tests)
set_tests_properties(properties PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)

# Compiled in every build, so that the linters see it.
add_library(rowgrad_fuzzer_objects OBJECT decode.cpp fuzzer.cpp)
target_link_libraries(rowgrad_fuzzer_objects PUBLIC rowgrad_map_trial rowgrad_simulator)
rowgrad_test_options(rowgrad_fuzzer_objects)

if(ROWGRAD_BUILD_FUZZER)
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE rowgrad_fuzzer_objects)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  add_test(NAME fuzzer COMMAND fuzzer -seed=1 -runs=2000 -len_control=0 -max_len=256)
endif()
