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
    until_rails_in_use(2);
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
  void until_rails_in_use(std::size_t count) {
    until([&] {
      ping();
      return rails_in_use().size() == count && client->counters().lanes == count;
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
};

TEST_F(LazyLanes, SmallMessagesTakeTwoLanesThatShareNoRail) {
  start();
  for (int count = 0; count < 200; ++count) {
    ping();
  }
  until_rails_in_use(2);
  const NodeStatus status = must(client->node.status());
  EXPECT_NE(status.lanes.at(0).peer_nid, status.lanes.at(1).peer_nid);
  EXPECT_EQ(status.peers.at(0).paths.size(), rail_count * rail_count);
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
  until_rails_in_use(2);
  until([&] {
    must(session.call_and_wait(echo, pattern(mib, 2), after(patience)));
    return rails_in_use().size() == rail_count;
  });
}

TEST_F(LazyLanes, ALaneThatFailsIsReplacedAndLaterTakenBack) {
  start();
  const std::set<std::string> first = rails_in_use();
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
    return rails_in_use() == first;
  });
}

TEST_F(LazyLanes, LosingBothAtOnceLosesNothing) {
  start();
  for (const std::string& nid : rails_in_use()) {
    must(server->node.change_rails({RailChange::Kind::fail, nid}));
  }
  until_rails_in_use(2);
  EXPECT_FALSE(client->saw(SessionEvent::down));
}

}  // namespace
}  // namespace railyard::test
