#include "session/rig.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using wire::Kind;

Buffer message(std::string_view text) {
  const wire::Record record{static_cast<std::uint32_t>(text.size()), 1, wire::RecordType::message,
                            0};
  return Encoder().put(record).append(as_bytes(text)).take();
}

Config with(std::string_view name, std::string_view value) {
  Config config;
  must(config.set(name, value));
  return config;
}

void expect_ended_by(const ScriptedSession& rig, const std::string& fault) {
  EXPECT_THAT(rig.session.status(), FailsWith(Errc::protocol, fault));
  EXPECT_EQ(rig.counters->protocol_errors.get(), 1);
  EXPECT_TRUE(rig.port->lane().closed);
}

TEST(Wire, AnEightByteMessageIsThisFrame) {
  const ScriptedSession rig;
  rig.port->lane().sent.clear();
  must(rig.session.send(0x0201, as_bytes("ABCDEFGH")));
  using namespace std::string_view_literals;
  EXPECT_EQ(as_text(rig.port->lane().sent.at(0)),
            "\1\0\0\0\1\0\0\0\1\0\0\0\x09\0\x10\0"  // number, received, delivered, credits, kind
            "\x08\0\0\0\1\2\1\0"                    // size, handler, type
            "ABCDEFGH"sv);
}

TEST(Wire, TheChecksumIsCrc32c) {
  alignas(8) constexpr std::array<char, 10> digits = {"123456789"};
  EXPECT_EQ(checksum(as_bytes(digits.data())), 0xe3069283);
}

TEST(Frames, OneThatComesAgainIsCountedAndNotDelivered) {
  ScriptedSession rig;
  const Buffer frame = rig.frame(Kind::messages, message("once"));
  for (int count = 0; count < 3; ++count) {
    rig.feed(frame);
  }
  EXPECT_THAT(rig.received, ElementsAre("once"));
  EXPECT_EQ(rig.counters->rx_messages.get(), 1);
  EXPECT_EQ(rig.counters->duplicate_frames.get(), 2);
}

TEST(Frames, EachWaitForRoomInALaneIsOneStall) {
  ScriptedSession rig;
  for (std::uint64_t stalls = 1; stalls <= 2; ++stalls) {
    rig.port->lane().full = true;
    for (int count = 0; count < 3; ++count) {
      must(rig.session.send(1, {}));
      rig.host->poll();
    }
    rig.port->lane().full = false;
    rig.say(Kind::ack);
    EXPECT_EQ(rig.counters->tx_messages.get(), 3 * stalls);
    EXPECT_EQ(rig.counters->queue_stalls.get(), stalls);
  }
  EXPECT_EQ(rig.counters->credit_stalls.get(), 0);
}

TEST(Frames, AFlippedBitFailsItsChecksumAndIsNotDelivered) {
  for (const std::size_t place : {0UL, 17UL, 25UL, 30UL}) {
    ScriptedSession rig(with("checksums", "true"));
    rig.say(Kind::messages, message("good"));
    Buffer damaged = rig.frame(Kind::messages, message("evil"));
    damaged.at(place) ^= std::byte{4};
    rig.feed(damaged);
    EXPECT_THAT(rig.received, ElementsAre("good"));
    // Only the lane ends: the sender replays the frame on another.
    EXPECT_THAT(rig.session.status(), Succeeds());
    EXPECT_EQ(rig.counters->damaged_frames.get(), 1);
    EXPECT_TRUE(rig.port->lane().closed);
  }
}

TEST(Frames, EachKindOfCorruptionIsNamed) {
  using Script = void (*)(ScriptedSession&);
  const std::vector<std::pair<std::string, Script>> cases = {

      {"out of sequence",
       [](ScriptedSession& rig) {
         rig.header.number += 2 * wire::max_credits;
         rig.say(Kind::messages, message("far ahead"));
       }},
      {"out of sequence",
       [](ScriptedSession& rig) {
         rig.header.received = 99;
         rig.say(Kind::ack);
       }},
      {"credit limit",
       [](ScriptedSession& rig) {
         rig.header.credits += wire::max_credits + 2;
         rig.say(Kind::ack);
       }},
      {"credit limit",
       [](ScriptedSession& rig) { rig.say(Kind::messages, Buffer(9 * wire::credit_size)); }},
      {"not expected", [](ScriptedSession& rig) { rig.say(static_cast<Kind>(200)); }},
      {"not expected", [](ScriptedSession& rig) { rig.say(Kind::hello); }},
      {"past the end",
       [](ScriptedSession& rig) { rig.say(Kind::messages, Bytes(message("long")).first(10)); }},
      {"unknown type", [](ScriptedSession& rig) { rig.say(Kind::messages, Buffer(8)); }},
      {"answers no call",
       [](ScriptedSession& rig) {
         rig.say(Kind::messages,
                 Encoder().put(wire::Record{0, 0, wire::RecordType::reply, 0}).put(1UL).bytes());
       }},
      {"larger than max-message-size",
       [](ScriptedSession& rig) {
         rig.say(Kind::offer,
                 bytes_of(wire::Offer{{UINT32_MAX, 1, wire::RecordType::message, 0}, 0, {}, 0}));
       }},
      {"not asked for", [](ScriptedSession& rig) { rig.say(Kind::chunk, Buffer(100)); }},
      {"malformed", [](ScriptedSession& rig) { rig.say(Kind::get, Buffer(9)); }},
      {"malformed", [](ScriptedSession& rig) { rig.say(Kind::give_back, bytes_of(1U)); }},
  };
  for (const auto& [fault, script] : cases) {
    SCOPED_TRACE(fault);
    ScriptedSession rig;
    script(rig);
    expect_ended_by(rig, fault);
    EXPECT_TRUE(rig.received.empty());
  }
}

TEST(Frames, ALoanOfUnregisteredMemoryNeverReachesANic) {
  constexpr LaneId lane = ScriptedSession::lane_id;
  for (const Kind kind : {Kind::offer, Kind::put_from}) {
    Buffer memory(100);
    ScriptedSession rig;
    const Region region = must(RegionCore::register_memory(rig.memory, memory, Rights::write));
    const wire::Offer offer{{20000, 1, wire::RecordType::message, 0}, 0, {1, 1, 1}, lane};
    Encoder put;
    put.put(wire::Request{1, lane}).put(wire::Piece{fields_of(region.key()).name, 0, 100, 1, 1});
    rig.port->fence_ends = false;
    rig.say(kind, kind == Kind::offer ? bytes_of(offer) : put.bytes());
    expect_ended_by(rig, "only a region can give");
    EXPECT_THAT(rig.port->lane().posted, testing::IsEmpty());
  }
}

TEST(Frames, TheLaneChoosesHowAnOfferIsFetchedAndHearsOfIt) {
  ScriptedSession rig({}, Like::shm);
  const wire::Offer offer{
      {4, 1, wire::RecordType::message, 0}, 0, {1, 1, 1}, ScriptedSession::lane_id};
  rig.say(Kind::offer, bytes_of(offer));
  EXPECT_FALSE(rig.heard(Kind::pull));

  rig.port->lane().likes_reads = false;
  const wire::Data start{.id = rig.header.number, .offset = 0, .segment = 0, .key = {}};
  rig.say(Kind::offer, bytes_of(offer));
  EXPECT_TRUE(rig.heard(Kind::pull));
  rig.say(Kind::chunk, Encoder().put(start).append(as_bytes("four")).bytes());
  EXPECT_THAT(rig.received, testing::ElementsAre("\xdd\xdd\xdd\xdd", "four"));
  EXPECT_THAT(rig.port->lane().fetches,
              testing::ElementsAre(std::pair(4UL, true), std::pair(4UL, false)));
}

TEST(Credits, RequestsLeaveTheReserveToAnswers) {
  ScriptedSession rig;
  for (int count = 0; count < 20; ++count) {
    must(rig.session.send(1, Buffer(small_message_size)));
  }
  rig.host->poll();
  // One of the 8 went on `welcome`, and 2 are kept.
  EXPECT_EQ(rig.counters->tx_messages.get(), 5);
  EXPECT_EQ(rig.counters->credit_stalls.get(), 1) << "15 messages wait, in one stall";
  rig.say(Kind::offer, bytes_of(wire::Offer{{20000, 1, wire::RecordType::message, 0}, 0, {}, 0}));
  EXPECT_TRUE(rig.heard(Kind::pull));
}

TEST(Credits, ReturnAtOncePastTheHighWaterMarkAndSoonBelowIt) {
  ScriptedSession rig(with("credit-high-water", "50"));
  rig.say(Kind::messages, message("a"));
  rig.until([&] { return rig.heard(Kind::ack).has_value(); });
  for (int count = 0; count < 4; ++count) {
    rig.port->incoming.push_back(rig.frame(Kind::messages, message("b")));
  }
  rig.host->poll();
  EXPECT_TRUE(rig.heard(Kind::ack));
}

TEST(Credits, GrowFromThePoolAndGoBackWhenIdle) {
  ScriptedSession rig(with("keepalive", "1ms"));
  const unsigned pool = rig.host->credit_pool();
  rig.header.flags = wire::flag::credit_request;
  rig.say(Kind::messages, message("a"));
  rig.say(Kind::messages, message("b"));
  EXPECT_EQ(rig.host->credit_pool(), pool - 8 - 16);
  rig.header.flags = 0;
  rig.say(Kind::give_back, bytes_of(24U));
  EXPECT_EQ(rig.host->credit_pool(), pool);

  rig.header = {rig.header.number, 1, 1, 101, Kind::ack, 0};
  rig.say(Kind::ack);
  std::optional<Buffer> returned;
  rig.until([&] { return (returned = rig.heard(Kind::give_back)).has_value(); });
  EXPECT_EQ(load<std::uint32_t>(returned->data()), 100 - wire::base_credits);
}

TEST(TransmitRing, ReplaysWhatItKeptWhileItWrappedAndGrew) {
  ScriptedSession rig;
  std::deque<Buffer> unacknowledged;
  const auto take_sent = [&] {
    std::deque<Buffer> bodies;
    while (std::optional<Buffer> body = rig.heard(Kind::messages)) {
      bodies.push_back(std::move(*body));
    }
    return bodies;
  };
  rig.header.received = rig.header.delivered = 1;  // the welcome
  rig.header.credits += 200;
  rig.say(Kind::ack);
  // Each round sends one more than it acknowledges, in sizes that never line up.
  for (std::size_t round = 0; round < 150; ++round) {
    for (std::size_t count = 0; count < 4; ++count) {
      const std::string text((round * 37 + count * 101) % 700, static_cast<char>('a' + round % 26));
      must(rig.session.send(1, as_bytes(text)));
      unacknowledged.push_back(message(text));
    }
    ASSERT_EQ(take_sent().size(), 4);
    unacknowledged.erase(unacknowledged.begin(), unacknowledged.begin() + 3);
    rig.header.delivered = rig.header.received += 3;
    rig.header.credits += 3;
    rig.say(Kind::ack);
  }
  // An answer to a probe that followed them all says that the rest were lost.
  rig.say(Kind::ack, bytes_of(wire::Ack{1, 1 + 4 * 150, 0}));
  EXPECT_EQ(take_sent(), unacknowledged);
}

/// A get whose read is with the NIC.
struct PostedGet : ScriptedSession {
  explicit PostedGet(std::string_view fence_timeout)
      : ScriptedSession(with("fence-timeout", fence_timeout)) {
    id = must(session.get({&local, 0, &key, 0, mib},
                          {[this](const Status& result) { status = result; }}));
    EXPECT_TRUE(heard(Kind::look_up));
    say(Kind::grant, bytes_of(wire::Grant{5, mib, {1, 1, 1}, lane_id}));
    EXPECT_EQ(port->lane().posted.size(), 1);
  }
  void complete_the_read() const {
    port->user->on_copied(port->lane().posted.front());
    host->poll();
  }

  static Key peers_key() {
    return must(Key::decode(bytes_of(KeyFields{
        .rights = Rights::read, .incarnation = peer_incarnation, .size = mib, .name = {5, {}}})));
  }

  const Key key = peers_key();
  Region local = must(RegionCore::allocate(memory, mib, Rights::none));
  OperationId id{};
  std::optional<Status> status;
};

TEST(Fences, ACancelledGetEndsOnlyWhenTheNicHasLetGo) {
  PostedGet rig("1h");
  rig.session.cancel(rig.id);
  rig.host->poll();
  EXPECT_FALSE(rig.status);
  rig.complete_the_read();
  EXPECT_THAT(rig.status.value(), FailsWith(Errc::cancelled));
  EXPECT_THAT(rig.session.status(), Succeeds());
}

TEST(Fences, ANicThatNeverLetsGoIsFencedFirst) {
  PostedGet rig("1ms");
  rig.port->fence_ends = false;
  rig.session.cancel(rig.id);
  rig.until([&] { return rig.port->lane().closed; });
  rig.host->poll();
  EXPECT_FALSE(rig.status);
  rig.port->fence_ends = true;
  rig.host->poll();
  EXPECT_THAT(rig.status.value(), FailsWith(Errc::cancelled));
  EXPECT_THAT(rig.session.status(), Succeeds());
}

TEST(Fences, ARecallIsConfirmedOnlyAfterPostedCopies) {
  PostedGet rig("1h");
  rig.say(Kind::recall, bytes_of(mask_of(group_of(5))));
  EXPECT_FALSE(rig.heard(Kind::recalled));
  rig.complete_the_read();
  EXPECT_TRUE(rig.heard(Kind::recalled));
}

TEST(Fences, ARecallOfAnotherKeyNeitherWaitsForAGetNorHoldsItUp) {
  PostedGet rig("1h");
  rig.say(Kind::recall, Encoder().put(pmd::GroupMask{}).put(std::uint64_t{6}).bytes());
  EXPECT_TRUE(rig.heard(Kind::recalled));

  // This key shares the group of the get's, so the answer waits. The get's grant stays in use.
  rig.say(Kind::recall, Encoder().put(pmd::GroupMask{}).put(std::uint64_t{5 + 63}).bytes());
  must(rig.session.get({&rig.local, 0, &rig.key, 0, mib}));
  EXPECT_EQ(rig.port->lane().posted.size(), 2);
  EXPECT_FALSE(rig.heard(Kind::recalled));
  rig.complete_the_read();
  EXPECT_TRUE(rig.heard(Kind::recalled));
}

TEST(Fences, ExtentsThatAreEmptyTooLongOrNotANicsEndTheSession) {
  struct Case {
    Like like;
    std::uint64_t size;
    bool is_valid;
  };
  for (const auto [like, size, is_valid] : {Case{Like::rdma, 100, true},
                                            {Like::rdma, 0, false},
                                            {Like::rdma, mib + 1, false},
                                            {Like::shm, 100, false}}) {
    ScriptedSession rig({}, like);
    const Region local = must(RegionCore::allocate(rig.memory, mib, Rights::none));
    const Key key = PostedGet::peers_key();
    must(rig.session.get({&local, 0, &key, 0, mib}));
    const std::uint64_t lane = ScriptedSession::lane_id;
    rig.say(Kind::extents, Encoder().put(lane).put(wire::Extent{size, 1, 1}).bytes());
    if (rig.session.status()) {
      rig.say(Kind::grant, bytes_of(wire::Grant{5, mib, {1, 1, 1}, ScriptedSession::lane_id}));
    }
    EXPECT_EQ(rig.session.status().has_value(), is_valid) << size;
  }
}

TEST(Fences, ARevocationFencesExactlyThePeersThatHaveNotConfirmed) {
  for (const bool confirms : {true, false}) {
    ScriptedSession rig;
    Buffer memory(100);
    const Region region = must(RegionCore::register_memory(rig.memory, memory, Rights::write));
    rig.say(Kind::look_up,
            bytes_of(wire::LookUp{fields_of(region.key()).name, ScriptedSession::lane_id}));
    bool done = false;
    must(region.revoke(region.key(), [&] { done = true; }));
    rig.host->poll();
    EXPECT_TRUE(rig.heard(Kind::recall));
    if (confirms) {
      rig.say(Kind::recalled);
    }
    EXPECT_EQ(rig.revocation->confirmed(), confirms);
    EXPECT_FALSE(done);
    rig.revocation.reset();
    EXPECT_TRUE(done);
    EXPECT_EQ(rig.port->lane().the_gate->fenced, !confirms);
  }
}

}  // namespace
}  // namespace railyard::test
