#include <algorithm>
#include <future>
#include <numeric>
#include <random>

#include "memory/key.hpp"
#include "node/rig.hpp"

namespace railyard::test {
namespace {

enum class Kind : std::uint8_t { heap, lib };

/// A region, and the memory under it.
struct Memory {
  Memory(End& end, Kind kind, std::size_t size, std::uint64_t seed,
         Rights rights = Rights::read_write)
      : heap(kind == Kind::heap ? size : 0),
        region(must(kind == Kind::heap ? end.node.register_memory(heap, rights)
                                       : end.node.allocate(size, rights))),
        key(region.key()) {
    std::ranges::copy(pattern(size, seed), region.bytes().begin());
  }

  [[nodiscard]] Bytes bytes() const { return region.bytes(); }

  Data heap;
  Region region;
  Key key;
};

/// A key as a careless or outdated peer might hold it.
template <class Change>
Key altered(const Key& key, Change change) {
  KeyFields fields = fields_of(key);
  change(fields);
  return must(Key::decode(bytes_of(fields)));
}

class Transfers : public Pair {
 protected:
  static std::vector<std::size_t> sizes() { return {8, 100 * kib}; }
};

TEST_P(Transfers, MoveExactlyTheirRange) {
  start_and_connect();
  for (const Kind kind : {Kind::heap, Kind::lib}) {
    for (const std::size_t size : {0UL, 1UL, 8192UL, 8193UL, 32 * kib, mib + 1, large()}) {
      SCOPED_TRACE(size);
      const Memory local(*client, Kind::heap, size + 10, 1);
      const Memory remote(*server, kind, size + 10, 2);
      Data expected = pattern(size + 10, 2);
      std::ranges::copy(local.bytes().subspan(3, size), expected.begin() + 5);
      must(session.put_and_wait({&local.region, 3, &remote.key, 5, size}, after(patience)));
      EXPECT_TRUE(same(remote.bytes(), expected));

      const Memory back(*client, kind, size + 10, 3);
      expected = pattern(size + 10, 3);
      std::ranges::copy(remote.bytes().subspan(1, size), expected.begin() + 7);
      must(session.get_and_wait({&back.region, 7, &remote.key, 1, size}, after(patience)));
      EXPECT_TRUE(same(back.bytes(), expected));
    }
  }
}

TEST_P(Transfers, APageListSpansKeysAndNotifiesAfterItsLastByte) {
  start_and_connect();
  constexpr std::size_t page = 4 * kib;
  constexpr std::size_t pages = 300;
  const Memory local(*client, Kind::heap, pages * page, 1);
  const Memory back(*client, Kind::heap, pages * page, 2);
  const std::array<Memory, 2> remote = {Memory(*server, Kind::heap, pages * page, 3),
                                        Memory(*server, Kind::lib, pages * page, 4)};
  std::vector<std::size_t> places(pages);
  std::iota(places.begin(), places.end(), 0);
  std::shuffle(places.begin() + 20, places.end(), std::mt19937(1));  // The first ones merge.
  std::vector<Range> ranges;
  ranges.reserve(pages);
  for (std::size_t index = 0; index < pages; ++index) {
    ranges.push_back(
        {&local.region, index * page, &remote.at(index / 70 % 2).key, places[index] * page, page});
  }
  int notified = 0;
  server->worker.on_message(9, [&](const Message& message) {
    ++notified;
    EXPECT_EQ(message.text(), "landed");
    for (std::size_t index = 0; index < pages; ++index) {
      ASSERT_TRUE(same(remote.at(index / 70 % 2).bytes().subspan(places[index] * page, page),
                       local.bytes().subspan(index * page, page)));
    }
  });
  Ending put;
  must(session.put(ranges, {put.callback(), no_deadline, Notification{9, as_bytes("landed")}}));
  EXPECT_THAT(wait(put), Succeeds());
  EXPECT_EQ(notified, 1);

  for (Range& range : ranges) {
    range.local = &back.region;
  }
  must(session.get_and_wait(ranges, after(patience)));
  EXPECT_TRUE(same(back.bytes(), local.bytes()));
}

TEST_P(Transfers, AFlushWaitsForEarlierOnes) {
  start_and_connect();
  const Memory local(*client, Kind::heap, large(), 1);
  const Memory remote(*server, Kind::heap, large(), 2);
  must(session.put({&local.region, 0, &remote.key, 0, large()}));
  must(session.put(std::span<const Range>(), {.notify = Notification{inbox, {}}}));
  must(session.flush_and_wait(after(patience)));
  EXPECT_TRUE(same(remote.bytes(), local.bytes()));
  EXPECT_EQ(server->received.size(), 1);
}

TEST_P(Transfers, MistakesAreRefusedByTheCall) {
  start_and_connect();
  const Memory local(*client, Kind::heap, 100, 1);
  const Memory remote(*server, Kind::heap, 50, 2, Rights::read);
  const Key empty;
  EXPECT_THAT(session.get({&local.region, 0, &remote.key, 1, 50}),
              FailsWith(Errc::out_of_range, "remote key's 50"));
  EXPECT_THAT(session.get({&local.region, 99, &remote.key, 0, 2}),
              FailsWith(Errc::out_of_range, "local region's 100"));
  EXPECT_THAT(session.get({&local.region, 0, &remote.key, UINT64_MAX, 2}),
              FailsWith(Errc::out_of_range));
  EXPECT_THAT(session.put({&local.region, 0, &remote.key, 0, 1}),
              FailsWith(Errc::access_denied, "no right to write"));
  EXPECT_THAT(session.get({&local.region, 0, &empty, 0, 0}), FailsWith(Errc::bad_key));
  EXPECT_THAT(session.get({&remote.region, 0, &remote.key, 0, 1}),
              FailsWith(Errc::invalid_argument));
  EXPECT_THAT(remote.region.issue_key(0, 1, Rights::write), FailsWith(Errc::access_denied));
  EXPECT_THAT(remote.region.issue_key(50, 1, Rights::read), FailsWith(Errc::out_of_range));
  EXPECT_THAT(session.get_and_wait({&local.region, 0, &local.key, 0, 1}),
              FailsWith(Errc::stale_key, "not delivered"));
}

TEST_P(Transfers, TheTargetTrustsNothingThatAKeyClaims) {
  start_and_connect();
  for (const std::size_t size : sizes()) {
    const Memory local(*client, Kind::heap, 2 * size, 1);
    const Memory remote(*server, Kind::lib, 2 * size, 2);
    const Key half = must(remote.region.issue_key(0, size, Rights::read_write));
    const Key read_only = must(remote.region.issue_key(0, size, Rights::read));
    const Key longer = altered(half, [](KeyFields& key) { key.size *= 2; });
    const Key bolder = altered(read_only, [](KeyFields& key) { key.rights = Rights::read_write; });
    const Key guessed = altered(remote.key, [](KeyFields& key) { key.name.secret[1] ^= 1U; });
    must(session.get_and_wait({&local.region, 0, &remote.key, 0, 2 * size}));
    std::ranges::fill(local.region.bytes(), std::byte{1});

    EXPECT_THAT(session.put_and_wait({&local.region, 0, &longer, size, size}),
                FailsWith(Errc::out_of_range));
    EXPECT_THAT(session.put_and_wait({&local.region, 0, &bolder, 0, size}),
                FailsWith(Errc::access_denied));
    EXPECT_THAT(session.put_and_wait({&local.region, 0, &guessed, 0, size}),
                FailsWith(Errc::bad_key));
    EXPECT_THAT(session.get_and_wait({&local.region, 0, &guessed, 0, size}),
                FailsWith(Errc::bad_key));
    must(session.flush_and_wait());
    EXPECT_TRUE(same(remote.bytes(), pattern(2 * size, 2)));
    EXPECT_EQ(std::ranges::count(local.bytes(), std::byte{1}), 2 * size);
  }
}

TEST_P(Transfers, ARevokedKeyStopsWorkingAndItsSiblingsDoNot) {
  start_and_connect();
  for (const std::size_t size : sizes()) {
    const Memory local(*client, Kind::heap, size, 1);
    const Memory remote(*server, Kind::lib, 2 * size, 2);
    const Key first = must(remote.region.issue_key(0, size, Rights::read_write));
    const Key second = must(remote.region.issue_key(size, size, Rights::read_write));
    for (const Key* const key : {&first, &second, &first, &second}) {
      must(session.get_and_wait({&local.region, 0, key, 0, size}));
    }
    must(remote.region.revoke_and_wait(first));
    EXPECT_THAT(session.get_and_wait({&local.region, 0, &first, 0, size}),
                FailsWith(Errc::bad_key));
    EXPECT_THAT(session.put_and_wait({&local.region, 0, &first, 0, size}),
                FailsWith(Errc::bad_key));
    EXPECT_THAT(session.put_and_wait({&local.region, 0, &second, 0, size}), Succeeds());
    EXPECT_TRUE(same(remote.bytes(), pattern(2 * size, 2)));
    EXPECT_THAT(remote.region.revoke_and_wait(first), FailsWith(Errc::bad_key, "already revoked"));
    EXPECT_THAT(remote.region.revoke_and_wait(remote.key),
                FailsWith(Errc::invalid_argument, "issue_key"));
  }
}

TEST_P(Transfers, APutThatArrivesAfterRevocationLeavesReusedMemoryAlone) {
  start_and_connect({{"fence-timeout", "200ms"}});
  for (const std::size_t size : {std::size_t{8}, large()}) {
    connect();
    const Memory local(*client, Kind::heap, size, 1);
    const Memory remote(*server, Kind::heap, size, 2);
    must(session.put_and_wait({&local.region, 0, &remote.key, 0, size}));
    Ending late;
    must(session.put({&local.region, 0, &remote.key, 0, size}, {late.callback()}));

    // Neither worker is polled, as if the initiator were paused with its put on the way.
    std::promise<void> revoked;
    must(remote.region.revoke(remote.key, [&] { revoked.set_value(); }));
    ASSERT_EQ(revoked.get_future().wait_for(patience), std::future_status::ready);
    std::ranges::copy(pattern(size, 3), remote.region.bytes().begin());

    // A NIC may have finished the put before the revocation.
    const Status ended = wait(late);
    EXPECT_TRUE(on_rdma() || ended.error().code() == Errc::bad_key);
    std::ignore = session.flush_and_wait(after(patience));
    EXPECT_TRUE(same(remote.bytes(), pattern(size, 3)));
  }
}

TEST_P(Transfers, ADestroyedRegionCannotBeReachedThroughWhatThePeerRemembers) {
  start_and_connect();
  for (const Kind kind : {Kind::heap, Kind::lib}) {
    connect();
    const Memory local(*client, Kind::heap, 100 * kib, 1);
    Memory remote(*server, kind, 100 * kib, 2);
    const Range range{&local.region, 0, &remote.key, 0, 100 * kib};
    must(session.get_and_wait(range));
    remote.region = {};
    std::ranges::fill(remote.heap, std::byte{7});
    for (const Status& status : {session.put_and_wait(range), session.get_and_wait(range)}) {
      ASSERT_FALSE(status);
      EXPECT_TRUE(on_rdma() || status.error().code() == Errc::bad_key) << status.error().message();
    }
    EXPECT_EQ(std::ranges::count(remote.heap, std::byte{7}), remote.heap.size());
  }
}

TEST_P(Transfers, ACancelledGetLeavesItsBufferAlone) {
  start_and_connect();
  const Memory local(*client, Kind::heap, large(), 1);
  const Memory remote(*server, Kind::heap, large(), 2);
  const Range range{&local.region, 0, &remote.key, 0, large()};
  must(session.get_and_wait(range));
  Ending get;
  const OperationId id = must(session.get(range, {get.callback()}));
  server->worker.poll();
  session.cancel(id);
  alone_until([&] { return get.status.has_value(); });
  EXPECT_THAT(*get.status, FailsWith(Errc::cancelled));
  std::ranges::fill(local.region.bytes(), std::byte{9});
  const Memory other(*client, Kind::heap, large(), 1);
  must(session.get_and_wait({&other.region, 0, &remote.key, 0, large()}));
  EXPECT_TRUE(same(local.bytes(), Data(large(), std::byte{9})));
}

TEST_P(Transfers, ACancelledPutIsNeverAnnouncedAndSpoilsNoOther) {
  start_and_connect();
  const Memory local(*client, Kind::heap, 2 * large(), 1);
  const Memory remote(*server, Kind::heap, 2 * large(), 2);
  must(session.put_and_wait({&local.region, 0, &remote.key, 0, large()}));
  Ending kept;
  Ending dropped;
  must(session.put({&local.region, large(), &remote.key, large(), 100 * kib},
                   {kept.callback(), no_deadline, Notification{inbox, as_bytes("kept")}}));
  session.cancel(
      must(session.put({&local.region, 0, &remote.key, 0, large()},
                       {dropped.callback(), no_deadline, Notification{inbox, as_bytes("no")}})));
  EXPECT_THAT(wait(dropped), FailsWith(Errc::cancelled));
  EXPECT_THAT(wait(kept), Succeeds());
  must(session.flush_and_wait());
  EXPECT_TRUE(
      same(remote.bytes().subspan(large(), 100 * kib), local.bytes().subspan(large(), 100 * kib)));
  ASSERT_EQ(server->received.size(), 1);
  EXPECT_EQ(as_text(server->received[0]), "kept");
}

TEST_P(Transfers, RegistrationCanBeAsynchronous) {
  start_and_connect();
  Data memory = pattern(100, 1);
  std::promise<Result<Region>> registered;
  server->node.register_memory(memory, Rights::read, [&](Result<Region> region) {
    registered.set_value(std::move(region));
  });
  const Region region = must(registered.get_future().get());
  const Key key = must(Key::decode(region.key().encoded()));
  const Memory local(*client, Kind::lib, 100, 2);
  must(session.get_and_wait({&local.region, 0, &key, 0, 100}));
  EXPECT_TRUE(same(local.bytes(), memory));
}

TEST_P(Transfers, AShortOneOvertakesALongOne) {
  start_and_connect();
  const std::size_t size = on_rdma() ? 16 * mib : 2 * large();
  const Memory local(*client, Kind::heap, size, 1);
  const Memory remote(*server, Kind::heap, size + 4 * kib, 2);
  const Range short_range{&local.region, 0, &remote.key, size, 4 * kib};
  for (const bool puts : {true, false}) {
    SCOPED_TRACE(puts);
    const Memory other(*client, Kind::heap, size, 3);
    const Range long_range{&other.region, 0, &remote.key, 0, size};
    Ending long_one;
    Ending short_one;
    must(puts ? session.put(long_range, {long_one.callback()})
              : session.get(long_range, {long_one.callback()}));
    must(session.put(short_range, {short_one.callback()}));
    must(wait(short_one));
    EXPECT_FALSE(long_one.status);
    must(wait(long_one));
    EXPECT_TRUE(same(remote.bytes().first(size), other.bytes()));
    EXPECT_TRUE(same(remote.bytes().last(4 * kib), local.bytes().first(4 * kib)));
  }
}

TEST_P(Transfers, AStreamOfShortOnesDoesNotStarveALongOne) {
  start_and_connect();
  const Memory local(*client, Kind::heap, large(), 1);
  const Memory remote(*server, Kind::heap, large() + 64 * kib, 2);
  Ending long_one;
  must(session.put({&local.region, 0, &remote.key, 0, large()}, {long_one.callback()}));
  until([&] {
    while (session.put({&local.region, 0, &remote.key, large(), 64 * kib})) {
    }
    return long_one.status.has_value();
  });
  EXPECT_THAT(*long_one.status, Succeeds());
  session.close(Clock::now());
  until([&] { return client->saw(SessionEvent::down); });
}

/// Small transfers of memory that the client has mapped, which need no operation.
class MappedTransfers : public Pair {
 protected:
  void SetUp() override {
    start_and_connect();
    local.emplace(*client, Kind::heap, 100, 1);
    remote.emplace(*server, Kind::lib, 100, 2);
    // The first ones go in frames, until the key has been looked up.
    until([&] { return must(session.put(range(0, 1))) == OperationId::none; });
    must(session.flush_and_wait(after(patience)));
  }
  [[nodiscard]] Range range(std::size_t offset, std::size_t size) const {
    return {&local->region, offset, &remote->key, offset, size};
  }

  std::optional<Memory> local;
  std::optional<Memory> remote;
};

TEST_P(MappedTransfers, MoveTheirBytesInTheCallButEndInAPoll) {
  Ending put;
  Ending get;
  must(session.put(range(10, 8), {put.callback()}));
  must(session.get(range(50, 20), {get.callback()}));
  EXPECT_TRUE(same(remote->bytes().subspan(10, 8), Bytes(pattern(100, 1)).subspan(10, 8)));
  EXPECT_TRUE(same(local->bytes().subspan(50, 20), Bytes(pattern(100, 2)).subspan(50, 20)));
  EXPECT_TRUE(same(remote->bytes().subspan(18), Bytes(pattern(100, 2)).subspan(18)));
  EXPECT_FALSE(put.status || get.status);
  alone_until([&] { return put.status && get.status; });
  EXPECT_THAT(*put.status, Succeeds());
  EXPECT_THAT(*get.status, Succeeds());
}

TEST_P(MappedTransfers, AreCheckedLikeAnyOther) {
  const Key longer = altered(remote->key, [](KeyFields& key) { key.size = 200; });
  const Key read_only = altered(remote->key, [](KeyFields& key) { key.rights = Rights::read; });
  const Key forged = altered(remote->key, [](KeyFields& key) { ++key.name.secret[1]; });
  const auto put = [&](const Region& region, std::size_t from, const Key& key, std::size_t to) {
    return session.put_and_wait({&region, from, &key, to, 8}, after(patience));
  };
  EXPECT_THAT(put(local->region, 93, remote->key, 1), FailsWith(Errc::out_of_range));
  EXPECT_THAT(put(local->region, 1, remote->key, 93), FailsWith(Errc::out_of_range));
  EXPECT_THAT(put(local->region, 1, longer, 93), FailsWith(Errc::out_of_range));
  EXPECT_THAT(put(local->region, 1, read_only, 1), FailsWith(Errc::access_denied));
  EXPECT_THAT(put(local->region, 1, forged, 1), FailsWith(Errc::bad_key));
  EXPECT_THAT(put(remote->region, 50, remote->key, 1), FailsWith(Errc::invalid_argument));
  EXPECT_TRUE(same(remote->bytes().subspan(1), Bytes(pattern(100, 2)).subspan(1)));
  session.close();
  EXPECT_THAT(session.put(range(1, 8)), FailsWith(Errc::closed));
}

TEST_P(MappedTransfers, FailOnceTheirRegionHasGone) {
  remote->region = {};
  must(session.put(range(0, 8)));
  EXPECT_THAT(session.flush_and_wait(after(patience)), FailsWith(Errc::bad_key));
  EXPECT_THAT(session.get_and_wait(range(0, 8), after(patience)), FailsWith(Errc::bad_key));
  EXPECT_TRUE(same(local->bytes(), pattern(100, 1)));
}

INSTANTIATE_TEST_SUITE_P(Mapped, MappedTransfers, testing::Values(Nets{"shm", "shm", "shm", "shm"}),
                         name_of);
INSTANTIATE_TEST_SUITE_P(On, Transfers, testing::ValuesIn(all_nets()), name_of);

TEST(Keys, HaveTheStoredFormOfVersionOne) {
  Data stored(Key::encoded_size);
  stored[0] = std::byte{1};   // version
  stored[1] = std::byte{2};   // rights
  stored[17] = std::byte{3};  // the size's second byte
  const Key key = must(Key::decode(stored));
  EXPECT_EQ(key.rights(), Rights::write);
  EXPECT_EQ(key.size(), 768);
  EXPECT_THAT(Key::decode(Bytes(stored).first(47)), FailsWith(Errc::bad_key, "48 bytes"));
  stored[0] = std::byte{2};
  EXPECT_THAT(Key::decode(stored), FailsWith(Errc::bad_key, "later release"));
}

}  // namespace
}  // namespace railyard::test
