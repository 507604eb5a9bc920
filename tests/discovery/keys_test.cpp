// Keys that change while two nodes are connected.

#include "discovery/two_peers.hpp"

namespace railyard::test {
namespace {

class KeyChange : public TwoPeers, public testing::WithParamInterface<Side> {
 protected:
  static constexpr Digest old_key = {std::byte{1}};
  static constexpr Digest new_key = {std::byte{2}};

  Party& first() { return GetParam() == Side::dialler ? *dialler : *listener; }
  Party& second() { return GetParam() == Side::dialler ? *listener : *dialler; }
  /// Waits until the other side has been told.
  void reload(Party& party, ClusterKeys keys) {
    party.reload(std::move(keys));
    must(ping());
    must(ping());
  }
  void outlast_the_grace() { let_pass(8 * settings.keepalive); }
};
INSTANTIATE_TEST_SUITE_P(Each, KeyChange, testing::Values(Side::dialler, Side::listener));

TEST_P(KeyChange, TheThreeRoundsKeepTheConnection) {
  connect();
  for (const ClusterKeys& keys :
       {ClusterKeys{old_key, new_key}, ClusterKeys{new_key, old_key}, ClusterKeys{new_key}}) {
    for (Party* const party : {&first(), &second()}) {
      reload(*party, keys);
      outlast_the_grace();
    }
  }
  EXPECT_FALSE(dialler->lost || listener->lost);
  EXPECT_EQ(relay->accepted(), 1);
}

TEST_P(KeyChange, APeerWithOnlyTheRemovedKeyIsEndedAndStaysOut) {
  connect();
  first().reload({new_key});
  until([this] { return dialler->lost && listener->lost; });
  for (const Party* const party : {&*dialler, &*listener}) {
    EXPECT_THAT(Status(*party->lost), FailsWith(Errc::auth_failed, "share no cluster key"));
  }
  EXPECT_THAT(ping(), FailsWith(Errc::auth_failed, "the cluster keys differ"));
}

TEST_P(KeyChange, APeerCannotStayByRepeatingItsProofs) {
  connect();
  second().settings.keepalive = 1h;  // It would otherwise leave of its own accord.
  first().reload({new_key});
  until([this] {
    second().reload({old_key});
    return first().lost.has_value();
  });
  EXPECT_EQ(first().lost->code(), Errc::auth_failed);
}

TEST_P(KeyChange, APeerCannotStayByHidingBehindItsRails) {
  connect();
  dialler->rails_work = listener->rails_work = true;
  cut(State::resetting);
  first().reload({new_key});
  until([this] { return first().lost.has_value(); });
  EXPECT_EQ(first().lost->code(), Errc::auth_failed);
}

TEST_P(KeyChange, AKeyThatWasProvedBeforeACutCountsInIt) {
  settings.keys = {old_key, new_key};
  connect();
  dialler->rails_work = listener->rails_work = true;
  cut(State::resetting);
  first().reload({new_key});
  outlast_the_grace();
  restore();
  EXPECT_THAT(ping(), Succeeds());
  EXPECT_FALSE(dialler->lost || listener->lost);
}

TEST_P(KeyChange, AKeyThatWasAddedInACutIsProvedAfterIt) {
  connect();
  dialler->rails_work = listener->rails_work = true;
  cut(State::resetting);
  second().reload({old_key, new_key});
  outlast_the_grace();
  restore();
  must(ping());
  reload(first(), {new_key});
  outlast_the_grace();
  EXPECT_FALSE(dialler->lost || listener->lost);
}

TEST_P(KeyChange, APeerThatFollowsAMomentLaterIsKept) {
  settings.keepalive = 400ms;  // The turns of the two reloads cannot count for five of these.
  connect();
  for (Party* const party : {&first(), &second()}) {
    party->reload({new_key});
    for (int turn = 0; turn < 3; ++turn) {
      loop->run_once(1ms);
      relay->step();
    }
  }
  let_pass(6 * settings.keepalive);
  EXPECT_FALSE(dialler->lost || listener->lost);
}

TEST_P(KeyChange, AKeyThatIsRemovedDuringTheHandshakeLetsNoOneStay) {
  start();
  begin_ping(relay->address());
  until([this] { return dialler->infos_shown == 1; });
  first().reload({new_key});
  until([this] { return !dialler->discovery->peers().empty() || answer; });
  until([this] {
    return dialler->discovery->peers().empty() && listener->discovery->peers().empty();
  });
  EXPECT_THAT(ping(), FailsWith(Errc::auth_failed));
}

}  // namespace
}  // namespace railyard::test
