# Tests of what surrounds the GPU kernels: the vendors' runtimes, the targets, and the inspection.
find_package(GTest REQUIRED)
include(${PROJECT_SOURCE_DIR}/test/programs/ProgramTests.cmake)

rowgrad_add_tests(vendor_runtime_tests vendor_runtime_test.cpp)
target_include_directories(vendor_runtime_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(vendor_runtime_tests PRIVATE GTest::gtest_main)

rowgrad_program_tests(gpu_targets rowgrad_command)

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
  add_test(NAME device_code.tuned COMMAND python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/tuned_checks.py)
  set_tests_properties(device_code.tuned PROPERTIES
                       ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR}/scripts)
endif()
