add_library(rowgrad_gpu_checks STATIC cases.cpp checker.cpp options.cpp report.cpp timing.cpp)
target_include_directories(rowgrad_gpu_checks PUBLIC ..)
target_link_libraries(rowgrad_gpu_checks PUBLIC rowgrad_kit_gpu)
rowgrad_compile_options(rowgrad_gpu_checks)

add_executable(rowgrad_gpu_check main.cpp)
target_link_libraries(rowgrad_gpu_check PRIVATE rowgrad_gpu_checks)
rowgrad_compile_options(rowgrad_gpu_check)

function(rowgrad_add_launches name source runtime)
  add_executable(${name} launch_clock.cpp launches.cpp ${source})
  target_link_libraries(${name} PRIVATE rowgrad_gpu_checks ${runtime})
  rowgrad_compile_options(${name})
  add_dependencies(rowgrad_gpu_check ${name})
endfunction()

# The same program must run on the GPU and on the emulator, which stands in for CUDA 13's shared
# runtime. That comes first on the linker's line, so nothing is taken from the static one.
if(ROWGRAD_CUDA AND CUDAToolkit_VERSION_MAJOR EQUAL 13 AND TARGET CUDA::cudart)
  rowgrad_add_launches(rowgrad_gpu_launches cuda_launches.cpp CUDA::cudart)
  target_link_options(rowgrad_gpu_launches PRIVATE
    LINKER:--push-state,--no-as-needed,$<TARGET_FILE:CUDA::cudart>,--pop-state
    LINKER:--wrap=cudaLaunchKernel,--wrap=__cudaLaunchKernel,--wrap=cudaLaunchKernelExC)
endif()
if(ROWGRAD_HIP)
  rowgrad_add_launches(rowgrad_hip_launches hip_launches.cpp rowgrad::hip)
  target_link_options(rowgrad_hip_launches PRIVATE LINKER:--wrap=hipLaunchKernel)
endif()

if(ROWGRAD_BUILD_TESTS)
  include(${PROJECT_SOURCE_DIR}/test/programs/ProgramTests.cmake)
  rowgrad_program_tests(gpu_check rowgrad_gpu_check)
endif()
