// A peer whose name no setting would allow. It pings the node at ADDRESS, which has no key, and
// stays until it is killed. Arguments: ADDRESS NAME.

#include <iostream>

#include "discovery/discovery.hpp"
#include "stream/wire.hpp"

int main(int argc, char** argv) try {
  using namespace railyard;
  using namespace std::chrono_literals;
  if (argc != 3) {
    throw std::runtime_error("usage: odd_peer ADDRESS NAME");
  }
  const VersionRange versions{wire::oldest_version, wire::newest_version};
  const DiscoverySettings settings{{}, versions, 1h, 1s, 1h, 1h, 1s, 1s, 1};
  NodeInfo node_info{.incarnation = 1,
                     .versions = versions,
                     .workers = 1,
                     .max_message_size = max_message_size,
                     .name = argv[2],
                     .address = argv[2]};
  const auto loop = EventLoop::create().value();
  std::optional<Discovery> discovery;
  PeerTable table([&](const std::shared_ptr<PeerEntry>& entry) { discovery->ping(entry); });
  discovery.emplace(*loop, settings, table,
                    listen_tcp(SocketAddress::parse("127.0.0.1").value()).value(),
                    DiscoveryHooks{.own_node_info = [&](const pmd::Route&) { return node_info; },
                                   .on_signal = [](Peer&, ControlType, std::uint32_t) {},
                                   .on_lost = [](Peer&, const Error&) {},
                                   .adopt = [](std::string_view, Fd) { return false; }});
  table.look_up(Endpoint::parse(argv[1], 0).value(), PeerTable::Age::fresh,
                [](const std::shared_ptr<PeerEntry>&, const Status& found) {
                  if (!found) {
                    std::cerr << found.error().message() << '\n';
                  }
                });
  for (const Deadline end = after(10min); Clock::now() < end;) {
    loop->run_once(1s);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
