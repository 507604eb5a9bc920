// Prepared lists of pages, and leases on them.

#include <algorithm>
#include <numeric>
#include <random>
#include <thread>

#include "node/rig.hpp"

namespace railyard::test {
namespace {

using Indices = std::vector<PageIndex>;

Indices first(std::size_t count) {
  Indices indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

/// Equal regions, whose pages are numbered on from one to the next.
struct Cache {
  Cache(End& end, std::size_t layer_count, std::size_t blocks, std::size_t size, std::uint64_t seed)
      : page_size(size), per_layer(blocks) {
    std::vector<PageRun> runs;
    runs.reserve(layer_count);
    layers.reserve(layer_count);
    for (std::size_t layer = 0; layer < layer_count; ++layer) {
      Region& region = layers.emplace_back(must(end.node.allocate(blocks * size)));
      std::ranges::copy(pattern(blocks * size, seed * 100 + layer), region.bytes().begin());
      runs.push_back({&region, 0, size, blocks});
    }
    pages = must(PageList::create(runs));
  }

  [[nodiscard]] MutableBytes page(std::size_t index) const {
    return layers[index / per_layer].bytes().subspan(index % per_layer * page_size, page_size);
  }
  [[nodiscard]] Data gather(const Indices& indices) const {
    Data all;
    all.reserve(indices.size() * page_size);
    for (const PageIndex index : indices) {
      all.insert(all.end(), page(index).begin(), page(index).end());
    }
    return all;
  }
  /// Splits all its pages at random into `count` and the rest.
  [[nodiscard]] std::pair<Indices, Indices> draw(std::ptrdiff_t count) const {
    Indices all = first(pages.size());
    std::shuffle(all.begin() + 4, all.end(), std::mt19937(1));  // The first ones merge.
    return {{all.begin(), all.begin() + count}, {all.begin() + count, all.end()}};
  }

  std::size_t page_size;
  std::size_t per_layer;
  std::vector<Region> layers;
  PageList pages;
};

class Leases : public Pair {
 protected:
  Status put(const Region& local, const Key& key) {
    return session.put_and_wait({&local, 0, &key, 0, key.size()}, after(patience));
  }
  Status get(const Region& local, const Key& key) {
    return session.get_and_wait({&local, 0, &key, 0, key.size()}, after(patience));
  }
};

TEST_P(Leases, PreparedListsMovePagesByIndex) {
  start_and_connect();
  const Cache ours(*client, 3, 20, 3000, 1);
  const Cache theirs(*server, 2, 30, 3000, 2);
  const std::array keys = {theirs.layers[0].key(), theirs.layers[1].key()};
  // Runs of unequal length, and an empty one.
  const std::array runs = {
      RemotePageRun{keys.data(), 0, 3000, 7}, RemotePageRun{keys.data(), 0, 1, 0},
      RemotePageRun{keys.data(), 21000, 3000, 23}, RemotePageRun{&keys[1], 0, 3000, 30}};
  const RemotePageList remote = must(RemotePageList::create(runs));
  ASSERT_EQ(remote.size(), 60);
  const auto [sources, spare] = ours.draw(30);
  auto [targets, others] = theirs.draw(30);
  std::ranges::reverse(targets);
  const Data untouched = theirs.gather(others);

  Ending ending;
  must(session.put({&ours.pages, sources, &remote, targets},
                   {.on_done = ending.callback(), .notify = Notification{inbox, {}}}));
  must(wait(ending));
  EXPECT_EQ(server->received.size(), 1);
  EXPECT_TRUE(same(theirs.gather(targets), ours.gather(sources)));
  EXPECT_TRUE(same(theirs.gather(others), untouched));
  must(session.get_and_wait({&ours.pages, spare, &remote, others}, after(patience)));
  EXPECT_TRUE(same(ours.gather(spare), untouched));
  must(session.put_and_wait({&ours.pages, {}, &remote, {}}, after(patience)));

  const Notification notify{inbox, as_bytes("moved")};
  must(session.put_and_wait({&ours.pages, spare, &remote, targets}, notify, after(patience)));
  must(session.get_and_wait({&ours.pages, sources, &remote, targets}, notify, after(patience)));
  EXPECT_EQ(server->received.size(), 3);
  EXPECT_TRUE(same(ours.gather(sources), untouched));
}

TEST_P(Leases, OneKeyReachesExactlyTheLeasedPagesEndToEnd) {
  start_and_connect();
  for (const auto& [page_size, count] : {std::pair{7UL, 900}, {1001UL, 900}, {70 * kib, 20}}) {
    SCOPED_TRACE(page_size);
    const Cache cache(*server, 8, static_cast<std::size_t>(count) / 4, page_size, 1);
    const auto [lent, kept] = cache.draw(count);
    const Data untouched = cache.gather(kept);
    const Lease lease = must(cache.pages.lease(lent, Rights::read_write));
    const Key key = lease.key();
    ASSERT_EQ(key.size(), lent.size() * page_size);
    const Region local = must(client->node.allocate(key.size()));

    const std::uint64_t sent = server->counters().tx_bytes;
    must(get(local, key));
    EXPECT_TRUE(same(local.bytes(), cache.gather(lent)));
    const std::uint64_t served = server->counters().tx_bytes - sent;
    if (GetParam().driver == "ib" && page_size > kib) {
      EXPECT_LT(served, key.size() / 2) << "the get was not one-sided";
    } else if (!on_rdma()) {
      EXPECT_GE(served, key.size()) << "the peer reached the memory by itself";
    }

    Data expected = pattern(key.size(), 9);
    std::ranges::copy(expected, local.bytes().begin());
    must(put(local, key));
    must(session.put_and_wait({&local, 0, &key, 3, 2 * page_size}, after(patience)));
    std::copy_n(local.bytes().begin(), 2 * page_size, expected.begin() + 3);
    EXPECT_TRUE(same(cache.gather(lent), expected));
    EXPECT_TRUE(same(cache.gather(kept), untouched));
    must(lease.revoke_and_wait());
  }
}

TEST_P(Leases, AfterARevocationNoByteIsWrittenAndOtherLeasesGoOn) {
  start_and_connect();
  const Cache cache(*server, 4, large() / (64 * kib), 16 * kib, 1);
  const auto [aborted, other] = cache.draw(static_cast<std::ptrdiff_t>(cache.pages.size() / 2));
  const Lease lease = must(cache.pages.lease(aborted, Rights::write));
  const Lease other_lease = must(cache.pages.lease(other, Rights::write));
  const std::array keys = {lease.key(), other_lease.key()};
  Data source = pattern(keys[0].size(), 5);
  const Region local = must(client->node.register_memory(source));

  std::array<Ending, 3> puts;
  for (std::size_t index = 0; index < puts.size(); ++index) {
    must(session.put({&local, 0, &keys.at(index % 2), 0, source.size()},
                     {puts.at(index).callback()}));
  }
  until([&] { return same(cache.page(aborted.front()), Bytes(source).first(16 * kib)); });
  bool revoked = false;
  must(lease.revoke(server->worker, [&, poller = std::this_thread::get_id()](const Status& status) {
    EXPECT_THAT(status, Succeeds());
    EXPECT_EQ(std::this_thread::get_id(), poller);
    for (const PageIndex index : aborted) {
      std::ranges::fill(cache.page(index), std::byte{0});
    }
    revoked = true;
  }));
  EXPECT_FALSE(revoked);
  until([&] { return revoked && puts[0].status && puts[2].status; });
  EXPECT_THAT(wait(puts[1]), Succeeds());
  EXPECT_THAT(put(local, keys[0]), FailsWith(Errc::bad_key));
  EXPECT_TRUE(same(cache.gather(aborted), Data(source.size())));
  EXPECT_TRUE(same(cache.gather(other), source));
  EXPECT_EQ(client->counters().failovers, 0);
  EXPECT_THAT(lease.revoke_and_wait(), Succeeds());
}

TEST_P(Leases, EndWithTheirHandleOrWithAnyOfTheirRegions) {
  start_and_connect();
  const Region local = must(client->node.allocate(mib));
  for (const bool region_goes : {true, false}) {
    Cache cache(*server, 2, 4, 16 * kib, 1);
    Lease lease = must(cache.pages.lease(Indices{1, 6, 3}, Rights::read_write));
    const Key key = lease.key();
    must(put(local, key));
    Ending racing;
    must(session.put({&local, 0, &key, 0, key.size()}, {racing.callback()}));
    if (region_goes) {
      cache.layers[1] = {};
      EXPECT_EQ(must(server->node.status()).leases, 0);
      EXPECT_THAT(cache.pages.lease(Indices{6}, Rights::read),
                  FailsWith(Errc::invalid_argument, "destroyed"));
      must(lease.revoke_and_wait());
    }
    lease = {};
    std::ranges::fill(cache.layers[0].bytes(), std::byte{1});
    std::ignore = wait(racing);
    EXPECT_THAT(put(local, key), FailsWith(Errc::bad_key));
    EXPECT_TRUE(same(cache.layers[0].bytes(), Data(64 * kib, std::byte{1})));
  }
}

TEST_P(Leases, TakeAtomicsWithinOnePage) {
  start_and_connect();
  const Cache cache(*server, 2, 4, 12, 1);
  std::ranges::fill(cache.page(6), std::byte{0});
  const Lease lease = must(cache.pages.lease(Indices{0, 6}, Rights::read_write));
  const Key key = lease.key();
  EXPECT_EQ(must(session.atomic_and_wait({AtomicOp::add, &key, 12, 3}, after(patience))), 0);
  EXPECT_EQ(cache.page(6).front(), std::byte{3});
  EXPECT_THAT(session.atomic_and_wait({AtomicOp::add, &key, 8, 1}, after(patience)),
              FailsWith(Errc::invalid_argument, "leased page"));
  must(lease.revoke_and_wait());
  EXPECT_THAT(session.atomic_and_wait({AtomicOp::add, &key, 12, 3}, after(patience)),
              FailsWith(Errc::bad_key));
}

TEST_P(Leases, WaitingForARevocationPollsADetachedWorker) {
  APPLIES_IF(on_rdma());  // No other lane needs the peer's answer.
  start_and_connect();
  const Cache cache(*server, 1, 4, 64 * kib, 1);
  const Region local = must(client->node.allocate(mib));
  const Lease lease = must(cache.pages.lease(Indices{2}, Rights::read));
  const Key key = must(cache.layers[0].issue_key(0, 64 * kib, Rights::read));
  must(get(local, lease.key()));
  must(get(local, key));
  const std::uint64_t lane = must(server->node.status()).lanes.front().id;
  must(server->worker.detach());
  must(lease.revoke_and_wait());
  must(cache.layers[0].revoke_and_wait(key));
  must(server->worker.attach());
  must(session.flush_and_wait(after(patience)));
  EXPECT_EQ(must(server->node.status()).lanes.front().id, lane) << "the lane was fenced";
}

TEST_P(Leases, ARevocationEndsEvenOnAWorkerThatHasStopped) {
  start_and_connect();
  const Cache cache(*server, 1, 4, 100, 1);
  const Lease lease = must(cache.pages.lease(Indices{2}, Rights::read));
  std::ignore = server->node.shutdown(Clock::now());
  Ending ending;
  must(lease.revoke(server->worker, ending.callback()));
  EXPECT_THAT(ending.status.value(), Succeeds());
}

TEST_P(Leases, WrongListsAndIndicesAreRefusedWithTheirCause) {
  start_and_connect();
  Cache ours(*client, 2, 4, 100, 1);
  const Cache theirs(*server, 1, 8, 100, 2);
  const auto local_list = [](const std::vector<PageRun>& runs) { return PageList::create(runs); };
  const Region* const region = ours.layers.data();
  EXPECT_THAT(local_list({{nullptr, 0, 1}}), FailsWith(Errc::invalid_argument, "a region"));
  EXPECT_THAT(local_list({{region, 0, 1}, {theirs.layers.data(), 0, 1}}),
              FailsWith(Errc::invalid_argument, "one node"));
  EXPECT_THAT(local_list({{region, 0, 0}}), FailsWith(Errc::invalid_argument, "page_size"));
  EXPECT_THAT(local_list({{region, 1, 100, 4}}), FailsWith(Errc::out_of_range, "do not fit"));
  EXPECT_THAT(local_list({{region, 0, 2, SIZE_MAX / 2 + 2}}), FailsWith(Errc::out_of_range));

  EXPECT_THAT(ours.pages.lease({}, Rights::read), FailsWith(Errc::invalid_argument, "from 1"));
  EXPECT_THAT(ours.pages.lease(Indices{8}, Rights::read),
              FailsWith(Errc::out_of_range, "no page 8"));
  EXPECT_THAT(ours.pages.lease(Indices(mib + 1), Rights::read), FailsWith(Errc::too_large));
  EXPECT_THAT(PageList().lease(Indices{0}, Rights::read), FailsWith(Errc::out_of_range));
  EXPECT_THAT(Lease().revoke_and_wait(), FailsWith(Errc::invalid_argument, "empty"));
  const Region readable = must(client->node.allocate(100, Rights::read));
  EXPECT_THAT(must(local_list({{&readable, 0, 100}})).lease(Indices{0}, Rights::write),
              FailsWith(Errc::access_denied, "more rights"));

  const Lease lease = must(theirs.pages.lease(first(8), Rights::read));
  const std::array keys = {lease.key(), readable.key(), Key()};
  const auto remote_list = [](const std::vector<RemotePageRun>& runs) {
    return RemotePageList::create(runs);
  };
  EXPECT_THAT(remote_list({{&keys[2], 0, 1}}), FailsWith(Errc::bad_key));
  EXPECT_THAT(remote_list({{keys.data(), 0, 1}, {&keys[1], 0, 1}}), FailsWith(Errc::stale_key));
  const RemotePageList remote =
      must(remote_list({{keys.data(), 0, 100, 7}, {keys.data(), 700, 50, 2}}));
  const auto get_pages = [&](const PageList& local, const Indices& here, const Indices& there) {
    return session.get_and_wait({&local, here, &remote, there}, after(patience));
  };
  EXPECT_THAT(get_pages(ours.pages, {0, 1}, {0}), FailsWith(Errc::invalid_argument, "as many"));
  EXPECT_THAT(get_pages(ours.pages, {8}, {0}), FailsWith(Errc::out_of_range, "no page 8"));
  EXPECT_THAT(get_pages(ours.pages, {0}, {9}), FailsWith(Errc::out_of_range, "no page 9"));
  EXPECT_THAT(get_pages(ours.pages, {0}, {7}), FailsWith(Errc::invalid_argument, "one size"));
  EXPECT_THAT(get_pages(theirs.pages, {0}, {0}), FailsWith(Errc::invalid_argument, "node"));
  const Indices one = {0};
  EXPECT_THAT(session.put({&ours.pages, one, &remote, one}),
              FailsWith(Errc::access_denied, "write"));
  ours.layers[1] = {};
  EXPECT_THAT(get_pages(ours.pages, {4}, {0}), FailsWith(Errc::invalid_argument, "destroyed"));
  EXPECT_THAT(get_pages(ours.pages, {3}, {0}), Succeeds());
}

INSTANTIATE_TEST_SUITE_P(On, Leases, testing::ValuesIn(all_nets()), name_of);

}  // namespace
}  // namespace railyard::test
