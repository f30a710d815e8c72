#include "simulator/devices.hpp"
#include "simulator/traffic.hpp"
#include "support/support.hpp"

int main(int argc, char** argv) {
  using namespace rowgrad;  // NOLINT(google-build-using-namespace)
  simulator::add_small_devices();
  simulator::add_metered_devices();
  test::restrict_targets("sim");
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
