// Promise 4: memory that has been handed back is left alone, however its operation ended.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <random>

#include "base/fd.hpp"
#include "memory/protection.hpp"
#include "node/rig.hpp"
#include "support/seccomp.hpp"

namespace railyard::test {
namespace {

void fill(MutableBytes bytes, char with) { std::memset(bytes.data(), with, bytes.size()); }

bool holds(Bytes bytes, char value) { return as_text(bytes).find(value) != std::string_view::npos; }

/// The server has a thread of its own, so it can be in the middle of a copy at any moment.
class Racing : public testing::TestWithParam<Nets> {
 protected:
  static constexpr std::size_t size = 2 * mib;

  void start(const std::string& fence_timeout = "1m") {
    must(server.launch());
    client.emplace(Overrides{{"net", GetParam().client}, {"fence-timeout", fence_timeout}});
    session = must(client->worker.connect(server.address()));
    must(session.flush_and_wait(after(patience)));
  }
  /// An emulated NIC is slow, and its copies are not the ones that race.
  static int rounds() { return GetParam().driver == "shm" ? 150 : 10; }

  void poll_for_a_moment(const bool& ended) {
    const Deadline end = after(random() % 400 * 1us);
    poll_until({&*client}, [&] { return ended || Clock::now() >= end; });
  }

  Node server = must(Node::start(config_with({{"net", GetParam().server}})));
  std::optional<End> client;
  Session session;
  std::minstd_rand random{1};
};

TEST_P(Racing, ACancelledPutNeverOverwritesALaterOne) {
  start();
  const Region target = must(server.allocate(size));
  const Key mapped = target.key();
  const Key issued = must(target.issue_key(0, size, Rights::write));
  Data old_bytes(size, std::byte{'A'});
  Data new_bytes(size, std::byte{'B'});
  const Region first = must(client->node.register_memory(old_bytes));
  const Region second = must(client->node.register_memory(new_bytes));
  std::vector<Range> marks;
  for (std::size_t place = 0; place < size; place += 64 * kib) {
    marks.push_back({&second, place, &mapped, place, 256});
  }
  for (int round = 0; round < rounds(); ++round) {
    bool ended = false;
    const OperationId put =
        must(session.put({&first, 0, &issued, 0, size}, {[&](const Status&) { ended = true; }}));
    must(session.send(inbox, {}, {[](const Status&) {}}));  // It has the put acknowledged early.
    poll_for_a_moment(ended);
    session.cancel(put);
    poll_until({&*client}, [&] { return ended; });
    must(session.put_and_wait(marks));
    must(session.flush_and_wait());
    for (const Range& mark : marks) {
      ASSERT_FALSE(holds(target.bytes().subspan(mark.remote_offset, mark.size), 'A')) << round;
    }
  }
}

class RacingSources : public Racing {
 protected:
  enum class Way : std::uint8_t { cancel, destroy_region, close };

  /// Ends puts early, and writes a secret to the source as soon as it is handed back.
  void race(Way way) {
    const Region target = must(server.register_memory(theirs));
    const Key key = target.key();
    const Region probe = must(client->node.allocate(1));
    Data ours(size);
    const auto write_secret = [&ours] {
      // Backwards, to meet a copy that is under way.
      for (std::size_t end = size; end != 0; end -= 4 * kib) {
        fill(MutableBytes(ours).subspan(end - 4 * kib, 4 * kib), 'S');
      }
    };
    for (int round = 0; round < rounds() / (way == Way::close ? 5 : 2); ++round) {
      fill(ours, 'p');
      Region source = must(client->node.register_memory(ours));
      bool ended = false;
      const OperationId put = must(session.put({&source, 0, &key, 0, size}, {[&](const Status&) {
                                                 ended = true;
                                                 write_secret();
                                               }}));
      poll_for_a_moment(ended);
      if (way == Way::cancel) {
        session.cancel(put);
      } else if (way == Way::destroy_region) {
        source = {};
        write_secret();
      } else {
        session.close(Clock::now());
        session = must(client->worker.connect(server.address()));
      }
      poll_until({&*client}, [&] { return ended; });
      // The server has finished whatever it was reading once it answers this.
      must(session.get_and_wait({&probe, 0, &key, 0, 0}, after(patience)));
      ASSERT_FALSE(holds(theirs, 'S')) << round;
      wiped = wiped || holds(theirs, 0);
    }
  }

  Data theirs = Data(size, std::byte{'t'});
  bool wiped = false;
};

TEST_P(RacingSources, APutThatEndsEarlyLeavesOnlyOldBytesAndItsOwn) {
  start("1m");
  for (const Way way : {Way::cancel, Way::destroy_region, Way::close}) {
    race(way);
  }
  EXPECT_FALSE(wiped);
}

TEST_P(RacingSources, APeerThatReadsPastTheFenceTimeoutKeepsNothingOfIt) {
  start("1ms");
  race(Way::cancel);
  race(Way::destroy_region);
}

TEST_P(Racing, AGetThroughARevokedKeyKeepsNothingThatWasWrittenAfterwards) {
  start();
  Data theirs(size);
  Data ours(size);
  const Region source = must(server.register_memory(theirs));
  const Region local = must(client->node.register_memory(ours));
  for (int round = 0; round < rounds() / 2; ++round) {
    fill(theirs, 'p');
    const Key key = must(source.issue_key(0, size, Rights::read));
    must(session.get_and_wait({&local, 0, &key, 0, size}));
    auto owner = std::async(std::launch::async, [&] {
      must(source.revoke_and_wait(key));
      fill(theirs, 'S');
    });
    for (const Deadline limit = after(patience);
         Clock::now() < limit && session.get_and_wait({&local, 0, &key, 0, size});) {
    }
    owner.get();
    ASSERT_FALSE(holds(ours, 'S')) << round;
  }
}

class LocalRegions : public Pair {};

TEST_P(LocalRegions, DestroyingOneStopsItsPutsAndGetsFirst) {
  start_and_connect();
  Data theirs(large());
  const Region remote = must(server->node.register_memory(theirs));
  const Key key = remote.key();
  for (const bool puts : {false, true}) {
    for (const bool on_the_worker : {false, true}) {
      fill(theirs, 'T');
      Data ours(large(), std::byte{'o'});
      Region local = must(client->node.register_memory(ours));
      const Range range{&local, 0, &key, 0, large()};
      must(session.get_and_wait({&local, 0, &key, 0, 100 * kib}));
      Ending ending;
      must(puts ? session.put(range, {ending.callback()})
                : session.get(range, {ending.callback()}));
      server->worker.poll();
      std::async(on_the_worker ? std::launch::deferred : std::launch::async, [&] {
        local = {};
      }).get();
      fill(ours, 'S');
      if (on_rdma()) {
        std::ignore = wait(ending);  // The NIC may have finished, or be the first to notice.
      } else {
        alone_until([&] { return ending.status.has_value(); });
        EXPECT_THAT(*ending.status, FailsWith(Errc::cancelled, "region was destroyed"));
      }
      must(session.flush_and_wait(after(patience)));
      EXPECT_TRUE(same(ours, Data(large(), std::byte{'S'})));
      EXPECT_FALSE(holds(theirs, 'S'));
    }
  }
}

TEST_P(LocalRegions, MemoryThatCannotHonourItsRightsIsRefused) {
  start_and_connect();
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  const Fd file(::memfd_create("two pages", MFD_CLOEXEC));
  ASSERT_EQ(::ftruncate(file.get(), static_cast<off_t>(2 * page)), 0);
  void* const address =
      ::mmap(nullptr, 4 * page, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  const MutableBytes pages(static_cast<std::byte*>(address), 4 * page);
  ASSERT_EQ(::mprotect(&pages[page], page, PROT_READ), 0);
  ASSERT_EQ(::mprotect(&pages[3 * page], page, PROT_NONE), 0);
  if (::madvise(&pages[2 * page], page, MADV_POPULATE_READ) == 0) {
    ::munmap(address, pages.size());
    GTEST_SKIP() << "madvise populates nothing here";  // as under qemu-user
  }
  Node& node = client->node;

  EXPECT_THAT(node.register_memory(pages.first(page)), Succeeds());
  for (const Rights rights : {Rights::write, Rights::read_write}) {
    EXPECT_THAT(node.register_memory(pages.first(page + 1), rights),
                FailsWith(Errc::access_denied, "Rights::read"));
  }
  EXPECT_THAT(node.register_memory(pages.first(2 * page + 1), Rights::read),
              FailsWith(Errc::mapping_failed, "past the end of its file"));
  EXPECT_THAT(node.register_memory(pages.last(page), Rights::read),
              FailsWith(Errc::mapping_failed, "unreadable"));
  {
    const Region constant = must(node.register_memory(pages.first(2 * page), Rights::read));
    const Region remote = must(server->node.allocate(2 * page));
    const Key key = remote.key();
    EXPECT_THAT(session.put_and_wait({&constant, 0, &key, 0, 2 * page}), Succeeds());
    EXPECT_THAT(session.get_and_wait({&constant, 0, &key, 0, 2 * page}),
                FailsWith(Errc::access_denied, "read-only"));
  }
  ASSERT_EQ(::munmap(&pages[page], page), 0);
  EXPECT_THAT(node.register_memory(pages.first(2 * page), Rights::read),
              FailsWith(Errc::mapping_failed, "unmapped"));
  ::munmap(address, pages.size());
}

TEST(Protection, IsAlsoFoundWhereTheKernelOffersOnlyTheTextOfItsMap) {
  NEEDS_SECCOMP();
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  void* const address =
      ::mmap(nullptr, 5 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const MutableBytes pages(static_cast<std::byte*>(address), 5 * page);
  ASSERT_EQ(::mprotect(&pages[page], page, PROT_READ), 0);
  ASSERT_EQ(::mprotect(&pages[3 * page], page, PROT_NONE), 0);
  std::async(std::launch::async, [&] {
    refuse_system_call(SYS_ioctl, ENOTTY);  // as before Linux 6.11
    EXPECT_EQ(must(protection_of(pages.first(page))), Rights::read_write);
    EXPECT_EQ(must(protection_of(pages.subspan(2 * page, page))), Rights::read_write);
    EXPECT_EQ(must(protection_of(pages.first(3 * page))), Rights::read);
    EXPECT_EQ(must(protection_of(pages)), Rights::none);
    EXPECT_EQ(must(protection_of({reinterpret_cast<const std::byte*>(page), 1})), Rights::none);
  }).get();
  ::munmap(address, pages.size());
}

/// A thread waits for a worker that is this thread's, and is not polled meanwhile.
class Unpolled : public Pair {
 protected:
  template <class Call>
  static auto on_another_thread(const Call& call) {
    return std::async(std::launch::async, call);
  }
};

TEST_P(Unpolled, EveryBlockingCallEndsByItsDeadlineAndHasNoEffectLater) {
  start_and_connect();
  Data ours(100 * kib, std::byte{'o'});
  Data theirs(100 * kib, std::byte{'T'});
  const Region local = must(client->node.register_memory(ours));
  const Region remote = must(server->node.register_memory(theirs));
  const Key key = remote.key();
  const Range range{&local, 0, &key, 0, ours.size()};
  on_another_thread([&] {
    const auto never_began = FailsWith(Errc::timed_out, "own thread (not delivered)");
    EXPECT_THAT(session.send_and_wait(inbox, ours, after(1ms)), never_began);
    EXPECT_THAT(session.call_and_wait(echo, ours, after(1ms)), never_began);
    EXPECT_THAT(session.put_and_wait(range, after(1ms)), never_began);
    EXPECT_THAT(session.get_and_wait(range, after(1ms)), never_began);
    EXPECT_THAT(session.flush_and_wait(after(1ms)), never_began);
  }).get();
  must(session.flush_and_wait(after(patience)));
  must(session.flush_and_wait(after(patience)));
  EXPECT_THAT(server->received, testing::IsEmpty());
  EXPECT_FALSE(holds(ours, 'T'));
  EXPECT_FALSE(holds(theirs, 'o'));
}

TEST_P(Unpolled, ACallThatGivesUpHalfWayHasItsBufferBack) {
  start_and_connect();
  Data ours(large());
  Data theirs(large(), std::byte{'T'});
  const Region local = must(client->node.register_memory(ours));
  const Region remote = must(server->node.register_memory(theirs));
  const Key key = remote.key();
  const Range range{&local, 0, &key, 0, large()};
  const std::vector<std::function<Status()>> calls = {
      [&] { return session.get_and_wait(range, after(50ms)); },
      [&] { return session.put_and_wait(range, after(50ms)); },
      [&] { return session.send_and_wait(inbox, ours, after(50ms)); }};
  for (const auto& call : calls) {
    must(session.get_and_wait(range));
    const std::uint64_t before = client->counters().tx_bytes + client->counters().rx_bytes;
    auto waiting = on_another_thread(call);
    alone_until([&] {
      return client->counters().tx_bytes + client->counters().rx_bytes != before ||
             waiting.wait_for(0s) == std::future_status::ready;
    });
    const Status ended = waiting.get();
    EXPECT_TRUE(on_rdma() || ended.error().code() == Errc::timed_out);
    fill(ours, 'S');
    server->worker.poll();
    must(session.flush_and_wait(after(patience)));
    EXPECT_TRUE(same(ours, Data(large(), std::byte{'S'})));
    EXPECT_FALSE(holds(theirs, 'S'));
    EXPECT_THAT(server->received, testing::IsEmpty());
  }
}

TEST_P(Unpolled, APollFromTheWrongPlaceSaysSo) {
  start_and_connect();
  std::vector<std::string> lines;
  set_log_sink([&](LogLevel, std::string_view line) { lines.emplace_back(line); });
  EXPECT_EQ(on_another_thread([&] { return client->worker.poll(); }).get(), 0);
  must(client->worker.post([&] { client->worker.poll_or_sleep(); }));
  client->worker.poll();
  set_log_sink({});
  EXPECT_THAT(lines, testing::ElementsAre(testing::HasSubstr("on another thread"),
                                          testing::HasSubstr("inside a callback")));
}

INSTANTIATE_TEST_SUITE_P(On, Racing, testing::ValuesIn(all_nets()), name_of);
INSTANTIATE_TEST_SUITE_P(On, RacingSources, testing::ValuesIn(all_nets()), name_of);
INSTANTIATE_TEST_SUITE_P(On, LocalRegions, testing::ValuesIn(all_nets()), name_of);
INSTANTIATE_TEST_SUITE_P(On, Unpolled, testing::ValuesIn(all_nets()), name_of);

}  // namespace
}  // namespace railyard::test
