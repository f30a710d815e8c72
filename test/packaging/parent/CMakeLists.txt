# A project that takes rowgrad's source with add_subdirectory.
cmake_minimum_required(VERSION 3.22)
project(parent LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 14) # linking rowgrad must raise it
add_subdirectory(../../.. rowgrad)
add_executable(quickstart ../../../examples/quickstart/main.cpp)
target_link_libraries(quickstart PRIVATE rowgrad::rowgrad)

if(TARGET rowgrad_command OR TARGET classifier OR CMAKE_BUILD_TYPE)
  message(FATAL_ERROR "rowgrad gave its parent programs or a build type that it did not ask for")
endif()
