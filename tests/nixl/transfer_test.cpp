// Reads, writes and notifications, and what stops them.

#include <sys/mman.h>

#include <railyard/device.hpp>

#include "nixl/agent.hpp"

namespace railyard::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

constexpr std::size_t block = 16384;

/// Two agents, of which only `near` has loaded the other, and a cache on each.
struct Caches {
  explicit Caches(const std::string& net, std::size_t size = 64 * block)
      : ours(text_of(size, 'a')),
        theirs(text_of(size, 'z')),
        near("near", {{"net", net}}),
        far("far", {{"net", net}}),
        local(near.lend(bytes_of(ours))),
        lent(far.lend(bytes_of(theirs))),
        remote(near.load(far, lent)) {
    near.meet(far);
  }

  std::unique_ptr<Transfer> whole(Direction direction) const {
    return near.prepare(direction, far, {local}, {remote});
  }

  Session session() const { return must(must(near.engine->peer(far.name))->session()); }

  /// Once this returns, both workers have dealt with all that was sent before it.
  void round_trip() const {
    must(session().flush_and_wait(after(patience)));
    std::ignore = Stall(far);
  }

  /// Its worker hands the cache over in a way that ThreadSanitizer can follow.
  std::string seen_by_far() const {
    const Stall stall(far);
    return theirs;
  }

  /// Posts a write, and returns once some of it has left for a peer that does not take it.
  Stall stall_under(Transfer& write) const {
    must(
        run(*near.prepare(Direction::write, far, {part_of(local, 0, 1)}, {part_of(remote, 0, 1)})));
    round_trip();
    Stall stall(far);
    const std::uint64_t sent = near.bytes_sent();
    must(write.post({}));
    until([&] { return near.bytes_sent() > sent + block; });
    return stall;
  }

  std::string ours;
  std::string theirs;
  Agent near;
  Agent far;
  Descriptor local;
  Descriptor lent;
  Descriptor remote;
};

class Transfers : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(Over, Transfers, testing::Values("shm", "tcp0(lo)"),
                         [](const auto& net) { return net.param.substr(0, 3); });

TEST_P(Transfers, MoveScatteredBlocksAndCanBePostedAgain) {
  Caches caches(GetParam());
  std::vector<Descriptor> local = {part_of(caches.local, 5, 0)};
  std::vector<Descriptor> remote = {part_of(caches.remote, 9, 0)};
  std::string expected = caches.seen_by_far();
  for (std::size_t index = 0; index < 32; ++index) {
    const std::size_t there = (index * 7 + 3) % 64 * block;
    local.push_back(part_of(caches.local, index * block, block));
    remote.push_back(part_of(caches.remote, there, block));
    expected.replace(there, block, caches.ours, index * block, block);
  }
  ASSERT_THAT(run(*caches.near.prepare(Direction::write, caches.far, local, remote), "written"),
              Succeeds());
  EXPECT_THAT(caches.far.notifications(1), ElementsAre(Pair("near", "written")));
  EXPECT_TRUE(caches.theirs == expected);

  const auto read = caches.near.prepare(Direction::read, caches.far, local, remote);
  const std::string original = caches.ours;
  using Text = std::optional<std::string_view>;
  for (const Text notification : {Text("first"), Text(), Text("")}) {
    std::fill_n(caches.ours.begin(), 32 * block, '-');
    ASSERT_THAT(run(*read, notification), Succeeds());
    EXPECT_TRUE(caches.ours == original);
  }
  EXPECT_THAT(caches.far.notifications(2), ElementsAre(Pair("near", "first"), Pair("near", "")));
}

TEST_P(Transfers, CarryNotificationsOfAnySize) {
  const Caches caches(GetParam());
  const auto write = caches.whole(Direction::write);
  const auto empty = caches.near.prepare(Direction::read, caches.far, {}, {});
  for (const std::size_t size : {0UL, small_message_size, small_message_size + 1, 1UL << 20U}) {
    const std::string text = text_of(size, 'n');
    must(caches.near.engine->notify("far", text));
    ASSERT_THAT(run(*write, text), Succeeds());
    ASSERT_THAT(run(*empty, text), Succeeds());
    EXPECT_TRUE(caches.far.notifications(3) == Notifications(3, {"near", text})) << size;
  }
}

TEST_P(Transfers, ReachTheAgentItself) {
  std::string cache = text_of(8 * block, 'a');
  const Agent agent("alone", {{"net", GetParam()}});
  const Descriptor local = agent.lend(bytes_of(cache));
  const Descriptor remote = agent.load(agent, local);
  for (const auto& [direction, here, there] : {std::tuple(Direction::write, 0UL, 4 * block),
                                               std::tuple(Direction::read, 2 * block, 0UL)}) {
    const auto transfer = agent.prepare(direction, agent, {part_of(local, here, 2 * block)},
                                        {part_of(remote, there, 2 * block)});
    ASSERT_THAT(run(*transfer, "moved"), Succeeds());
    EXPECT_TRUE(cache.substr(here, 2 * block) == text_of(2 * block, 'a'));
    EXPECT_TRUE(cache.substr(there, 2 * block) == text_of(2 * block, 'a'));
  }
  must(agent.engine->notify("alone", "said"));
  EXPECT_THAT(agent.notifications(3),
              ElementsAre(Pair("alone", "moved"), Pair("alone", "moved"), Pair("alone", "said")));
}

TEST(Transfer, ThreadsShareAnAgentWhileItsMemoryAndPeersChange) {
  constexpr std::size_t threads = 4;
  constexpr std::size_t rounds = 16;
  Caches caches("shm", threads * rounds * block);
  std::vector<std::future<void>> done;
  done.reserve(threads);
  for (std::size_t thread = 0; thread < threads; ++thread) {
    done.push_back(std::async(std::launch::async, [&caches, thread] {
      for (std::size_t round = 0; round < rounds; ++round) {
        const std::size_t offset = (thread * rounds + round) * block;
        const Descriptor own = caches.near.lend(bytes_of(caches.ours).subspan(offset, block));
        const auto write = caches.near.prepare(Direction::write, caches.far, {own},
                                               {part_of(caches.remote, offset, block)});
        if (round == thread) {
          caches.near.meet(caches.far);
        }
        must(run(*write, "written"));
        must(caches.near.engine->memory().deregister(own.memory));
      }
    }));
  }
  EXPECT_EQ(caches.far.notifications(threads * rounds).size(), threads * rounds);
  std::ranges::for_each(done, &std::future<void>::get);
  EXPECT_TRUE(caches.theirs == caches.ours);
}

TEST(Transfer, MoreThanTheQueueHoldsWaitTheirTurn) {
  constexpr std::size_t count = 1500;
  const Caches caches("tcp0(lo)", count);
  std::vector<std::unique_ptr<Transfer>> writes;
  {
    const Stall stall(caches.far);
    for (std::size_t index = 0; index < count; ++index) {
      writes.push_back(caches.near.prepare(Direction::write, caches.far,
                                           {part_of(caches.local, index, 1)},
                                           {part_of(caches.remote, index, 1)}));
      must(writes.back()->post({}));
    }
    EXPECT_THAT(writes.front()->post({}), FailsWith(Errc::in_use));
    must(caches.near.engine->notify("far", "queued"));
  }
  for (const auto& write : writes) {
    ASSERT_THAT(ending_of(*write), Succeeds());
  }
  EXPECT_THAT(caches.far.notifications(1), ElementsAre(Pair("near", "queued")));
  EXPECT_TRUE(caches.seen_by_far() == caches.ours);
}

TEST(Transfer, AFullBacklogIsAFailureAndNotProgress) {
  const Agent near("near", {{"net", "tcp0(lo)"}, {"queue-depth", "2"}, {"backlog", "1"}});
  const Agent far("far", {{"net", "tcp0(lo)"}});
  const Stall stall(far);
  near.meet(far);
  std::vector<std::unique_ptr<Transfer>> reads;
  Status posted;
  while (posted && reads.size() < 10) {
    posted = reads.emplace_back(near.prepare(Direction::read, far, {}, {}))->post("read");
  }
  EXPECT_THAT(posted, FailsWith(Errc::no_memory, "RAILYARD_BACKLOG"));
  EXPECT_THAT(reads.back()->status(), FailsWith(Errc::no_memory));
}

TEST(Transfer, PeersCanOnlyReadWhatIsReadOnly) {
  const std::unique_ptr<void, void (*)(void*)> zeros(
      ::mmap(nullptr, block, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
      [](void* mapped) { ::munmap(mapped, block); });
  const Caches caches("shm", block);
  const Descriptor remote =
      caches.near.load(caches.far, caches.far.lend({static_cast<std::byte*>(zeros.get()), block}));
  EXPECT_THAT(run(*caches.near.prepare(Direction::write, caches.far, {caches.local}, {remote})),
              FailsWith(Errc::access_denied));
  must(run(*caches.near.prepare(Direction::read, caches.far, {caches.local}, {remote})));
  EXPECT_TRUE(caches.ours == std::string(block, 0));
}

TEST(Transfer, WrongListsAreRefused) {
  const Caches caches("shm", block);
  Engine& engine = *caches.near.engine;
  const auto prepare = [&](const Descriptor& local, const Descriptor& remote) -> Status {
    const auto prepared = engine.prepare(Direction::read, "far", {&local, 1}, {&remote, 1});
    return prepared ? Status() : prepared.error();
  };
  EXPECT_THAT(prepare(caches.local, part_of(caches.remote, 0, 1)),
              FailsWith(Errc::invalid_argument, "of one size"));
  EXPECT_THAT(prepare(part_of(caches.local, 1, block), caches.remote),
              FailsWith(Errc::out_of_range));
  EXPECT_THAT(prepare(caches.local, part_of(caches.remote, -1UL, block)),
              FailsWith(Errc::out_of_range));
  EXPECT_THAT(engine.memory().load("short"), FailsWith(Errc::bad_key));

  engine.memory().unload(caches.remote.memory);
  EXPECT_THAT(prepare(caches.local, caches.remote), FailsWith(Errc::invalid_argument, "dropped"));
  must(engine.memory().deregister(caches.local.memory));
  EXPECT_THAT(prepare(caches.local, caches.near.load(caches.far, caches.lent)),
              FailsWith(Errc::invalid_argument, "deregistered"));
}

TEST(Abort, AReadEndsWithoutItsPeerAndThenWritesNothing) {
  const Caches caches("tcp0(lo)");
  caches.round_trip();
  const auto read = caches.whole(Direction::read);
  {
    const Stall stall(caches.far);
    const std::uint64_t sent = caches.near.bytes_sent();
    must(read->post("read"));
    until([&] { return caches.near.bytes_sent() > sent; });
    ASSERT_THAT(read->abort(), Succeeds());
    EXPECT_THAT(read->status(), FailsWith(Errc::cancelled));
  }
  caches.round_trip();
  EXPECT_TRUE(caches.ours == text_of(caches.ours.size(), 'a'));
  EXPECT_THAT(caches.far.engine->take_notifications(), IsEmpty());

  ASSERT_THAT(run(*read), Succeeds());
  EXPECT_TRUE(caches.ours == caches.theirs);
}

TEST_P(Transfers, AnAbortedWriteEndsOnlyOnceItsBytesHaveStoppedLanding) {
  const Caches caches(GetParam());
  const auto write = caches.whole(Direction::write);
  std::future<Status> aborted;
  {
    const Stall stall = caches.stall_under(*write);
    // As NIXL does when the peer's metadata is dropped.
    caches.near.engine->remove_peer("far");
    aborted = std::async(std::launch::async, [&] { return write->abort(); });
    EXPECT_EQ(aborted.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  }
  ASSERT_THAT(aborted.get(), Succeeds());
  const std::string at_the_end = caches.seen_by_far();
  caches.near.meet(caches.far);
  caches.round_trip();
  EXPECT_TRUE(caches.seen_by_far() == at_the_end);
}

TEST(Abort, OfAWriteFailsOnceIfItsPeerIsLostMeanwhile) {
  Status aborted;
  // An abort that comes after the loss has nothing to wait for, and succeeds.
  until([&] {
    const Caches caches("tcp0(lo)");
    const auto write = caches.whole(Direction::write);
    const Stall stall = caches.stall_under(*write);
    auto ending = std::async(std::launch::async, [&] { return write->abort(); });
    EXPECT_EQ(ending.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
    caches.session().close(Clock::now());
    aborted = ending.get();
    EXPECT_THAT(write->abort(), Succeeds());
    return !aborted || HasFailure();
  });
  EXPECT_THAT(aborted, FailsWith(Errc::closed));
}

TEST_P(Transfers, DeregisteringEitherSideStopsThem) {
  for (const Direction direction : {Direction::read, Direction::write}) {
    for (const bool is_local : {true, false}) {
      Caches caches(GetParam());
      const auto transfer = caches.whole(direction);
      std::string& freed = is_local ? caches.ours : caches.theirs;
      caches.round_trip();
      {
        const Stall stall(caches.far);
        must(transfer->post("moved"));
        must(is_local ? caches.near.engine->memory().deregister(caches.local.memory)
                      : caches.far.engine->memory().deregister(caches.lent.memory));
        std::ranges::fill(freed, '-');
        // Otherwise a write whose bytes had all left could still succeed.
        std::ignore = Stall(caches.near);
      }
      EXPECT_THAT(ending_of(*transfer), FailsWith(is_local ? Errc::cancelled : Errc::bad_key));
      EXPECT_THAT(run(*transfer), FailsWith(is_local ? Errc::invalid_argument : Errc::bad_key));
      caches.round_trip();
      EXPECT_EQ(freed.find_first_not_of('-'), std::string::npos);
      EXPECT_EQ((is_local ? caches.theirs : caches.ours).find("--"), std::string::npos);
      EXPECT_THAT(caches.far.engine->take_notifications(), IsEmpty());
    }
  }
}

TEST(LongList, IsSplitAndNotifiesOnceAtItsEnd) {
  constexpr std::size_t count = (1U << 20U) + 3;
  const Caches caches("shm", count);
  std::vector<Descriptor> local(count);
  std::vector<Descriptor> remote(count);
  for (std::size_t index = 0; index < count; ++index) {
    local[index] = part_of(caches.local, index, 1);
    remote[index] = part_of(caches.remote, index, 1);
  }
  const auto write = caches.near.prepare(Direction::write, caches.far, local, remote);
  must(write->post("written"));
  EXPECT_THAT(caches.far.notifications(1), ElementsAre(Pair("near", "written")));
  EXPECT_TRUE(caches.theirs == caches.ours);
  EXPECT_THAT(ending_of(*write), Succeeds());
  EXPECT_THAT(caches.far.engine->take_notifications(), IsEmpty());
}

class DeviceMemory : public Transfers {};
INSTANTIATE_TEST_SUITE_P(Over, DeviceMemory, testing::Values("shm", "tcp0(lo)"),
                         [](const auto& net) { return net.param.substr(0, 3); });

TEST_P(DeviceMemory, IsWrittenFromTheHostAndReadIntoAnotherDevice) {
  constexpr std::size_t size = 8 * block;
  const Agent application("application", {{"net", "shm"}});
  const Region ours = must(application.engine->node().allocate_on("cuda:0", size));
  const Region theirs = must(application.engine->node().allocate_on("cuda:1", size));
  const Caches caches(GetParam(), size);
  const Descriptor remote = caches.near.load(caches.far, caches.far.lend(theirs.bytes()));
  const Descriptor local = caches.near.lend(ours.bytes());
  must(run(*caches.near.prepare(Direction::write, caches.far, {caches.local}, {remote})));
  must(run(*caches.near.prepare(Direction::read, caches.far, {local}, {remote})));
  std::string arrived(size, 0);
  must(copy_memory(bytes_of(arrived), ours.bytes()));
  EXPECT_TRUE(arrived == caches.ours);
}

}  // namespace
}  // namespace railyard::test
