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

struct Exchange {
  explicit Exchange(Digest listeners_key = {std::byte{1}}, VersionRange listeners_versions = {1, 1})
      : listener(Side::listener, {listeners_key}, listeners_versions) {}
  void greet() {
    must(dialler.on_hello(listener.hello()));
    must(listener.on_hello(dialler.hello()));
  }

  Handshake dialler{Side::dialler, {Digest{std::byte{1}}}, {1, 3}};
  Handshake listener;
};

TEST(Handshake, BothSidesProveThemselvesAndAgreeOnASecret) {
  Exchange exchange({std::byte{1}}, {2, 5});
  exchange.greet();
  const NodeInfo node_info =
      must(exchange.listener.on_proof(exchange.dialler.proof(some_node_info())));
  EXPECT_EQ(node_info.encode(), some_node_info().encode());
  EXPECT_EQ(node_info.rails.at(0).lanes, 16);
  EXPECT_TRUE(node_info.rails.at(0).lanes_are_set);
  EXPECT_THAT(exchange.dialler.on_proof(exchange.listener.proof(node_info)), Succeeds());
  EXPECT_EQ(exchange.dialler.secret(), exchange.listener.secret());
  EXPECT_EQ(exchange.dialler.version(), 3);
  EXPECT_EQ(exchange.listener.version(), 3);
}

TEST(Handshake, TheDiallerShowsItsFirstKeyAndTheListenerAcceptsAny) {
  const Digest old_key = {std::byte{1}};
  const Digest new_key = {std::byte{2}};
  const auto agree = [](ClusterKeys diallers, ClusterKeys listeners) {
    Handshake dialler(Side::dialler, std::move(diallers), {1, 1});
    Handshake listener(Side::listener, std::move(listeners), {1, 1});
    must(dialler.on_hello(listener.hello()));
    must(listener.on_hello(dialler.hello()));
    return listener.on_proof(dialler.proof(some_node_info())) &&
           dialler.on_proof(listener.proof(some_node_info())) &&
           dialler.secret() == listener.secret();
  };
  EXPECT_TRUE(agree({old_key}, {new_key, old_key}));
  EXPECT_TRUE(agree({new_key, old_key}, {old_key, new_key}));
  EXPECT_FALSE(agree({new_key, old_key}, {old_key}));
}

TEST(Handshake, NoVersionInCommonNamesBothRanges) {
  Exchange exchange({std::byte{1}}, {4, 5});
  EXPECT_THAT(exchange.dialler.on_hello(exchange.listener.hello()),
              FailsWith(Errc::incompatible, "versions 4 to 5, and this node 1 to 3"));
}

TEST(Handshake, AProofIsGoodOnlyForItsKeyItsExchangeItsSideAndItsNodeInfo) {
  Exchange ours;
  Exchange earlier;
  Exchange other_key({std::byte{2}});
  for (Exchange* const exchange : {&ours, &earlier, &other_key}) {
    exchange->greet();
  }
  Buffer edited = ours.dialler.proof(some_node_info());
  edited.back() ^= std::byte{1};
  for (const Buffer& proof :
       {earlier.dialler.proof(some_node_info()), ours.listener.proof(some_node_info()), edited}) {
    EXPECT_THAT(ours.listener.on_proof(proof), FailsWith(Errc::auth_failed));
  }
  EXPECT_THAT(other_key.listener.on_proof(other_key.dialler.proof(some_node_info())),
              FailsWith(Errc::auth_failed));
  EXPECT_THAT(other_key.dialler.on_proof(other_key.listener.proof(some_node_info())),
              FailsWith(Errc::auth_failed));
}

TEST(Handshake, AResumeIsGoodOnlyForItsExchangeAndItsLatestAttempt) {
  Exchange ours;
  Exchange other;
  ours.greet();
  other.greet();
  EXPECT_FALSE(ours.listener.accept_resume(other.dialler.request_resume()));
  const ResumeRequest overtaken = ours.dialler.request_resume();
  const Buffer stale_answer = ours.dialler.resume_answer();
  ResumeRequest request = ours.dialler.request_resume();
  EXPECT_TRUE(ours.listener.accept_resume(request));
  EXPECT_FALSE(ours.listener.accept_resume(request));
  EXPECT_FALSE(ours.listener.accept_resume(overtaken));
  ++request.attempt;
  EXPECT_FALSE(ours.listener.accept_resume(request));
  EXPECT_TRUE(ours.dialler.is_resume_answer(ours.listener.resume_answer()));
  EXPECT_FALSE(ours.dialler.is_resume_answer(stale_answer));
  EXPECT_FALSE(ours.dialler.is_resume_answer({}));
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
