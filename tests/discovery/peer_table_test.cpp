#include "discovery/peer_table.hpp"

#include <atomic>
#include <thread>

#include "support/expect.hpp"

namespace railyard::test {
namespace {

using enum PeerTable::Age;

class Table : public testing::Test {
 protected:
  void look_up(PeerTable::Age age, std::uint16_t port = 1) {
    table.look_up({"host", port}, age,
                  [this](const auto&, const Status& found) { ++(found ? answered : failed); });
  }
  static DiscoveryResult result(std::uint64_t incarnation) {
    return {{.incarnation = incarnation}, 0};
  }

  std::mutex mutex;
  std::vector<std::shared_ptr<PeerEntry>> pings;
  std::atomic<unsigned> answered = 0;
  std::atomic<unsigned> failed = 0;
  PeerTable table{[this](std::shared_ptr<PeerEntry> entry) {
    const std::lock_guard lock(mutex);
    pings.push_back(std::move(entry));
  }};
};

TEST_F(Table, ManyAskingAtOnceCauseOnePing) {
  std::vector<std::jthread> threads(8);
  std::ranges::generate(threads, [this] { return std::jthread([this] { look_up(any); }); });
  threads.clear();
  ASSERT_EQ(pings.size(), 1);
  EXPECT_EQ(answered, 0);
  PeerTable::settle(pings[0], result(1));
  look_up(any);
  EXPECT_EQ(answered, 9);
  EXPECT_EQ(pings.size(), 1);
}

TEST_F(Table, ALaterReplyUpdatesTheEntryInPlace) {
  look_up(any);
  PeerTable::settle(pings[0], result(1));
  EXPECT_FALSE(pings[0]->restarted_for(0, 1));
  look_up(fresh);
  PeerTable::settle(pings.at(1), result(2));
  EXPECT_EQ(pings[0]->result().value().node_info.incarnation, 2);
  EXPECT_TRUE(pings[0]->restarted_for(0, 2));
  EXPECT_FALSE(pings[0]->restarted_for(1, 2));
}

TEST_F(Table, AnEntryExpiresOnlyWhenUnheldAndUnasked) {
  look_up(any);
  PeerTable::settle(pings[0], result(1));
  std::shared_ptr<PeerEntry> held = pings[0];
  EXPECT_FALSE(table.expire(pings[0]));
  EXPECT_FALSE(table.expire(pings[0]));
  held.reset();
  EXPECT_FALSE(table.expire(pings[0]));
  EXPECT_TRUE(table.expire(pings[0]));
  look_up(any);
  EXPECT_NE(pings.at(1), pings[0]);
}

TEST_F(Table, ClosingDuringLookUpsAnswersEachOnce) {
  constexpr std::uint16_t each = 500;
  std::vector<std::jthread> threads(4);
  std::ranges::generate(threads, [this] {
    return std::jthread([this] {
      for (std::uint16_t port = 0; port < each; ++port) {
        look_up(any, port);
      }
    });
  });
  look_up(any);
  table.close();
  threads.clear();
  EXPECT_EQ(failed, 4 * each + 1);
}

}  // namespace
}  // namespace railyard::test
