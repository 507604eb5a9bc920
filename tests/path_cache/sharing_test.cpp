// Serving a table to other nodes of the host, and what a client refuses.

#include "path_cache/sharing.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <functional>

#include "base/access.hpp"
#include "base/random.hpp"
#include "base/socket.hpp"
#include "path_cache/cache.hpp"
#include "path_cache/record.hpp"
#include "path_cache/sa_bytes.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

using path_cache::TableClient;
using path_cache::TableServer;

constexpr uid_t nobody = 65534;

class AsUser : Immovable {
 public:
  explicit AsUser(uid_t user) { EXPECT_EQ(::seteuid(user), 0); }
  ~AsUser() { EXPECT_EQ(::seteuid(0), 0); }
};

class PathSharing : public testing::Test {
 protected:
  [[nodiscard]] Fd listen_for(uid_t user) const {
    return must(listen_local(path_cache::server_socket_name(user, source), SOCK_SEQPACKET));
  }

  [[nodiscard]] std::vector<PathRecord> paths_to(unsigned hosts) const {
    std::vector<PathRecord> paths = paths_to_hosts(0, hosts);
    for (PathRecord& path : paths) {
      path.sgid = source;
    }
    return paths;
  }

  void share(unsigned hosts) {
    if (!server) {
      server = std::make_unique<TableServer>(*loop, listen_for(::geteuid()),
                                             [this](const Gid& gid) { failures.push_back(gid); });
    }
    server->share({PathCacheReport::State::ready, "mlx5_0:1", "",
                   std::make_shared<const path_cache::PathTable>(paths_to(hosts), 4)});
  }

  std::unique_ptr<TableClient> open_client() {
    return TableClient::open(*loop, settings, source, [] {});
  }

  void until(const std::function<bool()>& condition) const {
    for (const Deadline deadline = after(std::chrono::minutes(1)); !condition();) {
      if (Clock::now() > deadline) {
        throw std::runtime_error("waited in vain");
      }
      loop->run_once(std::chrono::milliseconds(10));
    }
  }

  /// What a client makes of these packets, from a server that then goes.
  Status verdict_on(const std::vector<Buffer>& packets) {
    const Fd listener = listen_for(::geteuid());
    const auto client = open_client();
    Fd socket(::accept(listener.get(), nullptr, nullptr));
    for (const Buffer& packet : packets) {
      EXPECT_GT(::send(socket.get(), packet.data(), packet.size(), 0), 0);
    }
    socket.reset();
    until([&] { return !client->status(); });
    return client->contents() ? Status() : client->status();
  }

  static Buffer part(std::uint32_t total, std::uint32_t first, std::span<const PathRecord> paths,
                     std::uint8_t state = 2, std::uint8_t version = 1) {
    Encoder packet;
    packet.put(version).put(std::uint8_t{0}).put(state).put(total).put(first);
    path_cache::put_records(packet.put_text("mlx5_0:1").put_text(""), paths);
    return packet.take();
  }

  // Socket names are the whole machine's.
  Gid source = random_value<Gid>();
  path_cache::CacheSettings settings{.paths_per_dest = 127};
  std::unique_ptr<EventLoop> loop = must(EventLoop::create());
  std::unique_ptr<TableServer> server;
  std::vector<Gid> failures;
};

TEST_F(PathSharing, AClientGetsOnlyWholeVersionsAndInTheEndTheLast) {
  EXPECT_FALSE(open_client());
  share(20'000);
  std::vector<std::size_t> sizes;
  std::unique_ptr<TableClient> client;
  client = TableClient::open(*loop, settings, source,
                             [&] { sizes.push_back(client->contents()->table->records().size()); });
  for (int turn = 0; turn < 4; ++turn) {
    loop->run_once({});
  }
  share(3000);
  until([&] { return !sizes.empty(); });
  EXPECT_THAT(sizes, testing::ElementsAre(12'000));
  EXPECT_TRUE(std::ranges::equal(client->contents()->table->records(), paths_to(3000)));
}

TEST_F(PathSharing, AClientThatNeverReadsHoldsNoOtherUp) {
  share(20'000);
  const Fd stuck =
      must(connect_local(path_cache::server_socket_name(::geteuid(), source), SOCK_SEQPACKET));
  const auto client = open_client();
  until([&] { return client->contents().has_value(); });
  EXPECT_EQ(client->contents()->table->records().size(), 80'000);
}

TEST_F(PathSharing, AClientWaitsForRoomInTheBacklog) {
  Fd listener = listen_for(::geteuid());
  ASSERT_EQ(::listen(listener.get(), 0), 0);
  const std::string name = path_cache::server_socket_name(::geteuid(), source);
  const Fd earlier = must(connect_local(name, SOCK_SEQPACKET));
  ASSERT_TRUE(connect_local(name, SOCK_SEQPACKET).try_again());
  const auto client = open_client();
  ASSERT_TRUE(client);
  server = std::make_unique<TableServer>(*loop, std::move(listener), [](const Gid&) {});
  share(1);
  until([&] { return client->contents().has_value(); });
}

TEST_F(PathSharing, AClientChecksWhatItIsSent) {
  const std::vector<PathRecord> good = paths_to(1);
  EXPECT_THAT(verdict_on({part(8, 0, good), part(8, 4, good)}), Succeeds());
  EXPECT_THAT(verdict_on({part(8, 0, good)}), FailsWith(Errc::peer_lost));
  EXPECT_THAT(verdict_on({part(4, 0, good, 2, 9)}), FailsWith(Errc::incompatible, "format is 9"));
  Buffer cut = part(4, 0, good);
  cut.pop_back();
  for (const Buffer& packet :
       {cut, Buffer{std::byte{1}}, part(3, 0, good), part(8, 4, good), part(UINT32_MAX, 0, good),
        part(4, 0, good, 6), part(4, 0, paths_to_hosts(0, 1))}) {
    EXPECT_THAT(verdict_on({packet}), FailsWith(Errc::protocol, "malformed"));
  }
}

TEST_F(PathSharing, AServerThatIsSilentIsGivenUpAndOneThatIsIdleIsNot) {
  share(1);
  const auto content = open_client();
  source = random_value<Gid>();
  const Fd stopped = listen_for(::geteuid());
  until([&] { return content->contents().has_value(); });
  const auto waiting = open_client();
  until([&] { return !waiting->status(); });
  EXPECT_THAT(waiting->status(), FailsWith(Errc::timed_out));
  EXPECT_THAT(content->status(), Succeeds());
}

TEST_F(PathSharing, OnlyRootTheSameUserAndTheNamedOneAreTrusted) {
  if (::geteuid() != 0) {
    GTEST_SKIP() << "only root can play two users";
  }
  Fd under_roots_name;
  Fd under_its_own;
  {
    const AsUser user(nobody);
    under_roots_name = listen_for(0);
    under_its_own = listen_for(nobody);
    EXPECT_TRUE(open_client());
  }
  EXPECT_FALSE(open_client());
  settings.trusted_user = nobody;
  EXPECT_TRUE(open_client());

  settings.trusted_user.reset();
  source = random_value<Gid>();
  share(1);
  const AsUser user(nobody);
  const auto client = open_client();
  ASSERT_TRUE(client);
  until([&] { return client->contents().has_value(); });
}

TEST_F(PathSharing, ACacheBorrowsOnFirstNeedUpToItsOwnLimitUntilTheServerGoes) {
  share(4);
  settings.paths_per_dest = 2;
  path_cache::Cache cache(*loop, settings);
  const auto paths = Access::share<PathCache>(cache.directory());
  const auto cached = [&] { return must(cache.control({})).ports.at(0).paths.size(); };
  EXPECT_THAT(must(cache.control({})).ports, testing::IsEmpty());
  until([&] { return !paths.find(source, host_gid(2)).try_again(); });
  EXPECT_EQ(cached(), 8);
  must(cache.control({.paths_per_dest = 3}));
  until([&] { return cached() == 12; });

  paths.report_failure(must(paths.find(source, host_gid(2))));
  until([&] { return !failures.empty(); });
  EXPECT_THAT(failures, testing::ElementsAre(host_gid(2)));

  server.reset();
  until([&] { return paths.find(source, host_gid(2)).failed(); });
  EXPECT_THAT(must(cache.control({})).ports.at(0).problem,
              testing::HasSubstr("no InfiniBand port"));
}

TEST_F(PathSharing, ACacheThatIsOffMissesAtOnceAndRefusesBadLimits) {
  share(4);
  settings.paths_per_dest = 0;
  path_cache::Cache cache(*loop, settings);
  EXPECT_TRUE(Access::share<PathCache>(cache.directory()).find(source, host_gid(2)).failed());
  EXPECT_THAT(cache.control({.paths_per_dest = 128}), FailsWith(Errc::bad_config, "0 to 127"));
  EXPECT_THAT(cache.control({.lookup = PathLookup{7}}), FailsWith(Errc::bad_config, "lookup"));
}

}  // namespace
}  // namespace railyard::test
