# Not hip::device or roc::rocprim_hip, which would compile a consumer's C++ as HIP.
rowgrad_add_platform(HIP hip::host backend.hip sort.hip ${ROWGRAD_GPU_SOURCES})
target_link_libraries(rowgrad_hip_objects PRIVATE roc::rocprim)
target_compile_definitions(rowgrad_hip INTERFACE __HIP_PLATFORM_AMD__=1)

# Defined also when it is off, so that changing the option compiles no kernel again.
rowgrad_device_library(rowgrad_hip_tuned_objects HIP tuned.cpp tuned_backend.hip)
target_link_libraries(rowgrad_hip_tuned_objects PRIVATE hip::host)
set_target_properties(rowgrad_hip_tuned_objects PROPERTIES EXCLUDE_FROM_ALL ON)
if(ROWGRAD_HIP_BACKWARD)
  target_sources(rowgrad PRIVATE $<TARGET_OBJECTS:rowgrad_hip_tuned_objects>)
  set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/runtime/catalog.cpp TARGET_DIRECTORY rowgrad
               APPEND PROPERTY COMPILE_DEFINITIONS ROWGRAD_WITH_HIP_BACKWARD)
endif()

# Where the compiler packs arithmetic by itself, it takes more registers. On gfx942, three of the shared
# updates then fit two waves in place of three, and the tuned kernels lose up to a third of their bytes in
# flight. The price is up to 37% more vector instructions in the shared kernels.
set_property(SOURCE tuned.cpp ${ROWGRAD_GPU_SOURCES} APPEND PROPERTY
             COMPILE_OPTIONS -fno-slp-vectorize)
# Without this, clang 19 leaves calls in kernels this large, which ./run gpu-build reports as a use of
# the stack.
set_property(SOURCE tuned.cpp APPEND PROPERTY COMPILE_OPTIONS -mllvm -inline-threshold=100000)
