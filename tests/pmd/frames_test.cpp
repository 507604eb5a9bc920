// Conformance: frames, back-pressure and waking.

#include "pmd/conformance.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;

/// Sends a frame of each size as fast as the lane takes them, and checks them as they arrive.
void stream(Rig& rig, End& from, End& to, const std::vector<std::size_t>& sizes, pmd::Flush flush) {
  std::size_t sent = 0;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    rig.until("a frame", [&] {
      while (sent < sizes.size() && from.try_send(pattern(sent, sizes[sent]), flush)) {
        ++sent;
      }
      from.lane->flush();
      return to.has_candidate_for(pattern(index, sizes[index]));
    });
    ASSERT_TRUE(rig.receives(to, pattern(index, sizes[index]))) << "size " << sizes[index];
  }
  EXPECT_TRUE(to.frames.empty());
}

void expect_filled(Rig& rig, End& at, std::size_t count, std::size_t size) {
  for (std::size_t index = 0; index < count; ++index) {
    ASSERT_TRUE(rig.receives(at, pattern(index, size))) << "frame " << index << " of " << count;
  }
  EXPECT_TRUE(at.frames.empty());
}

void fall_asleep(Rig& rig, Host& host) {
  host.mode = Host::Mode::sleepy;
  rig.until("the worker to fall asleep", [&] { return host.asleep(); });
}

TEST_P(Conformance, CarriesFramesAsItDeclares) {
  const pmd::Capabilities& lane = rig.link().near.lane->capabilities();
  EXPECT_EQ(lane.tail_size > 0, features.tails);
  EXPECT_EQ(lane.tails != nullptr, features.tails);
  EXPECT_EQ(lane.lossless, features.lossless);
  EXPECT_EQ(lane.encrypted, GetParam().encrypted);
  EXPECT_EQ(rig.acceptor.port->fd() >= 0, features.wakes);
}

TEST_P(Conformance, EndsAgreeOnTheirLimits) {
  const auto [near, far] = rig.link();
  EXPECT_GE(near.lane->capabilities().frame_size, 1024U);
  EXPECT_EQ(near.lane->capabilities().frame_size, far.lane->capabilities().frame_size);
  EXPECT_EQ(near.lane->capabilities().tail_size, far.lane->capabilities().tail_size);
}

TEST_P(Conformance, FramesOfEverySizeArriveWholeAndInAnyOrderPromised) {
  const auto [near, far] = rig.link();
  const std::size_t longest = near.lane->capabilities().frame_size;
  const std::size_t short_stride = GetParam().slow ? 127 : 1;
  std::vector<std::size_t> sizes;
  for (std::size_t size = 1; size <= longest; ++size) {
    // Every size up to a megabyte would come to half a terabyte.
    const std::size_t stride = size > 2 * pmd::standard_frame_size ? 8191 : short_stride;
    if (size <= 520 || size % stride == 0 || size + 16 > longest) {
      sizes.push_back(size);
    }
  }
  stream(rig, near, far, sizes, pmd::Flush::now);
}

TEST_P(Conformance, HeldFramesOfMixedSizesArriveBothWays) {
  const auto [near, far] = rig.link();
  const std::size_t longest = near.lane->capabilities().frame_size;
  std::vector<std::size_t> sizes(600);
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    sizes[index] = index % 13 == 0 ? longest - index % 9 : 1 + index * 37 % 300;
  }
  stream(rig, near, far, sizes, pmd::Flush::later);
  stream(rig, far, near, sizes, pmd::Flush::later);
}

TEST_P(Conformance, FlushedFrameTakesHeldOnesAlongWithoutAPoll) {
  const auto [near, far] = rig.link();
  rig.connector.mode = Host::Mode::stopped;
  rig.send(near, "held", pmd::Flush::later);
  rig.send(near, "flushed");
  EXPECT_TRUE(rig.receives(far, "held"));
  EXPECT_TRUE(rig.receives(far, "flushed"));
  rig.send(near, "held again", pmd::Flush::later);
  near.lane->flush();
  EXPECT_EQ(rig.receive(far), "held again");
}

TEST_P(Conformance, OnlyWhatIsCommittedIsSent) {
  const auto [near, far] = rig.link();
  const std::size_t longest = near.lane->capabilities().frame_size;
  const auto claim = [&, lane = near.lane](std::string_view contents) {
    std::byte* room = nullptr;
    rig.until("room", [&] { return (room = lane->claim(contents.size())) != nullptr; });
    copy_bytes(room, as_bytes(contents));
  };
  for (std::size_t round = 0; round < 150; ++round) {
    claim(pattern(1000 + round, longest));
    near.lane->flush();
    rig.step();
    claim(pattern(round, 1000));
    near.commit(pattern(round, 1 + round * 5));
    ASSERT_TRUE(rig.receive(far) == pattern(round, 1 + round * 5)) << "round " << round;
  }
  claim("never committed");
  rig.idle_for(1s);
  EXPECT_TRUE(far.frames.empty());
}

TEST_P(Conformance, AClaimSurvivesASendOnAnotherLane) {
  const Link outer = rig.link();
  const Link inner = rig.link();
  for (std::size_t round = 0; round < 8; ++round) {
    const std::size_t size = round < 4 ? 32 : 4000;
    std::byte* room = nullptr;
    rig.until("room", [&] { return (room = outer.near.lane->claim(size)) != nullptr; });
    copy_bytes(room, as_bytes(pattern(round, size)));
    const bool sent = inner.near.try_send(pattern(100 + round, size));
    outer.near.commit(pattern(round, size));
    if (!sent) {
      rig.send(inner.near, pattern(100 + round, size));
    }
    ASSERT_TRUE(rig.receive(outer.far) == pattern(round, size)) << "round " << round;
    ASSERT_TRUE(rig.receive(inner.far) == pattern(100 + round, size)) << "round " << round;
  }
}

TEST_P(Conformance, CallbackCanSend) {
  const Link link = rig.link();
  link.far.after_frame = [&] { EXPECT_TRUE(link.far.try_send(link.far.frames.back())); };
  for (std::size_t round = 0; round < 10; ++round) {
    rig.send(link.near, pattern(round, 8));
    EXPECT_EQ(rig.receive(link.near), pattern(round, 8));
  }
}

TEST_P(Conformance, FramesSentBeforeTheAcceptorAttachesAreKept) {
  APPLIES_IF(features.lossless);
  End& near = rig.connector.attach(must(rig.connect()).lane);
  for (std::size_t index = 0; index < 8; ++index) {
    rig.send(near, pattern(index, 100));
  }
  auto lane = rig.take_accepted();
  rig.idle_for(1s);
  expect_filled(rig, rig.acceptor.attach(std::move(lane)), 8, 100);
}

TEST_P(Conformance, StoppedReceiverPushesBackAndLosesNothing) {
  APPLIES_IF(features.lossless);
  const auto [near, far] = rig.link();
  for (const std::size_t size : {std::size_t{1000}, near.lane->capabilities().frame_size}) {
    rig.acceptor.mode = Host::Mode::stopped;
    const std::size_t count = rig.fill(near, size);
    EXPECT_GT(count, 0U);
    rig.acceptor.mode = Host::Mode::polling;
    expect_filled(rig, far, count, size);
    rig.send(near, "recovered");
    EXPECT_EQ(rig.receive(far), "recovered");
  }
}

TEST_P(Conformance, ManyLanesShareAPort) {
  constexpr std::size_t lanes = 12;
  constexpr std::size_t rounds = 20;
  std::vector<Link> links;
  links.reserve(lanes);
  while (links.size() < lanes) {
    links.push_back(rig.link());
  }
  for (std::size_t round = 0; round < rounds; ++round) {
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      rig.send(links[lane].near, pattern(round, 50 + lane));
      rig.send(links[lane].far, pattern(round, 90 + lane));
    }
  }
  for (std::size_t lane = 0; lane < lanes; ++lane) {
    expect_filled(rig, links[lane].far, rounds, 50 + lane);
    expect_filled(rig, links[lane].near, rounds, 90 + lane);
  }
}

TEST_P(Conformance, IdlePortReportsNoWorkAndStillReceives) {
  const auto [near, far] = rig.link();
  rig.idle_for(10s);
  rig.acceptor.work = 0;
  rig.idle_for(10s);
  EXPECT_EQ(rig.acceptor.work, 0U);
  rig.send(near, "late");
  EXPECT_EQ(rig.receive(far), "late");
  EXPECT_GT(rig.acceptor.work, 0U);
}

TEST_P(Conformance, FrameWakesASleeper) {
  APPLIES_IF(features.wakes);
  const auto [near, far] = rig.link();
  for (const Duration idleness : {0s, 0s, 60s, 0s}) {
    rig.acceptor.mode = Host::Mode::polling;
    rig.idle_for(idleness);
    fall_asleep(rig, rig.acceptor);
    rig.send(near, "wake up");
    EXPECT_EQ(rig.receive(far), "wake up");
  }
}

TEST_P(Conformance, WorkThatPrecedesPrepareWaitIsNotSleptOn) {
  APPLIES_IF(features.wakes);
  const Link link = rig.link();
  const auto expect_awake = [&](std::string_view after_what) {
    if (rig.acceptor.port->prepare_wait()) {
      rig.until(after_what, [&] { return is_readable(rig.acceptor.port->fd()); });
    }
  };
  rig.acceptor.mode = Host::Mode::stopped;
  rig.send(link.near, "early");
  rig.idle_for(1s);
  expect_awake("a wake-up for the frame");
  rig.acceptor.mode = Host::Mode::polling;
  EXPECT_EQ(rig.receive(link.far), "early");

  rig.acceptor.mode = Host::Mode::stopped;
  link.far.lane->close();
  expect_awake("a wake-up for the close");
}

TEST_P(Conformance, ReturnedRoomWakesASleeper) {
  APPLIES_IF(features.wakes);
  const Link link = rig.link();
  rig.acceptor.mode = Host::Mode::stopped;
  rig.fill(link.near, 4096);
  rig.connector.work = 0;
  fall_asleep(rig, rig.connector);
  rig.acceptor.mode = Host::Mode::polling;
  // Like a session, which tries again only after a poll that did work.
  rig.until("room to be reported", [&] {
    return std::exchange(rig.connector.work, 0) != 0 && link.near.try_send(pattern(0, 4096));
  });
}

TEST_P(Conformance, PeersCloseWakesASleeper) {
  APPLIES_IF(features.wakes);
  const Link link = rig.link();
  fall_asleep(rig, rig.acceptor);
  link.near.lane->close();
  rig.until("the sleeper's end to close", [&] { return link.far.closed.has_value(); });
}

}  // namespace
}  // namespace railyard::test
