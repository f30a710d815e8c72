# A plain C++ project that calls a vendor's runtime and rowgrad. PLATFORM is cuda or hip.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

find_package(rowgrad REQUIRED COMPONENTS ${PLATFORM})
add_executable(consumer ${PLATFORM}.cpp)
target_link_libraries(consumer PRIVATE rowgrad::${PLATFORM})
