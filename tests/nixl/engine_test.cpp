// An agent's settings and peers, and the check of NIXL's release.

#include <dlfcn.h>
#include <sched.h>

#include "nixl/agent.hpp"
#include "release.hpp"
#include "support/scratch.hpp"
#include "support/variable.hpp"

namespace railyard::test {
namespace {

using nixl_plugin::check_release;
using nixl_plugin::configure;
using nixl_plugin::explain;
using nixl_plugin::is_disconnect;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

// NOLINTNEXTLINE(*-identifier-naming): named like GoogleMock's own
MATCHER(IsDisconnect, "") { return !arg && is_disconnect(arg.error()); }

TEST(Configure, ListensWhereOtherHostsCanReachUnlessThereIsNoKey) {
  EXPECT_EQ(must(configure({})).get("listen"), "0.0.0.0:0");
  EXPECT_EQ(must(configure({{"no-auth", "off"}})).get("listen"), "0.0.0.0:0");
  for (const char* const spelling : {"true", "1", "Yes"}) {
    EXPECT_EQ(must(configure({{"no-auth", spelling}})).get("listen"), "127.0.0.1:0");
  }
}

TEST(Configure, TakesParametersAndThenTheUsualSourcesBeforeItsDefaults) {
  const Scratch scratch;
  const std::string file = scratch.file_with("listen: 127.0.0.2:0\nbacklog: 5\npeer-timeout: 3s\n");
  const Config config = must(configure({{"config", file}, {"peer_timeout", "4s"}, {"listen", ""}}));
  EXPECT_EQ(config.get("listen"), "127.0.0.2:0");
  EXPECT_EQ(config.get("backlog"), "5");
  EXPECT_EQ(config.get("peer-timeout"), "4s");
  EXPECT_THAT(configure({{"lisen", "127.0.0.1"}}), FailsWith(Errc::bad_config, "listen"));
}

TEST(Engine, AMissingKeySaysHowToProvideOne) {
  const Scratch scratch;
  const auto engine =
      Engine::start("agent", {{"listen", "127.0.0.1:0"}, {"key-file", scratch.path() + "/none"}});
  ASSERT_FALSE(engine);
  EXPECT_THAT(explain(engine.error()), HasSubstr("RAILYARD_KEY_FILE"));
}

TEST(Engine, PinsNeitherItsCallerNorItsWorkersAndUsesThemAll) {
  const auto own_cpus = [] {
    cpu_set_t cpus;
    ::sched_getaffinity(0, sizeof cpus, &cpus);
    return CPU_COUNT(&cpus);
  };
  const int cpus = own_cpus();
  const Agent near("near", {{"workers", "2"}});
  const Agent far("far", {{"workers", "2"}});
  EXPECT_EQ(own_cpus(), cpus);
  for (const unsigned index : {0U, 1U}) {
    std::promise<int> allowed;
    auto answer = allowed.get_future();
    must(near.engine->node().worker(index).post(
        [&own_cpus, allowed = std::move(allowed)]() mutable { allowed.set_value(own_cpus()); }));
    EXPECT_EQ(answer.get(), cpus);
    near.meet(far);
    must(near.engine->notify("far", "hello"));
    EXPECT_THAT(far.notifications(1), ElementsAre(Pair("near", "hello")));
  }
  until([&] { return near.bytes_sent(0) > 0 && near.bytes_sent(1) > 0; });
}

TEST(Engine, TakesNamesUpToItsLimit) {
  const Agent near(std::string(999, '@') + '\0');
  const Agent far("far");
  near.meet(far);
  must(near.engine->notify("far", "hello"));
  near.engine->remove_peer("far");
  EXPECT_THAT(far.notifications(1), ElementsAre(Pair(near.name, "hello")));
  EXPECT_THAT(near.engine->notify("far", ""), FailsWith(Errc::invalid_argument, "metadata"));
  EXPECT_THAT(near.engine->add_peer("far", "junk"), FailsWith(Errc::invalid_argument, "damaged"));
  EXPECT_THAT(Engine::start(near.name + '.', {}), FailsWith(Errc::too_large));
}

TEST(Peer, OneThatHasEndedOrRestartedIsADisconnectUntilItIsLoadedAgain) {
  std::string ours = text_of(100, 'a');
  std::string theirs = text_of(100, 'z');
  const Parameters quick = {{"net", "tcp0(lo)"}, {"reconnect-max", "20ms"}};
  const Agent near("near", quick);
  std::optional<Agent> far(std::in_place, "far", quick);
  const std::string address = far->engine->node().address();
  const Descriptor local = near.lend(bytes_of(ours));
  const auto load_and_prepare = [&] {
    near.meet(*far);
    return near.prepare(Direction::write, *far, {local},
                        {near.load(*far, far->lend(bytes_of(theirs)))});
  };
  const auto stale = load_and_prepare();
  must(run(*stale));

  far.reset();
  until([&] { return !near.engine->notify("far", "lost"); });
  EXPECT_THAT(run(*stale), IsDisconnect());
  EXPECT_THAT(near.engine->notify("far", "lost"), IsDisconnect());

  far.emplace("far", Parameters{{"net", "tcp0(lo)"}, {"listen", address}});
  std::ranges::fill(theirs, '-');
  until([&] {
    const Status ended = run(*stale, "stale");
    EXPECT_THAT(ended, IsDisconnect());
    return ended || ended.error().code() != Errc::unreachable;
  });
  EXPECT_THAT(near.engine->notify("far", "stale"), IsDisconnect());
  EXPECT_EQ(theirs, std::string(100, '-'));

  ASSERT_THAT(run(*load_and_prepare(), "fresh"), Succeeds());
  EXPECT_THAT(far->notifications(1), ElementsAre(Pair("near", "fresh")));
  EXPECT_EQ(theirs, ours);
}

TEST(Peer, ASessionThatFailedIsDialledAgainWithNoNewMetadata) {
  const Scratch scratch;
  const Agent near("near", {{"key-file", scratch.file_with("the key of another cluster")},
                            {"reconnect-max", "20ms"}});
  const Agent far("far");
  near.meet(far);
  const auto read = near.prepare(Direction::read, far, {}, {});
  const Status refused = run(*read);
  ASSERT_THAT(refused, FailsWith(Errc::auth_failed));
  EXPECT_THAT(explain(refused.error()), HasSubstr("RAILYARD_KEY_FILE"));
  until([&] { return !near.engine->notify("far", "early"); });

  std::ignore = scratch.file_with("the key of these tests");
  must(near.engine->node().reload_cluster_keys());
  until([&] { return near.engine->notify("far", "late").has_value(); });
  EXPECT_THAT(run(*read, "read"), Succeeds());
  EXPECT_THAT(far.notifications(2), ElementsAre(Pair("near", "late"), Pair("near", "read")));
}

TEST(Release, OnlyTheOneThatIsLoadedPasses) {
  EXPECT_THAT(check_release("7.10.2"), FailsWith(Errc::incompatible, "another release"));
  ASSERT_NE(::dlopen(variable("NIXL_COMMON").c_str(), RTLD_NOW), nullptr);
  EXPECT_THAT(check_release("7.10.2"), Succeeds());
  for (const char* const other : {"7.10.1", "7.10.20", "17.10.2", "10.2"}) {
    EXPECT_THAT(check_release(other), FailsWith(Errc::incompatible, "the process has NIXL 7.10.2"));
  }
}

}  // namespace
}  // namespace railyard::test
