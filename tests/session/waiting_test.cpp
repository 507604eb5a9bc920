// A session tells the slow path while it has work that only its peer can end.

#include "base/access.hpp"
#include "session/rig.hpp"

namespace railyard::test {
namespace {

class Waiting : public testing::Test {
 protected:
  static Config ticking_quickly() {
    Config config;
    must(config.set("keepalive", "1ms"));
    return config;
  }
  /// Acknowledges all that the session has sent, and then waits for several ticks.
  bool awaits_peer_after_acknowledgement() {
    rig.host->poll();
    const Stream& stream = Access::core(rig.session)->stream();
    rig.header.received = rig.header.delivered = stream.next_number();
    rig.say(wire::Kind::ack);
    return awaits_peer();
  }
  [[nodiscard]] bool awaits_peer() const {
    for (int tick = 0; tick < 3; ++tick) {
      ::usleep(1100);
      rig.host->poll();
    }
    return rig.activity->awaited();
  }
  void SetUp() override { ASSERT_FALSE(awaits_peer_after_acknowledgement()); }

  ScriptedSession rig{ticking_quickly(), Like::shm};
};

TEST_F(Waiting, AMessageWaitsUntilItIsDelivered) {
  must(rig.session.send(1, as_bytes("x")));
  EXPECT_TRUE(awaits_peer());
  EXPECT_FALSE(awaits_peer_after_acknowledgement());
}

TEST_F(Waiting, ACallWaitsUntilTheSessionEnds) {
  must(rig.session.call(1, as_bytes("x"), [](const Result<Message>&) {}));
  EXPECT_TRUE(awaits_peer_after_acknowledgement());
  rig.session.close(Clock::now());
  rig.until([this] { return !rig.activity->awaited(); });
}

TEST_F(Waiting, AHeldResponderWaits) {
  Responder held;
  rig.host->handlers().set(
      2, CallHandler([&held](const Message&, Responder given) { held = std::move(given); }));
  rig.say(wire::Kind::messages,
          Encoder().put(wire::Record{0, 2, wire::RecordType::call, 0}).put(1UL).bytes());
  EXPECT_TRUE(awaits_peer_after_acknowledgement());
  must(held.reply());
  EXPECT_FALSE(awaits_peer_after_acknowledgement());
}

TEST_F(Waiting, OnlyAReceiveThatNamesThePeerWaits) {
  const auto post = [this](TagInbox* from, std::optional<std::uint32_t> source) {
    ReceiveHandler on_done = [](const Status&, const Envelope&) {};
    return must(
        rig.host->receives().submit({.from = from, .source_number = source, .on_done = &on_done}));
  };
  must(rig.session.set_source(1));
  post(nullptr, {});
  post(nullptr, 2);
  EXPECT_FALSE(awaits_peer());
  for (const bool by_number : {true, false}) {
    const ReceiveId id =
        by_number ? post(nullptr, 1) : post(&Access::core(rig.session)->tag_inbox(), {});
    EXPECT_TRUE(awaits_peer());
    rig.host->receives().cancel(id);
    EXPECT_FALSE(awaits_peer());
  }
}

TEST_F(Waiting, ATaggedOfferWaitsUntilItIsTaken) {
  const OperationId id = must(rig.session.send_tagged({.synchronous = true}));
  EXPECT_TRUE(awaits_peer_after_acknowledgement());
  rig.say(wire::Kind::messages,
          Encoder().put(wire::Record{0, 0, wire::RecordType::tag_taken, 0}).put(id).bytes());
  EXPECT_FALSE(awaits_peer_after_acknowledgement());
}

TEST_F(Waiting, AnAtomicWaitsUntilItIsAnswered) {
  const Key key = must(Key::decode(bytes_of(KeyFields{
      .rights = Rights::read_write, .incarnation = ScriptedSession::peer_incarnation, .size = 8})));
  const OperationId id = must(rig.session.atomic({AtomicOp::add, &key, 0, 1}));
  EXPECT_TRUE(awaits_peer_after_acknowledgement());
  rig.say(wire::Kind::fetched, bytes_of(wire::Fetched{static_cast<std::uint64_t>(id), 0, 0}));
  EXPECT_FALSE(awaits_peer_after_acknowledgement());
}

TEST_F(Waiting, ARecallWaitsUntilItIsAnswered) {
  Buffer memory(100);
  const Region region = must(RegionCore::register_memory(rig.memory, memory, Rights::write));
  rig.say(wire::Kind::look_up,
          bytes_of(wire::LookUp{fields_of(region.key()).name, ScriptedSession::lane_id}));
  must(region.revoke(region.key(), [] {}));
  EXPECT_TRUE(awaits_peer_after_acknowledgement());
  rig.say(wire::Kind::recalled);
  EXPECT_FALSE(awaits_peer_after_acknowledgement());
}

}  // namespace
}  // namespace railyard::test
