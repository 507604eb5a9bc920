// Conformance: how lanes begin and end.

#include <filesystem>
#include <thread>

#include "pmd/conformance.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;
using testing::IsEmpty;

void await_both_closed(Rig& rig, const Link& link) {
  rig.until("both ends to close", [&] { return link.near.closed && link.far.closed; });
  rig.idle_for(1s);  // gives a second on_closed its chance
}

TEST_P(Conformance, RailDescribesItselfAndReachesItsPeer) {
  // An Ethernet link comes up some time after its port has started.
  rig.until("the rail to be up", [&] { return rig.acceptor.rail->describe().up; });
  const pmd::RailInfo info = rig.acceptor.rail->describe();
  EXPECT_EQ(must(Nid::parse(info.nid.to_string())), info.nid);
  EXPECT_EQ(info.nid.net, must(parse_net_spec(GetParam().acceptor_net)).at(0).net);
  EXPECT_TRUE(rig.connector.rail->distance_to(info, rig.route()));
}

TEST_P(Conformance, MetadataMayGrowButNotBeMissing) {
  pmd::RailInfo info = rig.acceptor.rail->describe();
  info.metadata.resize(info.metadata.size() + 16, std::byte{0xee});
  EXPECT_TRUE(rig.connector.rail->distance_to(info, rig.route()));
  info.metadata.clear();
  EXPECT_FALSE(rig.connector.rail->distance_to(info, rig.route()));
}

TEST_P(Conformance, TicketsTravelBothWays) {
  for (const std::size_t size : {std::size_t{1}, std::size_t{17}, pmd::max_ticket_size}) {
    rig.acceptor_ticket = pattern(1, size);
    const pmd::Connection connection = must(rig.connect(pattern(2, size)));
    EXPECT_EQ(as_text(connection.ticket), pattern(1, size));
    EXPECT_EQ(rig.tickets_shown.back(), pattern(2, size));
  }
  EXPECT_EQ(rig.tickets_shown.size(), 3U);
}

TEST_P(Conformance, RefusalCarriesItsCodeAndDetail) {
  for (const std::size_t size : {std::size_t{9}, pmd::refusal_detail_size, std::size_t{5000}}) {
    const std::string detail = std::string(size - 1, 'x') + "y";
    rig.acceptor.context.admit = [&](pmd::Rail&, Bytes) -> Result<pmd::Admission> {
      return Error(Errc::peer_limit, detail);
    };
    const auto refused = rig.connect();
    ASSERT_FALSE(refused);
    EXPECT_EQ(refused.error().code(), Errc::peer_limit);
    EXPECT_THAT(refused.error().message(),
                testing::HasSubstr(detail.substr(0, pmd::refusal_detail_size)));
  }
}

TEST_P(Conformance, RefusalMaySayTryAgain) {
  rig.acceptor.context.admit = [](pmd::Rail&, Bytes) -> Result<pmd::Admission> {
    return Error(Errc::try_again, "room is being made");
  };
  EXPECT_THAT(rig.connect(), FailsWith(Errc::try_again, "room is being made"));
}

TEST_P(Conformance, AttemptEndsIfItsRailIsDestroyed) {
  std::optional<Result<pmd::Connection>> result;
  const auto attempt = rig.begin_connect(
      "ticket", [&](Result<pmd::Connection> outcome) { result.emplace(std::move(outcome)); });
  rig.connector.rail.reset();
  EXPECT_FALSE(result) << "on_done ran outside the loop";
  rig.until("the end of the attempt", [&] { return result.has_value(); });
  EXPECT_THAT(*result, FailsWith(Errc::unreachable, "has been removed"));
}

TEST_P(Conformance, AttemptGivenUpAtOnceNeverEnds) {
  bool ended = false;
  rig.begin_connect("given up", [&](const Result<pmd::Connection>&) { ended = true; }).reset();
  EXPECT_TRUE(rig.connect());
  rig.idle_for(1s);
  EXPECT_FALSE(ended);
}

TEST_P(Conformance, AttemptGivenUpAfterAdmissionLeavesNoLaneOpen) {
  bool ended = false;
  auto attempt =
      rig.begin_connect("given up", [&](const Result<pmd::Connection>&) { ended = true; });
  std::weak_ptr<int> admission;
  End* far = nullptr;
  rig.acceptor.context.admit = [&](pmd::Rail&, Bytes) -> Result<pmd::Admission> {
    attempt.reset();
    const auto alive = std::make_shared<int>();
    admission = alive;
    return pmd::Admission{rig.acceptor.port, Buffer(1),
                          [&, alive](auto lane) { far = &rig.acceptor.attach(std::move(lane)); },
                          rig.if_encrypted(acceptor_keys)};
  };
  rig.until("the admission", [&] { return !attempt; });
  rig.until("the acceptor to let go",
            [&] { return far == nullptr ? admission.expired() : far->closed.has_value(); });
  EXPECT_FALSE(ended);
}

TEST_P(Conformance, AttemptMayBeDestroyedInsideItsCallback) {
  End* near = nullptr;
  std::unique_ptr<pmd::Attempt> attempt;
  attempt = rig.begin_connect("ticket", [&](Result<pmd::Connection> connection) {
    attempt.reset();
    near = &rig.connector.attach(must(std::move(connection)).lane);
  });
  rig.until("the connection", [&] { return near != nullptr; });
  rig.send(*near, "hello");
  EXPECT_EQ(rig.receive(rig.acceptor.attach(rig.take_accepted())), "hello");
}

TEST_P(Conformance, DroppingALaneBeforeAttachClosesItsPeer) {
  End& near = rig.connector.attach(must(rig.connect()).lane);
  rig.send(near, "hello");
  rig.take_accepted().reset();
  rig.until("the peer to close", [&] { return near.closed.has_value(); });
  EXPECT_THAT(near.frames, IsEmpty());
}

TEST_P(Conformance, EitherSideCanClose) {
  for (const bool connector_closes : {true, false}) {
    const Link link = rig.link();
    End& closer = connector_closes ? link.near : link.far;
    closer.lane->close();
    EXPECT_FALSE(closer.closed) << "on_closed ran outside poll";
    EXPECT_EQ(closer.lane->claim(8), nullptr);
    closer.lane->close();
    await_both_closed(rig, link);
  }
}

TEST_P(Conformance, BothSidesCanCloseAtOnce) {
  const Link link = rig.link();
  link.near.lane->close();
  link.far.lane->close();
  await_both_closed(rig, link);
}

TEST_P(Conformance, CloseDoesNotWaitForAFullAndStoppedPeer) {
  const Link link = rig.link();
  rig.acceptor.mode = Host::Mode::stopped;
  rig.fill(link.near, 4096);
  link.near.lane->close();
  rig.until("the lane to close", [&] { return link.near.closed.has_value(); });
  rig.acceptor.mode = Host::Mode::polling;
  await_both_closed(rig, link);
}

TEST_P(Conformance, NoFrameFollowsACloseInsideACallback) {
  const Link link = rig.link();
  link.far.after_frame = [&] { link.far.lane->close(); };
  for (const char* frame : {"one", "two", "three"}) {
    rig.send(link.near, frame, pmd::Flush::later);
  }
  link.near.lane->flush();
  await_both_closed(rig, link);
  ASSERT_EQ(link.far.frames.size(), 1U);
  EXPECT_TRUE(link.far.frames.front() == "one" || !link.far.ordered);
}

TEST_P(Conformance, CallbackCanCloseAnotherLaneThatHasWork) {
  const Link first = rig.link();
  const Link second = rig.link();
  first.far.after_frame = [&] { second.far.lane->close(); };
  second.far.after_frame = [&] { first.far.lane->close(); };
  rig.send(first.near, "a");
  rig.send(second.near, "b");
  rig.until("a lane to close", [&] { return first.far.closed || second.far.closed; });
  rig.idle_for(1s);
  EXPECT_EQ(first.far.frames.size() + second.far.frames.size(), 1U);
}

TEST_P(Conformance, DestroyingAPortClosesOnlyThePeersEnds) {
  const Link first = rig.link();
  const Link second = rig.link();
  rig.send(first.near, "unread");
  rig.acceptor.port.reset();
  rig.until("the peers to close", [&] { return first.near.closed && second.near.closed; });
  EXPECT_FALSE(first.far.closed);
  EXPECT_FALSE(second.far.closed);
  EXPECT_THAT(first.far.frames, IsEmpty());
}

TEST_P(Conformance, LanesOutliveTheirRails) {
  // Several, since a NIC may spread them over its queues.
  const std::array links = {rig.link(), rig.link(), rig.link(), rig.link(), rig.link(), rig.link()};
  rig.connector.rail.reset();
  rig.acceptor.rail.reset();
  for (std::size_t index = 0; index < links.size(); ++index) {
    rig.send(links.at(index).far, pattern(index, 10));
    EXPECT_EQ(rig.receive(links.at(index).near), pattern(index, 10));
  }
  End& closing = links.front().near;
  closing.lane->close();
  rig.until("the lane to close", [&] { return closing.closed.has_value(); });
}

TEST_P(Conformance, RefusedAndAbandonedAttemptsLeaveNoDescriptor) {
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  rig.acceptor.context.admit = [](pmd::Rail&, Bytes) -> Result<pmd::Admission> {
    return Error(Errc::rejected, "only a probe");
  };
  EXPECT_THAT(rig.connect(), FailsWith(Errc::rejected));
  const auto before = descriptors();
  for (int steps = 0; steps < 8; ++steps) {
    const auto abandoned = rig.begin_connect("ticket", [](const Result<pmd::Connection>&) {});
    for (int step = 0; step < steps; ++step) {
      rig.step();
    }
  }
  EXPECT_THAT(rig.connect(), FailsWith(Errc::rejected));
  rig.until("the descriptors to be closed", [&] { return descriptors() <= before; });
}

TEST_P(Conformance, PortMayBeDestroyedAfterItsRailOnAnotherThread) {
  const Link link = rig.link();
  rig.connector.rail.reset();
  std::thread([&] { rig.connector.port.reset(); }).join();
  rig.until("the peer to close", [&] { return link.far.closed.has_value(); });
  EXPECT_FALSE(link.near.closed);
}

}  // namespace
}  // namespace railyard::test
