#include "tests/fixture.hpp"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

namespace vnic::test {

Peer::Peer(const std::string& options, const Address& partner) {
  std::array<int, 2> ends{};
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), 0);
  socket_ = ends[0];
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  std::array<std::string, 3> words{
      "sh", "-c", R"(exec "$VNIC" --fabric "$VNIC_FABRIC" )" + options + R"( -- "$PEER")"};
  const std::array<char*, 4> argv{words[0].data(), words[1].data(), words[2].data(), nullptr};
  const int error = posix_spawnp(&process_, "sh", &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (error != 0 || send(socket_, &partner, sizeof partner, MSG_NOSIGNAL) < 0 ||
      recv(socket_, &address, sizeof address, 0) != sizeof address) {
    throw std::runtime_error("the peer did not start");
  }
}

Peer::~Peer() {
  kill(process_, SIGKILL);
  waitpid(process_, nullptr, 0);
  close(socket_);
}

void Peer::stop() const {
  kill(process_, SIGSTOP);
  waitpid(process_, nullptr, WUNTRACED);
}

std::vector<std::uint32_t> Pair::arrivals(std::uint32_t count) {
  far.receive(count);
  near.post(IBV_WR_SEND, near.part(0, 8), count);
  std::vector<std::uint32_t> order;
  for (std::uint32_t i = 0; i < count; ++i) {
    order.push_back(far.next().immediate);
    EXPECT_EQ(near.next().error, 0);
  }
  return order;
}

bool Pair::has_pattern(const Endpoint& endpoint, std::size_t size) {
  for (std::size_t i = 0; i < size; ++i) {
    if (endpoint.memory[i] != pattern(i)) {
      return false;
    }
  }
  return true;
}

}  // namespace vnic::test
