if(ROWGRAD_CUDA OR ROWGRAD_HIP OR ROWGRAD_BUILD_TESTS)
  add_subdirectory(gpu_check)
  add_subdirectory(gpu_tune)
endif()

add_executable(rowgrad_command command/main.cpp)
set_target_properties(rowgrad_command PROPERTIES OUTPUT_NAME rowgrad)
target_link_libraries(rowgrad_command PRIVATE rowgrad_kit)
rowgrad_compile_options(rowgrad_command)
if(OpenMP IN_LIST ROWGRAD_FIND_DEPENDENCIES)
  find_package(OpenMP REQUIRED QUIET)
  target_link_libraries(rowgrad_command PRIVATE OpenMP::OpenMP_CXX)
endif()

get_target_property(library_type rowgrad TYPE)
string(REPLACE "_LIBRARY" "" linkage ${library_type})
string(TOLOWER ${linkage} linkage)
string(JOIN ", " build "$<IF:$<CONFIG:>,no build type,$<CONFIG>>" "${linkage} library"
       "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
       "${CMAKE_SYSTEM_NAME} ${CMAKE_SYSTEM_PROCESSOR}")
target_compile_definitions(rowgrad_command PRIVATE "ROWGRAD_BUILD=\"${build}\"")

if(ROWGRAD_BUILD_TESTS)
  include(${PROJECT_SOURCE_DIR}/test/programs/ProgramTests.cmake)
  rowgrad_program_tests(command rowgrad_command)
endif()
