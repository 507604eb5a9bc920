// Changing the cluster key under traffic.

#include "node/rig.hpp"
#include "support/scratch.hpp"

namespace railyard::test {
namespace {

const std::string retired_key = "0123456789abcdef0123456789abcdef\n";
const std::string fresh_key = "fedcba9876543210fedcba9876543210\n";

/// A node with a key file, which counts what comes to `inbox` and checks its order.
struct Member {
  Member() : node(start(folder)), worker(must(node.attach(Pinning::leave))) {
    worker.on_message(inbox, [this](const Message& message) {
      EXPECT_EQ(as_text(message.payload()), std::to_string(received++));
    });
    worker.on_session([this](const Session& session, SessionEvent event) {
      accepted = event == SessionEvent::up ? session : accepted;
    });
  }
  static Node start(const Scratch& scratch) {
    Config config;
    for (const auto& [name, value] : Overrides{{"key-file", scratch.file_with(retired_key)},
                                               {"net", "tcp0(lo)"},
                                               {"keepalive", "20ms"},
                                               {"peer-timeout", "5m"},
                                               {"connect-timeout", "1m"},
                                               {"log-level", "error"}}) {
      must(config.set(name, value));
    }
    return must(Node::start(config));
  }
  void reload(const std::string& keys) {
    std::ignore = folder.file_with(keys);
    must(node.reload_cluster_keys());
  }

  Scratch folder;
  unsigned sent = 0;
  unsigned received = 0;
  Session accepted;
  Node node;
  Worker worker;
};

class Rotation : public testing::TestWithParam<unsigned> {
 protected:
  Rotation() {
    serve_until([this] { return static_cast<bool>(server.accepted); });
  }
  void serve_until(const std::function<bool()>& condition) const {
    poll_until({}, [&] {
      client.worker.poll();
      server.worker.poll();
      return condition();
    });
  }
  void send_both_ways_for(Duration time) {
    serve_until([this, end = after(time)] {
      client.sent += session.send(inbox, as_bytes(std::to_string(client.sent))) ? 1U : 0U;
      server.sent += server.accepted.send(inbox, as_bytes(std::to_string(server.sent))) ? 1U : 0U;
      return Clock::now() > end;
    });
  }
  /// Each bit of the parameter says which node goes first in one round.
  std::array<Member*, 2> order_in(unsigned round) {
    return (GetParam() >> round & 1U) != 0 ? std::array{&client, &server}
                                           : std::array{&server, &client};
  }

  Member server;
  Member client;
  Session session = must(client.worker.connect(server.node.address()));
};
INSTANTIATE_TEST_SUITE_P(EachOrder, Rotation, testing::Range(0U, 8U));

TEST_P(Rotation, LosesNothing) {
  unsigned round = 0;
  for (const std::string& keys : {retired_key + fresh_key, fresh_key + retired_key, fresh_key}) {
    for (Member* const member : order_in(round)) {
      member->reload(keys);
      // Only a removal can end a connection, five keepalives later.
      send_both_ways_for(keys == fresh_key ? 150ms : 5ms);
      must(client.node.discover(server.node.address()));
      must(server.node.discover(client.node.address()));
    }
    ++round;
  }
  serve_until([this] { return client.received == server.sent && server.received == client.sent; });
  EXPECT_THAT(session.status(), Succeeds());
  EXPECT_THAT(server.accepted.status(), Succeeds());
  EXPECT_GT(client.received, 0);
}

class Removal : public Rotation {};
INSTANTIATE_TEST_SUITE_P(EachSide, Removal, testing::Range(0U, 2U));

TEST_P(Removal, EndsTheSessionsThatTheKeyLetIn) {
  Ending flushed;
  must(session.flush({flushed.callback()}));
  serve_until([&] { return flushed.status.has_value(); });
  order_in(0)[0]->reload(fresh_key);
  serve_until([this] { return !session.status() && !server.accepted.status(); });
  EXPECT_THAT(session.status(), FailsWith(Errc::peer_lost));
  EXPECT_THAT(server.accepted.status(), FailsWith(Errc::peer_lost));
  poll_until({}, [this] { return must(client.node.status()).peers.empty(); });
  EXPECT_THAT(client.node.discover(server.node.address()), FailsWith(Errc::auth_failed));
}

}  // namespace
}  // namespace railyard::test
