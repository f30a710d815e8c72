# What is the same in every library. Python's takes these too, without OpenMP or a GPU's runtime.
add_library(rowgrad_host_objects OBJECT
  checked/checked.cpp
  checked/mirror.cpp
  checked/twin.cpp
  core/host.cpp
  core/host_map.cpp
  core/host_memory.cpp
  core/messages.cpp
  gpu/vendor_runtime.cpp
  reference/backward.cpp
  reference/forward.cpp
  reference/map.cpp
  runtime/arrays.cpp
  runtime/batch_sizes.cpp
  runtime/check.cpp
  runtime/explain.cpp
  runtime/map_contents.cpp
  runtime/map_layout.cpp
  runtime/mapped_file.cpp
  runtime/numbers.cpp
  runtime/page_fetcher.cpp
  runtime/placement.cpp
  runtime/select.cpp
  runtime/tables.cpp)
rowgrad_compile_options(rowgrad_host_objects)
target_include_directories(rowgrad_host_objects
  PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})

add_library(rowgrad runtime/catalog.cpp $<TARGET_OBJECTS:rowgrad_host_objects>)
add_library(rowgrad::rowgrad ALIAS rowgrad)
rowgrad_compile_options(rowgrad)
set_target_properties(rowgrad PROPERTIES
  LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_include_directories(rowgrad
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
set_property(SOURCE runtime/catalog.cpp APPEND PROPERTY
  COMPILE_DEFINITIONS ROWGRAD_VERSION="${PROJECT_VERSION}")

# What a consumer of the static library must link too.
find_package(Threads REQUIRED)
target_link_libraries(rowgrad PRIVATE Threads::Threads)
set(dependencies Threads)
set(link_flags -pthread)

include(Highway)
set(ROWGRAD_HIGHWAY_FROM "${ROWGRAD_HIGHWAY_FROM}" PARENT_SCOPE)
if(ROWGRAD_HIGHWAY_FROM)
  target_sources(rowgrad_host_objects PRIVATE
    cpu/direct.cpp
    cpu/forward.cpp
    cpu/map.cpp
    cpu/plan.cpp
    cpu/reduce.cpp
    cpu/sample_weights.cpp
    cpu/screen.cpp
    cpu/sinks.cpp
    cpu/vector_kernels.cpp)
  target_sources(rowgrad PRIVATE cpu/threads.cpp)
  set_property(SOURCE runtime/catalog.cpp APPEND PROPERTY COMPILE_DEFINITIONS ROWGRAD_WITH_HIGHWAY)
  rowgrad_use_highway(rowgrad_host_objects)
  if(ROWGRAD_HIGHWAY_FROM STREQUAL "system")
    target_link_libraries(rowgrad PRIVATE hwy::hwy)
    list(APPEND dependencies hwy)
    get_target_property(highway_library hwy::hwy LOCATION)
    cmake_path(GET highway_library PARENT_PATH highway_folder)
    list(APPEND link_flags -L${highway_folder} -lhwy)
  endif()

  if(ROWGRAD_OPENMP)
    find_package(OpenMP COMPONENTS CXX)
  endif()
  if(ROWGRAD_OPENMP AND OpenMP_CXX_FOUND)
    target_link_libraries(rowgrad PRIVATE OpenMP::OpenMP_CXX)
    list(APPEND dependencies OpenMP)
    list(APPEND link_flags ${OpenMP_CXX_FLAGS})
  elseif(ROWGRAD_OPENMP)
    message(WARNING "No OpenMP: the CPU back end has one thread, unless a Context brings its own.")
  endif()
endif()

include(gpu/Sources.cmake)
if(ROWGRAD_CUDA)
  add_subdirectory(cuda)
endif()
if(ROWGRAD_HIP)
  add_subdirectory(hip)
endif()

set(ROWGRAD_FIND_DEPENDENCIES "${dependencies}" CACHE INTERNAL "")
list(JOIN link_flags " " link_flags)
set(ROWGRAD_PC_LIBS "${link_flags}" CACHE INTERNAL "")
