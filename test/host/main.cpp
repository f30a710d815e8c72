// Adds a wrong kernel and a missing one to the catalog, for the tests of checking and selection.
#include <gtest/gtest.h>

#include "host/wrong_backend.hpp"

int main(int argc, char** argv) {
  static const rowgrad::test::WrongBackend wrong;
  rowgrad::detail::add_kernel({"wrong_sign", "wrong", "debug", "flips one sign", &wrong});
  rowgrad::detail::add_kernel({"absent_chip", "absent", "debug", "", nullptr, "no such chip here"});
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
