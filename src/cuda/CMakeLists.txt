rowgrad_add_platform(CUDA CUDA::cudart_static backend.cu sort.cu ${ROWGRAD_GPU_SOURCES})
set_property(SOURCE calls.cpp APPEND PROPERTY COMPILE_DEFINITIONS
  ROWGRAD_TOOLKIT="${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR}")
