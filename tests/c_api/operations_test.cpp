// Each kind of operation, with its events through callbacks and through a queue.

#include <array>
#include <cstring>
#include <future>
#include <vector>

#include "c_api/rig.hpp"

namespace railyard::test {
namespace {

ry_key key_of(const ry_region* region) {
  ry_key sent{};
  ry_key key{};
  must(ry_region_key(region, &sent));
  must(ry_key_decode(&sent, sizeof sent, &key));
  return key;
}

TEST_P(CPair, SendsInEveryWayAndInOrder) {
  const std::string large(100'000, 'x');
  const ry_options options = to_me();
  const std::array<ry_bytes, 2> parts = {{{"ga", 2}, {"ther", 4}}};
  const auto fill = [](void* letter, void* payload, std::size_t size) {
    std::memset(payload, *static_cast<char*>(letter), size);
  };
  char letter = 'z';
  std::uint64_t operation = 0;
  must(ry_send(session, 1, "plain", 5));
  must(ry_send_with(session, 1, large.data(), large.size(), &options, &operation));
  must(ry_send_gather(session, 1, parts.data(), parts.size(), nullptr, nullptr));
  must(ry_send_in_place(session, 1, 3, fill, &letter, nullptr, nullptr));
  for (const std::string& expected : {std::string("plain"), large, {"gather"}, {"zzz"}}) {
    EXPECT_TRUE(await(RY_EVENT_MESSAGE).text == expected) << expected.substr(0, 9);
  }
  EXPECT_NE(operation, 0U);
  EXPECT_EQ(await(RY_EVENT_DONE).status, RY_OK);

  const std::vector<ry_message> burst(500, {1, "burst", 5});
  std::size_t taken = 0;
  must(ry_send_burst(session, burst.data(), burst.size(), RY_ON_HOST, &taken));
  until([&] { return seen.size() == taken; });
  EXPECT_EQ(seen.at(0).text, "burst");
}

TEST_P(CPair, ACallIsAnsweredAtOnceLaterOrNever) {
  Owned<ry_responder, ry_responder_destroy> responder;
  OwnedPayload request;
  on_event = [&](const ry_event* event) {
    if (event->kind != RY_EVENT_CALL) {
      return;
    }
    if (seen.back().text == "now") {
      must(ry_reply(event->responder, "soon", 4, nullptr, nullptr));
    } else if (seen.back().text == "fail") {
      must(ry_fail(event->responder, 42, "no such key"));
    } else if (seen.back().text == "later") {
      must(ry_event_keep_payload(event, request.out()));
      must(ry_event_keep_responder(event, responder.out()));
      EXPECT_TRUE(refused(ry_event_keep_responder(event, nullptr), "keep it once"));
    }
  };
  const ry_options options = to_me();
  for (const std::string_view text : {"later", "now", "fail", "drop"}) {
    must(ry_call(session, 1, text.data(), text.size(), &options, nullptr));
  }
  const Seen reply = await(RY_EVENT_REPLY);
  EXPECT_EQ(reply.text, "soon");
  EXPECT_EQ(reply.session, session);
  const Seen failure = await(RY_EVENT_REPLY);
  EXPECT_EQ(std::tuple(failure.status, failure.application_code, failure.outcome),
            std::tuple(RY_APPLICATION, 42U, RY_OUTCOME_DELIVERED));
  EXPECT_THAT(failure.detail, testing::HasSubstr("no such key"));
  EXPECT_EQ(await(RY_EVENT_REPLY).status, RY_NO_REPLY);

  EXPECT_FALSE(ry_responder_abandoned(responder));
  must(ry_reply(responder, ry_payload_data(request), ry_payload_size(request), nullptr, nullptr));
  EXPECT_EQ(await(RY_EVENT_REPLY).text, "later");
}

TEST_P(CPair, APreconditionHoldsAnOperationBack) {
  ry_status answer = RY_TRY_AGAIN;
  ry_options options = to_me();
  options.precondition = [](void* asked) { return *static_cast<ry_status*>(asked); };
  options.precondition_context = &answer;
  std::uint64_t operation = 0;
  must(ry_send_with(session, 1, "cancelled", 9, &options, &operation));
  ry_session_cancel(session, operation);
  EXPECT_EQ(await(RY_EVENT_DONE).status, RY_CANCELLED);
  options.deadline = ry_after(1'000'000);
  must(ry_send_with(session, 1, "late", 4, &options, nullptr));
  EXPECT_EQ(await(RY_EVENT_DONE).status, RY_TIMED_OUT);
  options.deadline = 0;
  for (const auto& [given, ending] : {std::pair<int, int>(-5, RY_APPLICATION), {RY_OK, RY_OK}}) {
    answer = RY_TRY_AGAIN;
    must(ry_send_with(session, 1, "held", 4, &options, nullptr));
    answer = given;
    EXPECT_EQ(await(RY_EVENT_DONE).status, ending);
  }
  EXPECT_EQ(await(RY_EVENT_MESSAGE).text, "held");
  EXPECT_TRUE(seen.empty());
}

TEST_P(CPair, SessionsAreJudgedAndReported) {
  auto judge = sized<ry_handler>();
  judge.callback = [](const ry_event* event) {
    if (text_at(event->data, event->size) != "please") {
      must(ry_event_reject(event, "ask nicely"));
    }
  };
  const auto events = to_me<ry_handler>();
  must(ry_worker_on_accept(server.worker, &judge));
  must(ry_worker_on_session(client.worker, &events));
  auto options = sized<ry_connect_options>();
  options.has_worker = true;
  must(ry_worker_connect(client.worker, ry_node_address(server.node), &options, session.out()));
  until([&] { return !seen.empty() && seen.back().session == session; });
  EXPECT_EQ(std::pair(seen.back().kind, seen.back().status),
            (std::pair<int, int>(RY_EVENT_DOWN, RY_REJECTED)));
  EXPECT_TRUE(refused(ry_session_status(session), "ask nicely", RY_REJECTED));

  options.greeting = "please";
  options.greeting_size = 6;
  must(ry_worker_connect(client.worker, ry_node_address(server.node), &options, session.out()));
  EXPECT_EQ(await(RY_EVENT_UP).session, session);
  Owned<ry_session_info, ry_free> info;
  must(ry_session_describe(session, info.out()));
  EXPECT_STREQ(info->peer_name, ry_node_name(server.node));
  EXPECT_STREQ(info->driver, "tcp");
  EXPECT_FALSE(info->encrypted);

  // Nothing listens on that port once the node has gone.
  const std::string address = ry_node_address(server.node);
  server.node.out();
  server.worker.out();
  options.retry_until = ry_after(300'000'000);
  must(ry_worker_connect(client.worker, address.c_str(), &options, session.out()));
  EXPECT_EQ(ry_flush_and_wait(session, patience()), RY_UNREACHABLE);
  EXPECT_GE(ry_after(100'000'000), options.retry_until);
}

TEST_P(CPair, TimersFireOrAreCancelled) {
  ry_options options = to_me();
  std::uint64_t never = 0;
  must(ry_worker_start_timer(client.worker, &options, &never));
  options.deadline = ry_after(1'000'000);
  must(ry_worker_start_timer(client.worker, &options, nullptr));
  EXPECT_EQ(await(RY_EVENT_DONE).status, RY_OK);
  ry_worker_cancel_timer(client.worker, never);
  EXPECT_EQ(await(RY_EVENT_DONE).status, RY_CANCELLED);
}

TEST_P(CPair, TaggedMessagesAreReceivedProbedAndClaimed) {
  Owned<ry_session, ry_session_release> from;
  on_event = [&](const ry_event* event) { *from.out() = ry_session_retain(event->session); };
  must(ry_send(session, 1, "", 0));
  await(RY_EVENT_MESSAGE);
  must(ry_session_set_source(from, 5));
  Owned<ry_claim, ry_claim_destroy> claim;
  on_event = [&](const ry_event* event) {
    EXPECT_EQ(ry_event_keep_claim(event, event->claim != nullptr ? claim.out() : nullptr) == RY_OK,
              event->kind == RY_EVENT_CLAIM);
  };

  const ry_options options = to_me();
  std::array<char, 4> buffer{};
  auto filter = sized<ry_tag_filter>();
  filter.tag = 0x10;
  filter.ignore = 0xf;
  filter.from = from;
  auto message = sized<ry_tagged_message>();
  message.tag = 0x13;
  message.data = "too long";
  message.size = 8;
  message.value = 99;
  must(ry_worker_receive(server.worker, &filter, buffer.data(), buffer.size(), &options, nullptr));
  must(ry_send_tagged(session, 0x20, "else", 4));
  must(ry_send_tagged_with(session, &message, nullptr, nullptr));
  const Seen cut = await(RY_EVENT_RECEIVE);
  EXPECT_EQ(std::tuple(cut.status, cut.tag, cut.value, cut.size, cut.has_source, cut.source),
            std::tuple(RY_TRUNCATED, 0x13U, 99U, 8U, true, 5U));
  EXPECT_EQ(cut.session, from);
  EXPECT_EQ(text_at(buffer.data(), 4), "too ");

  std::uint64_t probe = 0;
  must(ry_worker_probe(server.worker, &filter, &options, &probe));
  ry_worker_cancel_receive(server.worker, probe);
  EXPECT_EQ(await(RY_EVENT_RECEIVE).status, RY_CANCELLED);
  filter.tag = 0x20;
  must(ry_worker_claim(server.worker, &filter, &options, nullptr));
  EXPECT_EQ(await(RY_EVENT_CLAIM).size, 4U);
  must(ry_claim_receive(claim, buffer.data(), buffer.size(), &options, nullptr));
  EXPECT_EQ(await(RY_EVENT_RECEIVE).status, RY_OK);
  EXPECT_EQ(text_at(buffer.data(), 4), "else");
}

TEST_P(CPair, TaggedMessagesCanBeWaitedFor) {
  auto message = sized<ry_tagged_message>();
  message.size = 3;
  for (const char* const text : {"one", "two"}) {
    message.data = text;
    ++message.tag;
    must(ry_send_tagged_and_wait(session, &message, patience()));
  }
  auto any = sized<ry_tag_filter>();
  any.ignore = UINT64_MAX;
  std::array<char, 3> buffer{};
  ry_envelope envelope{};
  EXPECT_TRUE(
      refused(ry_worker_receive_and_wait(server.worker, &any, buffer.data(), 3, 0, &envelope),
              "struct_size"));
  envelope = sized<ry_envelope>();
  must(ry_worker_probe_and_wait(server.worker, &any, patience(), &envelope));
  EXPECT_EQ(std::pair(envelope.tag, envelope.size), std::pair(1UL, 3UL));
  ry_session_release(envelope.session);

  Owned<ry_claim, ry_claim_destroy> claim;
  must(ry_worker_claim_and_wait(server.worker, &any, patience(), nullptr, claim.out()));
  must(ry_worker_receive_and_wait(server.worker, &any, buffer.data(), 3, patience(), nullptr));
  EXPECT_EQ(text_at(buffer.data(), 3), "two");
  must(ry_claim_receive_and_wait(claim, buffer.data(), 3, patience()));
  EXPECT_EQ(text_at(buffer.data(), 3), "one");
}

TEST_P(CPair, PutsAndGetsKeepToTheirKeys) {
  std::string ours = "abcdefgh";
  OwnedRegion local;
  OwnedRegion remote;
  must(ry_region_register(client.node, ours.data(), ours.size(), 0, local.out()));
  must(ry_region_allocate(server.node, nullptr, 4096, RY_READ_WRITE, remote.out()));
  const ry_key whole = key_of(remote);
  const ry_message notice{1, "landed", 6};
  ry_options options = to_me();
  options.notify = &notice;
  const std::array<ry_range, 2> ranges = {{{local, 0, &whole, 4, 4}, {local, 4, &whole, 0, 4}}};
  must(ry_put(session, ranges.data(), 2, &options, nullptr));
  EXPECT_EQ(await(RY_EVENT_MESSAGE).text, "landed");
  EXPECT_EQ(text_at(ry_region_data(remote), 8), "efghabcd");
  EXPECT_EQ(await(RY_EVENT_DONE).status, RY_OK);

  ry_key part{};
  must(ry_region_issue_key(remote, 2, 4, RY_READ, &part));
  EXPECT_EQ(std::pair(ry_key_size(&part), ry_key_rights(&part)), std::pair(4UL, int{RY_READ}));
  const ry_range range{local, 0, &part, 0, 4};
  must(ry_get_and_wait(session, &range, 1, &notice, patience()));
  EXPECT_EQ(ours, "ghabefgh");
  EXPECT_EQ(await(RY_EVENT_MESSAGE).text, "landed");
  EXPECT_EQ(ry_put_and_wait(session, &range, 1, nullptr, patience()), RY_ACCESS_DENIED);

  std::promise<void> revoked;
  auto on_slow_path = sized<ry_options>();
  on_slow_path.context = &revoked;
  on_slow_path.callback = [](const ry_event* event) {
    static_cast<std::promise<void>*>(event->context)->set_value();
  };
  EXPECT_TRUE(refused(ry_region_revoke(remote, &part, nullptr), "needs a callback"));
  must(ry_region_revoke(remote, &part, &on_slow_path));
  const auto done = revoked.get_future();
  until([&] { return done.wait_for(std::chrono::seconds(0)) == std::future_status::ready; });
  options = to_me();
  must(ry_get(session, &range, 1, &options, nullptr));
  EXPECT_EQ(await(RY_EVENT_DONE).status, RY_BAD_KEY);

  must(ry_region_issue_key(remote, 2, 4, RY_READ, &part));
  must(ry_get_and_wait(session, &range, 1, nullptr, patience()));
  must(ry_region_revoke_and_wait(remote, &part));
  EXPECT_EQ(ry_get_and_wait(session, &range, 1, nullptr, patience()), RY_BAD_KEY);
}

TEST_P(CPair, AtomicsGiveTheOldValue) {
  OwnedRegion remote;
  must(ry_region_allocate(server.node, nullptr, 4096, RY_READ_WRITE, remote.out()));
  const ry_key key = key_of(remote);
  const ry_options options = to_me();
  auto request = sized<ry_atomic_request>();
  request.remote = &key;
  request.remote_offset = 8;
  request.operand = 1UL << 40U;
  must(ry_atomic(session, &request, nullptr, nullptr));
  request.op = RY_ATOMIC_COMPARE_SWAP;
  request.expected = request.operand;
  request.operand = 7;
  must(ry_atomic(session, &request, &options, nullptr));
  EXPECT_EQ(await(RY_EVENT_ATOMIC).value, 1UL << 40U);
  request.op = RY_ATOMIC_XOR;
  request.size = 4;
  std::uint64_t old_value = 0;
  must(ry_atomic_and_wait(session, &request, patience(), &old_value));
  EXPECT_EQ(old_value, 7U);
  request.op = 256;
  EXPECT_TRUE(refused(ry_atomic(session, &request, nullptr, nullptr), "unknown"));
}

TEST_P(CPair, ALeaseLendsPagesUntilItIsRevoked) {
  std::string ours = "AABBCC";
  std::string theirs = "........";
  OwnedRegion local;
  OwnedRegion remote;
  must(ry_region_register(client.node, ours.data(), ours.size(), RY_READ_WRITE, local.out()));
  must(ry_region_register(server.node, theirs.data(), theirs.size(), RY_READ_WRITE, remote.out()));
  Owned<ry_page_list, ry_page_list_destroy> sources;
  Owned<ry_page_list, ry_page_list_destroy> cache;
  const ry_page_run source_run{local, 0, 2, 3};
  const ry_page_run cache_run{remote, 0, 2, 4};
  must(ry_page_list_create(&source_run, 1, sources.out()));
  must(ry_page_list_create(&cache_run, 1, cache.out()));
  EXPECT_EQ(ry_page_list_size(cache), 4U);

  Owned<ry_lease, ry_lease_destroy> lease;
  const std::array<std::uint32_t, 2> lent = {3, 1};
  ry_key key{};
  must(ry_lease_create(cache, lent.data(), 2, RY_READ_WRITE, lease.out()));
  must(ry_lease_key(lease, &key));
  Owned<ry_remote_page_list, ry_remote_page_list_destroy> targets;
  const ry_remote_page_run target_run{&key, 0, 2, 2};
  must(ry_remote_page_list_create(&target_run, 1, targets.out()));
  EXPECT_EQ(ry_remote_page_list_size(targets), 2U);

  std::array<std::uint32_t, 2> from = {2, 0};
  const std::array<std::uint32_t, 2> to = {0, 1};
  const ry_page_pairs pages{sizeof pages, sources, from.data(), targets, to.data(), 2};
  const ry_options options = to_me();
  must(ry_put_pages(session, &pages, &options, nullptr));
  EXPECT_EQ(await(RY_EVENT_DONE).status, RY_OK);
  EXPECT_EQ(theirs, "..AA..CC");
  from = {0, 1};
  const ry_message notice{1, "moved", 5};
  must(ry_get_pages_and_wait(session, &pages, &notice, patience()));
  EXPECT_EQ(ours, "CCAACC");
  EXPECT_EQ(await(RY_EVENT_MESSAGE).text, "moved");
  from = {1, 2};
  must(ry_get_pages(session, &pages, &options, nullptr));
  EXPECT_EQ(await(RY_EVENT_DONE).status, RY_OK);
  EXPECT_EQ(ours, "CCCCAA");
  from = {2, 0};
  must(ry_put_pages_and_wait(session, &pages, &notice, patience()));
  EXPECT_EQ(theirs, "..CC..AA");
  EXPECT_EQ(await(RY_EVENT_MESSAGE).text, "moved");

  must(ry_lease_revoke(lease, server.worker, &options));
  EXPECT_EQ(await(RY_EVENT_DONE).status, RY_OK);
  EXPECT_EQ(ry_put_pages_and_wait(session, &pages, nullptr, patience()), RY_BAD_KEY);
}

}  // namespace
}  // namespace railyard::test
