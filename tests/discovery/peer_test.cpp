// A peer's life, as its connection is cut, closed and resumed.

#include <poll.h>

#include "discovery/two_peers.hpp"

namespace railyard::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST_F(TwoPeers, AnnouncedNodeInfoReachesThePeerAndTheTable) {
  connect();
  EXPECT_EQ(dialler->later_infos + listener->later_infos, 0);
  for (Party* const party : {&*dialler, &*listener}) {
    party->node_info.name = "changed";
    party->discovery->announce_node_info();
  }
  until([this] { return dialler->later_infos == 1 && listener->later_infos == 1; });
  EXPECT_EQ(listener->peer().node_info().name, "changed");
  EXPECT_EQ(entry->result().value().node_info.name, "changed");
}

TEST_F(TwoPeers, NodeInfoThatChangesDuringTheHandshakeIsNotMissed) {
  start();
  begin_ping(relay->address());
  until([this] { return dialler->infos_shown == 1; });
  dialler->node_info.name = "changed";
  dialler->discovery->announce_node_info();
  until([this] { return listener->later_infos == 1; });
  EXPECT_EQ(listener->peer().node_info().name, "changed");
}

TEST_F(TwoPeers, OnlyARouteThroughAnotherAddressIsTranslated) {
  connect();
  EXPECT_TRUE(dialler->peer().route().translated);
  dialler->peer().end(Errc::closed);
  until([this] { return listener->lost.has_value(); });
  begin_ping(listener->address);
  must(await_answer());
  EXPECT_FALSE(dialler->peer().route().translated);
  EXPECT_FALSE(listener->peer().route().translated);
}

TEST_F(TwoPeers, AnIdlePeerIsNotSilent) {
  settings.keepalive = 700ms;  // more than the turns of one probe can count for, however starved
  connect();
  let_pass(3 * settings.keepalive);
  EXPECT_EQ(dialler->silences + listener->silences, 0);
}

TEST_F(TwoPeers, SilenceEverywhereEndsThePeerButNotBeforeItsTime) {
  settings.peer_timeout = 700ms;
  connect();
  const Deadline frozen_at = loop->now();
  relay->set(State::frozen);
  until([this] { return dialler->lost.has_value(); });
  EXPECT_GE(loop->now() - frozen_at, settings.peer_timeout);
  EXPECT_THAT(Status(*dialler->lost), FailsWith(Errc::peer_lost, "(peer-timeout)"));
  EXPECT_GT(dialler->silences, 1);
  EXPECT_FALSE(entry->result());
  until([this] { return listener->lost.has_value(); });
}

class TwoPeersCut : public TwoPeers, public testing::WithParamInterface<Relay::State> {};
INSTANTIATE_TEST_SUITE_P(Each, TwoPeersCut,
                         testing::Values(Relay::State::frozen, Relay::State::resetting,
                                         Relay::State::refusing));

TEST_P(TwoPeersCut, LifeOnTheRailsKeepsThePeerUntilTheChannelReturns) {
  settings.peer_timeout = 700ms;
  connect();
  const std::uint64_t exchange = dialler->peer().handshake().exchange();
  dialler->rails_work = listener->rails_work = true;
  cut(GetParam());
  let_pass(settings.peer_timeout + 200ms);
  restore();
  EXPECT_THAT(ping(), Succeeds());
  EXPECT_EQ(entry->result().value().exchange, exchange);
  EXPECT_FALSE(dialler->lost || listener->lost);
}

TEST_P(TwoPeersCut, NodeInfoAndSignalsFromTheCutArriveAfterIt) {
  connect();
  dialler->rails_work = true;
  cut(GetParam());
  for (Party* const party : {&*dialler, &*listener}) {
    party->node_info.name = "changed";
    party->discovery->announce_node_info();
    party->peer().signal(ControlType::closed, 7);
  }
  restore();
  until([this] { return !dialler->signals.empty() && !listener->signals.empty(); });
  for (const Party* const party : {&*dialler, &*listener}) {
    EXPECT_EQ(party->peer().node_info().name, "changed");
    EXPECT_THAT(party->signals, ElementsAre(7));
  }
}

TEST_P(TwoPeersCut, APingFailsInTimeAndLeavesThePeerAlone) {
  connect();
  dialler->rails_work = true;
  cut(GetParam());
  dialler->settings.connect_timeout = 30ms;
  EXPECT_THAT(ping(), FailsWith(Errc::unreachable, "no answer within 30 ms"));
  EXPECT_TRUE(entry->result());
  dialler->settings.connect_timeout = 1h;
  begin_ping(relay->address());
  restore();
  EXPECT_THAT(await_answer(), Succeeds());
  EXPECT_FALSE(dialler->lost);
}

TEST_F(TwoPeers, ACutOfEverythingForAlmostThePeerTimeoutIsSurvived) {
  settings.keepalive = 400ms;
  settings.peer_timeout = 4 * settings.keepalive;
  connect();
  must(ping());
  relay->set(State::resetting);
  let_pass(settings.peer_timeout - 10ms);
  restore();
  EXPECT_THAT(ping(), Succeeds());
  EXPECT_FALSE(dialler->lost || listener->lost);
}

TEST_F(TwoPeers, OnlyUnconfirmedSignalsAreSentAgain) {
  connect();
  dialler->peer().signal(ControlType::closed, 1);
  // It probes meanwhile, and the answer to that comes before the node info.
  let_pass(2 * settings.keepalive);
  must(ping());
  must(ping());
  relay->set(State::frozen);
  dialler->peer().signal(ControlType::closed, 2);
  cut(State::resetting);
  restore();
  must(ping());
  EXPECT_THAT(listener->signals, ElementsAre(1, 2));
}

TEST_F(TwoPeers, AListenerThatNoticedNothingTakesTheNewChannel) {
  settings.keepalive = 1h;
  connect();
  relay->reset_dialler_only();
  until([this] { return listener->later_infos == 1 && dialler->later_infos == 1; });
  EXPECT_THAT(ping(), Succeeds());
  EXPECT_EQ(relay->accepted(), 2);
  EXPECT_FALSE(dialler->lost || listener->lost);
}

TEST(Channel, AResetThatASendMeetsFirstIsNoOrderlyClose) {
  const auto loop = must(EventLoop::create());
  const Fd listener = must(listen_tcp(*SocketAddress::parse("127.0.0.1")));
  const auto await = [](const Fd& socket) {
    pollfd ready{.fd = socket.get(), .events = POLLIN, .revents = 0};
    return ::poll(&ready, 1, 60'000) == 1;
  };
  bool ended = false;
  Channel channel(*loop, must(connect_tcp(SocketAddress::local_of(listener))), 1000,
                  {[](Bytes) {}, [&ended](const Error&) { ended = true; }});
  ASSERT_TRUE(await(listener));
  reset_on_close(Fd(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)));
  ASSERT_TRUE(await(channel.socket()));
  channel.send({});
  EXPECT_FALSE(ended);
  loop->run_once(1min);
  EXPECT_TRUE(ended);
  EXPECT_EQ(channel.socket_error(), ECONNRESET);
}

TEST_F(TwoPeers, ShuttingDownWithInputUnreadEndsThePeerAtOnce) {
  settings.keepalive = 1h;
  connect();
  const std::size_t sent = relay->recording().size();
  dialler->peer().ping();
  until([&] { return relay->recording().size() > sent; });
  listener.reset();
  until([this] { return dialler->lost.has_value(); });
  EXPECT_THAT(dialler->lost->message(), HasSubstr("it has shut down"));
}

TEST_F(TwoPeers, AProxyMayCloseEitherEnd) {
  settings.peer_timeout = 1s;
  connect();
  for (Party* const party : {&*dialler, &*listener}) {
    party->rails_work = true;
    party->lanes = LaneEvidence::held;
  }
  for (const auto& [diallers, listeners] : {std::pair(true, true), {true, false}, {false, true}}) {
    const unsigned accepted = relay->accepted();
    relay->close_ends(diallers, listeners);
    until([&] { return relay->accepted() > accepted; });
    EXPECT_THAT(ping(), Succeeds());
    EXPECT_FALSE(dialler->lost || listener->lost);
  }
}

TEST_F(TwoPeers, AnotherNodeBehindTheSameAddressIsNoRestartWhileLanesAreOpen) {
  connect();
  const Party other(*loop, settings, listener->address.with_port(0));
  dialler->lanes = listener->lanes = LaneEvidence::held;
  relay->redirect(other.address);
  relay->close_ends(true, true);
  let_pass(700ms);
  until([&] { return other.discovery->refusals() > 0; });
  relay->redirect(listener->address);
  EXPECT_THAT(ping(), Succeeds());
  EXPECT_EQ(entry->result().value().node_info.incarnation, listener->node_info.incarnation);
  EXPECT_FALSE(dialler->lost || listener->lost);
}

TEST_F(TwoPeers, ACloseWithNothingInBetweenEndsThePeerWhateverItsLanesSay) {
  start();
  listener->lanes = LaneEvidence::held;
  Handshake handshake(Side::dialler, settings.versions, true);
  NodeInfo own = dialler->node_info;
  const auto introduce = [&own](Channel& secured) {
    own.channel_end = SocketAddress::local_of(secured.socket()).to_string();
    own.channel_far_end = SocketAddress::remote_of(secured.socket()).to_string();
    secured.send(Encoder().put(ControlType::node_info).append(own.encode()).bytes());
  };
  listener->settings.keepalive = 1h;
  Channel channel(*loop, must(connect_tcp(listener->address)), 1000,
                  {[&](Bytes message) {
                     if (!channel.secure()) {
                       channel.start_tls(Tls::Role::client,
                                         handshake.tls_keys(settings.keys, message),
                                         [&](const Digest&) { introduce(channel); });
                     }
                   },
                   [](const Error&) {}});
  channel.add_preamble(as_bytes(discovery_magic));
  channel.send(handshake.hello());
  until([this] { return !listener->discovery->peers().empty(); });
  channel.close();
  until([this] { return listener->lost.has_value(); });
  EXPECT_THAT(listener->lost->message(), HasSubstr("the connection was closed"));
}

TEST_F(TwoPeers, AnAddressWhereNothingListensAndNoOtherLifeEndThePeer) {
  connect();
  relay->set(State::refusing);
  EXPECT_THAT(ping(), FailsWith(Errc::unreachable, "check that a node listens"));
  EXPECT_THAT(dialler->lost.value().message(), HasSubstr("nothing listens"));
}

TEST_F(TwoPeers, ARestartedListenerRefusesAndAPingFindsItsNewRun) {
  connect();
  cut(State::resetting);
  restart_listener();
  relay->set(State::open);
  EXPECT_THAT(ping(), Succeeds());
  EXPECT_THAT(dialler->lost.value().message(), HasSubstr("it has restarted"));
  EXPECT_EQ(entry->result().value().node_info.incarnation, listener->node_info.incarnation);
}

TEST(Liveness, AllowsThePeerTimeoutAndOneRound) {
  Liveness liveness(1s, 10s);
  liveness.on_life(Deadline(5s));
  EXPECT_FALSE(liveness.timed_out(Deadline(15999ms)));
  EXPECT_TRUE(liveness.timed_out(Deadline(16s)));
}

TEST(Liveness, SilenceCountsFromTheEndOfARestOrFromWhenWorkBeganToWait) {
  Liveness liveness(1s, 10s);
  liveness.on_life(Deadline(5s));
  liveness.excuse_until(Deadline(37s));
  EXPECT_FALSE(liveness.timed_out(Deadline(47s)));
  EXPECT_TRUE(liveness.timed_out(Deadline(48s)));
  liveness.on_sign_of_exit(Deadline(6s));
  EXPECT_FALSE(liveness.has_exited(Deadline(37s), LaneEvidence::inconclusive));
  liveness.set_awaited(true, Deadline(20s));
  liveness.set_awaited(true, Deadline(29s));
  EXPECT_FALSE(liveness.timed_out(Deadline(30s)));
  EXPECT_TRUE(liveness.timed_out(Deadline(30500ms)));
  liveness.set_awaited(false, Deadline(30s));
  EXPECT_FALSE(liveness.timed_out(Deadline(47s)));
}

TEST(Liveness, OnlyManyPeersRestAndNoneForLong) {
  EXPECT_EQ(rest_among(255, 128, 1s), 0s);
  EXPECT_EQ(rest_among(256, 128, 1s), 2s);
  EXPECT_EQ(rest_among(1000, 128, 100ms), 700ms);
  EXPECT_EQ(rest_among(10'000, 128, 1s), 32s);
}

TEST(Liveness, RefusalsMeanAnExitUnlessLifeGoesOn) {
  Liveness liveness(1s, 10s);
  EXPECT_FALSE(liveness.has_exited(Deadline(5s), LaneEvidence::inconclusive));
  liveness.on_sign_of_exit(Deadline(5s));
  liveness.on_life(Deadline(5100ms));  // its last frames
  liveness.on_sign_of_exit(Deadline(6s));
  EXPECT_FALSE(liveness.has_exited(Deadline(6s), LaneEvidence::inconclusive));
  EXPECT_TRUE(liveness.has_exited(Deadline(6100ms), LaneEvidence::inconclusive));
  liveness.on_life(Deadline(6s));
  EXPECT_FALSE(liveness.has_exited(Deadline(15s), LaneEvidence::inconclusive));
  liveness.on_resumed();
  liveness.on_sign_of_exit(Deadline(20s));
  EXPECT_TRUE(liveness.has_exited(Deadline(21s), LaneEvidence::inconclusive));
}

TEST(Liveness, LanesBearASignOfExitOutOrRefuteIt) {
  Liveness liveness(1s, 10s);
  EXPECT_FALSE(liveness.has_exited(Deadline(5s), LaneEvidence::gone));
  liveness.on_sign_of_exit(Deadline(5s));
  EXPECT_FALSE(liveness.has_exited(Deadline(5500ms), LaneEvidence::gone));  // It may be idle.
  liveness.on_closed_lane(Deadline(5s));
  liveness.on_life(Deadline(5400ms));  // its last frames, reported late
  EXPECT_FALSE(liveness.has_exited(Deadline(5499ms), LaneEvidence::gone));
  EXPECT_TRUE(liveness.has_exited(Deadline(5500ms), LaneEvidence::gone));
  EXPECT_FALSE(liveness.has_exited(Deadline(14s), LaneEvidence::held));
}

TEST(Liveness, AfterAnAnswerOnlyAClosedLaneIsASignOfExit) {
  Liveness liveness(1s, 10s);
  liveness.on_sign_of_exit(Deadline(5s));
  liveness.on_answer(Deadline(5s));
  liveness.on_sign_of_exit(Deadline(6s));
  EXPECT_FALSE(liveness.has_exited(Deadline(10s), LaneEvidence::gone));  // as if all rails were cut
  liveness.on_closed_lane(Deadline(10s));
  EXPECT_FALSE(liveness.has_exited(Deadline(10999ms), LaneEvidence::gone));
  EXPECT_TRUE(liveness.has_exited(Deadline(11s), LaneEvidence::gone));
}

}  // namespace
}  // namespace railyard::test
