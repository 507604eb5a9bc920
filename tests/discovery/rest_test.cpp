// A node with many peers, whose idle ones rest between probes.

#include <list>

#include "discovery/two_peers.hpp"

namespace railyard::test {
namespace {

/// The parameter is the side that has many peers. The other has one.
class Crowded : public TwoPeers, public testing::WithParamInterface<Side> {
 protected:
  Party& crowded() { return GetParam() == Side::dialler ? *dialler : *listener; }
  Peer& peer_of(Side side) {
    const Party& party = side == Side::dialler ? *dialler : *listener;
    Peer* const peer = party.discovery->find(key_of(exchange, side));
    if (peer == nullptr) {
      throw std::runtime_error("the peer has been lost");
    }
    return *peer;
  }
  [[nodiscard]] bool has_lost(Side side) const {
    return (side == Side::dialler ? dialler : listener)->discovery->find(key_of(exchange, side)) ==
           nullptr;
  }

  /// Connects, and waits for the first probes to be answered.
  void connect_with_rest_of(unsigned rounds) {
    start();
    crowded().settings.max_peers = rounds;
    crowded().settings.probes_per_round = 1;
    const SocketAddress hub = crowded().address;
    while (others.size() + 1 < rounds) {
      others.emplace_back(*loop, settings, hub.with_port(0))
          .table.look_up({hub.host(), hub.port()}, PeerTable::Age::fresh,
                         [](const std::shared_ptr<PeerEntry>&, const Status&) {});
    }
    until([&] { return crowded().discovery->peers().size() == others.size(); });
    for (int count = 0; count < 3; ++count) {
      must(ping());
    }
    exchange = entry->result().value().exchange;
  }
  [[nodiscard]] std::size_t bytes_carried() const {
    return relay->recording().size() + relay->answers().size();
  }

  std::list<Party> others;
  std::uint64_t exchange = 0;
};
INSTANTIATE_TEST_SUITE_P(Each, Crowded, testing::Values(Side::dialler, Side::listener));

TEST_P(Crowded, NeitherSideProbesAnIdlePeer) {
  settings.keepalive = 200ms;
  connect_with_rest_of(longest_rest_rounds);
  const std::size_t before = bytes_carried();
  let_pass(2 * settings.keepalive);
  EXPECT_EQ(bytes_carried(), before);
}

TEST_P(Crowded, WorkEndsTheRestAtOnce) {
  settings.keepalive = 1h;
  connect_with_rest_of(2);
  for (const Side side : {Side::dialler, Side::listener}) {
    const std::size_t asked = relay->recording().size();
    const std::size_t answered = relay->answers().size();
    peer_of(side).activity()->begin_wait();
    until([&] { return relay->recording().size() > asked && relay->answers().size() > answered; });
    EXPECT_THAT(ping(), Succeeds());
  }
}

TEST_P(Crowded, ADeadPeerWithWorkWaitingIsFoundLongBeforeItsRestEnds) {
  settings.keepalive = 200ms;
  settings.peer_timeout = 4 * settings.keepalive;
  connect_with_rest_of(longest_rest_rounds);
  relay->set(State::frozen);
  const Deadline frozen_at = loop->now();
  peer_of(Side::dialler).activity()->begin_wait();
  peer_of(Side::listener).activity()->begin_wait();
  until([this] { return has_lost(Side::dialler) || has_lost(Side::listener); });
  EXPECT_GE(loop->now() - frozen_at, settings.peer_timeout);
  until([this] { return has_lost(Side::dialler) && has_lost(Side::listener); });
  EXPECT_LT(loop->now() - frozen_at, 16 * settings.keepalive);
}

TEST_P(Crowded, ADeadIdlePeerIsFoundAfterItsRest) {
  settings.peer_timeout = 700ms;
  connect_with_rest_of(4);
  relay->set(State::frozen);
  until([this] { return has_lost(Side::dialler) && has_lost(Side::listener); });
  EXPECT_EQ(dialler->lost.value().code(), Errc::peer_lost);
}

TEST_P(Crowded, AListenerThatLosesItsConnectionWaitsForTheDiallersRestToEnd) {
  settings.keepalive = 100ms;
  connect_with_rest_of(longest_rest_rounds);
  relay->close_ends(false, true);
  let_pass(1s);  // That close alone would have ended a listener whose dialler does not rest.
  EXPECT_FALSE(has_lost(Side::listener));
  listener->lanes = dialler->lanes = LaneEvidence::held;
  relay->reset_dialler_only();
  EXPECT_THAT(ping(), Succeeds());
  EXPECT_FALSE(has_lost(Side::dialler) || has_lost(Side::listener));
}

TEST(EventLoop, ATurnRunsOneDeferredTaskTheOldestFirstAndAllElseThatIsReady) {
  const auto loop = must(EventLoop::create());
  std::string ran;
  const Subscription newer = loop->defer(Deadline(2s), [&] { ran += "newer "; });
  const Subscription older = loop->defer(Deadline(1s), [&] { ran += "older "; });
  loop->defer(Deadline(0s), [&] { ran += "cancelled "; }).reset();
  loop->run_once(1h);
  loop->inbox()->post([&] { ran += "urgent "; });
  loop->run_once(1h);
  EXPECT_EQ(ran, "older urgent newer ");
}

}  // namespace
}  // namespace railyard::test
