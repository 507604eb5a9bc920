// DPDK's telemetry and the metrics port, in a process that embeds several nodes, and forks.

#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <thread>

#include <rte_eal.h>

#include "base/fd.hpp"
#include "node/rig.hpp"
#include "support/scratch.hpp"

namespace railyard::test {
namespace {

using testing::HasSubstr;

/// The first node's name decides where a process serves telemetry.
class NamedFirstNode : public testing::Environment {
 public:
  void SetUp() override {
    runtime_ = new Scratch;
    ::setenv("RUNTIME_DIRECTORY", runtime_->path().c_str(), 1);
    const End first({{"name", "first-" + std::to_string(::getpid())}, {"net", "shm"}});
  }
  void TearDown() override { delete runtime_; }

 private:
  Scratch* runtime_ = nullptr;  ///< not owning, or a forked child's exit would remove the folder
};

// NOLINTNEXTLINE(cert-err58-cpp, *-owning-memory): as GoogleTest wants it
const auto* const named_first_node = testing::AddGlobalTestEnvironment(new NamedFirstNode);

class TelemetryClient {
 public:
  TelemetryClient() {
    sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
    (std::string(rte_eal_get_runtime_dir()) + "/dpdk_telemetry.v2")
        .copy(address.sun_path, sizeof address.sun_path - 1);
    if (::connect(socket_.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
      throw std::runtime_error("there is no telemetry socket");
    }
    std::ignore = receive();
  }

  void send(const std::string& command) const {
    EXPECT_EQ(::write(socket_.get(), command.data(), command.size()), command.size());
  }
  /// The answer, without the object around it.
  [[nodiscard]] std::string ask(const std::string& command) const {
    send(command);
    const std::string answer = receive();
    const std::size_t start = answer.find(':') + 1;
    return answer.substr(start, answer.size() - start - 1);
  }

 private:
  [[nodiscard]] std::string receive() const {
    std::string text(16 * kib, 0);
    text.resize(
        static_cast<std::size_t>(std::max(::read(socket_.get(), text.data(), text.size()), 0L)));
    return text;
  }

  Fd socket_{::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)};
};

std::string unique(const std::string& name) { return name + "-" + std::to_string(::getpid()); }

TEST(Telemetry, AnswersForEachNodeOfTheProcessWhileItRuns) {
  const TelemetryClient telemetry;
  const std::string one = unique("one");
  const std::string two = unique("two");
  EXPECT_EQ(telemetry.ask("/railyard/nodes"), "[]");
  EXPECT_EQ(telemetry.ask("/railyard/rails"), "null");

  std::optional<End> older(Overrides{{"name", one}, {"net", "shm"}});
  const End newer({{"name", two}, {"net", "shm,tcp0(lo)"}});
  must(must(newer.worker.connect(older->node.address())).call_and_wait(echo, {}));
  EXPECT_EQ(telemetry.ask("/railyard/nodes"), "[\"" + one + "\",\"" + two + "\"]");
  EXPECT_EQ(telemetry.ask("/railyard/rails"), R"(["0@shm"])");
  EXPECT_EQ(telemetry.ask("/railyard/rails," + two), R"(["0@shm","127.0.0.1@tcp"])");
  EXPECT_EQ(telemetry.ask("/railyard/rails," + two + ",1"), R"(["127.0.0.1@tcp"])");
  EXPECT_THAT(telemetry.ask("/railyard/rail,0@shm," + two), HasSubstr(R"("tx_messages":1,)"));

  older.reset();
  EXPECT_EQ(telemetry.ask("/railyard/node," + one), "null");
  EXPECT_THAT(telemetry.ask("/railyard/node"), HasSubstr(two));
  older.emplace(Overrides{{"name", one}, {"net", "shm"}});
  EXPECT_THAT(telemetry.ask("/railyard/rail,0@shm," + one), HasSubstr(R"("tx_messages":0,)"));
}

TEST(Telemetry, AnswersNullToWhatItCannotFind) {
  const End end(Overrides{{"net", "shm"}});
  const TelemetryClient telemetry;
  for (const std::string command : {"rail", "rail,1@shm", "worker,1", "worker,-1", "peer,1",
                                    "lane,x", "rails,absent", "rails,,many", "worker,0,,more"}) {
    EXPECT_EQ(telemetry.ask("/railyard/" + command), "null") << command;
  }
}

TEST(Telemetry, MayBeAskedWhileNodesStartAndStop) {
  std::atomic<unsigned> answers = 0;
  const std::jthread asker([&answers](const std::stop_token& stop) {
    for (const TelemetryClient telemetry; !stop.stop_requested();) {
      const std::string answer = telemetry.ask("/railyard/workers");
      EXPECT_THAT(answer, testing::AnyOf("null", "[0]"));
      answers += answer == "[0]" ? 1 : 0;
    }
  });
  for (int round = 0; round < 5; ++round) {
    const End end(Overrides{{"net", "shm"}});
    poll_until({&end}, [&, before = answers.load()] { return answers > before + 1; });
  }
}

TEST(Telemetry, AClientThatLeavesEarlyRaisesNoSignal) {
  const End end(Overrides{{"net", "shm"}});
  for (int round = 0; round < 5; ++round) {
    TelemetryClient().send("/railyard/node");
  }
  EXPECT_EQ(TelemetryClient().ask("/railyard/workers"), "[0]");
}

bool holds_a_listener() {
  return std::ranges::any_of(std::filesystem::directory_iterator("/proc/self/fd"),
                             [](const auto& entry) {
                               int listens = 0;
                               socklen_t size = sizeof listens;
                               ::getsockopt(std::stoi(entry.path().filename()), SOL_SOCKET,
                                            SO_ACCEPTCONN, &listens, &size);
                               return listens != 0;
                             });
}

TEST(Telemetry, AForkedChildHoldsNoSocketAndItsExitRemovesNone) {
  const End end({{"net", "shm"}, {"metrics", "127.0.0.1:0"}});
  ASSERT_TRUE(holds_a_listener());
  (void)std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child == 0) {
#ifdef __SANITIZE_ADDRESS__
    ::_exit(holds_a_listener() ? 1 : 0);  // What the parent's threads held would count as leaked.
#else
    std::exit(holds_a_listener() ? 1 : 0);
#endif
  }
  int status = -1;
  ASSERT_EQ(::waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(TelemetryClient().ask("/railyard/workers"), "[0]");
}

TEST(Metrics, EachNodeHasItsOwnPortAndFreesItWhenItStops) {
  std::optional<End> first(Overrides{{"net", "shm"}, {"metrics", "127.0.0.1:0"}});
  const End second({{"net", "shm"}, {"metrics", "127.0.0.1:0"}});
  const std::string place = must(first->node.status()).metrics;
  EXPECT_NE(must(second.node.status()).metrics, place);
  EXPECT_THAT(Node::start(config_with({{"net", "shm"}, {"metrics", place}})),
              FailsWith(Errc::in_use, "metrics: cannot listen on " + place));
  first.reset();
  first.emplace(Overrides{{"net", "shm"}, {"metrics", place}});
  EXPECT_EQ(must(first->node.status()).metrics, place);
}

}  // namespace
}  // namespace railyard::test
