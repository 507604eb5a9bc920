// A node as a guest in somebody else's process.

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <latch>
#include <set>
#include <thread>

#include "base/fd.hpp"
#include "base/log.hpp"
#include "node/rig.hpp"

namespace railyard::test {
namespace {

std::ptrdiff_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

/// Each ring, pool and set of buffers is a shared mapping of no file.
std::size_t mappings_in_use() {
  std::ifstream maps("/proc/self/maps");
  std::size_t count = 0;
  for (std::string line; std::getline(maps, line);) {
    count += line.ends_with("/dev/zero (deleted)") ? 1U : 0U;
  }
  return count;
}

/// Whether the child ended by itself, with success.
bool ends_well(pid_t child, const std::vector<const End*>& meanwhile) {
  int status = -1;
  try {
    poll_until(meanwhile, [&] { return ::waitpid(child, &status, WNOHANG) == child; });
  } catch (const std::runtime_error&) {
    ::kill(child, SIGKILL);
    ::waitpid(child, nullptr, 0);
  }
  EXPECT_FALSE(WIFSIGNALED(status)) << "the child died of signal " << WTERMSIG(status);
  return status == 0;
}

/// As a child that returns from `main` does: thread-local and static destructors run.
[[noreturn]] void exit_in_full(bool well) {
#ifdef __SANITIZE_ADDRESS__
  ::_exit(well ? 0 : 1);  // What the parent's other threads held would count as leaked.
#else
  std::exit(well ? 0 : 1);
#endif
}

/// Where libibverbs hides registered pages from a child, no other object may lie in them.
struct alignas(64 * kib) WholePages {
  std::array<std::byte, mib> bytes;
};

class Embedded : public Pair {
 protected:
  static constexpr std::size_t rounds = 3;

  /// Runs `disturb` again and again, each time with messages, a put and a get under way.
  void transfer_through(const std::function<void()>& disturb) {
    const Data small = pattern(100, 0);
    std::vector<WholePages> buffers(2);
    const MutableBytes source = buffers[0].bytes;
    const MutableBytes fetched = buffers[1].bytes;
    const Region from = must(client->node.register_memory(source));
    const Region into = must(client->node.register_memory(fetched));
    target = must(server->node.allocate(2 * mib));
    const Key key = target.key();
    for (std::size_t round = 0; round < rounds; ++round) {
      const Data fresh = pattern(mib, round);
      std::ranges::copy(fresh, source.begin());
      std::ranges::copy(fresh, target.bytes().begin() + mib);
      server->received.clear();
      std::array<Ending, 3> endings;
      must(session.send(inbox, small));
      must(session.send(inbox, fresh, {endings[0].callback()}));
      must(session.put({&from, 0, &key, 0, mib}, {endings[1].callback()}));
      must(session.get({&into, 0, &key, mib, mib}, {endings[2].callback()}));
      client->worker.poll();
      disturb();
      for (const Ending& ending : endings) {
        must(wait(ending));
      }
      ASSERT_EQ(server->received.size(), 2);
      ASSERT_TRUE(same(server->received[0], small) && same(server->received[1], fresh));
      ASSERT_TRUE(same(target.bytes().first(mib), fresh) && same(fetched, fresh));
    }
    EXPECT_EQ(client->counters().failovers + server->counters().failovers, 0);
  }

  Region target;
};

TEST_P(Embedded, TransfersGoOnThroughSystem) {
  start_and_connect();
  // NOLINTNEXTLINE(cert-env33-c): this is what is tested
  transfer_through([] { EXPECT_EQ(std::system("true"), 0); });
}

TEST_P(Embedded, NoDescriptorReachesAnotherProgram) {
  const auto inheritable = [] {
    std::set<int> descriptors;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      if (const int number = std::stoi(entry.path().filename()); ::fcntl(number, F_GETFD) == 0) {
        descriptors.insert(number);
      }
    }
    return descriptors;
  };
  const End starts_eal({});  // whose own are DPDK's affair
  if (GetParam().driver == "eth") {
    start();  // and so are those of a port, which stays started
    client.reset();
    server.reset();
  }
  const auto before = inheritable();
  start_and_connect();
  transfer_through([&] { EXPECT_EQ(inheritable(), before); });
}

TEST_P(Embedded, TransfersGoOnThoughAForkedChildUsesAndDestroysEveryHandle) {
  start_and_connect();
  Responder responder;
  Payload kept;
  server->worker.on_call(5, [&](const Message& request, Responder later) {
    kept = must(request.retain());
    responder = std::move(later);
  });
  Ending call;
  must(session.call(5, as_bytes("kept"), call.reply_handler()));
  until([&] { return static_cast<bool>(responder); });

  transfer_through([&] {
    const pid_t child = ::fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      const auto refused = [](const auto& result) {
        return !result && result.error().code() == Errc::shut_down;
      };
      const bool inert =
          refused(session.send(inbox, as_bytes("from the child"))) &&
          refused(session.call_and_wait(echo, {})) && refused(responder.reply()) &&
          refused(client->worker.connect("127.0.0.1")) && refused(client->worker.post([] {})) &&
          refused(client->node.status()) && refused(client->node.discover("127.0.0.1")) &&
          refused(client->node.allocate(1)) && refused(target.revoke_and_wait(target.key())) &&
          refused(server->node.shutdown(no_deadline)) && refused(Node::start(config_with({}))) &&
          refused(session.send_tagged(1, {})) && refused(session.atomic({})) &&
          refused(client->worker.receive_and_wait({}, {})) &&
          refused(client->worker.start_timer({}, [](const Status&) {})) &&
          refused(CompletionQueue::create()) && refused(PageList().lease({}, Rights::read)) &&
          server->worker.poll() == 0;
      session.close();
      session = {};
      responder = {};
      kept = {};
      target = {};
      client.reset();
      server.reset();
      exit_in_full(inert);
    }
    EXPECT_TRUE(ends_well(child, {}));
  });
  EXPECT_FALSE(call.status);
  must(responder.reply(kept.bytes()));
  must(wait(call));
  EXPECT_EQ(as_text(call.reply), "kept");
}

/// The C library gives a child's new threads the stacks of those that the fork left behind.
TEST_P(Embedded, NoThreadOfAForkedChildPassesForALaunchedWorker) {
  start();
  must(client->worker.detach());
  must(client->node.launch({}, Pinning::leave));
  const std::ptrdiff_t count = entries_in("/proc/self/task");
  const pid_t child = ::fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    std::atomic<int> owners = 0;
    std::latch all_alive(count);
    std::vector<std::jthread> threads(static_cast<std::size_t>(count));
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        owners += client->worker.attached() ? 1 : 0;
        all_alive.arrive_and_wait();
      });
    }
    threads.clear();
    ::_exit(owners);
  }
  EXPECT_TRUE(ends_well(child, {}));
}

TEST_P(Embedded, AForkedChildKeepsNoPortOrNameTaken) {
  const std::string name = "forked-" + std::to_string(::getpid());
  start({}, {{"name", name}});
  connect();
  const std::string address = server->node.address();
  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), 0);
  Fd ours(ends[0]);
  const Fd childs(ends[1]);
  char byte = 0;
  const pid_t child = ::fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    ours.reset();
    ::_exit(::write(childs.get(), &byte, 1) == 1 && ::read(childs.get(), &byte, 1) == 0 ? 0 : 1);
  }
  ASSERT_EQ(::read(ours.get(), &byte, 1), 1);

  server.reset();
  server.emplace(Overrides{{"net", GetParam().server}, {"name", name}, {"listen", address}});
  alone_until([&] { return !session.status(); });
  until([&] { return must(client->node.status()).peers.empty(); });
  connect();
  ours.reset();
  EXPECT_TRUE(ends_well(child, {}));
}

TEST_P(Embedded, StartingAndStoppingAgainLeavesNothingBehind) {
  const std::string name = "again-" + std::to_string(::getpid());
  std::string address = "127.0.0.1:0";
  const auto cycle = [&] {
    start({}, {{"name", name}, {"listen", address}});
    address = server->node.address();
    connect();
    EXPECT_EQ(must(session.call_and_wait(echo, as_bytes("again"))).text(), "again");
    EXPECT_GT(mappings_in_use(), 0U);
    session = {};
    server.reset();
    client.reset();
  };
  const auto held = [] { return std::pair(entries_in("/proc/self/fd"), mappings_in_use()); };
  cycle();
  const auto before = held();
  const auto threads = entries_in("/proc/self/task");
  for (int count = 0; count < 3; ++count) {
    cycle();
  }
  EXPECT_EQ(held(), before);
  // A thread that has been joined can take a moment to leave /proc.
  poll_until({}, [&] { return entries_in("/proc/self/task") <= threads; });
}

TEST_P(Embedded, EveryKindOfCallbackMayThrow) {
  start_and_connect();
  std::vector<std::string> lines;
  set_log_sink([&](LogLevel, std::string_view line) { lines.emplace_back(line); });
  const auto throws = [](const auto&...) { throw std::runtime_error("oops"); };
  server->worker.on_message(7, throws);
  server->worker.on_call(7, [](const Message&, Responder) { throw 7; });
  must(session.send(7, {}, {throws}));
  must(session.call(echo, {}, throws));
  must(client->worker.post(throws));
  EXPECT_THAT(session.call_and_wait(7, {}), FailsWith(Errc::no_reply));

  server->worker.on_session(throws);
  connect();
  server->worker.on_accept([](const Session&, Bytes) -> Status { throw std::runtime_error("no"); });
  EXPECT_THAT(must(client->worker.connect(server->node.address())).flush_and_wait(),
              FailsWith(Errc::rejected));
  EXPECT_EQ(must(session.call_and_wait(echo, as_bytes("alive"))).text(), "alive");
  set_log_sink({});
  EXPECT_EQ(client->counters().callback_exceptions, 3);
  EXPECT_GE(server->counters().callback_exceptions, 4);
  EXPECT_THAT(lines,
              testing::IsSupersetOf({"a callback threw: oops", "a callback threw: no",
                                     "a callback threw something that is not a std::exception"}));
}

INSTANTIATE_TEST_SUITE_P(On, Embedded, testing::ValuesIn(all_nets()), name_of);

TEST(LogSink, TakesEveryLineAndLeavesTheStreamsAlone) {
  std::vector<std::pair<LogLevel, std::string>> lines;
  set_log_sink([&](LogLevel level, std::string_view line) { lines.emplace_back(level, line); });
  testing::internal::CaptureStdout();
  testing::internal::CaptureStderr();
  {
    End end({{"net", "shm,tcp0(lo)"}, {"log-level", "warning"}});
    must(end.node.change_rails({.kind = RailChange::Kind::fail, .rails = "tcp0"}));
  }
  set_log_sink({});
  EXPECT_EQ(testing::internal::GetCapturedStdout() + testing::internal::GetCapturedStderr(), "");
  EXPECT_THAT(lines,
              testing::Contains(testing::Pair(LogLevel::warning, "rail 127.0.0.1@tcp is down")));
}

TEST(LogSink, ThatThrowsOrLogsLosesNoLine) {
  testing::internal::CaptureStderr();
  set_log_sink([](LogLevel, std::string_view) { throw std::runtime_error("the disk is full"); });
  log_line(LogLevel::error, "first");
  set_log_sink([](LogLevel, std::string_view) { log_line(LogLevel::error, "from the sink"); });
  log_line(LogLevel::error, "second");
  set_log_sink({});
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "railyard: error: a callback threw: the disk is full\n"
            "railyard: error: first\n"
            "railyard: error: from the sink\n");
}

TEST(Signals, KeepTheirHandlersAndTheirMask) {
  const auto state = [] {
    std::vector<std::pair<sighandler_t, int>> all;
    sigset_t blocked{};
    ::pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    for (int number = 1; number < SIGRTMIN; ++number) {
      struct sigaction action{};
      ::sigaction(number, nullptr, &action);
      all.emplace_back(action.sa_handler, ::sigismember(&blocked, number));
    }
    all.resize(SIGSYS);  // the rest are the C library's
    return all;
  };
  const auto before = state();
  Node node = must(Node::start(config_with({{"net", "shm,tcp0(lo)"}})));
  must(node.launch());
  must(must(node.worker(0).connect(node.address())).flush_and_wait());
  EXPECT_EQ(state(), before);
}

}  // namespace
}  // namespace railyard::test
