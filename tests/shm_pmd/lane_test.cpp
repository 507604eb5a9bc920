// Parking, corruption and one-sided copies, with both ends in one process.

#include <poll.h>

#include <algorithm>
#include <thread>

#include "shm_pmd/copying.hpp"
#include "shm_pmd/gate.hpp"
#include "shm_pmd/rail.hpp"
#include "support/attach.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;
using pmd::CopyState;
using testing::ElementsAre;

struct SharedFile {
  explicit SharedFile(std::string_view contents)
      : file(must(create_shared_memory("test", contents.size()))),
        mapping(must(Mapping::of(file, contents.size()))) {
    copy_bytes(mapping.bytes().data(), as_bytes(contents));
  }

  [[nodiscard]] std::string_view text() const { return as_text(mapping.bytes()); }

  Fd file;
  Mapping mapping;
};

class ShmLane : public testing::Test {
 protected:
  static SharedRing& ring_from(const End& end) {
    return static_cast<shm::Gate&>(*end.lane->gate()).ours().ring;
  }

  SharedRing::Slot& send_and_find(std::string_view frame) const {
    std::byte* const place = near.lane->claim(frame.size());
    EXPECT_TRUE(near.try_send(frame));
    return SharedRing::slot_of(place);
  }

  /// Sends two frames, which the far end takes in one poll at the time returned.
  Deadline catch_up_with_a_stream() {
    const Deadline now = after(1h);
    rig.acceptor.port->poll(now);
    EXPECT_TRUE(near.try_send("one") && near.try_send("two"));
    EXPECT_EQ(rig.acceptor.port->poll(now), 2U);
    return now;
  }

  void expect_corrupt(const End& finder) {
    rig.until("both ends to close", [&] { return near.closed && far.closed; });
    EXPECT_THAT(Status(*finder.closed), FailsWith(Errc::protocol, "corrupt ring"));
    const Link other = rig.link();
    EXPECT_FALSE(other.far.closed);
  }

  std::optional<pmd::RemoteMemory> expose(const SharedFile& shared,
                                          Rights rights = Rights::read_write,
                                          unsigned group = 0) const {
    return far.lane->expose({shared.mapping.bytes(), rights, group, nullptr, shared.file.get()});
  }
  pmd::Import map(const SharedFile& shared, Rights rights = Rights::read_write,
                  unsigned group = 0) const {
    return near.lane->import(expose(shared, rights, group).value(), shared.text().size()).value();
  }

  Rig rig{{shm::open_rails, "shm", "shm"}};
  Link link = rig.link();
  End& near = link.near;
  End& far = link.far;
};

class ShmAttach : public ShmLane {
 protected:
  void SetUp() override { NEEDS_ATTACH(); }

  std::string text = "ordinary";
};

TEST_F(ShmLane, QuietRingIsParkedAndWokenWithoutWaitingForASweep) {
  rig.idle_for(1s);
  EXPECT_NE(ring_from(near).reader_parked, 0U);
  ASSERT_TRUE(near.try_send("wake"));
  EXPECT_TRUE(is_readable(rig.acceptor.port->fd()));
  EXPECT_EQ(rig.acceptor.port->poll(Deadline()), 1U);

  ASSERT_TRUE(near.try_send("awake"));
  EXPECT_FALSE(is_readable(rig.acceptor.port->fd()));
  // The reader may pause briefly after a frame.
  EXPECT_EQ(rig.acceptor.port->poll(Deadline() + 1ms), 1U);
  EXPECT_THAT(far.frames, ElementsAre("wake", "awake"));
}

TEST_F(ShmLane, BusyRingIsNotParked) {
  for (int round = 1; round <= 10; ++round) {
    ASSERT_TRUE(near.try_send("busy"));
    rig.acceptor.port->poll(Deadline());
    rig.acceptor.port->poll(after(round * 1h));
    EXPECT_EQ(ring_from(near).reader_parked, 0U);
  }
}

TEST_F(ShmLane, ReaderBacksOffFromAStreamAndCountsThatAsWork) {
  const Deadline now = catch_up_with_a_stream();
  rig.connector.port->poll(Deadline());  // This ends the sender's burst.
  ASSERT_TRUE(near.try_send("three"));
  EXPECT_NE(rig.acceptor.port->poll(now + 1us), 0U);
  EXPECT_EQ(far.frames.size(), 2U);
  rig.acceptor.port->poll(now + 3us);
  EXPECT_EQ(far.frames.size(), 3U);

  EXPECT_EQ(rig.acceptor.port->poll(now + 3us), 0U) << "a lone frame is no stream";

  ASSERT_TRUE(near.try_send("a second frame of its burst is"));
  rig.acceptor.port->poll(now + 3us);
  EXPECT_EQ(far.frames.size(), 4U);
  EXPECT_NE(rig.acceptor.port->poll(now + 3us), 0U);
}

TEST_F(ShmLane, ReaderThatHasSentDoesNotBackOff) {
  const Deadline now = catch_up_with_a_stream();
  ASSERT_TRUE(far.try_send("question"));
  ASSERT_TRUE(near.try_send("answer"));
  rig.acceptor.port->poll(now);
  EXPECT_EQ(far.frames.size(), 3U);
}

TEST_F(ShmLane, AckOfALongStreamDoesNotEndTheBackoff) {
  for (int count = 0; count < 100; ++count) {
    ASSERT_TRUE(near.try_send("stream"));
  }
  const Deadline now = after(1h);
  EXPECT_EQ(rig.acceptor.port->poll(now), 100U);
  ASSERT_TRUE(far.try_send("ack"));
  ASSERT_TRUE(near.try_send("more"));
  rig.acceptor.port->poll(now);
  EXPECT_EQ(far.frames.size(), 100U);
}

TEST_F(ShmLane, LearnsForEachSizeWhetherToRead) {
  const auto reads_among_100 = [this](std::size_t size, Duration read, Duration frames) {
    int reads = 0;
    for (int count = 0; count < 100; ++count) {
      const bool by_read = near.lane->capabilities().same_host->prefers_read(size);
      near.lane->capabilities().same_host->note_fetch(size, by_read, by_read ? read : frames);
      reads += by_read ? 1 : 0;
    }
    return reads;
  };
  EXPECT_LT(reads_among_100(2 * mib, 200us, 100us), 10);
  EXPECT_GT(reads_among_100(64 * mib, 5ms, 9ms), 85);
  EXPECT_EQ(reads_among_100(64 * kib, 200us, 100us), 100);
}

TEST_F(ShmLane, HeldFramesThatFillTheRingWakeItsReader) {
  rig.idle_for(1s);
  std::size_t count = 0;
  while (count < 100 && near.try_send(pattern(0, mib), pmd::Flush::later)) {
    ++count;
  }
  rig.until("the frames", [&] { return far.frames.size() == count; });
  EXPECT_TRUE(near.try_send(pattern(0, mib)));
}

TEST_F(ShmLane, NoWakeUpIsLostBetweenThreads) {
  constexpr int rounds = 2000;
  // Each worker sleeps whenever it may, and answers each frame with one.
  const auto work = [](pmd::Port& port, End& end) {
    end.after_frame = [&end] { EXPECT_TRUE(end.try_send("ball")); };
    while (end.frames.size() < rounds) {
      pollfd watched{.fd = port.fd(), .events = POLLIN, .revents = 0};
      if (port.poll(Clock::now()) == 0 && port.prepare_wait()) {
        ASSERT_EQ(::poll(&watched, 1, 60'000), 1);
      }
    }
  };
  ASSERT_TRUE(near.try_send("ball"));
  const std::jthread other([&] { work(*rig.acceptor.port, far); });
  work(*rig.connector.port, near);
}

TEST_F(ShmLane, FramesInTheRingComeBeforeThePeersClose) {
  for (int count = 0; count < 500; ++count) {
    ASSERT_TRUE(near.try_send("last words"));
  }
  near.lane->close();
  rig.until("the close", [&] { return far.closed.has_value(); });
  EXPECT_EQ(far.frames.size(), 500U);
  EXPECT_EQ(far.closed->code(), Errc::peer_lost);
}

TEST_F(ShmLane, CorruptSizeClosesTheLane) {
  ASSERT_TRUE(near.try_send("good"));
  send_and_find("bad").size = 2 * mib;
  expect_corrupt(far);
  EXPECT_THAT(far.frames, ElementsAre("good"));
}

TEST_F(ShmLane, CorruptStampClosesTheLane) {
  send_and_find("bad").stamp = 0;
  expect_corrupt(far);
}

TEST_F(ShmLane, CorruptReadPositionClosesTheLane) {
  ring_from(near).read_position = gib;
  for (int count = 0; count < 3; ++count) {
    ASSERT_TRUE(near.try_send(pattern(0, mib)));
  }
  EXPECT_FALSE(near.try_send(pattern(0, mib)));
  EXPECT_EQ(near.lane->claim(1), nullptr);
  expect_corrupt(near);
}

TEST_F(ShmLane, MappedMemoryKeepsItsRights) {
  const SharedFile shared("before");
  const pmd::Import readable = map(shared, Rights::read);
  const pmd::Import writable = map(shared, Rights::write);
  EXPECT_EQ(write_text(near, readable.memory, "denied"), CopyState::refused);
  EXPECT_EQ(read_text(near, writable.memory, 6), "refused");
  EXPECT_EQ(write_text(near, writable.memory, "after!"), CopyState::done);
  EXPECT_EQ(read_text(near, readable.memory, 6), "after!");
}

TEST_F(ShmLane, WithdrawnMappingIsLeftAlone) {
  const SharedFile shared("before");
  const pmd::Import withdrawn = map(shared, Rights::read_write, 5);
  const pmd::Import kept = map(shared, Rights::read_write, 6);
  EXPECT_TRUE(far.lane->gate()->withdraw(1U << 5U));
  EXPECT_EQ(write_text(near, withdrawn.memory, "denied"), CopyState::refused);
  EXPECT_EQ(read_text(near, withdrawn.memory, 6), "refused");
  EXPECT_EQ(read_text(near, kept.memory, 6), "before");
}

TEST_F(ShmLane, CloseWithdrawsAtOnceAndForGood) {
  const SharedFile shared("before");
  const pmd::Import mapped = map(shared);
  far.lane->close();
  EXPECT_EQ(write_text(near, mapped.memory, "denied"), CopyState::refused);
  EXPECT_FALSE(expose(shared));
}

TEST_F(ShmLane, FilesWaitForTheirImportWithinABound) {
  const SharedFile shared("shared");
  std::vector<pmd::RemoteMemory> exposed;
  while (exposed.size() < 200) {
    exposed.push_back(expose(shared).value());
    rig.connector.port->prepare_wait();
    rig.step();
  }
  const auto imported = std::ranges::count_if(exposed, [&](const pmd::RemoteMemory& memory) {
    return near.lane->import(memory, 6).has_value();
  });
  EXPECT_EQ(imported, 128);
  EXPECT_EQ(read_text(near, map(shared).memory, 6), "shared");
}

TEST_F(ShmLane, ImportDoesNotSwallowAWakeUp) {
  const SharedFile shared("shared");
  rig.idle_for(1s);
  ASSERT_TRUE(far.try_send("wake"));
  map(shared);
  EXPECT_EQ(rig.receive(near), "wake");
}

TEST_F(ShmLane, KeysFromThePeerAreChecked) {
  const SharedFile shared("shared");
  const pmd::Import mapped = map(shared);
  EXPECT_FALSE(near.lane->import(mapped.memory, 6)) << "a local address came from the peer";
  EXPECT_FALSE(near.lane->import({}, 6));
  EXPECT_FALSE(near.lane->import(expose(shared).value(), 7));

  const pmd::RemoteMemory exposed = expose(shared).value();
  EXPECT_EQ(read_text(near, exposed, 6), "refused") << "it was not imported";
  EXPECT_TRUE(near.lane->import(exposed, 6));
  EXPECT_FALSE(near.lane->import(exposed, 6)) << "its file was taken";
}

TEST_F(ShmAttach, OrdinaryMemoryIsOnlyRead) {
  const pmd::RemoteMemory remote = far.lane->expose(ordinary(text)).value();
  EXPECT_EQ(remote.rights, static_cast<std::uint64_t>(Rights::read));
  EXPECT_EQ(write_text(near, remote, "denied"), CopyState::refused);
  EXPECT_EQ(read_text(near, remote, 8), "ordinary");
  EXPECT_FALSE(far.lane->expose({ordinary(text).bytes, Rights::write}));
}

TEST_F(ShmAttach, BatchMayMixBothKinds) {
  const SharedFile shared("shared");
  const pmd::Import mapped = map(shared);
  const pmd::RemoteMemory remote = far.lane->expose(ordinary(text)).value();
  std::array<std::string, 3> parts{"???", "??????", "????????"};
  const std::array batch{copy_of(parts[0], remote), copy_of(parts[1], mapped.memory),
                         copy_of(parts[2], remote)};
  EXPECT_EQ(near.lane->read(batch, 0), CopyState::done);
  EXPECT_THAT(parts, ElementsAre("ord", "shared", "ordinary"));
}

TEST_F(ShmAttach, BadAddressRefusesOnlyItsBatch) {
  const pmd::RemoteMemory remote = far.lane->expose(ordinary(text)).value();
  EXPECT_EQ(read_text(near, {8, remote.key, remote.rights}, 8), "refused");
  EXPECT_EQ(read_text(near, remote, 8), "ordinary");
}

TEST_F(ShmAttach, WithdrawalDuringACopyRefusesIt) {
  const SharedFile shared("shared");
  const pmd::Import mapped = map(shared);
  // The copy lands on the generation, and so moves it between the two checks.
  auto& generation = static_cast<shm::Gate&>(*far.lane->gate()).ours().generations[0];
  const pmd::RemoteMemory remote = far.lane->expose(ordinary(text)).value();
  for (const pmd::RemoteMemory& source : {remote, mapped.memory}) {
    generation = 0;
    const pmd::Copy copy{reinterpret_cast<std::byte*>(&generation), 0, source.address, source.key,
                         1};
    EXPECT_EQ(near.lane->read(std::array{copy}, 0), CopyState::refused);
    EXPECT_NE(generation, 0U);
  }
}

TEST(ShmSettings, AttachOffHoldsInBothDirections) {
  Rig rig({shm::open_rails, "shm(;attach=off)", "shm"});
  const Link link = rig.link();
  std::string text = "ordinary";
  EXPECT_FALSE(link.near.lane->expose(ordinary(text)));
  EXPECT_FALSE(link.far.lane->expose(ordinary(text)));
}

}  // namespace
}  // namespace railyard::test
