#include "eth_pmd/ports.hpp"

namespace railyard::test {

INSTANTIATE_TEST_SUITE_P(Eth, Conformance, testing::Values(eth_driver()));
INSTANTIATE_TEST_SUITE_P(EncryptedEth, Conformance, testing::Values(eth_driver(true)));

namespace {

TEST(EthRig, LosesWhatItSays) {
  constexpr std::size_t frames = 4000;
  Rig rig(eth_driver());
  const Link link = rig.link();
  for (std::size_t index = 0; index < frames; ++index) {
    rig.send(link.near, std::to_string(index));
  }
  rig.until("all frames", [&] { return link.far.frames.size() == frames; });
  // Each bound is over five deviations away.
  const std::size_t expected = frames * std::stoul(variable("PACKET_LOSS")) / 100;
  EXPECT_GE(rig.connector.sent_again, expected / 5);
  EXPECT_EQ(rig.connector.sent_again == 0, expected == 0);
}

}  // namespace
}  // namespace railyard::test
