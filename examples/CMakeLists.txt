add_executable(classifier classifier/corpus.cpp classifier/main.cpp classifier/model.cpp
                          classifier/text.cpp)
# quickstart/ is a project of its own, for an installed rowgrad. This keeps it compiled and linted.
add_executable(quickstart_in_tree quickstart/main.cpp)
foreach(example classifier quickstart_in_tree)
  target_link_libraries(${example} PRIVATE rowgrad::rowgrad)
  rowgrad_compile_options(${example})
endforeach()

if(ROWGRAD_BUILD_TESTS)
  include(${PROJECT_SOURCE_DIR}/test/programs/ProgramTests.cmake)
  rowgrad_program_tests(demo classifier)
  rowgrad_program_tests(quickstart quickstart_in_tree)
endif()
