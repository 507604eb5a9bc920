// Waiting for a time, for a peer that has not started, and for a notification to be handled.

#include <netinet/in.h>
#include <sys/socket.h>

#include <future>

#include "base/fd.hpp"
#include "node/rig.hpp"

namespace railyard::test {
namespace {

class Waiting : public Pair {
 protected:
  /// An address that refuses connections. Its port stays ours, so no other test can be found there.
  std::string vacant_address() {
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    socklen_t size = sizeof address;
    const int on = 1;
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    EXPECT_EQ(::bind(holder.get(), generic, size), 0);
    EXPECT_EQ(::setsockopt(holder.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), 0);
    EXPECT_EQ(::getsockname(holder.get(), generic, &size), 0);
    return "127.0.0.1:" + std::to_string(ntohs(address.sin_port));
  }

  const Fd holder{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
};

TEST_P(Waiting, TimersEndOnceAndNeverEarly) {
  start();
  const Worker& worker = client->worker;
  EXPECT_THAT(worker.start_timer(no_deadline, {}), FailsWith(Errc::invalid_argument));
  std::vector<int> order;
  const Deadline began = Clock::now();
  for (const int number : {3, 1, 2}) {
    const Deadline when = began + number * 1ms;
    must(worker.start_timer(when, [&order, number, when](const Status& status) {
      EXPECT_THAT(status, Succeeds());
      EXPECT_GE(Clock::now(), when);
      order.push_back(number);
    }));
  }
  while (order.size() < 3) {
    worker.poll_or_sleep();
  }
  EXPECT_THAT(order, testing::ElementsAre(1, 2, 3));

  std::array<Ending, 3> endings;
  const TimerId here = must(worker.start_timer(no_deadline, endings[0].callback()));
  const auto start_there = [&] { return worker.start_timer(no_deadline, endings[1].callback()); };
  worker.cancel(must(std::async(std::launch::async, start_there).get()));
  worker.cancel(here);
  must(worker.start_timer(no_deadline, endings[2].callback()));
  EXPECT_FALSE(endings[0].status);
  EXPECT_THAT(wait(endings[0]), FailsWith(Errc::cancelled));
  EXPECT_THAT(wait(endings[1]), FailsWith(Errc::cancelled));
  worker.cancel(here);
  must(client->node.shutdown(after(patience)));
  EXPECT_THAT(endings[2].status, testing::Optional(FailsWith(Errc::shut_down)));
  EXPECT_THAT(worker.start_timer(no_deadline, [](const Status&) {}), FailsWith(Errc::shut_down));
}

TEST_P(Waiting, AConnectOutlastsItsPeersAbsenceAndAnyBackoff) {
  const std::string address = vacant_address();
  client.emplace(
      Overrides{{"net", GetParam().client}, {"reconnect-min", "1h"}, {"reconnect-max", "1h"}});
  EXPECT_THAT(must(client->worker.connect(address)).flush_and_wait(), FailsWith(Errc::unreachable));

  session = must(client->worker.connect(address, {.retry_until = no_deadline}));
  must(session.send(inbox, as_bytes("early")));
  EXPECT_THAT(session.flush_and_wait(after(250ms)), FailsWith(Errc::timed_out));
  server.emplace(Overrides{{"net", GetParam().server}, {"listen", address}});
  must(session.flush_and_wait(after(patience)));
  EXPECT_EQ(server->received.size(), 1);
  EXPECT_EQ(session.info().peer_name, server->node.name());
  EXPECT_EQ(server->latest.info().peer_name, client->node.name());
}

TEST_P(Waiting, AConnectGivesUpAtItsTimeOrOnARefusal) {
  start({{"key", "a key that the server does not have"}});
  const std::string address = vacant_address();
  const Deadline limit = after(150ms);
  session = must(client->worker.connect(address, {.retry_until = limit}));
  EXPECT_THAT(session.flush_and_wait(after(patience)), FailsWith(Errc::unreachable));
  EXPECT_GE(Clock::now(), limit);

  session = must(client->worker.connect(server->node.address(), {.retry_until = no_deadline}));
  EXPECT_THAT(session.flush_and_wait(after(patience)), FailsWith(Errc::auth_failed));

  session = must(client->worker.connect(address, {.retry_until = no_deadline}));
  session = {};
  until([&] { return std::ranges::count(client->events, SessionEvent::down) == 3; });
}

TEST_P(Waiting, ABlockingTransferNotifies) {
  start_and_connect();
  Data ours = pattern(100 * kib, 1);
  Data theirs(ours.size());
  const Region local = must(client->node.register_memory(ours));
  const Region remote = must(server->node.register_memory(theirs));
  const Key key = remote.key();
  const Range range{&local, 0, &key, 0, ours.size()};
  must(session.put_and_wait(range, {inbox, as_bytes("put")}, after(patience)));
  EXPECT_TRUE(same(theirs, ours));
  must(session.get_and_wait(range, {inbox, as_bytes("got")}));
  ASSERT_EQ(server->received.size(), 2);
  EXPECT_EQ(as_text(server->received.front()), "put");
  EXPECT_THAT(session.put_and_wait(range, {.handler = 99}), FailsWith(Errc::unknown_handler));
}

INSTANTIATE_TEST_SUITE_P(On, Waiting, testing::ValuesIn(one_of_each_driver()), name_of);

}  // namespace
}  // namespace railyard::test
