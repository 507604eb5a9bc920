// What whole nodes pin on a model of eight devices. RAILYARD_TEST_NET names them all.

#include <unistd.h>

#include <deque>

#include "node/rig.hpp"
#include "support/model.hpp"

namespace railyard::test {
namespace {

std::size_t model_total(const std::string& name) {
  std::size_t total = 0;
  for (const auto& device : nlohmann::json::parse(control("--stats"))) {
    total += device.at(name).get<std::size_t>();
  }
  return total;
}

std::size_t pinned_bytes() {
  return model_total("pages") * static_cast<std::size_t>(::getpagesize());
}

Overrides on_every_device() { return {{"net", std::getenv("RAILYARD_TEST_NET")}}; }

void flood(End& from, End& to, const Session& session, std::size_t messages) {
  std::size_t sent = 0;
  to.received.clear();
  poll_until({&from, &to}, [&] {
    while (sent < messages && session.send(inbox, pattern(4 * kib, sent))) {
      ++sent;
    }
    return to.received.size() == messages;
  });
  for (std::size_t index = 0; index < messages; ++index) {
    ASSERT_TRUE(to.received[index] == pattern(4 * kib, index)) << "message " << index;
  }
}

/// A modelled host has at most eight mlx5 devices, so four nodes stand for one with 32 rails.
TEST(Pinned, ThirtyTwoPortsWithSmallMessagesStayUnder64MiB) {
  std::deque<End> nodes;
  std::vector<const End*> all;
  while (nodes.size() < 4) {
    all.push_back(&nodes.emplace_back(on_every_device()));
  }
  const std::size_t without_ports = pinned_bytes();
  std::vector<Session> sessions;
  for (std::size_t index = 0; index < nodes.size(); ++index) {
    const Node& peer = nodes[index ^ 1U].node;
    const auto ours = must(nodes[index].node.status()).rails;
    const auto theirs = must(peer.status()).rails;
    // Where the model is slow, a session with a choice would take that for a cut, and probe it all.
    for (std::size_t rail = 0; rail < ours.size(); ++rail) {
      sessions.push_back(must(nodes[index].worker.connect(
          peer.address(), {.local_nid = ours[rail].nid, .peer_nid = theirs.at(rail).nid})));
    }
  }
  ASSERT_EQ(sessions.size(), 32U);
  for (std::size_t round = 1; round <= 20; ++round) {
    for (const Session& session : sessions) {
      must(session.send(inbox, pattern(8 * round, round)));
    }
    poll_until(all, [&] {
      return std::ranges::all_of(nodes,
                                 [&](const End& end) { return end.received.size() == 8 * round; });
    });
  }
  EXPECT_GT(pinned_bytes() - without_ports, 32 * 768 * kib) << "not every port is open";
  EXPECT_LT(pinned_bytes(), 64 * mib);
}

TEST(Pinned, ABusySessionsCreditsAreBackedByBuffersOnItsRail) {
  End server(on_every_device());
  End client(on_every_device());
  const std::string nid = must(client.node.status()).rails.front().nid;
  const Session session = must(client.worker.connect(server.node.address(), {.local_nid = nid}));
  flood(client, server, session, 1);
  const std::size_t before = pinned_bytes();
  poll_until({}, [&] {
    flood(client, server, session, 1000);
    return pinned_bytes() > before + 512 * (8 * kib);
  });
}

/// The modelled device has registrations only for the first buffers of two ports.
TEST(Cramped, APortThatCannotGrowSaysSoAndLosesNothing) {
  const auto warned = std::make_shared<std::atomic<bool>>();
  Overrides settings = on_every_device();
  settings["log-level"] = "warning";
  End server(settings);
  End client(settings);
  set_log_sink([warned](LogLevel, std::string_view line) {
    *warned = *warned || line.find("must make do with") != std::string_view::npos;
  });
  const std::string nid = must(client.node.status()).rails.front().nid;
  const Session session = must(client.worker.connect(server.node.address(), {.local_nid = nid}));
  poll_until({}, [&] {
    flood(client, server, session, 300);
    return warned->load();
  });
  flood(client, server, session, 300);
}

}  // namespace
}  // namespace railyard::test
