// Choosing among a table's paths, and reading while tables are replaced.

#include <set>
#include <thread>

#include "base/access.hpp"
#include "path_cache/directory.hpp"
#include "path_cache/sa_bytes.hpp"
#include "slowpath/event_loop.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

using path_cache::Directory;
using path_cache::PathTable;

class PathLookups : public testing::Test, public Directory::Owner {
 protected:
  void publish(std::span<const PathRecord> paths, PathLookup lookup = PathLookup::least_used) {
    table = std::make_shared<const PathTable>(paths, max_paths_per_dest, table.get());
    directory->publish(
        {{{host_gid(0), PathCacheReport::State::ready, table, counters}}, lookup, true});
  }

  /// How often each source LID is chosen; 0 stands for a miss.
  [[nodiscard]] std::map<unsigned, int> choose(int count, std::uint16_t pkey = any_pkey) const {
    std::map<unsigned, int> chosen;
    for (; count > 0; --count) {
      ++chosen[cache.find(host_gid(0), host_gid(1), pkey).value_or(PathRecord{}).slid];
    }
    return chosen;
  }

  void on_need(const Gid& source) override { news.push_back("need " + source.to_string()); }
  void on_failure(const Gid& /*source*/, const Gid& destination) override {
    news.push_back("failure " + destination.to_string());
  }
  void on_port_event(const std::string& port) override { news.push_back("event " + port); }

  std::unique_ptr<EventLoop> loop = must(EventLoop::create());
  std::shared_ptr<Directory> directory = std::make_shared<Directory>(*this, loop->inbox());
  PathCache cache = Access::share<PathCache>(directory);
  std::shared_ptr<const PathTable> table;
  std::shared_ptr<Directory::LookupCounters> counters =
      std::make_shared<Directory::LookupCounters>();
  std::vector<std::string> news;
};

using Chosen = std::map<unsigned, int>;

TEST(PathTable, FindsEachOfManyDestinationsInAnyOrder) {
  std::vector<PathRecord> paths = paths_to_hosts(0, 5000, 3);
  sort_stably(paths, &PathRecord::slid);
  const PathTable table(paths, 2);
  for (unsigned host = 0; host < 6000; ++host) {
    ASSERT_TRUE(std::ranges::equal(table.paths_to(host_gid(host)),
                                   paths_to_hosts(host, host + 1, host < 5000 ? 2 : 0)));
  }
  Gid in_another_subnet = host_gid(1);
  in_another_subnet.bytes[7] = 1;
  EXPECT_TRUE(table.paths_to(in_another_subnet).empty());
}

TEST(PathTable, NodesBeginWithDifferentPaths) {
  std::set<unsigned> first;
  for (const std::uint32_t draw : {0U, 0x50000000U, 0x90000000U, UINT32_MAX}) {
    const PathTable table(paths_to_hosts(1, 2), 4);
    first.insert(table.choose(host_gid(1), any_pkey, PathLookup::least_used, draw)->slid);
  }
  EXPECT_EQ(first.size(), 4);
}

TEST_F(PathLookups, LeastUsedSpreadsEvenlyAndRemembersAcrossRefreshes) {
  publish(paths_to_hosts(0, 3, 2));
  EXPECT_EQ(choose(20), (Chosen{{1, 10}, {2, 10}}));
  publish(paths_to_hosts(1, 5, 3));
  EXPECT_EQ(choose(13), (Chosen{{1, 1}, {2, 1}, {3, 11}}));
  publish(paths_to_hosts(1, 2, 127));
  EXPECT_EQ(choose(124).size(), 124);
}

TEST_F(PathLookups, RandomSpreadsRoughly) {
  publish(paths_to_hosts(1, 2), PathLookup::random);
  EXPECT_THAT(choose(40'000),
              testing::AllOf(testing::SizeIs(4),
                             testing::Each(testing::Pair(testing::Gt(0), testing::Gt(9000)))));
  int repeats = 0;
  for (int count = 0; count < 200; ++count) {
    repeats += choose(2).size() == 1 ? 1 : 0;
  }
  EXPECT_GT(repeats, 0) << "it goes round in order";
}

TEST_F(PathLookups, APkeySelectsItsPartitionWhateverTheMembership) {
  std::vector<PathRecord> paths = paths_to_hosts(1, 2, 3);
  paths[1].pkey = 0x8010;
  paths[2].pkey = 0x0010;
  publish(paths);
  EXPECT_EQ(choose(4, 0x0010), (Chosen{{2, 2}, {3, 2}}));
  EXPECT_EQ(choose(4, 0x7fff), (Chosen{{1, 4}}));
  EXPECT_EQ(choose(3, 0x8011), (Chosen{{0, 3}}));
  EXPECT_EQ(counters->hits, 8);
  EXPECT_EQ(counters->misses, 3);
}

TEST_F(PathLookups, AFailedPathSitsOutARoundEvenAcrossARefresh) {
  const std::vector<PathRecord> paths = paths_to_hosts(1, 2);
  for (const PathLookup lookup : {PathLookup::least_used, PathLookup::random}) {
    publish(paths, lookup);
    for (int round = 0; round < 50; ++round) {
      const PathRecord failed = must(cache.find(host_gid(0), host_gid(1)));
      cache.report_failure(failed);
      publish(paths, lookup);
      const Chosen next = choose(4);
      ASSERT_FALSE(next.contains(failed.slid) || next.contains(0));
    }
    EXPECT_EQ(choose(400).size(), 4);
  }
  loop->run_once({});
  EXPECT_EQ(news.at(0), "failure fe80::2:c903:0:3");
}

TEST_F(PathLookups, WhenTheOnlyPathHasFailedTheNextLookupMisses) {
  publish(paths_to_hosts(1, 2, 1));
  cache.report_failure(must(cache.find(host_gid(0), host_gid(1))));
  EXPECT_EQ(choose(1), (Chosen{{0, 1}}));
  EXPECT_EQ(choose(1), (Chosen{{1, 1}}));
}

TEST_F(PathLookups, AnUnknownPortIsAskedForOnceAndAMissNever) {
  publish(paths_to_hosts(1, 2));
  for (int count = 0; count < 100; ++count) {
    EXPECT_TRUE(cache.find(host_gid(7), host_gid(1)).try_again());
    EXPECT_THAT(cache.find(host_gid(0), host_gid(9)), FailsWith(Errc::unreachable));
  }
  loop->run_once({});
  EXPECT_THAT(news, testing::ElementsAre("need fe80::2:c903:0:f"));
}

TEST_F(PathLookups, AHandleOutlivesTheCache) {
  publish(paths_to_hosts(1, 2));
  directory->on_port_event("mlx5_0:1");
  directory->close();
  loop->run_once({});
  loop.reset();
  EXPECT_THAT(cache.find(host_gid(0), host_gid(1)), FailsWith(Errc::unreachable));
  cache.report_failure(paths_to_hosts(1, 2).front());
  EXPECT_THAT(news, testing::IsEmpty());
}

TEST_F(PathLookups, AVisitorMayTakeAsLongAsItLikes) {
  publish(paths_to_hosts(1, 2));
  std::vector<PathRecord> seen;
  must(cache.for_each(host_gid(0), host_gid(1), [&](const PathRecord& path) {
    publish({});
    seen.push_back(path);
  }));
  EXPECT_EQ(seen, paths_to_hosts(1, 2));
  EXPECT_THAT(cache.for_each(host_gid(0), host_gid(1), {}), FailsWith(Errc::unreachable));
}

TEST_F(PathLookups, ReadersNeverSeeAHalfMadeTable) {
  // Version N has N % 8 + 1 paths to each host, and says so in each.
  const auto publish_version = [&](unsigned version) {
    std::vector<PathRecord> paths = paths_to_hosts(0, 16, version % 8 + 1);
    for (PathRecord& path : paths) {
      path.flow_label = version;
    }
    publish(paths);
  };
  publish_version(0);
  std::atomic<unsigned> changes_seen = 0;
  const auto read = [&](const std::stop_token& stop) {
    for (std::uint32_t last = 0; !stop.stop_requested();) {
      const std::uint32_t version = must(cache.find(host_gid(0), host_gid(3))).flow_label;
      ASSERT_GE(version, last);
      changes_seen += std::exchange(last, version) != version ? 1 : 0;
      std::vector<std::uint32_t> versions;
      must(cache.for_each(host_gid(0), host_gid(15),
                          [&](const PathRecord& path) { versions.push_back(path.flow_label); }));
      ASSERT_EQ(versions, std::vector(versions[0] % 8 + 1, versions[0]));
    }
  };
  const std::jthread one(read);
  const std::jthread other(read);
  for (unsigned version = 1; changes_seen < 300 && !HasFailure(); ++version) {
    publish_version(version);
  }
}

}  // namespace
}  // namespace railyard::test
