#pragma once

#include <list>
#include <memory>

#include "discovery/handshake.hpp"
#include "discovery/liveness.hpp"
#include "discovery/peer_activity.hpp"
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
  unsigned probes_per_round = 128;  ///< of idle peers, in each `keepalive`
};

class Peer;

/// What a peer's connection reports to. It must not destroy the peer from inside these.
class PeerObserver : Immovable {
 public:
  virtual NodeInfo own_node_info(const pmd::Route& route) = 0;
  /// Finds the established peer that dialled this node in that exchange, if there is one.
  virtual Peer* find_dialler(std::uint64_t exchange) = 0;
  virtual std::size_t count_peers() = 0;
  /// The peer has proved itself. An error turns it away.
  virtual Status on_proved(Peer& peer) = 0;
  /// The peer's node info has come, as it does with the handshake and after each change.
  virtual void on_node_info(Peer& peer) = 0;
  virtual void on_signal(Peer& peer, ControlType type, std::uint32_t session) = 0;
  virtual void on_note(Peer& peer, Bytes note) = 0;
  /// Runs repeatedly while the peer's `channel_silent` is true.
  virtual void on_silence(Peer& peer) = 0;
  virtual LaneEvidence lane_evidence(Peer& peer) = 0;
  /// The peer has ended, and no call follows this one.
  virtual void on_end(Peer& peer, const Error& reason) = 0;

 protected:
  PeerObserver() = default;
  ~PeerObserver() = default;
};

/// One discovery exchange: the handshake, then node info, keepalives and word about sessions. It
/// outlives a channel that fails, which the dialler replaces. Two nodes that dial each other have
/// two, so there is no tie to break. The slow path owns it.
class Peer : Immovable {
 public:
  /// On the listener's side, the socket's magic has been read. `timeout` limits the handshake.
  Peer(EventLoop& loop, const DiscoverySettings& settings, PeerObserver& observer, Side side,
       Fd socket, std::string address, Duration timeout);
  ~Peer();

  [[nodiscard]] Side side() const { return side_; }
  /// The address that was dialled, or that the peer came from.
  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] bool established() const { return established_; }
  /// Whether the other end closed the connection in the handshake and gave no reason, as a crowded
  /// node does, or a load balancer when the replica that it chose is down.
  [[nodiscard]] bool hung_up() const { return hung_up_; }
  /// Whether its connection turned out to resume an earlier peer, which has taken it.
  [[nodiscard]] bool handed_over() const { return !channel_; }

  // These need an established peer.

  [[nodiscard]] const NodeInfo& node_info() const { return node_info_; }
  [[nodiscard]] const pmd::Route& route() const { return route_; }
  /// Whether no proxy, tunnel or address translation lies between the two sides.
  [[nodiscard]] bool direct() const { return direct_; }
  [[nodiscard]] const Handshake& handshake() const { return handshake_; }
  [[nodiscard]] const std::shared_ptr<PeerActivity>& activity() const { return activity_; }
  /// Whether the channel is lost, or nothing has come on it for one `keepalive`.
  [[nodiscard]] bool channel_silent() const { return silent_; }

  /// The peer's slow path has just shown or answered a ticket.
  void note_answer() { liveness_.on_answer(loop_.now()); }
  /// The peer's end of a lane has closed.
  void note_closed_lane() { liveness_.on_closed_lane(loop_.now()); }

  void ping();
  void send_node_info();
  void send_note(Bytes note);
  /// Tells the peer something about a session. The signal may arrive twice.
  void signal(ControlType type, std::uint32_t session);
  /// Shows the peer which keys this node now holds, and soon ends it if it shares none of them.
  void on_keys_changed();
  /// Tells the other side the reason, and then ends.
  void refuse(const Error& reason);
  void end(const Error& reason);

 private:
  struct Signal {
    std::uint64_t number;
    ControlType type;
    std::uint32_t session;
  };

  Channel::Callbacks channel_callbacks();
  void open_channel(Fd socket);
  void on_message(Bytes message);
  void on_refusal(const Error& reason);
  void on_control(ControlType type, Decoder fields);

  void on_listeners_hello(Bytes message);
  void on_diallers_hello(Bytes message);
  void on_secured(const Digest& secret);
  void introduce();
  void on_introduction(Bytes encoded);
  void learn_route();
  void limit_retries();
  NodeInfo own_node_info();
  void take_node_info(NodeInfo node_info);
  /// Sends on the channel, or drops the message while that is lost.
  void send(Bytes message);
  void say_goodbye();

  void send_keys();
  void review_keys();

  void note_message();
  void send_keepalive(ControlType type, std::uint64_t signals);
  void review_rest(Duration asked);
  void wake();
  void probe();
  /// Returns false if the peer has ended.
  bool review_life();
  void on_keepalive();
  void begin_search();
  void search();

  void on_channel_end(const Error& reason);
  void lose_channel(const Error& reason);
  void suspect_exit(const Error& sign);
  void redial();
  void hand_over(std::uint64_t exchange);
  void on_resumed();

  EventLoop& loop_;
  const DiscoverySettings& settings_;
  PeerObserver& observer_;
  Side side_;
  std::string address_;
  Handshake handshake_;
  bool established_ = false;
  bool ended_ = false;
  bool hung_up_ = false;
  bool node_info_is_stale_ = false;  ///< our node info has changed since it was shown
  NodeInfo node_info_;
  pmd::Route route_;
  /// Both sides see the same two ends, so no proxy can be between them.
  bool direct_ = false;
  /// The signals that no answered probe has followed yet, which a resume sends again.
  std::list<Signal> unconfirmed_;
  std::uint64_t last_signal_ = 0;

  Buffer key_proofs_;  ///< the peer's latest
  Subscription key_task_;
  std::optional<Subscription> key_timer_;  ///< runs while the two sides share no key

  Liveness liveness_;
  std::shared_ptr<PeerActivity> activity_;
  Duration own_rest_{};   ///< the rest that this side last asked for
  bool resting_ = false;  ///< `timer_` ends the rest, and no round is under way
  bool spoke_ = false;    ///< on the channel, in this round
  bool silent_ = false;
  Deadline last_message_{};
  Deadline next_search_{};
  Error sign_of_exit_ = Errc::unreachable;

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
