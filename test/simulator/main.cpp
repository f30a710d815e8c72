#include "simulator/devices.hpp"
#include "simulator/traffic.hpp"
#include "support/support.hpp"

int main(int argc, char** argv) {
  using namespace rowgrad;  // NOLINT(google-build-using-namespace)
  // So few blocks that the loops over a grid iterate.
  simulator::add_device("sim32", "sim", {"sim32", 32, 3, {1, 1}});
  simulator::add_device("sim64", "sim", {"sim64", 64, 2, {2, 1}});
  simulator::add_tuned_device("sim_tuned", "sim", {"gfx942", 64, 2, {1, 1}});
  simulator::add_metered_devices();
  test::restrict_targets("sim");
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
