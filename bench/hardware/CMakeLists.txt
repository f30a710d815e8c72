# Timing and graph capture on a GPU. This needs only rowgrad and the vendors' runtimes.
if(NOT TARGET rowgrad_workloads)
  add_subdirectory(../workloads workloads)
endif()

add_library(rowgrad_hardware STATIC gpu.cpp memory.cpp)
target_link_libraries(rowgrad_hardware PUBLIC rowgrad_workloads)
rowgrad_compile_options(rowgrad_hardware)

foreach(language CUDA HIP)
  if(ROWGRAD_${language})
    string(TOLOWER ${language} platform)
    target_sources(rowgrad_hardware PRIVATE ${platform}.cpp)
    target_link_libraries(rowgrad_hardware PRIVATE rowgrad::${platform})
    target_compile_definitions(rowgrad_hardware PRIVATE ROWGRAD_WITH_${language})
  endif()
endforeach()
