// Which lanes a session opens between two nodes with many rails on one net, and when.

#include <algorithm>
#include <set>

#include <fmt/core.h>

#include "node/rig.hpp"

namespace railyard::test {
namespace {

constexpr std::size_t rail_count = 8;

std::string many_rails() {
  std::string addresses = "127.0.0.1";
  for (std::size_t host = 2; host <= rail_count; ++host) {
    addresses += fmt::format(",127.0.0.{}", host);
  }
  return fmt::format("tcp0({})", addresses);
}

class LazyLanes : public testing::Test {
 protected:
  void start(Overrides settings = {}) {
    settings["net"] = many_rails();
    server.emplace(settings);
    client.emplace(settings);
    session = must(client->worker.connect(server->node.address()));
    until_two_are_in_use();
  }
  void until(const std::function<bool()>& condition) {
    poll_until({&*client, &*server}, condition);
  }
  void ping() const { must(session.call_and_wait(echo, pattern(100, 1), after(patience))); }

  /// The client's rails that have a lane.
  [[nodiscard]] std::set<std::string> rails_in_use() const {
    std::set<std::string> nids;
    for (const NodeStatus::Lane& lane : must(client->node.status()).lanes) {
      if (lane.state == "up") {
        nids.insert(lane.local_nid);
      }
    }
    return nids;
  }
  /// A stall of this machine can make a session open more for a while.
  void until_two_are_in_use() {
    until([&] {
      ping();
      two = rails_in_use();
      return two.size() == 2 && client->counters().lanes == 2;
    });
  }

  /// Puts from one end to the other until every rail has carried a share.
  void put_over_every_rail(End& from, const Session& by, End& to) {
    const Region source = must(from.node.allocate(4 * mib));
    const Region target = must(to.node.allocate(4 * mib));
    const Key key = target.key();
    until([&] {
      must(by.put_and_wait({&source, 0, &key, 0, 4 * mib}, after(patience)));
      return std::ranges::all_of(must(from.node.status()).rails,
                                 [](const auto& rail) { return rail.tx_bytes > 64 * kib; });
    });
  }

  std::optional<End> server;
  std::optional<End> client;
  Session session;
  std::set<std::string> two;
};

TEST_F(LazyLanes, SmallMessagesTakeTwoLanesThatShareNoRail) {
  start();
  for (int count = 0; count < 200; ++count) {
    ping();
  }
  until([&] {
    const auto lanes = must(client->node.status()).lanes;
    return lanes.size() == 2 && lanes[0].local_nid != lanes[1].local_nid &&
           lanes[0].peer_nid != lanes[1].peer_nid;
  });
  EXPECT_EQ(must(client->node.status()).peers.at(0).paths.size(), rail_count * rail_count);
}

TEST_F(LazyLanes, SessionsSpreadTheirSmallMessagesOverAllRails) {
  start();
  std::vector<Session> sessions;
  sessions.reserve(2 * rail_count);
  while (sessions.size() < 2 * rail_count) {
    sessions.push_back(must(client->worker.connect(server->node.address())));
  }
  until([&] {
    std::set<std::string> used;
    for (const Session& each : sessions) {
      used.insert(each.info().local_nid);
    }
    return used.size() == rail_count && !used.contains("");
  });
}

TEST_F(LazyLanes, TheConnectorsBulkDataReachesEveryRail) {
  start();
  put_over_every_rail(*client, session, *server);
}

TEST_F(LazyLanes, TheAcceptorsBulkDataReachesEveryRail) {
  start();
  put_over_every_rail(*server, server->latest, *client);
}

TEST_F(LazyLanes, AnIdleSessionBeginsAgainWithTwoAndSpreadsAgain) {
  start({{"idle-timeout", "1s"}});
  put_over_every_rail(*client, session, *server);
  until([&] { return client->counters().lanes == 0; });
  until_two_are_in_use();
  until([&] {
    must(session.call_and_wait(echo, pattern(mib, 2), after(patience)));
    return rails_in_use().size() == rail_count;
  });
}

TEST_F(LazyLanes, ALaneThatFailsIsReplacedAndProbedUntilItIsWell) {
  start();
  const std::string lost = session.info().local_nid;
  must(client->node.change_rails({RailChange::Kind::drop, lost}));
  until([&] {
    ping();
    const std::set<std::string> now = rails_in_use();
    return now.size() == 2 && !now.contains(lost);
  });
  must(client->node.change_rails({RailChange::Kind::clear, "all"}));
  until([&] {
    ping();
    return std::ranges::all_of(must(client->node.status()).peers.at(0).paths,
                               [&](const auto& path) { return path.health == 1000; });
  });
  until_two_are_in_use();
}

TEST_F(LazyLanes, BothGoingDownAtOnceLosesNothing) {
  start();
  for (const std::string& nid : two) {
    must(server->node.change_rails({RailChange::Kind::fail, nid}));
  }
  until_two_are_in_use();
  EXPECT_FALSE(client->saw(SessionEvent::down));
}

TEST_F(LazyLanes, BothFallingSilentAtOnceLosesNothingWhicheverEndSends) {
  for (const bool acceptor_sends : {false, true}) {
    start();
    for (const std::string& nid : two) {
      must(client->node.change_rails({RailChange::Kind::drop, nid}));
      must(server->node.change_rails({RailChange::Kind::drop, nid}));
    }
    must((acceptor_sends ? server->latest : session).flush_and_wait(after(patience)));
  }
}

}  // namespace
}  // namespace railyard::test
