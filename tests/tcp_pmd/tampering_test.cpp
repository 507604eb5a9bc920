// An encrypted lane whose bytes the test carries from one end to the other, and changes.

#include "base/file.hpp"
#include "pmd/conformance.hpp"
#include "tcp_pmd/lane.hpp"
#include "tcp_pmd/rail.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;

class TcpTampering : public testing::Test {
 protected:
  /// One end of a lane, and the relay's end of its connection.
  struct Tapped {
    End* end = nullptr;
    Fd tap;
  };

  static Tapped open(Host& host, const pmd::LaneKeys& keys) {
    std::array<int, 2> ends{};
    EXPECT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    return {&host.attach(std::make_unique<tcp::Lane>(Fd(ends[0]), keys)), Fd(ends[1])};
  }

  void open_lane() {
    near = open(rig.connector, connector_keys);
    far = open(rig.acceptor, acceptor_keys);
  }

  static std::string sent_by(const Tapped& from) {
    std::string bytes(256 * kib, '?');
    const ssize_t count = ::recv(from.tap.get(), bytes.data(), bytes.size(), 0);
    bytes.resize(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    return bytes;
  }

  [[nodiscard]] std::string sealed(std::string_view frame) const {
    EXPECT_TRUE(near.end->try_send(frame));
    return sent_by(near);
  }

  static void pass_to(const Tapped& to, std::string_view bytes) {
    ASSERT_EQ(::send(to.tap.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
  }

  /// Relays faithfully from now on, while the session at `doubter` finds its lane silent.
  void expect_rejection_at(const Tapped& victim, const Tapped& doubter) {
    rig.until("the lane to close", [&] {
      if (victim.end->closed) {
        return true;
      }
      doubter.end->lane->is_cut();
      pass_to(far, sent_by(near));
      pass_to(near, sent_by(far));
      return false;
    });
    EXPECT_THAT(Status(*victim.end->closed), FailsWith(Errc::protocol, "failed its check"));
    EXPECT_EQ(victim.end->rejected_records, 1U);
  }

  Rig rig{{.open_rails = tcp::open_rails,
           .connector_net = "tcp(lo)",
           .acceptor_net = "tcp(lo)",
           .encrypted = true}};
  Tapped near;
  Tapped far;
};

TEST_F(TcpTampering, NothingLegibleLeavesAndItMayArriveAByteAtATime) {
  open_lane();
  ASSERT_TRUE(near.end->try_send("a legible frame", "a legible tail"));
  const std::string bytes = sent_by(near);
  EXPECT_EQ(bytes.find("legible"), std::string::npos);
  for (const char byte : bytes) {
    pass_to(far, {&byte, 1});
    rig.step();
  }
  rig.until("the tail", [&] { return !far.end->tails.empty(); });
  EXPECT_THAT(far.end->frames, ElementsAre("a legible frame"));
  EXPECT_THAT(far.end->tails, ElementsAre("a legible tail"));
  EXPECT_EQ(far.end->rejected_records, 0U);
}

TEST_F(TcpTampering, EveryChangedByteCostsTheLaneAfterTheGoodFrames) {
  for (std::size_t place = 0, size = 1; place < size; ++place) {
    open_lane();
    const std::string good = sealed("good");
    std::string bad = sealed("bad");
    size = bad.size();
    bad[place] = static_cast<char>(bad[place] ^ 0x20);
    pass_to(far, good + bad + sealed("never"));
    expect_rejection_at(far, near);
    ASSERT_THAT(far.end->frames, ElementsAre("good")) << "byte " << place;
  }
}

TEST_F(TcpTampering, RecordsCannotBeRepeatedReorderedLeftOutOrInjected) {
  // A digit is a record of that number, and `e` is record 1 of the opposite direction.
  for (const std::string_view series : {"00", "021", "02", "0e1"}) {
    open_lane();
    const std::array records = {sealed("zero"), sealed("one"), sealed("two")};
    ASSERT_TRUE(far.end->try_send("zero"));
    sent_by(far);
    ASSERT_TRUE(far.end->try_send("echo"));
    const std::string echo = sent_by(far);
    for (const char which : series) {
      pass_to(far, which == 'e' ? echo : records.at(static_cast<std::size_t>(which - '0')));
    }
    rig.until("the lane to close", [&] { return far.end->closed.has_value(); });
    EXPECT_EQ(far.end->rejected_records, 1U);
    EXPECT_THAT(far.end->frames, ElementsAre("zero")) << series;
  }
}

TEST_F(TcpTampering, AShortenedLastRecordIsFoundByTheSilenceAtEitherEnd) {
  for (const Tapped* const doubter : {&near, &far}) {
    open_lane();
    pass_to(far, sealed(pattern(0, 16'000)).substr(0, 10));
    rig.idle_for(1s);
    ASSERT_FALSE(far.end->closed);
    expect_rejection_at(far, *doubter);
    EXPECT_TRUE(far.end->frames.empty());
  }
}

TEST_F(TcpTampering, ASilenceIsPaddedOnceAndHarmsNoSoundLane) {
  open_lane();
  std::size_t relayed = 0;
  for (int round = 0; round < 20; ++round) {
    near.end->lane->is_cut();
    for (const auto& [from, to] : {std::pair(&near, &far), std::pair(&far, &near)}) {
      const std::string bytes = sent_by(*from);
      relayed += bytes.size();
      pass_to(*to, bytes);
      rig.idle_for(10ms);
    }
  }
  EXPECT_EQ(relayed, 2 * (sizeof(tcp::SealedHeader) + Aead::max_text_size + Aead::tag_size));
  pass_to(far, sealed("still here"));
  EXPECT_EQ(rig.receive(*far.end), "still here");
}

TEST_F(TcpTampering, AConnectionThatEndsInsideARecordIsCounted) {
  for (const std::size_t kept : {0U, 2U, 20U}) {
    open_lane();
    const std::string good = sealed("good");
    pass_to(far, good + sealed("cut").substr(0, kept));
    far.tap.reset();
    rig.until("the lane to close", [&] { return far.end->closed.has_value(); });
    EXPECT_EQ(far.end->closed->code(), Errc::peer_lost);
    EXPECT_EQ(far.end->rejected_records, kept == 0 ? 0U : 1U);
    EXPECT_THAT(far.end->frames, ElementsAre("good"));
  }
}

TEST_F(TcpTampering, NoByteOfABadRecordReachesATailsMemory) {
  constexpr std::size_t size = 3 * Aead::max_text_size;
  for (const bool is_cut : {false, true}) {
    open_lane();
    std::string memory(size, '?');
    std::size_t landed = 0;
    far.end->when_tail = [&] {
      landed += far.end->lane->capabilities().tails->receive_tail(
          std::as_writable_bytes(std::span(memory)).subspan(landed));
    };
    ASSERT_TRUE(near.end->try_send("head", pattern(0, size)));
    std::string bytes = sent_by(near);
    bytes[size / 2] = static_cast<char>(~bytes[size / 2]);
    pass_to(far, bytes.substr(0, is_cut ? size / 2 + 1 : bytes.size()));
    far.tap.reset();
    rig.until("the lane to close", [&] { return far.end->closed.has_value(); });
    EXPECT_EQ(far.end->rejected_records, 1U);
    EXPECT_TRUE(memory == std::string(pattern(0, size / 3)) + std::string(size / 3 * 2, '?'));
  }
}

TEST_F(TcpTampering, AnIdleLaneIsSmall) {
  constexpr std::size_t lanes = 64;
  std::vector<Tapped> idle;
  const auto add_lane = [&] {
    open_lane();
    ASSERT_TRUE(near.end->try_send("head", pattern(0, 40 * kib)));
    pass_to(far, sent_by(near));
    rig.until("the tail", [&] { return !std::exchange(far.end->tails, {}).empty(); });
    idle.push_back(std::move(near));
    idle.push_back(std::move(far));
  };
  const auto mapped_bytes = [] {
    return std::stoul(must(read_small_file("/proc/self/statm", kib))) *
           static_cast<std::size_t>(::getpagesize());
  };
  add_lane();
  const std::size_t before = mapped_bytes();
  while (idle.size() < 2 * lanes) {
    add_lane();
  }
  rig.idle_for(2s);
  // The test's own strings take some of this. A lane that kept a block would take it all.
  EXPECT_LT(mapped_bytes(), before + lanes * sizeof(tcp::Block) / 2);
}

}  // namespace
}  // namespace railyard::test
