#include "verbs/growth.hpp"

#include <unistd.h>

#include "support/model.hpp"
#include "verbs/buffer_supply.hpp"

namespace railyard::test {
namespace {

std::uint64_t counter_of(const Host& host, const std::string& name) {
  const std::string port = host.rail->device();
  return counter(port.substr(0, port.find(':')), name);
}

/// How many buffers the host's device has registered, and at most a page's worth more for each
/// registration.
std::uint64_t buffers_of(const Host& host) {
  return counter_of(host, "pages") * static_cast<std::uint64_t>(::getpagesize()) /
         pmd::standard_frame_size;
}

/// The frames must all reach the device of a worker that is not polled, each at its first attempt.
void expect_room_for(Rig& rig, const Link& link, std::size_t frames) {
  rig.idle_for(std::chrono::seconds(1));
  const std::uint64_t refused = counter_of(rig.connector, "rnrs");
  const std::uint64_t received = counter_of(rig.acceptor, "receives");
  rig.acceptor.mode = Host::Mode::stopped;
  for (std::size_t index = 0; index < frames; ++index) {
    rig.send(link.near, pattern(index, 2000));
  }
  rig.until("the device to take them all",
            [&] { return counter_of(rig.acceptor, "receives") >= received + frames; });
  EXPECT_EQ(counter_of(rig.connector, "rnrs"), refused);
  rig.acceptor.mode = Host::Mode::polling;
  for (std::size_t index = 0; index < frames; ++index) {
    ASSERT_TRUE(rig.receives(link.far, pattern(index, 2000))) << "frame " << index;
  }
}

TEST_P(Growth, FramesThatAreKeptUpWithAddNothing) {
  const Link link = rig.link();
  const std::uint64_t before = buffers_of(rig.acceptor);
  for (std::size_t index = 0; index < 200; ++index) {
    rig.send(link.near, pattern(index, 8));
    ASSERT_TRUE(rig.receives(link.far, pattern(index, 8)));
  }
  EXPECT_EQ(buffers_of(rig.acceptor), before);
}

TEST_P(Growth, CreditsFindTheirBuffersPosted) {
  const Link link = rig.link();
  link.far.lane->expect_frames(500);
  expect_room_for(rig, link, 500);
}

TEST_P(Growth, CreditsThatHaveGoneBackAreNotCountedAgain) {
  const std::array links{rig.link(), rig.link(), rig.link()};
  links[0].far.lane->expect_frames(200);
  rig.idle_for(std::chrono::seconds(1));
  const std::uint64_t for_one = buffers_of(rig.acceptor);
  links[0].far.lane->expect_frames(0);
  links[1].far.lane->expect_frames(200);
  links[1].far.lane->close();
  links[2].far.lane->expect_frames(200);
  rig.idle_for(std::chrono::seconds(1));
  EXPECT_EQ(buffers_of(rig.acceptor), for_one);
  links[0].far.lane->expect_frames(200);
  expect_room_for(rig, links[0], 400);
}

TEST_P(Growth, ABurstLosesNothingAndTheNextFindsRoom) {
  constexpr std::size_t burst = verbs::first_receive_buffers + 16;
  const Link link = rig.link();
  const std::uint64_t refused = counter_of(rig.connector, "rnrs");
  rig.acceptor.mode = Host::Mode::stopped;
  std::size_t sent = 0;
  rig.until("the receive queue to run dry", [&] {
    while (sent < burst && link.near.try_send(pattern(sent, 8))) {
      ++sent;
    }
    return counter_of(rig.connector, "rnrs") > refused;
  });
  rig.acceptor.mode = Host::Mode::polling;
  for (std::size_t index = 0; index < sent; ++index) {
    ASSERT_TRUE(rig.receives(link.far, pattern(index, 8))) << "frame " << index;
  }
  expect_room_for(rig, link, burst);
}

TEST_P(Growth, ASenderGetsMoreBuffersFromTheSlowPathAndIsWokenForThem) {
  const Link link = rig.link();
  link.far.lane->expect_frames(100);
  rig.idle_for(std::chrono::seconds(1));
  const std::uint64_t before = buffers_of(rig.connector);
  std::size_t sent = 0;
  const auto send_all = [&] {
    while (link.near.try_send(pattern(sent, 2000))) {
      ++sent;
    }
  };
  send_all();
  const std::size_t at_first = sent;
  EXPECT_EQ(buffers_of(rig.connector), before);
  rig.loop->run_once({});
  EXPECT_GE(buffers_of(rig.connector), before + verbs::first_send_buffers);
  EXPECT_TRUE(rig.connector.port->fd() < 0 || is_readable(rig.connector.port->fd()));
  EXPECT_GT(rig.connector.step(Clock::now()), 0U);
  for (std::size_t index = 0; index < at_first; ++index) {
    ASSERT_TRUE(rig.receives(link.far, pattern(index, 2000))) << "frame " << index;
  }
  rig.until("a longer run of frames", [&] {
    const std::size_t from = sent;
    send_all();
    return sent - from > verbs::first_send_buffers;
  });
}

}  // namespace
}  // namespace railyard::test
