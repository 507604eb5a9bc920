// soak_node PEER,PEER... [SETTINGS]: one node of tools/soak. With each peer it keeps one lasting
// conversation, and one after another that are brief. It obeys these bytes of its input:
//   r  print a line of JSON, with a report for each peer
//   w  wind up the conversations, and print a line once they have ended
// At the end of its input it waits for all its sessions to end, and shuts down.

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <list>
#include <sstream>

#include <nlohmann/json.hpp>

#include "soak/conversation.hpp"
#include "soak/serve.hpp"

namespace railyard::soak {
namespace {

constexpr std::uint64_t brief_length = 50;
constexpr int longest_wait_ms = 1000;

struct Series {
  std::string peer;
  std::uint64_t length;
  Tally tally{};
  std::optional<Conversation> current{};
};

void report(const std::list<Series>& all) {
  nlohmann::json line;
  for (const auto& [peer, length, tally, current] : all) {
    line[peer][length == brief_length ? "brief" : "lasting"] = {
        {"operations", tally.operations},
        {"bytes", tally.bytes},
        {"turns", std::ranges::min(tally.turns)},
        {"finished", tally.finished},
        {"lost", tally.lost}};
  }
  std::cout << line << '\n' << std::flush;
}

/// Says whether any conversation goes on.
bool step(Node& node, const Worker& worker, std::list<Series>& all, bool winding_up) {
  for (auto& [peer, length, tally, current] : all) {
    if (current && winding_up) {
      current->wind_up();
    }
    if (current && !current->step()) {
      current.reset();
    }
    if (!current && !winding_up) {
      current.emplace(node, worker, peer, length, tally);
    }
  }
  return std::ranges::any_of(all, [](const Series& series) { return series.current.has_value(); });
}

void run(const std::string& peers, const Config& config) {
  Node node = must(Node::start(config));
  const Worker worker = must(node.attach(Pinning::leave));
  serve(node, worker);
  std::list<Series> all;
  std::istringstream list(peers);
  for (std::string peer; std::getline(list, peer, ',');) {
    all.emplace_back(peer, UINT64_MAX);
    all.emplace_back(peer, brief_length);
  }

  bool winding_up = false;
  bool talking = true;
  for (char command = 0;;) {
    if (talking && !step(node, worker, all, winding_up)) {
      talking = false;
      report(all);
    }
    const bool idle = worker.poll() == 0 && worker.prepare_wait();
    std::array<pollfd, 2> waits{{{STDIN_FILENO, POLLIN, 0}, {worker.fd(), POLLIN, 0}}};
    if (::poll(waits.data(), waits.size(), idle ? longest_wait_ms : 0) <= 0 ||
        waits[0].revents == 0) {
      continue;
    }
    if (::read(STDIN_FILENO, &command, 1) != 1) {
      break;
    }
    winding_up |= command == 'w';
    if (command == 'r') {
      report(all);
    }
  }
  // A session from a peer that was killed can last until peer-timeout, with replies that then fail.
  while (must(node.status()).workers.front().sessions != 0) {
    worker.poll_or_sleep(after(std::chrono::milliseconds(longest_wait_ms)));
  }
  must(node.shutdown(after(std::chrono::seconds(30))));
}

}  // namespace
}  // namespace railyard::soak

int main(int argc, char** argv) try {
  using namespace railyard;
  soak::require(argc > 1, "usage: soak_node PEER,PEER... [SETTINGS]");
  soak::run(argv[1], soak::must(Config::from_arguments(argc - 1, argv + 1)));
} catch (const std::exception& error) {
  railyard::soak::give_up(error.what());
}
