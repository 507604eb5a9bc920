#include "efa_pmd/devices.hpp"
#include "lcore/eal.hpp"
#include "verbs/growth.hpp"

namespace railyard::test {
namespace {

class Model : public testing::Environment {
  void SetUp() override {
    ASSERT_EQ(efa::find_nics().nics.size(), 8U) << "run this under on-model";
    must(start_eal());
  }
};
const testing::Environment* const model = testing::AddGlobalTestEnvironment(new Model);

// Between two devices, and between two nodes on one.
INSTANTIATE_TEST_SUITE_P(Efa, Conformance,
                         testing::Values(between("efa_0", "efa_1"), between("efa_2", "efa_2")));
INSTANTIATE_TEST_SUITE_P(Efa, Growth, testing::Values(between("efa_0", "efa_1")));

}  // namespace
}  // namespace railyard::test
