// What a status says of budgets, operations, regions and handlers. No worker is polled meanwhile.

#include "monitor/prometheus.hpp"
#include "node/rig.hpp"

namespace railyard::test {
namespace {

using testing::_;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

class Shown : public Pair {};

TEST_P(Shown, EachHandlerCountsItsRunsThroughAReplacement) {
  start_and_connect();
  must(session.send(inbox, {}));
  must(session.call_and_wait(echo, {}, after(patience)));
  server->worker.on_message(inbox, [](const Message&) {});
  server->worker.on_message(7, [](const Message&) {});
  server->worker.on_message(8, [](const Message&) {});
  server->worker.on_message(8, {});
  must(session.send_and_wait(inbox, pattern(mib, 0), after(patience)));
  EXPECT_THAT(server->counters().handlers,
              ElementsAre(FieldsAre(inbox, "message", 2, _), FieldsAre(7, "message", 0, _),
                          FieldsAre(echo, "call", 1, _)));
  EXPECT_THAT(to_prometheus(must(server->node.status())),
              HasSubstr(R"(railyard_handler_runs_total{handler="1",kind="message",worker="0"} 2)"));
}

TEST_P(Shown, BudgetsOperationsAndUnansweredCalls) {
  start_and_connect({{"send-budget", "3M"}, {"receive-budget", "5M"}, {"max-operations", "4096"}});
  std::vector<Responder> held;
  server->worker.on_call(echo,
                         [&](const Message&, Responder call) { held.push_back(std::move(call)); });
  std::array<Ending, 3> calls;
  for (Ending& call : calls) {
    must(session.call(echo, {}, call.reply_handler()));
  }
  until([&] { return held.size() == calls.size(); });
  const NodeStatus::Worker caller = client->counters();
  EXPECT_EQ(caller.pending_operations, 3);
  EXPECT_EQ(caller.max_operations, 4096);
  EXPECT_EQ(caller.send_budget_limit_bytes, 3 * mib);
  EXPECT_EQ(caller.receive_budget_limit_bytes, 5 * mib);
  EXPECT_EQ(server->counters().unanswered_calls, 3);
  held.clear();
  until([&] {
    return std::ranges::all_of(calls, [](const Ending& call) { return call.status.has_value(); });
  });
  EXPECT_EQ(client->counters().pending_operations, 0);
  EXPECT_EQ(server->counters().unanswered_calls, 0);
}

TEST_P(Shown, TaggedWorkThatWaitsOnEitherSide) {
  start_and_connect();
  const auto ignore = [](const Status&, const Envelope&) {};
  must(server->worker.receive({1}, {}, ignore));
  must(session.send_tagged(2, {}));
  must(session.send_tagged({.tag = 3, .synchronous = true}));
  must(session.flush_and_wait(after(patience)));
  EXPECT_EQ(client->counters().pending_operations, 1);
  EXPECT_THAT(to_json(must(server->node.status())),
              HasSubstr(R"("posted_receives":1,"unexpected_messages":2)"));
  must(session.send_tagged(1, {}));
  must(server->worker.receive({2}, {}, ignore));
  must(server->worker.receive({3}, {}, ignore));
  until([&] { return client->counters().pending_operations == 0; });
  must(session.flush_and_wait(after(patience)));
  EXPECT_EQ(server->counters().posted_receives, 0);
  EXPECT_EQ(server->counters().unexpected_messages, 0);
}

TEST_P(Shown, RegionsWithTheirKeysAndLeases) {
  start();
  Region gone = must(client->node.allocate(10));
  const Region first = must(client->node.allocate(100, Rights::read));
  const Region second = must(client->node.allocate(200));
  gone = {};
  must(first.revoke_and_wait(must(first.issue_key(0, 1, Rights::read))));
  must(second.issue_key(0, 1, Rights::read));
  const PageList pages =
      must(PageList::create(std::array{PageRun{&first, 0, 10}, PageRun{&second, 0, 10}}));
  const Lease both = must(pages.lease(std::array<PageIndex, 2>{0, 1}, Rights::read));
  const Lease one = must(pages.lease(std::array<PageIndex, 1>{1}, Rights::read));
  const NodeStatus status = must(client->node.status());
  EXPECT_THAT(status.regions, ElementsAre(FieldsAre(2, 100, "host", "read", 1, 1, _),
                                          FieldsAre(3, 200, "host", "read_write", 2, 2, _)));
  EXPECT_EQ(std::tuple(status.regions_in_use, status.region_bytes, status.leases),
            std::tuple(2, 300, 2));
  EXPECT_THAT(
      to_json(status),
      HasSubstr(R"({"id":2,"size":100,"memory":"host","rights":"read","keys":1,"leases":1})"));
  must(both.revoke_and_wait());
  EXPECT_EQ(must(client->node.status()).regions.front().leases, 0);
}

INSTANTIATE_TEST_SUITE_P(On, Shown, testing::Values(all_nets().front()), name_of);

}  // namespace
}  // namespace railyard::test
