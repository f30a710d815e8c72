rowgrad_add_tests(gpu_tests checker_test.cpp hardware_test.cpp tune_test.cpp)
target_link_libraries(gpu_tests PRIVATE rowgrad_gpu_tuning rowgrad_simulator GTest::gtest_main)
