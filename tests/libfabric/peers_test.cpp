// Peers that are busy, absent or dead.

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "endpoint.hpp"

namespace railyard::test {
namespace {

using Peers = Pair;
ON_EACH_NET(Peers);

/// The other process sends its name to the endpoint at this port, and then waits to be killed.
[[noreturn]] void play_the_other_process(const char* port) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  const Endpoint self;
  fi_addr_t parent = FI_ADDR_NOTAVAIL;
  ok(fi_av_insertsvc(self.av.get(), "127.0.0.1", port, &parent, 0, nullptr));
  const sockaddr_in name = self.name();
  ok(fi_inject(self, &name, sizeof name, parent));
  std::this_thread::sleep_for(std::chrono::milliseconds(patience_ms));
  std::_Exit(1);
}

class OtherProcess {
 public:
  explicit OtherProcess(const Endpoint& parent) {
    const std::string port = std::to_string(ntohs(parent.name().sin_port));
    pid_ = ::fork();
    if (pid_ == 0) {
      ::execl(program_invocation_name, program_invocation_name, "--peer-of", port.c_str(), nullptr);
      std::_Exit(1);
    }
    ok(pid_);
    sockaddr_in name{};
    ok(fi_recv(parent, &name, sizeof name, nullptr, FI_ADDR_UNSPEC, nullptr));
    parent.done();
    address = parent.insert(name);
  }
  OtherProcess(const OtherProcess&) = delete;
  OtherProcess& operator=(const OtherProcess&) = delete;
  ~OtherProcess() { kill(); }

  void kill() {
    if (const pid_t pid = std::exchange(pid_, 0); pid > 0) {
      ::kill(pid, SIGKILL);
      ::waitpid(pid, nullptr, 0);
    }
  }

  fi_addr_t address = FI_ADDR_NOTAVAIL;

 private:
  pid_t pid_ = 0;
};

TEST_P(Peers, ThatDieFailWhatWaitsForThem) {
  OtherProcess other(near);
  std::string payload = pattern(100'000);
  int receive = 0;
  ok(fi_tsend(near, payload.data(), payload.size(), nullptr, other.address, 1, &payload));
  ok(fi_trecv(near, nullptr, 0, nullptr, other.address, 1, 0, &receive));
  other.kill();
  const auto failed = [&] {
    const Entry entry = near.next();
    EXPECT_EQ(entry.err, FI_EHOSTUNREACH) << entry.text;
    return entry.op_context;
  };
  EXPECT_THAT((std::vector{failed(), failed()}), testing::UnorderedElementsAre(&payload, &receive));

  ok(fi_trecv(near, nullptr, 0, nullptr, other.address, 1, 0, &receive));
  EXPECT_EQ(failed(), &receive);
  ok(fi_send(near, "", 0, nullptr, other.address, &payload));
  EXPECT_EQ(failed(), &payload);
  EXPECT_EQ(fi_inject(near, "", 0, other.address), -FI_EHOSTUNREACH);

  ok(fi_recv(far, nullptr, 0, nullptr, to_near, nullptr));
  ok(fi_inject(near, "", 0, to_far));
  far.done();
}

TEST_P(Peers, ThatDieCastDoubtOnSendsThatHaveCompleted) {
  OtherProcess other(near);
  ok(fi_inject(near, "", 0, other.address));
  other.kill();
  const Entry entry = near.next();
  EXPECT_EQ(std::tuple(entry.err, entry.op_context), std::tuple(FI_EHOSTUNREACH, nullptr));
}

TEST_P(Peers, WithAnotherKeyAreAnErrorThatSaysSo) {
  const Variable key("RAILYARD_KEY", "the key of another cluster");
  const Endpoint stranger;
  ok(fi_recv(stranger, nullptr, 0, nullptr, stranger.insert(far.name()), nullptr));
  const Entry entry = stranger.next();
  EXPECT_EQ(entry.err, FI_ECONNREFUSED);
  EXPECT_THAT(entry.text, testing::HasSubstr("key"));
}

TEST_P(Peers, ThatComputeAreNotLost) {
  const Variable timeout("RAILYARD_PEER_TIMEOUT", "3s");
  const Endpoint busy;
  const Endpoint waiting;
  const fi_addr_t to_waiting = busy.insert(waiting.name());
  const fi_addr_t to_busy = waiting.insert(busy.name());
  for (const int seconds : {0, 4}) {
    ok(fi_recv(waiting, nullptr, 0, nullptr, to_busy, nullptr));
    std::this_thread::sleep_for(std::chrono::seconds(seconds));
    ok(fi_inject(busy, "", 0, to_waiting));
    waiting.done();
  }
}

}  // namespace
}  // namespace railyard::test

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that fails the test
  if (argc == 3 && std::string_view(argv[1]) == "--peer-of") {
    railyard::test::play_the_other_process(argv[2]);
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
