cmake_minimum_required(VERSION 3.22)
project(quickstart LANGUAGES CXX)

find_package(rowgrad REQUIRED)
add_executable(quickstart main.cpp)
target_link_libraries(quickstart PRIVATE rowgrad::rowgrad)
