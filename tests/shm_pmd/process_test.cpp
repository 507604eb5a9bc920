// A peer in another process: killed, or forbidden to attach.

#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "shm_pmd/copying.hpp"
#include "shm_pmd/rail.hpp"
#include "support/expect.hpp"
#include "support/seccomp.hpp"

namespace railyard::test {
namespace {

using testing::ElementsAre;

Driver driver() { return {shm::open_rails, "shm", "shm"}; }

/// What container runtimes do.
void forbid_attach() { refuse_system_call(SYS_process_vm_readv, EPERM); }

std::string to_frame(const pmd::RemoteMemory& memory) {
  return std::string(as_text(bytes_of(memory)));
}

pmd::RemoteMemory from_frame(std::string_view frame) {
  return Decoder(as_bytes(frame)).get<pmd::RemoteMemory>();
}

/// The child's life: it connects, and answers each request with a frame.
void serve(const pmd::RailInfo& parent, bool may_attach) {
  if (!may_attach) {
    forbid_attach();
  }
  Rig rig(driver());
  End* end = nullptr;
  const auto attempt = rig.connector.rail->connect(
      rig.connector.port, parent, rig.route(), as_bytes("child"),
      [&](auto connection) { end = &rig.connector.attach(must(std::move(connection)).lane); });
  rig.until("the connection", [&] { return end != nullptr; });
  rig.send(*end, "ready");
  std::string text = "the child's";
  for (int count = 0; count < 100; ++count) {
    const std::string request = rig.receive(*end);
    if (request == "expose") {
      rig.send(*end, to_frame(end->lane->expose(ordinary(text)).value_or(pmd::RemoteMemory{})));
    } else if (request == "forbid attach") {
      forbid_attach();
      rig.send(*end, "forbidden");
    } else if (request == "die") {
      rig.send(*end, "last");
      rig.send(*end, "words");
      ::raise(SIGKILL);
    } else {
      rig.send(*end, read_text(*end, from_frame(request), 6));
    }
  }
}

class ShmProcess : public testing::Test {
 protected:
  void start(bool may_attach) {
    child_ = ::fork();
    if (child_ == 0) {
      try {
        serve(rig.acceptor.rail->describe(), may_attach);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "in the child: " << error.what();
      }
      ::_exit(1);
    }
    ASSERT_GT(child_, 0);
    end = &rig.acceptor.attach(rig.take_accepted());
    ASSERT_EQ(rig.receive(*end), "ready");
  }

  std::string ask(std::string_view request) {
    rig.send(*end, request);
    return rig.receive(*end);
  }

  /// Leaves the child a zombie, so that its id stays ours.
  void await_death() const {
    siginfo_t info{};
    ASSERT_EQ(::waitid(P_PID, static_cast<id_t>(child_), &info, WEXITED | WNOWAIT), 0);
    EXPECT_EQ(info.si_status, SIGKILL);
  }

  void kill_child() const { ::kill(child_, SIGKILL); }

  void TearDown() override {
    if (child_ > 0) {
      kill_child();
      ::waitpid(child_, nullptr, 0);
    }
  }

  Rig rig{driver()};
  End* end = nullptr;
  std::string text = "parent";

 private:
  pid_t child_ = -1;
};

/// This process's descriptors, and its mappings of the driver's files.
std::pair<std::ptrdiff_t, int> resources() {
  int mappings = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    mappings += line.find("memfd:railyard-") == std::string::npos ? 0 : 1;
  }
  return {std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}), mappings};
}

TEST_F(ShmProcess, KilledPeersFramesArriveAndNothingIsLeft) {
  const auto before = resources();
  start(true);
  EXPECT_EQ(resources(), std::pair(before.first + 1, before.second + 2));
  rig.send(*end, "die");
  await_death();
  rig.until("the lane to close", [&] { return end->closed.has_value(); });
  EXPECT_THAT(end->frames, ElementsAre("last", "words"));
  EXPECT_EQ(end->closed->code(), Errc::peer_lost);
  EXPECT_EQ(resources(), before);
}

TEST_F(ShmProcess, KilledPeerWakesASleeper) {
  start(true);
  rig.acceptor.mode = Host::Mode::sleepy;
  rig.until("the worker to fall asleep", [&] { return rig.acceptor.asleep(); });
  kill_child();
  await_death();
  rig.until("the lane to close", [&] { return end->closed.has_value(); });
  EXPECT_EQ(end->closed->code(), Errc::peer_lost);
}

TEST_F(ShmProcess, ReadFromAKilledPeerIsRefused) {
  start(true);
  const pmd::RemoteMemory remote = from_frame(ask("expose"));
  if (remote.key == 0) {
    GTEST_SKIP() << "cross-memory attach is forbidden here";
  }
  EXPECT_EQ(read_text(*end, remote, 11), "the child's");
  kill_child();
  await_death();
  EXPECT_EQ(read_text(*end, remote, 11), "refused");
}

TEST_F(ShmProcess, PeerThatCannotAttachIsOfferedOnlyFrames) {
  NEEDS_SECCOMP();
  start(false);
  EXPECT_FALSE(end->lane->expose(ordinary(text)));
  EXPECT_EQ(ask("forbid attach"), "forbidden");
}

TEST_F(ShmProcess, PeerThatLosesAttachIsOfferedNoMore) {
  start(true);
  const auto remote = end->lane->expose(ordinary(text));
  if (!remote) {
    GTEST_SKIP() << "a child cannot attach to its parent here";
  }
  EXPECT_EQ(ask(to_frame(*remote)), "parent");
  EXPECT_EQ(ask("forbid attach"), "forbidden");
  EXPECT_EQ(ask(to_frame(*remote)), "refused");
  EXPECT_FALSE(end->lane->expose(ordinary(text)));
  EXPECT_EQ(read_text(*end, from_frame(ask("expose")), 11), "the child's");
}

}  // namespace
}  // namespace railyard::test
