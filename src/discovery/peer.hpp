#pragma once

#include <atomic>
#include <list>
#include <memory>

#include "discovery/handshake.hpp"
#include "discovery/liveness.hpp"
#include "slowpath/channel.hpp"

namespace railyard {

struct DiscoverySettings {
  ClusterKeys keys{};  ///< none with `no-auth`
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
  /// Its card has come: first after the handshake, then whenever it sends one.
  virtual void on_card(Peer& peer) = 0;
  virtual void on_signal(Peer& peer, ControlType type, std::uint32_t session) = 0;
  virtual void on_note(Peer& peer, Bytes note) = 0;
  /// Repeated while `channel_silent`.
  virtual void on_silence(Peer& peer) = 0;
  /// The last call.
  virtual void on_end(Peer& peer, const Error& reason) = 0;

 protected:
  PeerObserver() = default;
  ~PeerObserver() = default;
};

/// One discovery exchange: the handshake, then cards, keepalives and word about sessions. It
/// outlives a channel that fails, which the dialler replaces. Two nodes that dial each other have
/// two, so there is no tie to break. The slow path owns it.
class Peer : Immovable {
 public:
  /// A listener's socket has had its magic read. `patience` is for the handshake.
  Peer(EventLoop& loop, const DiscoverySettings& settings, PeerObserver& observer, Side side,
       Fd socket, std::string address, Duration patience);

  [[nodiscard]] Side side() const { return side_; }
  /// What was dialled, or where it came from.
  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] bool established() const { return established_; }

  // Once established.

  [[nodiscard]] const NodeCard& card() const { return card_; }
  [[nodiscard]] const pmd::Route& route() const { return route_; }
  [[nodiscard]] const Handshake& handshake() const { return handshake_; }
  /// Set by whoever sees a sign of its life on a rail.
  [[nodiscard]] const std::shared_ptr<std::atomic<bool>>& heard() const { return heard_; }
  /// Nothing has come on the channel for a round, or it is lost.
  [[nodiscard]] bool channel_silent() const { return silent_; }

  void ping();
  void send_card();
  void send_note(Bytes note);
  /// It may arrive twice.
  void signal(ControlType type, std::uint32_t session);
  /// For a listener: takes `socket` as its channel, if the request that came on it is good.
  [[nodiscard]] bool resume(const ResumeRequest& request, Fd& socket);
  /// `end`, but the other side is told why.
  void refuse(const Error& reason);
  void end(const Error& reason);

 private:
  struct Signal {
    std::uint64_t number;
    ControlType type;
    std::uint32_t session;
  };

  void open_channel(Fd socket);
  void on_message(Bytes message);
  void on_control(ControlType type, Decoder fields);
  void shake_hands(Bytes message);
  void learn_route();
  void limit_retries();
  NodeCard own_card();
  void take_card(NodeCard card);
  /// Dropped while the channel is lost.
  void send(Bytes message);

  void note_message();
  void on_round();
  void begin_search();
  void search();

  void on_channel_end(const Error& reason);
  void redial();
  void on_resumed();

  EventLoop& loop_;
  const DiscoverySettings& settings_;
  PeerObserver& observer_;
  Side side_;
  std::string address_;
  Handshake handshake_;
  bool established_ = false;
  bool ended_ = false;
  bool proof_is_stale_ = false;  ///< our card has changed since it was shown
  NodeCard card_;
  pmd::Route route_;
  /// Those that no answered probe has followed yet.
  std::list<Signal> unconfirmed_;
  std::uint64_t last_signal_ = 0;

  Liveness liveness_;
  std::shared_ptr<std::atomic<bool>> heard_ = std::make_shared<std::atomic<bool>>(false);
  bool spoke_ = false;  ///< on the channel, in this round
  bool silent_ = false;
  Deadline next_search_{};

  bool lost_ = false;  ///< `channel_` is closed, or is an attempt to resume
  Deadline dialled_at_{};
  Duration round_trip_{};
  std::unique_ptr<Channel> channel_;
  Subscription timer_;
  Subscription search_timer_;
};

/// Names a peer in its node. It is the exchange's name, told apart by side, since a node that
/// connects to itself has both.
inline std::uint64_t key_of(std::uint64_t exchange, Side side) {
  return side == Side::dialler ? exchange : ~exchange;
}
inline std::uint64_t key_of(const Peer& peer) {
  return key_of(peer.handshake().exchange(), peer.side());
}

}  // namespace railyard
