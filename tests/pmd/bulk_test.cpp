// Conformance: tails and one-sided copies.

#include <array>

#include "base/units.hpp"
#include "pmd/conformance.hpp"
#include "pmd/memory.hpp"
#include "support/attach.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;

std::size_t longest_tail(const Link& link) { return link.near.lane->capabilities().tail_size; }

void send_with_tail(Rig& rig, End& from, std::string_view frame, std::string_view tail) {
  rig.until("room for a tail", [&] { return from.try_send(frame, tail); });
}

TEST_P(Conformance, TailsArriveBetweenTheirFrameAndTheNext) {
  APPLIES_IF(features.tails);
  const Link link = rig.link();
  const auto sizes = std::to_array<std::size_t>({1, 7, 8, 9, 4099, longest_tail(link), 3});
  for (const std::size_t piece : {SIZE_MAX, std::size_t{1000}, std::size_t{5}}) {
    link.far.tail_piece = piece;
    for (const std::size_t size : sizes) {
      rig.send(link.near, "before", pmd::Flush::later);
      send_with_tail(rig, link.near, "head", pattern(size, size));
    }
    rig.send(link.near, "last");
    for (const std::size_t size : sizes) {
      EXPECT_EQ(rig.receive(link.far), "before");
      EXPECT_EQ(rig.receive(link.far), "head");
      rig.until("a tail", [&] { return !link.far.tails.empty(); });
      EXPECT_TRUE(link.far.tails.front() == pattern(size, size)) << "size " << size;
      link.far.tails.pop_front();
    }
    EXPECT_EQ(rig.receive(link.far), "last");
  }
}

TEST_P(Conformance, ARunOfPageSizedTailsArrivesWithoutAFlush) {
  APPLIES_IF(features.tails);
  const Link link = rig.link();
  constexpr std::size_t count = 43;
  const auto page = [](std::size_t index) { return pattern(index, 16 * kib + index); };
  for (std::size_t index = 0; index < count; ++index) {
    send_with_tail(rig, link.near, "head", page(index));
  }
  rig.until("all tails", [&] { return link.far.tails.size() == count; });
  for (std::size_t index = 0; index < count; ++index) {
    EXPECT_TRUE(link.far.tails[index] == page(index)) << "tail " << index;
  }
}

TEST_P(Conformance, TailCanBeTakenInsideOnFrame) {
  APPLIES_IF(features.tails);
  const Link link = rig.link();
  link.far.after_frame = [&] { link.far.receive_tail(); };
  send_with_tail(rig, link.near, "short", "tail");
  send_with_tail(rig, link.near, "long", pattern(0, longest_tail(link)));
  rig.until("both tails", [&] { return link.far.tails.size() == 2; });
  EXPECT_EQ(link.far.tails[0], "tail");
  EXPECT_TRUE(link.far.tails[1] == pattern(0, longest_tail(link)));
}

TEST_P(Conformance, TailLeftAloneHoldsBackLaterFrames) {
  APPLIES_IF(features.tails);
  const Link link = rig.link();
  link.far.when_tail = [] {};
  send_with_tail(rig, link.near, "head", "tail");
  rig.send(link.near, "next");
  EXPECT_EQ(rig.receive(link.far), "head");
  rig.idle_for(1s);
  EXPECT_TRUE(link.far.frames.empty());
  rig.until("the tail", [&] {
    link.far.receive_tail();
    return !link.far.tails.empty();
  });
  EXPECT_EQ(rig.receive(link.far), "next");
}

TEST_P(Conformance, TailsCanBeSkippedWholeOrInPart) {
  APPLIES_IF(features.tails);
  const Link link = rig.link();
  std::array<std::byte, 3> start{};
  for (const bool in_part : {false, true}) {
    link.far.when_tail = [&] {
      if (!in_part || link.far.lane->capabilities().tails->receive_tail(start) != 0) {
        link.far.skip_tail();
      }
    };
    for (const std::size_t size : {std::size_t{5}, longest_tail(link)}) {
      send_with_tail(rig, link.near, "head", pattern(0, size));
      rig.send(link.near, "next");
      EXPECT_EQ(rig.receive(link.far), "head");
      EXPECT_EQ(rig.receive(link.far), "next");
    }
  }
}

/// The longest copy, then the longest batch, between odd offsets.
void check_copies(Rig& rig, Rights direction, Memory::Kind kind) {
  const Link link = rig.link();
  const bool reading = direction == Rights::read;
  constexpr std::size_t size = pmd::max_copy_size + 4 * kib;
  const Memory local(rig.connector, pattern(1, size));
  Memory remote(rig.acceptor, pattern(2, size));
  const auto imported = remote.share(link, kind, direction);
  ASSERT_TRUE(imported);

  const std::string_view source = pattern(reading ? 2 : 1, size);
  std::string expected(pattern(reading ? 1 : 2, size));
  const auto plan = [&](std::size_t from, std::size_t to, std::size_t count) {
    expected.replace(to, count, source.substr(from, count));
    return reading ? local.copy(to, *imported, from, count)
                   : local.copy(from, *imported, to, count);
  };
  ASSERT_TRUE(run(rig, link.near, direction, {plan(3, 5, pmd::max_copy_size)}));
  std::vector<pmd::Copy> batch;
  batch.reserve(pmd::max_copies);
  for (std::size_t index = 0; index < pmd::max_copies; ++index) {
    batch.push_back(plan(size - 1 - index * 1001, index * 999, 1 + index * 11));
  }
  if (pmd::SameHost* const host = link.near.lane->capabilities().same_host) {
    host->expect_cold_pages();
  }
  ASSERT_TRUE(run(rig, link.near, direction, batch));
  EXPECT_TRUE((reading ? local : remote).text() == expected);
  EXPECT_TRUE((reading ? remote : local).text() == source);
}

TEST_P(Conformance, OffersTheCopiesThatItDeclaresAndNoOthers) {
  const Link link = rig.link();
  const pmd::Capabilities& lane = link.near.lane->capabilities();
  EXPECT_EQ(lane.reads, features.reads);
  EXPECT_EQ(lane.writes, features.writes_mappable);
  Memory remote(rig.acceptor, pattern(0, 4 * kib));
  EXPECT_EQ(remote.share(link, Memory::Kind::plain, Rights::write).has_value(),
            features.writes_plain);
  if (features.reads) {
    EXPECT_EQ(link.far.lane->gate()->withdraw(1), features.withdraws);
  }
}

TEST_P(Conformance, ReadsPlainMemory) {
  APPLIES_IF(features.reads);
  if (features.attaches) {
    NEEDS_ATTACH();
  }
  check_copies(rig, Rights::read, Memory::Kind::plain);
}

TEST_P(Conformance, ReadsMappableMemory) {
  APPLIES_IF(features.reads);
  check_copies(rig, Rights::read, Memory::Kind::mappable);
}

TEST_P(Conformance, WritesPlainMemory) {
  APPLIES_IF(features.writes_plain);
  check_copies(rig, Rights::write, Memory::Kind::plain);
}

TEST_P(Conformance, WritesMappableMemory) {
  APPLIES_IF(features.writes_mappable);
  check_copies(rig, Rights::write, Memory::Kind::mappable);
}

/// A device model acknowledges a write long before it lands, and nothing steps the rig in between.
TEST_P(Conformance, WrittenBytesAreInMemoryWhenTheirBatchCompletes) {
  APPLIES_IF(features.writes_plain);
  constexpr std::size_t size = 16 * kib;
  constexpr std::size_t piece = 2 * size / pmd::max_copies;
  const Link link = rig.link();
  const Memory local(rig.connector, pattern(1, size));
  for (const Rights rights : {Rights::read_write, Rights::write}) {
    std::array remotes{Memory(rig.acceptor, pattern(2, size), rights),
                       Memory(rig.acceptor, pattern(3, size), rights)};
    const std::array imports{remotes[0].share(link, Memory::Kind::plain, Rights::write).value(),
                             remotes[1].share(link, Memory::Kind::plain, Rights::write).value()};
    std::vector<pmd::Copy> batch;
    for (std::size_t offset = 0; offset < size; offset += piece) {
      for (const pmd::Import& import : imports) {
        batch.push_back(local.copy(offset, import, offset, piece));
      }
    }
    ASSERT_TRUE(run(rig, link.near, Rights::write, batch));
    EXPECT_TRUE(remotes[0].text() == local.text());
    EXPECT_TRUE(remotes[1].text() == local.text());
  }
}

TEST_P(Conformance, ExposureGrantsNoMoreThanWasAsked) {
  APPLIES_IF(features.writes_mappable);
  const Link link = rig.link();
  Memory remote(rig.acceptor, pattern(0, 4 * kib), Rights::read);
  EXPECT_FALSE(remote.share(link, Memory::Kind::plain, Rights::write));
  EXPECT_FALSE(remote.share(link, Memory::Kind::mappable, Rights::write));
}

TEST_P(Conformance, WithdrawalEndsOnlyEarlierExposuresOfItsGroups) {
  APPLIES_IF(features.withdraws);
  if (features.attaches) {
    NEEDS_ATTACH();
  }
  const Link link = rig.link();
  const Memory local(rig.connector, pattern(1, 4 * kib));
  Memory remote(rig.acceptor, pattern(2, 4 * kib));
  const auto share = [&](unsigned group) {
    return remote.share(link, Memory::Kind::plain, Rights::read, group);
  };
  const auto read = [&](const std::optional<pmd::Import>& from) {
    return run(rig, link.near, Rights::read, {local.copy(0, from.value(), 0, 100)});
  };
  const auto withdrawn = share(63);
  const auto kept = share(1);
  ASSERT_TRUE(read(withdrawn));
  ASSERT_TRUE(link.far.lane->gate()->withdraw(pmd::GroupMask{1} << 63U));
  EXPECT_FALSE(read(withdrawn));
  EXPECT_TRUE(read(kept));
  EXPECT_TRUE(read(share(63)));
}

TEST_P(Conformance, FenceEndsAccessWhileTheWorkerIsStopped) {
  APPLIES_IF(features.reads);
  if (features.attaches) {
    NEEDS_ATTACH();
  }
  const Link link = rig.link();
  const Memory local(rig.connector, pattern(1, 4 * kib));
  Memory remote(rig.acceptor, pattern(2, 4 * kib));
  const auto imported = remote.share(link, Memory::Kind::plain, Rights::read_write);
  ASSERT_TRUE(imported);
  const auto gate = link.far.lane->gate();
  rig.acceptor.mode = Host::Mode::stopped;
  gate->fence();
  EXPECT_FALSE(run(rig, link.near, features.writes_plain ? Rights::write : Rights::read,
                   {local.copy(0, *imported, 0, 100)}));
  EXPECT_TRUE(remote.text() == pattern(2, 4 * kib));

  rig.acceptor.mode = Host::Mode::polling;
  rig.until("both ends to close", [&] { return link.near.closed && link.far.closed; });
  // A gate outlives its lane and its port.
  rig.acceptor.port.reset();
  gate->withdraw(1);
  gate->fence();
}

}  // namespace
}  // namespace railyard::test
