// fan_in PEER SESSIONS SIZE [SETTING...]: opens the sessions with a railyardd, and then calls its
// echo on all of them at once.

#include <iostream>
#include <string>
#include <vector>

#include <railyard/railyard.hpp>

#include "common/service.hpp"

using namespace railyard;

namespace {

Status fan_in(Node& node, const std::string& peer, std::size_t count, std::size_t size) {
  const auto worker = node.attach(Pinning::leave);
  if (!worker) {
    return worker.error();
  }
  std::vector<Session> sessions;
  while (sessions.size() < count) {
    const auto session = worker->connect(peer);
    if (const Status up = session ? session->flush_and_wait() : session.error(); !up) {
      return up;
    }
    sessions.push_back(*session);
  }
  const std::vector<std::byte> request(size);
  Status status;
  for (const Session& session : sessions) {
    const auto called =
        session.call(apps::echo_handler, request, [&](const Result<Message>& reply) {
          --count;
          status = reply ? status : reply.error();
        });
    if (!called) {
      return called.error();
    }
  }
  while (count != 0) {
    worker->poll_or_sleep();
  }
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + std::min(argc, 4));
  auto node = Node::start(argc - 3, argv + 3);
  const Status status =
      node ? fan_in(*node, words.at(0), std::stoul(words.at(1)), std::stoul(words.at(2)))
           : node.error();
  if (!status) {
    std::cerr << status.error().message() << '\n';
  }
  return status ? 0 : 1;
}
