#include "rings/shared_ring.hpp"

#include <algorithm>
#include <deque>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "base/codec.hpp"

namespace railyard {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t longest = SharedRing::max_frame_size;

/// Frame `index` is one byte, repeated, that differs from its neighbours'.
char filler(std::size_t index) { return static_cast<char>(1 + index % 101); }

bool is_frame(Bytes frame, std::size_t index, std::size_t size) {
  return as_text(frame) == std::string(size, filler(index));
}

struct Ends {
  explicit Ends(std::uint64_t salt = 0) : writer(*ring, salt), reader(*ring, salt) {}

  std::byte* claim(std::size_t size) {
    if (room_end - next < static_cast<std::ptrdiff_t>(size)) {
      const MutableBytes room = writer.make_room(next, size);
      next = room.data();
      room_end = next + room.size();
      return room.empty() ? nullptr : next;
    }
    return next;
  }

  bool send(std::size_t size, std::size_t index = 0) {
    std::byte* const room = claim(size);
    if (room != nullptr) {
      std::memset(room, filler(index), size);
      next = writer.commit(room, size);
    }
    return room != nullptr;
  }

  /// Sends a frame through an empty ring, and says where it lay.
  std::size_t pass(std::size_t size) {
    EXPECT_TRUE(send(size));
    const Bytes frame = reader.next();
    EXPECT_EQ(frame.size(), size);
    reader.release();
    return static_cast<std::size_t>(frame.data() - ring->slots.data());
  }

  std::size_t fill(std::size_t size) {
    std::size_t count = 0;
    while (count <= SharedRing::capacity / size && send(size)) {
      ++count;
    }
    return count;
  }

  std::unique_ptr<SharedRing> ring = std::make_unique<SharedRing>();
  RingWriter writer;
  RingReader reader;
  std::byte* next = ring->first_frame();
  std::byte* room_end = next;
};

/// Runs the ring beside a queue.
class Model {
 public:
  enum class Step : std::uint8_t { send, abandon_claim, read, release, end_burst, time };

  explicit Model(std::uint64_t salt) : ends_(salt) {}

  void run(Step step, std::size_t size) {
    if (step == Step::send) {
      send(size);
    } else if (step == Step::read) {
      read();
    } else if (step == Step::release) {
      release();
    } else if (step == Step::end_burst) {
      ends_.writer.end_burst();
    } else if (step == Step::time) {
      ends_.writer.time_next_frame();
    } else if (std::byte* const room = ends_.claim(size)) {
      std::memset(room, 0xff, size);
      ends_.writer.announce(room, size);
    }
    ends_.reader.audit();
    RC_ASSERT_FALSE(ends_.reader.corrupt() || ends_.writer.corrupt());
  }

  void drain() {
    while (read()) {
    }
    release();
  }

 private:
  struct Frame {
    std::size_t index;
    std::size_t size;
    Bytes place{};
  };

  void send(std::size_t size) {
    if (!ends_.send(size, sent_)) {
      drain();
      RC_ASSERT(ends_.writer.can_resume());
      ends_.writer.resume();
      RC_ASSERT(ends_.send(size, sent_));
    }
    queued_.push_back({sent_++, size});
  }

  bool read() {
    const Bytes frame = ends_.reader.next();
    RC_ASSERT(frame.empty() == queued_.empty());
    if (!frame.empty()) {
      held_.push_back({queued_.front().index, queued_.front().size, frame});
      queued_.pop_front();
    }
    return !frame.empty();
  }

  /// Checks frames as late as possible, to catch a writer that overtakes.
  void release() {
    for (const Frame& frame : std::exchange(held_, {})) {
      RC_ASSERT(is_frame(frame.place, frame.index, frame.size));
    }
    ends_.reader.release();
  }

  Ends ends_;
  std::size_t sent_ = 0;
  std::deque<Frame> queued_;
  std::vector<Frame> held_;
};

TEST(SharedRing, BehavesLikeAQueue) {
  EXPECT_TRUE(rc::check([](std::uint64_t salt) {
    const auto sizes = rc::gen::mapcat(
        rc::gen::element<std::size_t>(100, 20 * kib, 300 * kib, longest), [](std::size_t most) {
          return rc::gen::map(rc::gen::inRange<std::size_t>(0, most),
                              [most](std::size_t less) { return most - less; });
        });
    const auto steps = rc::gen::element(0, 0, 0, 1, 2, 2, 2, 3, 4, 5);
    Model model(salt);
    for (const auto& [step, size] : *rc::gen::container<std::vector<std::pair<int, std::size_t>>>(
             200, rc::gen::pair(steps, sizes))) {
      model.run(static_cast<Model::Step>(step), size);
    }
    model.drain();
  }));
}

TEST(SharedRing, CarriesFramesBetweenThreads) {
  constexpr std::size_t count = 100'000;
  const auto size_of = [](std::size_t index) {
    return index % 1999 == 0 ? longest - index % 70 : 1 + index * 37 % 500;
  };
  const Deadline deadline = after(300s);
  const auto wait = [&] {
    std::this_thread::yield();
    return Clock::now() < deadline;
  };
  Ends ends;
  const std::jthread writer([&] {
    for (std::size_t index = 0; index < count; ++index) {
      if (index % 7 == 0) {
        ends.writer.end_burst();
      }
      while (!ends.send(size_of(index), index) && wait()) {
      }
    }
  });
  std::size_t intact = 0;
  for (std::size_t index = 0; index < count;) {
    if (const Bytes frame = ends.reader.next(); !frame.empty()) {
      intact += is_frame(frame, index, size_of(index)) ? 1U : 0U;
      ++index;
    } else {
      ends.reader.audit();
      ASSERT_TRUE(wait());
    }
    ends.reader.release();
  }
  EXPECT_EQ(intact, count);
  EXPECT_FALSE(ends.reader.corrupt());
}

TEST(SharedRing, LoneFramesStartOnLines) {
  Ends ends;
  const auto pass_alone = [&ends](std::size_t size) {
    ends.writer.end_burst();
    return ends.pass(size);
  };
  EXPECT_EQ(pass_alone(48), 16U);
  EXPECT_EQ(pass_alone(49), 16 + cache_line);
  EXPECT_EQ(pass_alone(1), 16 + 3 * cache_line);
  EXPECT_EQ(pass_alone(1), 16 + 4 * cache_line);
}

TEST(SharedRing, FramesOfABurstShareLines) {
  Ends ends;
  EXPECT_FALSE(ends.writer.end_burst());
  ends.pass(32);
  EXPECT_EQ(ends.pass(32), 16 + cache_line);
  EXPECT_EQ(ends.pass(1), 16 + cache_line + 48);
  EXPECT_EQ(ends.pass(1), 16 + cache_line + 48 + 24);
  EXPECT_TRUE(ends.writer.end_burst());
  EXPECT_FALSE(ends.writer.end_burst());
}

TEST(SharedRing, AnnouncedFrameIsNotReadBeforeItsCommit) {
  Ends ends;
  std::byte* const frame = ends.claim(longest);
  EXPECT_FALSE(ends.reader.filling());
  for (const std::size_t size : {64 * kib, std::size_t{0}, longest, SIZE_MAX}) {
    ends.writer.announce(frame, size);
    ASSERT_TRUE(ends.reader.filling());
    ends.reader.fetch_announced();
    ends.reader.audit();
    EXPECT_TRUE(ends.reader.next().empty());
  }
  EXPECT_EQ(ends.pass(100), 16U);
  EXPECT_FALSE(ends.reader.filling() || ends.reader.corrupt());
}

TEST(SharedRing, ReaderReportsOnlyOnTimedFrames) {
  Ends ends;
  for (int round = 0; round < 2; ++round) {
    ends.writer.time_next_frame();
    ASSERT_TRUE(ends.send(4 * kib));
    EXPECT_EQ(ends.writer.fetch_cost(), 0U);
    EXPECT_EQ(ends.reader.next().size(), 4 * kib);
    EXPECT_NE(ends.writer.fetch_cost(), 0U);
  }
  ends.ring->fetch_cost = 0;
  ends.pass(4 * kib);
  EXPECT_EQ(ends.writer.fetch_cost(), 0U);
}

TEST(SharedRing, SmallFramesStayNearTheStartAndLargeOnesDoNot) {
  const auto furthest = [](std::size_t size) {
    Ends ends;
    std::size_t offset = 0;
    for (std::size_t bytes = 0; bytes < 2 * SharedRing::capacity; bytes += size) {
      offset = std::max(offset, ends.pass(size));
    }
    return offset;
  };
  EXPECT_LT(furthest(200), 256 * kib);
  EXPECT_NEAR(static_cast<double>(furthest(kib)), mib, 64 * kib);
  EXPECT_GT(furthest(64 * kib), 3 * mib);
}

TEST(SharedRing, BacklogUsesTheWholeRing) {
  EXPECT_EQ(Ends().fill(48), SharedRing::frames_end / cache_line);
  EXPECT_EQ(Ends().fill(longest), 3U);
}

TEST(SharedRing, ParkedReaderIsWokenOnceAndOnlyForAFrame) {
  Ends ends;
  ends.pass(8);
  EXPECT_FALSE(ends.writer.take_sleeper(ends.next));
  ends.reader.park();
  EXPECT_FALSE(ends.writer.take_sleeper(ends.next));
  ASSERT_TRUE(ends.send(8));
  EXPECT_TRUE(ends.writer.take_sleeper(ends.next));
  EXPECT_FALSE(ends.writer.take_sleeper(ends.next));
}

TEST(SharedRing, ParkedWriterIsWokenOnceAndOnlyIfStalled) {
  Ends ends;
  ends.writer.park();
  EXPECT_FALSE(ends.reader.take_sleeper());
  ends.fill(longest);
  ends.writer.park();
  EXPECT_FALSE(ends.writer.can_resume());
  ends.reader.next();
  ends.reader.release();
  EXPECT_TRUE(ends.reader.take_sleeper());
  EXPECT_FALSE(ends.reader.take_sleeper());
  EXPECT_TRUE(ends.writer.can_resume());
}

TEST(SharedRing, ImpossibleSizeIsCorrupt) {
  for (const std::uint64_t size :
       {std::uint64_t{0}, std::uint64_t{longest + 1}, SharedRing::padded, 8 + 2 * SharedRing::timed,
        UINT64_MAX - 8, SharedRing::wrap_marker}) {
    Ends ends;
    ASSERT_TRUE(ends.send(8));
    SharedRing::slot_of(ends.ring->first_frame()).size = size;
    EXPECT_TRUE(ends.reader.next().empty());
    EXPECT_TRUE(ends.reader.corrupt()) << size;
  }
}

TEST(SharedRing, FrameThatRunsOffTheEndIsCorrupt) {
  Ends ends;
  for (int count = 0; count < 3; ++count) {
    ends.pass(longest);
  }
  ASSERT_TRUE(ends.send(64 * kib));
  SharedRing::slot_of(ends.next - SharedRing::slot_size(64 * kib)).size = longest;
  EXPECT_TRUE(ends.reader.next().empty());
  EXPECT_TRUE(ends.reader.corrupt());
}

TEST(SharedRing, AuditFindsADamagedStamp) {
  Ends ends;
  ASSERT_TRUE(ends.send(8));
  SharedRing::slot_of(ends.ring->first_frame()).stamp ^= 4U;
  EXPECT_TRUE(ends.reader.next().empty());
  EXPECT_FALSE(ends.reader.corrupt());
  ends.reader.audit();
  EXPECT_TRUE(ends.reader.corrupt());
}

TEST(SharedRing, ImpossibleReadPositionIsCorrupt) {
  // Backwards, where no slot can start, and ahead of the writer.
  for (const std::uint64_t position : {mib, 3 * mib + 4, 2 * SharedRing::capacity}) {
    Ends ends;
    ends.pass(longest);
    ends.pass(longest);
    ends.fill(longest);
    ends.ring->read_position = position;
    EXPECT_FALSE(ends.send(longest));
    EXPECT_TRUE(ends.writer.corrupt()) << position;
  }
}

}  // namespace
}  // namespace railyard
