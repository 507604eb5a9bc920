#include "discovery/handshake.hpp"

#include "base/backoff.hpp"
#include "discovery/ticket.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;

NodeInfo some_node_info() {
  return {.incarnation = 9,
          .versions = {1, 1},
          .workers = 2,
          .max_message_size = max_message_size,
          .name = "n",
          .rails = {{must(Nid::parse("10.0.0.5@o2ib1")),
                     true,
                     Buffer(3),
                     16,
                     7,
                     2,
                     true,
                     1,
                     {0, 3000},
                     true}}};
}

TEST(Handshake, TheSidesUseTheNewestVersionInCommon) {
  Handshake dialler(Side::dialler, {2, 3}, true);
  Handshake listener(Side::listener, {2, 5}, true);
  Buffer longer = listener.hello();
  longer.resize(200);
  must(dialler.on_hello(longer));
  must(listener.on_hello(dialler.hello()));
  EXPECT_EQ(dialler.version(), 3);
  EXPECT_EQ(listener.version(), 3);
}

TEST(Handshake, NoVersionInCommonNamesBothRanges) {
  EXPECT_THAT(Handshake(Side::dialler, {2, 3}, true).on_hello(Hello{{4, 5}, true}.encode()),
              FailsWith(Errc::incompatible,
                        "listening node runs another release (protocol versions 4 to 5), and the "
                        "connecting node Railyard 0."));
}

TEST(Handshake, AnAlteredHelloGivesTheSidesDifferentKeys) {
  const Handshake dialler(Side::dialler, {2, 3}, true);
  const Handshake listener(Side::listener, {2, 3}, true);
  const ClusterKeys keys = {Digest{std::byte{1}}};
  const Buffer lowered = Hello{{2, 2}, true}.encode();
  const auto diallers = dialler.tls_keys(keys, listener.hello());
  const auto listeners = listener.tls_keys(keys, dialler.hello());
  EXPECT_EQ(diallers, listeners);
  EXPECT_NE(dialler.tls_keys(keys, lowered), listeners);
  EXPECT_NE(listener.tls_keys(keys, lowered), diallers);
}

TEST(Handshake, AProofIsGoodOnlyForItsKeyItsExchangeAndItsSide) {
  const auto finished = [](Side side, std::byte secret) {
    Handshake handshake(side, {2, 2}, true);
    handshake.finish({secret});
    return handshake;
  };
  const Digest ours = {std::byte{1}};
  const Digest other = {std::byte{2}};
  const Handshake dialler = finished(Side::dialler, std::byte{7});
  const Handshake listener = finished(Side::listener, std::byte{7});
  EXPECT_TRUE(listener.proves_any(dialler.prove({other, ours}), {Digest{}, ours}));
  EXPECT_FALSE(listener.proves_any(dialler.prove({other}), {ours}));
  EXPECT_FALSE(listener.proves_any(listener.prove({ours}), {ours}));
  EXPECT_FALSE(listener.proves_any(finished(Side::dialler, std::byte{8}).prove({ours}), {ours}));
  EXPECT_FALSE(listener.proves_any(Bytes(dialler.prove({ours})).first(31), {ours}));
  EXPECT_FALSE(listener.proves_any({}, {ours}));
}

TEST(NodeInfo, ReadsBackTheSame) {
  const NodeInfo node_info = must(NodeInfo::decode(some_node_info().encode()));
  EXPECT_EQ(node_info.encode(), some_node_info().encode());
  EXPECT_EQ(node_info.rails.at(0).lanes, 16);
  EXPECT_TRUE(node_info.rails.at(0).lanes_are_set);
}

TEST(NodeInfo, CarriesWhatTheNodeSaysOfEachRail) {
  const pmd::RailInfo rail = must(NodeInfo::decode(some_node_info().encode())).rails.at(0);
  EXPECT_THAT(rail.gpu_distances, testing::ElementsAre(0, 3000));
  EXPECT_TRUE(rail.up);
  EXPECT_EQ(rail.id, 7);
  EXPECT_EQ(rail.priority, 2);
  EXPECT_EQ(rail.numa_node, 1);
  EXPECT_TRUE(rail.leaving);
}

TEST(NodeInfo, EveryTruncationIsRefusedAndAdditionsAreSkipped) {
  Buffer encoded = some_node_info().encode();
  for (std::size_t size = 0; size < encoded.size(); ++size) {
    EXPECT_THAT(NodeInfo::decode(Bytes(encoded).first(size)), FailsWith(Errc::protocol)) << size;
  }
  encoded.resize(encoded.size() + 10);
  EXPECT_EQ(must(NodeInfo::decode(encoded)).rails.size(), 1);
  encoded.at(as_text(encoded).find("o2ib")) = std::byte{'x'};
  EXPECT_TRUE(must(NodeInfo::decode(encoded)).rails.empty());
}

TEST(Ticket, IsTiedToOneExchangeAndOneDirection) {
  const Digest secret = {std::byte{1}};
  const Buffer good = Ticket{.exchange = 5, .epoch = 6}.sign(secret, Side::dialler);
  EXPECT_EQ(Ticket::verify(good, secret, Side::dialler).value().epoch, 6);
  EXPECT_FALSE(Ticket::verify(good, {std::byte{2}}, Side::dialler));
  EXPECT_FALSE(Ticket::verify(good, secret, Side::listener));
  EXPECT_FALSE(Ticket::verify(Bytes(good).first(39), secret, Side::dialler));
  for (std::size_t place = 0; place < good.size(); ++place) {
    Buffer edited = good;
    edited[place] ^= std::byte{1};
    EXPECT_FALSE(Ticket::verify(edited, secret, Side::dialler)) << place;
  }
}

TEST(Ticket, AnEpochIsGoodOnceInAnyOrder) {
  EpochWindow window;
  for (const std::uint32_t epoch : {3U, 1U, 2U, 9000U, 8000U}) {
    EXPECT_TRUE(window.use(epoch)) << epoch;
    EXPECT_FALSE(window.use(epoch)) << epoch;
  }
  EXPECT_FALSE(window.use(4));
}

TEST(Ticket, EpochsThatCameInOrderStayUsed) {
  for (const std::uint32_t count : {1U, 10U, 4096U, 5000U}) {
    EpochWindow window;
    for (std::uint32_t epoch = 1; epoch <= count; ++epoch) {
      ASSERT_TRUE(window.use(epoch));
    }
    EXPECT_TRUE(window.use(count + 2));
    for (std::uint32_t epoch = 1; epoch <= count; ++epoch) {
      ASSERT_FALSE(window.use(epoch)) << epoch << " of " << count;
    }
    EXPECT_TRUE(window.use(count + 1));
  }
}

TEST(Backoff, DoublesWithJitterBetweenItsBounds) {
  const Duration top_draw = 40ms;
  EXPECT_EQ(backoff(1, 10ms, 1s, 0), 10ms);
  EXPECT_EQ(backoff(3, 10ms, 1s, 0), 40ms);
  EXPECT_EQ(backoff(3, 10ms, 1s, static_cast<std::uint64_t>(top_draw.count())), 80ms);
  EXPECT_EQ(backoff(UINT32_MAX, 10ms, 1s, 0), 500ms);
  EXPECT_EQ(backoff(5, 10ms, 10ms, UINT64_MAX), 10ms);
}

}  // namespace
}  // namespace railyard::test
