// More peers than a NIC has queue pairs. `on-model` gives each device four.

#include <algorithm>
#include <deque>
#include <thread>

#include "node/rig.hpp"
#include "support/model.hpp"

namespace railyard::test {
namespace {

constexpr std::size_t queue_pairs = 4;
constexpr std::size_t peer_count = 7;

/// A long `timeout`, here and on the model, keeps a starved thread from passing for a dead link.
Overrides on_device(std::size_t device, std::string_view settings) {
  return {{"net", fmt::format("o2ib0(mlx5_{};timeout=20;{})", device, settings)},
          {"credit-pool", "64"},
          {"send-credits", "64"},
          {"max-operations", "256"},
          {"connect-timeout", "1m"},
          {"peer-timeout", "1m"}};
}

struct Star {
  std::string name;
  bool hub_connects;
  std::string settings;
};
std::ostream& operator<<(std::ostream& out, const Star& star) { return out << star.name; }

/// A hub with a session to each of its peers, which have a device each.
class FewQueuePairs : public testing::TestWithParam<Star> {
 protected:
  FewQueuePairs() {
    for (std::size_t device = 1; device <= peer_count; ++device) {
      all.push_back(&peers.emplace_back(on_device(device, GetParam().settings)));
    }
  }

  void connect(End& peer) {
    sessions.push_back(must(GetParam().hub_connects ? hub.worker.connect(peer.node.address())
                                                    : peer.worker.connect(hub.node.address())));
  }
  void TearDown() override {
    for (const End* const end : all) {
      EXPECT_FALSE(end->saw(SessionEvent::down));
      for (const NodeStatus::Rail& rail : must(end->node.status()).rails) {
        EXPECT_EQ(rail.state, "up");
      }
    }
  }

  End hub{on_device(0, GetParam().settings)};
  std::deque<End> peers;
  std::vector<const End*> all{&hub};
  std::vector<Session> sessions;
};

INSTANTIATE_TEST_SUITE_P(Mlx5, FewQueuePairs,
                         testing::Values(Star{"accepting", false, "qp=rc"},
                                         Star{"connecting", true, "qp=rc"},
                                         Star{"accepting_xrc", false, "qp=xrc"},
                                         Star{"connecting_xrc", true, "qp=xrc"},
                                         Star{"at_max_lanes", false, "qp=rc;max_lanes=2"}),
                         testing::PrintToStringParamName());

TEST_P(FewQueuePairs, BusySessionsTakeTurnsAndLoseNothing) {
  constexpr std::size_t rounds = 3;
  for (End& peer : peers) {
    connect(peer);
  }
  for (std::size_t round = 0; round < rounds; ++round) {
    std::vector<Ending> calls(peer_count);
    for (std::size_t index = 0; index < peer_count; ++index) {
      must(sessions[index].send(inbox, pattern(20 * kib, index)));
      must(sessions[index].call(echo, pattern(100, round + index), calls[index].reply_handler()));
    }
    for (std::size_t index = 0; index < peer_count; ++index) {
      poll_until(all, [&] { return calls[index].status.has_value(); });
      must(calls[index].status.value());
      EXPECT_TRUE(same(calls[index].reply, pattern(100, round + index)));
    }
  }
  std::size_t received = 0;
  for (const End* const end : all) {
    received += end->received.size();
  }
  EXPECT_EQ(received, rounds * peer_count);
  EXPECT_LE(counter("mlx5_0", "qps"), queue_pairs);
}

TEST_P(FewQueuePairs, AnEvictionWithNoDrainCostsNoHealth) {
  const auto lanes = [](const End* end) { return must(end->node.status()).lanes; };
  bool is_evicting = false;
  for (std::size_t index = 0; index < peer_count && !is_evicting; ++index) {
    connect(peers[index]);
    hub.worker.poll();
    poll_until({&peers[index]}, [&] {
      const auto held = lanes(&hub);
      is_evicting = std::ranges::count(held, "closing", &NodeStatus::Lane::state) != 0;
      return is_evicting || held.size() > index;
    });
    if (is_evicting) {
      std::this_thread::sleep_for(300ms);  // The workers miss their time to drain the lane.
    }
    must(sessions.back().flush_and_wait(after(patience)));
  }
  EXPECT_TRUE(is_evicting);
  poll_until(all, [&] {
    std::size_t count = 0;
    for (const End& peer : peers) {
      count += lanes(&peer).size();
    }
    return count == lanes(&hub).size();
  });
}

TEST_P(FewQueuePairs, AnEvictedSessionCanBeWokenByItsAcceptor) {
  std::vector<Session> accepted;
  for (End& peer : peers) {
    connect(peer);
    must(sessions.back().flush_and_wait(after(patience)));
    accepted.push_back(GetParam().hub_connects ? peer.latest : hub.latest);
  }
  for (const Session& session : accepted) {
    EXPECT_EQ(must(session.call_and_wait(echo, as_bytes("awake"), after(patience))).text(),
              "awake");
  }
}

}  // namespace
}  // namespace railyard::test
