#include "perf/own_peer.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "base/codec.hpp"
#include "base/errors.hpp"
#include "base/net_spec.hpp"
#include "perf/server.hpp"

namespace railyard::perf {
namespace {

constexpr int exit_wait_ms = 5000;
constexpr std::size_t longest_report = 4096;

/// The same settings, but for those that two nodes cannot share.
Result<Config> settings_for_peer(const Config& ours) {
  for (const RailSpec& spec : parse_net_spec(ours.get("net")).value_or(std::vector<RailSpec>())) {
    if (spec.net.traits().on_eal_port) {
      return fail(Errc::bad_config,
                  "a second process cannot share a DPDK port; start railyardd on another, and give "
                  "its address as PEER");
    }
  }
  Config config = ours;
  for (const char* const name : {"name", "advertise", "metrics"}) {
    config.unset(name);
  }
  const auto listen = Endpoint::parse(ours.get("listen"), 0);
  if (auto set =
          listen ? config.set("listen", Endpoint{listen->host, 0}.to_string()) : listen.error();
      !set) {
    return set.error();
  }
  std::vector<std::string> eal = ours.eal_arguments();
  for (std::size_t index = 0; index < eal.size(); ++index) {
    if (eal[index].starts_with("--file-prefix=") ||
        (index > 0 && eal[index - 1] == "--file-prefix")) {
      eal[index] += "-peer";
    }
  }
  config.set_eal_arguments(eal);
  return config;
}

/// An error code or 0, then the error's text or the node's address.
void report(const Fd& socket, const Result<std::string>& outcome) {
  Encoder encoder;
  encoder.put(outcome ? Errc{} : outcome.error().code());
  encoder.append(as_bytes(outcome ? *outcome : outcome.error().detail()));
  ::send(socket.get(), encoder.bytes().data(), encoder.bytes().size(), MSG_NOSIGNAL);
}

/// Serves until the parent hangs up.
void serve(const Config& config, const Fd& socket) {
  auto node = Node::start(config);
  if (!node) {
    report(socket, node.error());
    return;
  }
  Server server(*node);
  const Status launched = node->launch([&](const Worker& worker) { server.install(worker); });
  report(socket, launched ? Result<std::string>(node->address()) : launched.error());
  char nothing = 0;
  TEMP_FAILURE_RETRY(::recv(socket.get(), &nothing, 1, 0));
  (void)node->shutdown(Clock::now());  // its only client is done
}

}  // namespace

Result<std::string> OwnPeer::start(const Config& config) {
  const auto peer_config = settings_for_peer(config);
  if (!peer_config) {
    return peer_config.error();
  }
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return system_error("create a socket pair");
  }
  socket_.reset(ends[0]);
  Fd child_end(ends[1]);
  child_ = ::fork();
  if (child_ < 0) {
    return system_error("start the second process");
  }
  if (child_ == 0) {
    socket_.reset();
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);  // had the parent died already, the socket would say so
    (void)std::signal(SIGINT, SIG_IGN);  // Ctrl-C reaches both, and the parent ends the test
    try {
      serve(*peer_config, child_end);
    } catch (const std::exception& exception) {
      report(child_end, Error(Errc::system, exception.what()));
    }
    ::_exit(0);
  }
  child_end.reset();

  std::array<char, longest_report> text{};
  const ssize_t size = TEMP_FAILURE_RETRY(::recv(socket_.get(), text.data(), text.size(), 0));
  if (size <= 0) {
    return fail(Errc::system, "the second process ended before it was ready");
  }
  std::string rest(text.data() + 1, text.data() + size);
  if (text[0] != 0) {
    return Error(static_cast<Errc>(text[0]), std::move(rest));
  }
  return rest;
}

OwnPeer::~OwnPeer() {
  if (child_ > 0) {
    ::shutdown(socket_.get(), SHUT_WR);
    pollfd hang_up{.fd = socket_.get(), .events = POLLRDHUP, .revents = 0};
    ::poll(&hang_up, 1, exit_wait_ms);
    ::kill(child_, SIGKILL);
    TEMP_FAILURE_RETRY(::waitpid(child_, nullptr, 0));
  }
}

}  // namespace railyard::perf
