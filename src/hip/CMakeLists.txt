# Not hip::device or roc::rocprim_hip, which would compile a consumer's C++ as HIP.
rowgrad_add_platform(HIP hip::host backend.hip sort.hip ${ROWGRAD_GPU_SOURCES})
target_link_libraries(rowgrad_hip_objects PRIVATE roc::rocprim)
target_compile_definitions(rowgrad_hip INTERFACE __HIP_PLATFORM_AMD__=1)
