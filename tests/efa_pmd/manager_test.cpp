// The manager queue pair: control channels, restarts and streams.

#include <sys/socket.h>

#include <set>

#include "base/units.hpp"
#include "efa_pmd/control_channel.hpp"
#include "efa_pmd/devices.hpp"
#include "efa_pmd/nids.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;
using efa::MessageType;
using testing::ElementsAre;

/// One end of a control channel, which records what it is told.
struct ChannelUser final : efa::ControlChannel::User {
  virtual ~ChannelUser() = default;
  void on_message(MessageType /*type*/, Decoder fields) override {
    heard.emplace_back(as_text(fields.rest()));
  }
  void on_end(const Error& reason) override { ended = reason; }
  void say(std::string_view text) const { channel->send(MessageType::bytes, as_bytes(text)); }

  std::vector<std::string> heard;
  std::optional<Error> ended;
  efa::ControlChannel::Ref channel;
};

/// A manager with nothing above its control channels.
struct TestManager {
  TestManager(EventLoop& loop, std::size_t device, efa::Versions versions = {})
      : own(nic(device)),
        handles(loop, own, UINT_MAX),
        channels(loop, own, handles, must(efa::ManagerQp::open_queue(own)), {60s, versions},
                 [this](efa::ControlChannel::Ref channel, MessageType type, Decoder fields) {
                   ChannelUser& visitor = speakers.emplace_back();
                   channel->report_to(visitor);
                   visitor.channel = std::move(channel);
                   visitor.on_message(type, fields);
                 }) {}

  ChannelUser& call(const efa::Metadata& peer, std::string_view first) {
    ChannelUser& caller = speakers.emplace_back();
    caller.channel = channels.begin(peer, caller);
    caller.say(first);
    return caller;
  }

  std::shared_ptr<const efa::Nic> own;
  efa::AddressHandleTable handles;
  efa::ControlChannels channels;
  std::deque<ChannelUser> speakers;
};

class Managers : public testing::Test {
 protected:
  Rig rig{between("efa_0;nid=large", "efa_1;nid=large")};
  EventLoop& loop = *rig.loop;
};

TEST_F(Managers, StepDownToAVersionThatBothSpeak) {
  TestManager newer(loop, 2, {1, 5});
  TestManager older(loop, 3, {2, 3});
  const ChannelUser& caller = newer.call(older.channels.metadata(), "hello");
  rig.until("the message", [&] { return !older.speakers.empty() || caller.ended; });
  ASSERT_FALSE(caller.ended);
  EXPECT_THAT(older.speakers.front().heard, ElementsAre("hello"));
}

TEST_F(Managers, WithNoVersionInCommonSaySo) {
  TestManager newer(loop, 2, {4, 5});
  TestManager older(loop, 3, {1, 3});
  for (const auto& [from, to] : {std::pair(&newer, &older), std::pair(&older, &newer)}) {
    const ChannelUser& caller = from->call(to->channels.metadata(), "hello");
    rig.until("the end", [&] { return caller.ended.has_value(); });
    EXPECT_THAT(Status(*caller.ended), FailsWith(Errc::incompatible, "4 to 5"));
  }
}

TEST_F(Managers, RepeatWhatAFullReceiveQueueRefusesAndDeliverItOnce) {
  const auto late_loop = must(EventLoop::create());
  TestManager late(*late_loop, 3);
  TestManager eager(loop, 2);
  constexpr std::size_t calls = 300;  // more than the receive queue holds
  const std::uint64_t before = counter("efa_2", "10");
  for (std::size_t index = 0; index < calls; ++index) {
    eager.call(late.channels.metadata(), std::to_string(index)).say("second");
  }
  rig.until("a refusal", [&] { return counter("efa_2", "10") > before; });
  rig.until("every message", [&] {
    late_loop->run_once({});
    return std::ranges::all_of(eager.speakers, [](const auto& one) { return one.channel->idle(); });
  });
  std::set<std::string> firsts;
  for (const ChannelUser& visitor : late.speakers) {
    ASSERT_THAT(visitor.heard, ElementsAre(testing::_, "second"));
    firsts.insert(visitor.heard.front());
  }
  EXPECT_EQ(late.speakers.size(), calls);
  EXPECT_EQ(firsts.size(), calls);
}

/// On a fabric whose devices never give up.
TEST(EndlessSilence, DoesNotHoldUpAManager) {
  Rig rig(between("efa_0", "efa_1"));
  EventLoop& loop = *rig.loop;
  TestManager manager(loop, 2);
  TestManager healthy(loop, 3);
  efa::Metadata nowhere = healthy.channels.metadata();
  for (std::uint8_t host = 1; host <= 20; ++host) {
    nowhere.manager.gid.at(13) = host;
    for (int call = 0; call < 16; ++call) {
      manager.call(nowhere, "is anyone there?");
    }
  }
  rig.until("their handles", [&] { return counter("efa_2", "ahs") == 20; });
  const ChannelUser& caller = manager.call(healthy.channels.metadata(), "hello");
  rig.until("the acknowledgement", [&] { return caller.channel->idle(); });
  EXPECT_THAT(healthy.speakers.front().heard, ElementsAre("hello"));
}

TEST_F(Managers, KnowARestartedPeerByItsIncarnation) {
  TestManager manager(loop, 2);
  std::optional<TestManager> peer(std::in_place, loop, 3);
  const efa::Metadata earlier = peer->channels.metadata();
  const ChannelUser& open = manager.call(earlier, "hello");
  rig.until("the acknowledgement", [&] { return open.channel->idle(); });
  peer.emplace(loop, 3);
  ASSERT_EQ(peer->channels.metadata().manager, earlier.manager);

  open.say("to the earlier run");
  const ChannelUser& stale = manager.call(earlier, "to the earlier run");
  rig.until("both to end", [&] { return open.ended && stale.ended; });
  EXPECT_EQ(open.ended->code(), Errc::peer_restarted);
  EXPECT_EQ(stale.ended->code(), Errc::peer_restarted);
  EXPECT_TRUE(peer->speakers.empty());

  manager.call(peer->channels.metadata(), "to this run");
  rig.until("the message", [&] { return !peer->speakers.empty(); });
  EXPECT_THAT(peer->speakers.front().heard, ElementsAre("to this run"));
}

TEST_F(Managers, DropPacketsThatAreNotWhatTheyClaim) {
  TestManager manager(loop, 2);
  const auto own = nic(3);
  efa::AddressHandleTable own_handles(loop, own, UINT_MAX);
  std::vector<efa::ControlHeader> answers;
  efa::ManagerQp raw(loop, own, own_handles, must(efa::ManagerQp::open_queue(own)),
                     {[&](const efa::ControlHeader& packet, Bytes) { answers.push_back(packet); },
                      [](std::uint64_t, const Error& reason) { ADD_FAILURE() << reason.message(); },
                      [](std::uint64_t, efa::VendorError) {}});
  const efa::Metadata target = manager.channels.metadata();
  const efa::ControlHeader first{.version = 1,
                                 .kind = efa::PacketKind::message,
                                 .from = raw.address(),
                                 .from_incarnation = 5,
                                 .to_incarnation = target.incarnation,
                                 .channel = 11};
  // Each is followed by a probe, whose answer shows that the packet has left.
  const auto deliver = [&](const efa::ControlHeader& packet, std::string_view text) {
    const std::uint64_t before = counter("efa_2", "receives");
    raw.send(target.manager, packet,
             Encoder().put(MessageType::bytes).append(as_bytes(text)).bytes());
    rig.until("it to arrive", [&] { return counter("efa_2", "receives") > before; });
    raw.send(target.manager, {.kind = efa::PacketKind::probe, .from = raw.address()});
    rig.until("an answer", [&] {
      return std::erase_if(answers, [](const auto& one) {
               return one.kind == efa::PacketKind::probe_answer;
             }) != 0;
    });
  };
  deliver(first, "first");
  efa::ControlHeader second = first;
  second.number = 1;
  for (const auto& spoil : std::to_array<void (*)(efa::ControlHeader&)>(
           {[](efa::ControlHeader& packet) { packet.from_incarnation = 4; },
            [](efa::ControlHeader& packet) { packet.to_incarnation += 2; },
            [](efa::ControlHeader& packet) { packet.magic = 0; },
            [](efa::ControlHeader& packet) { packet.number = 0; },
            [](efa::ControlHeader& packet) { packet.number = 2; },
            [](efa::ControlHeader& packet) { packet.kind = efa::PacketKind{99}; },
            [](efa::ControlHeader& packet) { packet.channel = 13; }})) {
    efa::ControlHeader spoilt = second;
    spoil(spoilt);
    deliver(spoilt, "spoilt");
  }
  deliver(second, "second");
  ASSERT_EQ(manager.speakers.size(), 1U);
  EXPECT_THAT(manager.speakers.front().heard, ElementsAre("first", "second"));
}

TEST_F(Managers, SayWhyAPeerCannotBeReached) {
  {
    const Cut cut("efa_1");
    EXPECT_THAT(rig.connect(), FailsWith(Errc::unreachable, "security group"));
  }
  const pmd::RailInfo gone = rig.acceptor.rail->describe();
  rig.acceptor.rail.reset();
  std::optional<Result<pmd::Connection>> result;
  const auto attempt = rig.connector.rail->connect(
      rig.connector.port, gone, {}, {}, [&](auto outcome) { result.emplace(std::move(outcome)); });
  rig.until("the attempt to end", [&] { return result.has_value(); });
  EXPECT_THAT(*result, FailsWith(Errc::peer_lost, "exited"));
}

TEST_F(Managers, EndALaneWhosePeerHasForgottenIt) {
  const Link link = rig.link();
  {
    const Cut cut("efa_0");
    const std::uint64_t before = counter("efa_1", "13");
    link.far.lane->close();
    rig.until("its FIN to be lost", [&] { return counter("efa_1", "13") > before; });
    rig.until("every repeat to be", [&] { return counter("efa_1", "ahs") == 0; });
  }
  ASSERT_FALSE(link.near.closed);
  rig.until("the lane to end", [&] { return link.near.closed || link.near.lane->is_cut(); });
  EXPECT_EQ(link.near.closed.value().code(), Errc::peer_lost);
}

class Streams : public Managers {
 protected:
  void SetUp() override {
    rig.acceptor.context.state<efa::Hooks>().on_stream = [this](Fd socket, std::string from) {
      far = std::move(socket);
      origin = std::move(from);
    };
  }
  void open(const std::vector<pmd::Rail*>& rails) {
    const auto attempt = efa::open_stream(rails, rig.acceptor.rail->describe().nid,
                                          [this](Result<Fd> end) { near = must(std::move(end)); });
    rig.until("both ends", [&] { return near && far; });
  }
  void carry(const Fd& from, const Fd& to, std::string_view text) {
    std::string_view unsent = text;
    std::string received(text.size(), '?');
    std::size_t count = 0;
    rig.until("the bytes", [&] {
      const auto moved = [](ssize_t size) { return static_cast<std::size_t>(std::max(size, 0L)); };
      unsent.remove_prefix(moved(::send(from.get(), unsent.data(), unsent.size(), 0)));
      count += moved(::recv(to.get(), &received[count], text.size() - count, 0));
      return count == text.size();
    });
    EXPECT_TRUE(received == text);
  }
  void expect_end(const Fd& socket) {
    rig.until("the end", [&] { return is_readable(socket.get()); });
    char byte = 0;
    EXPECT_EQ(::recv(socket.get(), &byte, 1, 0), 0);
  }

  Fd near;
  Fd far;
  std::string origin;
};

TEST_F(Streams, CarryBytesBothWaysAndThenTheirEnd) {
  open({rig.connector.rail.get()});
  EXPECT_EQ(origin, rig.connector.rail->describe().nid.to_string());
  carry(near, far, pattern(1, 300 * kib));
  carry(far, near, pattern(2, 5));
  const std::string_view last = pattern(3, 10 * kib);
  ASSERT_EQ(::send(near.get(), last.data(), last.size(), 0), std::ssize(last));
  near.reset();
  carry({}, far, last);
  expect_end(far);
}

TEST_F(Streams, WaitOutACut) {
  open({rig.connector.rail.get()});
  carry(near, far, "before");
  {
    const Cut cut("efa_1");
    const std::uint64_t before = counter("efa_0", "13");
    ASSERT_EQ(::send(near.get(), "during", 6, 0), 6);
    rig.until("the device to give up", [&] { return counter("efa_0", "13") > before + 1; });
  }
  carry({}, far, "during");
}

TEST_F(Streams, OpenThroughAnotherRailIfTheFirstIsCut) {
  const Host other(loop, between("", ""), "efa0(efa_2;nid=large)");
  const Cut cut("efa_0");
  open({rig.connector.rail.get(), other.rail.get()});
  EXPECT_EQ(origin, other.rail->describe().nid.to_string());
  carry(near, far, "hello");
}

}  // namespace
}  // namespace railyard::test
