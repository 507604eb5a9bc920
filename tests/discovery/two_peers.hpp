#pragma once

// Two nodes' discovery, with a relay between them that fails as networks do.

#include <functional>

#include "discovery/discovery.hpp"
#include "discovery/relay.hpp"

namespace railyard::test {

using namespace std::chrono_literals;

/// A node's discovery, and a record of what it reports.
struct Party : Immovable {
  Party(EventLoop& loop, DiscoverySettings given, const SocketAddress& place)
      : settings(std::move(given)) {
    Fd listener = must(listen_tcp(place));
    address = SocketAddress::local_of(listener);
    node_info.incarnation = static_cast<std::uint64_t>(Clock::now().time_since_epoch().count());
    discovery = std::make_unique<Discovery>(
        loop, settings, table, std::move(listener),
        DiscoveryHooks{.own_node_info =
                           [this](const pmd::Route&) {
                             ++infos_shown;
                             return node_info;
                           },
                       .on_signal = [this](Peer&, ControlType,
                                           std::uint32_t session) { signals.push_back(session); },
                       .on_lost = [this](Peer&, const Error& reason) { lost = reason; },
                       .adopt = [](std::string_view, Fd) { return false; },
                       .on_node_info = [this](Peer&) { ++later_infos; },
                       .on_silence =
                           [this](Peer& silent) {
                             ++silences;
                             if (rails_work) {
                               silent.activity()->note_frames();
                             }
                           },
                       .lane_evidence = [this](Peer&) { return lanes; }});
  }

  [[nodiscard]] Peer& peer() const {
    if (discovery->peers().size() != 1) {
      throw std::runtime_error(lost ? lost->message() : "there is not exactly one peer");
    }
    return *discovery->peers().begin()->second;
  }

  void reload(ClusterKeys keys) {
    settings.keys = std::move(keys);
    discovery->on_keys_changed();
  }

  DiscoverySettings settings;
  SocketAddress address;
  NodeInfo node_info{.versions = {1, 1}, .workers = 1, .max_message_size = max_message_size};
  bool rails_work = false;
  LaneEvidence lanes = LaneEvidence::inconclusive;
  unsigned infos_shown = 0;
  unsigned later_infos = 0;
  unsigned silences = 0;
  std::vector<std::uint32_t> signals;
  std::optional<Error> lost;
  PeerTable table{[this](const std::shared_ptr<PeerEntry>& entry) { discovery->ping(entry); }};
  std::unique_ptr<Discovery> discovery;
};

class TwoPeers : public testing::Test {
 protected:
  using State = Relay::State;

  void start() {
    const SocketAddress anywhere = SocketAddress::parse("127.0.0.3").value();
    listener.emplace(*loop, settings, anywhere);
    dialler.emplace(*loop, settings, anywhere);
    relay.emplace(*loop, listener->address);
  }
  void connect() {
    start();
    must(ping());
  }

  void until(const std::function<bool()>& condition) {
    for (const Deadline deadline = after(1min); !condition();) {
      if (Clock::now() > deadline) {
        throw std::runtime_error("timed out");
      }
      loop->run_once(1ms);
      relay->step();
    }
  }
  /// By the loop's clock, which is the one that the peers go by.
  void let_pass(Duration time) {
    until([this, end = loop->now() + time] { return loop->now() >= end; });
  }

  void begin_ping(const SocketAddress& to) {
    answer.reset();
    dialler->table.look_up({to.host(), to.port()}, PeerTable::Age::fresh,
                           [this](const std::shared_ptr<PeerEntry>& found, const Status& status) {
                             entry = found;
                             answer = status;
                           });
  }
  Status await_answer() {
    until([this] { return answer.has_value(); });
    return *answer;
  }
  Status ping() {
    begin_ping(relay->address());
    return await_answer();
  }

  void cut(State state) {
    relay->set(state);
    until([this] { return dialler->peer().channel_silent() && listener->peer().channel_silent(); });
  }
  void restore() {
    relay->set(State::open);
    until(
        [this] { return !dialler->peer().channel_silent() && !listener->peer().channel_silent(); });
  }
  void restart_listener() {
    const SocketAddress place = listener->address;
    listener.emplace(*loop, settings, place);
  }

  DiscoverySettings settings{.keys = {Digest{std::byte{1}}},
                             .versions = {1, 1},
                             .connect_timeout = 1h,
                             .keepalive = 20ms,
                             .peer_timeout = 1h,
                             .peer_expiry = 1h,
                             .reconnect_min = 1ms,
                             .reconnect_max = 1ms,
                             .max_peers = 8};
  std::unique_ptr<EventLoop> loop = must(EventLoop::create());
  std::optional<Status> answer;
  std::shared_ptr<PeerEntry> entry;
  std::optional<Party> listener;
  std::optional<Party> dialler;
  std::optional<Relay> relay;
};

}  // namespace railyard::test
