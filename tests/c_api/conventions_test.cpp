// What the C API adds to the C++ one: codes, sizes, ownership and the refusal of bad arguments.

#include <poll.h>

#include <array>
#include <cstdlib>
#include <future>
#include <map>

#include "c_api/rig.hpp"

namespace railyard::test {
namespace {

using testing::HasSubstr;

TEST(CErrors, EachThreadHasItsOwnLastError) {
  EXPECT_TRUE(refused(ry_set_log_level(99), "constant is unknown"));
  std::thread([] {
    EXPECT_EQ(ry_last_error(), nullptr);
    EXPECT_EQ(ry_key_decode("short", 5, nullptr), RY_BAD_KEY);
  }).join();
  EXPECT_EQ(ry_error_code(ry_last_error()), RY_INVALID_ARGUMENT);
  EXPECT_EQ(ry_error_code(nullptr), RY_OK);
  EXPECT_STREQ(ry_error_detail(nullptr), "");
  EXPECT_STREQ(ry_status_name(RY_OK), "ok");
  EXPECT_STREQ(ry_status_name(RY_TIMED_OUT), "timed_out");
  EXPECT_STREQ(ry_status_name(-1), "unknown");
  EXPECT_STREQ(ry_status_name(255), "unknown");
}

TEST(CErrors, NullIsRefusedOrIgnored) {
  for (const ry_status status :
       {ry_send(nullptr, 1, "", 0), ry_node_shutdown(nullptr, 0), ry_worker_attach(nullptr),
        ry_queue_wait(nullptr, 0), ry_config_set(nullptr, "net", "shm"),
        ry_reply(nullptr, "", 0, nullptr, nullptr), ry_region_key(nullptr, nullptr),
        ry_event_keep_payload(nullptr, nullptr), ry_lease_revoke_and_wait(nullptr),
        ry_claim_receive_and_wait(nullptr, nullptr, 0, 0), ry_copy_memory(nullptr, "a", 1),
        ry_session_describe(nullptr, nullptr), ry_config_from_arguments(1, nullptr, nullptr)}) {
    EXPECT_EQ(status, RY_INVALID_ARGUMENT);
  }
  EXPECT_EQ(ry_worker_poll(nullptr), 0U);
  EXPECT_EQ(ry_worker_fd(nullptr), -1);
  EXPECT_EQ(ry_queue_take(nullptr, nullptr), nullptr);
  EXPECT_EQ(ry_session_retain(nullptr), nullptr);
  EXPECT_EQ(ry_payload_size(nullptr), 0U);
  EXPECT_TRUE(refused(ry_batch_create(0, nullptr), "from 1 to"));
}

TEST(CErrors, ADeadlineNeverWraps) {
  EXPECT_EQ(ry_after(INT64_MAX), RY_NO_DEADLINE);
  EXPECT_GT(ry_after(INT64_MIN), 0);
}

TEST(CLayout, FieldsStayWhereTheyAre) {
  EXPECT_EQ(offsetof(ry_event, next), 96U);
  EXPECT_EQ(offsetof(ry_options, notify), 64U);
  EXPECT_EQ(offsetof(ry_handler, release), 32U);
  EXPECT_EQ(offsetof(ry_connect_options, retry_until), 48U);
  EXPECT_EQ(offsetof(ry_session_info, encrypted), 64U);
  EXPECT_EQ(offsetof(ry_peer_info, rails), 48U);
  EXPECT_EQ(offsetof(ry_peer_rail, next), 32U);
  EXPECT_EQ(offsetof(ry_rail_change, duration_ns), 40U);
  EXPECT_EQ(offsetof(ry_setting, help), 32U);
  EXPECT_EQ(offsetof(ry_tagged_message, synchronous), 40U);
  EXPECT_EQ(offsetof(ry_tag_filter, has_source), 36U);
  EXPECT_EQ(offsetof(ry_envelope, has_source), 44U);
  EXPECT_EQ(offsetof(ry_atomic_request, size), 48U);
  EXPECT_EQ(offsetof(ry_page_pairs, count), 40U);
  EXPECT_EQ(sizeof(ry_message), 24U);
}

TEST(CSettings, AreListedSetAndReadBack) {
  std::map<std::string, std::string> defaults;
  auto setting = sized<ry_setting>();
  while (ry_describe_setting(defaults.size(), &setting) == RY_OK) {
    ASSERT_TRUE(defaults.emplace(setting.name, setting.default_value).second);
  }
  EXPECT_EQ(ry_error_code(ry_last_error()), RY_OUT_OF_RANGE);
  EXPECT_EQ(defaults.at("encrypt"), "on");

  Owned<ry_config, ry_config_destroy> config;
  std::array<std::string, 3> words = {"program", "--workers", "2"};
  const std::array argv = {words[0].data(), words[1].data(), words[2].data()};
  must(ry_config_from_arguments(3, argv.data(), config.out()));
  Text text;
  must(ry_config_to_yaml(config, text.out()));
  EXPECT_THAT(std::string(text), HasSubstr("workers: 2"));
  EXPECT_TRUE(refused(ry_config_set(config, "encrypt", "maybe"), "on, off", RY_BAD_CONFIG));
  EXPECT_EQ(ry_config_load(config, "/no/such/file"), RY_BAD_CONFIG);
  must(ry_config_set(config, "workers", nullptr));
  EXPECT_FALSE(ry_config_is_set(config, "workers"));
  must(ry_config_get(config, "workers", text.out()));
  EXPECT_STREQ(text, "1");
  must(ry_config_set_eal_arguments(config, 2, &argv[1]));
  must(ry_config_get(config, "eal", text.out()));
  EXPECT_STREQ(text, "--workers 2");
}

TEST(CSettings, ComeFromTheEnvironmentOnceCompleted) {
  Owned<ry_config, ry_config_destroy> config;
  must(ry_config_create(config.out()));
  ::setenv("RAILYARD_WORKERS", "3", 1);
  const ry_status completed = ry_config_complete(config);
  ::unsetenv("RAILYARD_WORKERS");
  must(completed);
  Text text;
  must(ry_config_get(config, "workers", text.out()));
  EXPECT_STREQ(text, "3");
  must(ry_config_origin(config, "workers", text.out()));
  EXPECT_STREQ(text, "RAILYARD_WORKERS");
}

TEST(CStructures, AResultFillsExactlyTheCallersSize) {
  struct {
    ry_setting known;
    std::uint64_t later;
    std::uint64_t beyond;
  } room{};
  room.later = room.beyond = 7;
  room.known.struct_size = sizeof(ry_setting) + sizeof room.later;
  must(ry_describe_setting(0, &room.known));
  EXPECT_EQ(std::pair(room.later, room.beyond), std::pair(0UL, 7UL));

  ry_setting older{};
  older.struct_size = offsetof(ry_setting, help);
  must(ry_describe_setting(0, &older));
  EXPECT_STREQ(older.name, room.known.name);
  EXPECT_EQ(older.help, nullptr);
}

TEST(CQueue, TakesInBatchesAndPushesBack) {
  Owned<ry_queue, ry_queue_release> queue;
  Owned<ry_batch, ry_batch_destroy> batch;
  must(ry_queue_create(3, queue.out()));
  must(ry_batch_create(2, batch.out()));
  EXPECT_EQ(ry_queue_wait(queue, ry_after(0)), RY_TIMED_OUT);
  std::array<int, 3> contexts{};
  for (int& context : contexts) {
    must(ry_queue_post(queue, &context));
  }
  EXPECT_EQ(ry_queue_post(queue, nullptr), RY_TRY_AGAIN);
  pollfd watched{ry_queue_fd(queue), POLLIN, 0};
  EXPECT_EQ(::poll(&watched, 1, 0), 1);
  must(ry_queue_wait(queue, 0));

  const ry_event* first = ry_queue_take(queue, batch);
  EXPECT_EQ(first->context, contexts.data());
  EXPECT_EQ(first->next->context, &contexts[1]);
  EXPECT_EQ(first->next->next, nullptr);
  first = ry_queue_take(queue, batch);
  EXPECT_EQ(first->context, &contexts[2]);
  EXPECT_EQ(first->next, nullptr);
  EXPECT_EQ(ry_queue_take(queue, batch), nullptr);
}

TEST(CNode, DescribesItselfAndItsPeer) {
  const End one;
  const End other("shm,tcp0(lo)");
  Owned<ry_peer_info, ry_free> peer;
  must(ry_node_discover(one.node, ry_node_address(other.node), peer.out()));
  EXPECT_STREQ(peer->name, ry_node_name(other.node));
  EXPECT_EQ(peer->incarnation, ry_node_incarnation(other.node));
  EXPECT_EQ(peer->workers, ry_node_worker_count(other.node));
  EXPECT_THAT((std::array<std::string, 2>{peer->rails->driver, peer->rails->next->driver}),
              testing::UnorderedElementsAre("shm", "tcp"));
  EXPECT_EQ(peer->rails->next->next, nullptr);

  auto change = sized<ry_rail_change>();
  change.kind = RY_RAILS_SET_PRIORITY;
  change.rails = "tcp0";
  change.value = 37;
  must(ry_node_change_rails(one.node, &change));
  Text json;
  must(ry_node_status(one.node, json.out()));
  EXPECT_THAT(std::string(json), testing::ContainsRegex("\"priority\": ?37"));
  Owned<ry_config, ry_config_destroy> config;
  must(ry_node_config(one.node, config.out()));
  EXPECT_TRUE(ry_config_is_set(config, "net"));
  EXPECT_TRUE(refused(ry_node_worker(one.node, 1, nullptr), "no worker 1"));
  EXPECT_NE(ry_query_status("no-such-node", json.out()), RY_OK);
  EXPECT_EQ(json, nullptr);
  EXPECT_TRUE(refused(ry_node_reload_cluster_keys(one.node), "no key file"));
}

TEST(CNode, IsReachedByItsName) {
  const End end;
  must(ry_worker_detach(end.worker));
  must(ry_node_launch(end.node, RY_LEAVE_UNPINNED, nullptr, nullptr));
  auto change = sized<ry_rail_change>();
  change.kind = RY_RAILS_SET_PRIORITY;
  change.rails = "tcp0";
  change.value = 38;
  must(ry_change_rails(ry_node_name(end.node), &change));
  Text text;
  must(ry_query_status(ry_node_name(end.node), text.out()));
  EXPECT_THAT(std::string(text), testing::ContainsRegex("\"priority\": ?38"));
  must(ry_query_config(ry_node_name(end.node), text.out()));
  EXPECT_THAT(std::string(text), HasSubstr(ry_node_name(end.node)));
}

TEST(CNode, HasNoPathFromAPortThatItLacks) {
  const End end;
  const ry_gid nowhere{};
  ry_path_record path{};
  EXPECT_NE(ry_path_find(end.node, &nowhere, &nowhere, 0, &path), RY_OK);
  const auto visit = [](void*, const ry_path_record*) { ADD_FAILURE(); };
  EXPECT_NE(ry_path_for_each(end.node, &nowhere, &nowhere, visit, nullptr), RY_OK);
  EXPECT_EQ(ry_path_report_failure(end.node, &path), RY_OK);
}

TEST(CNode, AWorkerSleepsUntilItHasATask) {
  const End end;
  bool ran = false;
  const auto task = [](void* flag) { *static_cast<bool*>(flag) = true; };
  const ry_deadline limit = patience();
  while (ry_worker_poll(end.worker) != 0 || !ry_worker_prepare_wait(end.worker)) {
    ASSERT_LT(ry_after(0), limit);
  }
  std::thread([&] { must(ry_worker_post(end.worker, task, &ran)); }).join();
  pollfd watched{ry_worker_fd(end.worker), POLLIN, 0};
  EXPECT_EQ(::poll(&watched, 1, 0), 1);
  while (!ran && ry_after(0) < limit) {
    ry_worker_poll_or_sleep(end.worker, limit);
  }
  EXPECT_TRUE(ran);
}

TEST(CNode, LogsToASink) {
  const End end;
  std::promise<int> level;
  const auto sink = [](void* promise, int its_level, const char* line) {
    if (std::string_view(line).ends_with("oops")) {
      static_cast<std::promise<int>*>(promise)->set_value(its_level);
    }
  };
  must(ry_set_log_sink(sink, &level));
  must(ry_worker_post(end.worker, [](void*) { throw std::runtime_error("oops"); }, nullptr));
  ry_worker_poll(end.worker);
  EXPECT_EQ(level.get_future().get(), RY_LOG_ERROR);
  must(ry_set_log_sink(nullptr, nullptr));
}

TEST(CNode, AWorkerPassesBetweenThreadsAndOutlivesItsNode) {
  End end;
  std::thread([&] { EXPECT_EQ(ry_worker_attach(end.worker), RY_TRY_AGAIN); }).join();
  must(ry_worker_detach(end.worker));
  EXPECT_FALSE(ry_worker_attached(end.worker));
  ry_worker* launched = nullptr;
  const auto setup = [](void* kept, ry_worker* worker) {
    *static_cast<ry_worker**>(kept) = ry_worker_retain(worker);
  };
  must(ry_node_launch(end.node, RY_LEAVE_UNPINNED, setup, static_cast<void*>(&launched)));
  std::promise<void> ran;
  const auto task = [](void* promise) { static_cast<std::promise<void>*>(promise)->set_value(); };
  must(ry_worker_post(launched, task, &ran));
  ran.get_future().wait();

  end.node.out();
  EXPECT_EQ(ry_worker_index(launched), 0U);
  EXPECT_EQ(ry_worker_post(launched, task, nullptr), RY_SHUT_DOWN);
  ry_worker_release(launched);
}

TEST(CNode, RegistersInTheBackground) {
  const End end;
  std::array<char, 64> memory{};
  std::promise<ry_region*> registered;
  const auto on_done = [](void* promise, const ry_error* error, ry_region* region) {
    EXPECT_EQ(error, nullptr);
    static_cast<std::promise<ry_region*>*>(promise)->set_value(region);
  };
  must(ry_region_register_async(end.node, memory.data(), memory.size(), RY_READ, on_done,
                                &registered));
  OwnedRegion region;
  *region.out() = registered.get_future().get();
  EXPECT_EQ(ry_region_data(region), memory.data());
  EXPECT_EQ(ry_region_size(region), memory.size());
}

TEST_P(CPair, OptionsOfAnotherReleaseWorkUnlessTheyAskForMore) {
  struct {
    ry_options known;
    std::uint64_t later;
  } options{to_me(), 0};
  const auto flush = [&](std::size_t size) {
    options.known.struct_size = size;
    return ry_flush(session, &options.known, nullptr);
  };
  must(flush(sizeof options));
  EXPECT_EQ(await(RY_EVENT_DONE).status, RY_OK);
  options.later = 1;
  EXPECT_TRUE(refused(flush(sizeof options), "upgrade the library"));
  options.known.flags = UINT64_MAX;
  EXPECT_TRUE(refused(flush(sizeof(ry_options)), "flag that this release lacks"));
  must(flush(offsetof(ry_options, flags)));
  EXPECT_EQ(await(RY_EVENT_DONE).status, RY_OK);
  for (const std::size_t size : {0UL, 4UL, 13UL, SIZE_MAX - 7}) {
    EXPECT_TRUE(refused(flush(size), "struct_size"));
  }
}

TEST_P(CPair, OptionsThatDoNotApplyAreRefusedAndMakeNoEvent) {
  const ry_message notice{1, "", 0};
  ry_options options = to_me();
  options.notify = &notice;
  EXPECT_TRUE(refused(ry_send_with(session, 1, "", 0, &options, nullptr), "does not take"));
  options = to_me();
  EXPECT_TRUE(refused(ry_send_with(session, 1, nullptr, 1, &options, nullptr), "is NULL"));
  options.callback = note;
  options.queue = queue;
  EXPECT_TRUE(refused(ry_flush(session, &options, nullptr), "choose one"));
  EXPECT_EQ(ry_call(session, 1, "", 0, nullptr, nullptr), RY_INVALID_ARGUMENT);
  const auto empty = sized<ry_handler>();
  EXPECT_TRUE(refused(ry_worker_on_message(server.worker, 1, &empty), "set just one"));
  must(ry_send(session, 1, "next", 4));
  EXPECT_EQ(await(RY_EVENT_MESSAGE).text, "next");
  EXPECT_TRUE(seen.empty());
}

TEST_P(CPair, ContextsAreReleasedOnce) {
  int releases = 0;
  const auto count = [](void* counter) { ++*static_cast<int*>(counter); };
  auto handler = sized<ry_handler>();
  handler.callback = [](const ry_event*) { throw std::runtime_error("from C++"); };
  handler.context = &releases;
  handler.release = count;
  must(ry_worker_on_message(server.worker, 2, &handler));
  EXPECT_EQ(ry_send_and_wait(session, 2, "", 0, patience()), RY_HANDLER_THREW);
  EXPECT_EQ(releases, 0);
  must(ry_worker_on_message(server.worker, 2, nullptr));
  EXPECT_EQ(ry_send_and_wait(session, 2, "", 0, patience()), RY_UNKNOWN_HANDLER);
  until([&] { return releases == 1; });

  must(ry_session_set_user_data(session, &releases, count));
  until([&] { return ry_session_user_data(session) == &releases; });
  ry_session_close(session, 0);
  until([&] { return releases == 2; });
}

INSTANTIATE_TEST_SUITE_P(By, CPair, testing::Values(Delivery::callback, Delivery::queue),
                         [](const auto& way) {
                           return way.param == Delivery::queue ? "queue" : "callback";
                         });

}  // namespace
}  // namespace railyard::test
