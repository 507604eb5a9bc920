// crowd PORT PEERS SESSIONS [SETTING...]: many peers of one node, in one process.
//
// The node must listen on all of loopback. Each peer dials another address of 127.1.0.0/16, and so
// has a handshake, a secret, keepalives and lanes of its own. It obeys these bytes of its input,
// and answers each with a line of JSON:
//   c  open all the sessions at once, spread over the peers
//   e  call the echo of railyardd on each one that is up

#include <poll.h>

#include <iostream>
#include <map>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <railyard/railyard.hpp>

#include "base/descriptors.hpp"
#include "bench/timing.hpp"
#include "common/service.hpp"

namespace railyard::bench {
namespace {

constexpr Duration patience = std::chrono::minutes(2);
constexpr std::size_t most_calls = 256;
constexpr unsigned most_peers = 250 * 256;

class Crowd {
 public:
  explicit Crowd(const Config& config)
      : node_(must(Node::start(config))), worker_(must(node_.attach(Pinning::leave))) {
    worker_.on_session([this](const Session& session, SessionEvent event) {
      if (event == SessionEvent::up || event == SessionEvent::down) {
        count(session.status());
      }
    });
  }

  nlohmann::json connect(std::string_view port, unsigned peers, unsigned sessions) {
    const Deadline start = Clock::now();
    for (unsigned index = 0; index < sessions; ++index) {
      const unsigned peer = index % peers;
      sessions_.push_back(
          must(worker_.connect(fmt::format("127.1.{}.{}:{}", peer / 250, peer % 250 + 1, port))));
    }
    return report(start, sessions);
  }

  nlohmann::json echo() {
    const Deadline start = Clock::now();
    std::erase_if(sessions_, [](const Session& session) { return !session.status(); });
    for (std::size_t index = 0; index < sessions_.size(); ++index) {
      await(index - std::min(index, most_calls));
      must(sessions_[index].call(
          apps::echo_handler, as_bytes("here?"),
          [this](const Result<Message>& reply) { count(reply ? Status() : reply.error()); }));
    }
    return report(start, sessions_.size());
  }

  /// Serves the sessions until there is one. Nothing, at the end of the input.
  std::optional<char> next_order() {
    std::array<pollfd, 2> sources{{{STDIN_FILENO, POLLIN, 0}, {worker_.fd(), POLLIN, 0}}};
    while (sources[0].revents == 0) {
      ::poll(sources.data(), sources.size(),
             worker_.poll() == 0 && worker_.prepare_wait() ? -1 : 0);
    }
    char order = 0;
    return ::read(STDIN_FILENO, &order, 1) == 1 ? std::optional(order) : std::nullopt;
  }

 private:
  void count(const Status& outcome) {
    ++outcomes_;
    if (!outcome) {
      // Without the address, which differs for each peer.
      const std::string_view detail = outcome.error().detail();
      ++failures_[std::string(detail.substr(detail.rfind(": ") + 1))];
    }
  }

  /// It sleeps when it can, since the node and the traffic that is measured need the cores.
  void await(std::size_t outcomes) {
    for (const Deadline limit = after(patience); outcomes_ < outcomes;) {
      if (Clock::now() > limit) {
        throw std::runtime_error(fmt::format("only {} of {} have ended", outcomes_, outcomes));
      }
      if (pollfd work{worker_.fd(), POLLIN, 0}; worker_.poll() == 0 && worker_.prepare_wait()) {
        ::poll(&work, 1, 1000);
      }
    }
  }

  nlohmann::json report(Deadline start, std::size_t outcomes) {
    await(outcomes);
    outcomes_ = 0;
    return {{"seconds", in_seconds(Clock::now() - start)},
            {"up", std::ranges::count_if(sessions_, &Status::has_value, &Session::status)},
            {"failures", std::exchange(failures_, {})}};
  }

  std::size_t outcomes_ = 0;
  std::map<std::string, unsigned> failures_;
  Node node_;
  Worker worker_;
  std::vector<Session> sessions_;
};

}  // namespace
}  // namespace railyard::bench

int main(int argc, char** argv) try {
  using namespace railyard;
  const auto peers = argc < 4 ? 0 : static_cast<unsigned>(std::stoul(argv[2]));
  if (peers == 0 || peers > bench::most_peers) {
    throw std::runtime_error(
        "usage: crowd PORT PEERS SESSIONS [SETTING...], with 1 to 64000 peers");
  }
  raise_descriptor_limit();
  const auto sessions = static_cast<unsigned>(std::stoul(argv[3]));
  bench::Crowd crowd(test::must(Config::from_arguments(argc - 3, argv + 3)));
  std::cout << "{}\n" << std::flush;
  while (const auto order = crowd.next_order()) {
    std::cout << (order == 'c' ? crowd.connect(argv[1], peers, sessions) : crowd.echo()) << '\n'
              << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
