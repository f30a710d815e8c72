# Tests of what surrounds the GPU kernels: the vendors' runtimes, the targets, and the inspection.
find_package(GTest REQUIRED)
include(${PROJECT_SOURCE_DIR}/test/programs/ProgramTests.cmake)

rowgrad_add_tests(vendor_runtime_tests vendor_runtime_test.cpp)
target_include_directories(vendor_runtime_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(vendor_runtime_tests PRIVATE GTest::gtest_main)

rowgrad_add_tests(digit_sort_tests digit_sort_test.cpp)
target_link_libraries(digit_sort_tests PRIVATE rowgrad_simulator GTest::gtest_main)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # It does not link rowgrad, which may bring a real runtime.
  add_executable(loaded_runtimes_tests loaded_runtimes_test.cpp)
  target_include_directories(loaded_runtimes_tests PRIVATE ${PROJECT_SOURCE_DIR}/include
                             ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(loaded_runtimes_tests PRIVATE
                             STAND_INS="${CMAKE_CURRENT_BINARY_DIR}/runtimes")
  target_link_libraries(loaded_runtimes_tests PRIVATE GTest::gtest_main ${CMAKE_DL_LIBS})
  rowgrad_test_options(loaded_runtimes_tests)
  gtest_discover_tests(loaded_runtimes_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
  file(CONFIGURE OUTPUT empty.cpp CONTENT "")
  foreach(major 6 7)
    set(stand_in stand_in_runtime_${major})
    add_library(${stand_in} MODULE ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
    set_target_properties(${stand_in} PROPERTIES OUTPUT_NAME amdhip64
                          LIBRARY_OUTPUT_DIRECTORY runtimes/${major})
    target_link_options(${stand_in} PRIVATE LINKER:-soname,libamdhip64.so.${major})
    add_dependencies(loaded_runtimes_tests ${stand_in})
  endforeach()
endif()

rowgrad_program_tests(cuda_toolkit rowgrad_command)
rowgrad_program_tests(gpu_targets rowgrad_command)
if(ROWGRAD_HIP)
  rowgrad_program_tests(rocm_path rowgrad_command)
endif()

# The same kernels twice: some with faults of their own, and a sound one under the wrong flags.
function(rowgrad_add_wrong_kernels language source)
  string(TOLOWER ${language} platform)
  rowgrad_device_library(wrong_kernels_${platform} ${language} ${source})
  set(ROWGRAD_${language}_FLAGS ${ARGN})
  rowgrad_device_library(wrong_flags_${platform} ${language} ${source})
  target_compile_definitions(wrong_flags_${platform} PRIVATE ROWGRAD_WRONG_FLAGS)
  add_test(NAME device_code.${platform}
           COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/device_code.sh ${PROJECT_BINARY_DIR} ${platform}
                   ${ROWGRAD_${language}_TARGETS})
endfunction()

if(ROWGRAD_CUDA AND ROWGRAD_KEEP_DEVICE_CODE)
  rowgrad_add_wrong_kernels(CUDA wrong_kernels.cu --use_fast_math)
endif()
if(ROWGRAD_HIP AND ROWGRAD_KEEP_DEVICE_CODE)
  rowgrad_add_wrong_kernels(HIP wrong_kernels.hip -ffp-contract=fast -fgpu-flush-denormals-to-zero
                            -fno-hip-fp32-correctly-rounded-divide-sqrt)
  add_test(NAME device_code.sort
           COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/sort_kernels.sh ${PROJECT_BINARY_DIR})
  if(gfx942 IN_LIST ROWGRAD_HIP_TARGETS AND ROWGRAD_HIP_BACKWARD)
    add_test(NAME device_code.tuned COMMAND python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/tuned_checks.py
                                            ${PROJECT_BINARY_DIR} $<TARGET_FILE:cdna_counts> gfx942)
    set_tests_properties(device_code.tuned PROPERTIES
                         ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR}/scripts)
  endif()
endif()
