#pragma once

#include <atomic>
#include <memory>

#include "discovery/handshake.hpp"
#include "slowpath/channel.hpp"

namespace railyard {

struct DiscoverySettings {
  std::optional<Digest> key{};
  VersionRange versions{};
  Duration connect_timeout{};
  Duration keepalive{};
  Duration peer_timeout{};
  Duration peer_expiry{};
  Duration reconnect_min{};
  Duration reconnect_max{};
  unsigned max_peers = 0;
};

class Peer;

/// What a peer's connection reports to. It must not destroy the peer from inside these.
class PeerObserver : Immovable {
 public:
  virtual NodeCard own_card(const pmd::Route& route) = 0;
  /// The peer has proved itself. An error turns it away.
  virtual Status on_proved(Peer& peer) = 0;
  /// Its card has come: first after the handshake, then after each ping.
  virtual void on_card(Peer& peer) = 0;
  virtual void on_signal(Peer& peer, ControlType type, std::uint32_t session) = 0;
  /// The last call.
  virtual void on_end(Peer& peer, const Error& reason) = 0;

 protected:
  PeerObserver() = default;
  ~PeerObserver() = default;
};

/// One discovery connection: the handshake, then pings, keepalives and word about sessions. Two
/// nodes that dial each other have two, so there is no tie to break. The slow path owns it.
class Peer : Immovable {
 public:
  /// A listener's socket has had its magic read.
  Peer(EventLoop& loop, const DiscoverySettings& settings, PeerObserver& observer, Side side,
       Fd socket, std::string address);

  [[nodiscard]] Side side() const { return side_; }
  /// What was dialled, or where it came from.
  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] bool established() const { return established_; }

  // Once established.

  [[nodiscard]] const NodeCard& card() const { return card_; }
  [[nodiscard]] const pmd::Route& route() const { return route_; }
  [[nodiscard]] const Handshake& handshake() const { return handshake_; }
  /// Workers set this when frames have come, which spares a probe.
  [[nodiscard]] const std::shared_ptr<std::atomic<bool>>& heard() const { return heard_; }
  /// Nothing has come on the channel for a round, or it is lost.
  [[nodiscard]] bool channel_silent() const { return probing_since_.has_value(); }

  void ping();
  void send_card();
  void signal(ControlType type, std::uint32_t session);
  void end(const Error& reason);

 private:
  void on_message(Bytes message);
  void shake_hands(Bytes message);
  void refuse(const Error& reason);
  void on_keepalive();

  EventLoop& loop_;
  const DiscoverySettings& settings_;
  PeerObserver& observer_;
  Side side_;
  std::string address_;
  Handshake handshake_;
  bool established_ = false;
  bool ended_ = false;
  NodeCard card_;
  pmd::Route route_;
  std::shared_ptr<std::atomic<bool>> heard_ = std::make_shared<std::atomic<bool>>(true);
  std::optional<Deadline> probing_since_;
  Channel channel_;
  Subscription timer_;
};

}  // namespace railyard
