#pragma once

#include <deque>
#include <list>
#include <unordered_map>

#include "discovery/listener.hpp"
#include "discovery/peer.hpp"
#include "discovery/peer_table.hpp"
#include "slowpath/dialler.hpp"

namespace railyard {

/// What discovery needs from the rest of its node, on the slow path.
struct DiscoveryHooks {
  Function<NodeInfo(const pmd::Route&)> own_node_info;
  Function<void(Peer&, ControlType, std::uint32_t session)> on_signal;
  /// An established peer has gone.
  Function<void(Peer&, const Error&)> on_lost;
  /// Takes a connection to the discovery port that is not for discovery. It returns false if
  /// nothing has a use for the connection.
  Function<bool(std::string_view magic, Fd)> adopt;
  /// The peer has sent its node info again. This hook may be empty.
  Function<void(Peer&)> on_node_info{};
  /// Runs repeatedly while the peer's connection is silent or lost, and should call the peer's
  /// `note_answer` if it can be reached in some other way. This hook may be empty.
  Function<void(Peer&)> on_silence{};
  /// Connects to the node with a large EFA NID, and answers later. Only such NIDs need this hook.
  Function<Result<std::unique_ptr<pmd::Attempt>>(const Nid&, Function<void(Result<Fd>)>)>
      open_stream{};
  /// A driver of the peer has sent a note to ours. This hook may be empty.
  Function<void(Peer&, Bytes note)> on_note{};
  /// Asked while the peer's connection is lost. This hook may be empty.
  Function<LaneEvidence(Peer&)> lane_evidence{};
};

/// Answers on the discovery port, dials for the peer table, and keeps the peers that result. The
/// slow path owns it.
class Discovery : PeerObserver {
 public:
  Discovery(EventLoop& loop, const DiscoverySettings& settings, PeerTable& table, Fd listener,
            DiscoveryHooks hooks);
  virtual ~Discovery() = default;

  /// Pings the entry's address, and settles the entry with the answer or the failure.
  void ping(const std::shared_ptr<PeerEntry>& entry);
  /// Takes the far end of a peer's `open_stream`.
  void accept_stream(Fd socket, std::string origin) {
    listener_.receive(std::move(socket), std::move(origin));
  }
  /// Sends this node's node info to every established peer.
  void announce_node_info();
  /// Follows a change of the keys in the settings.
  void on_keys_changed();
  /// Finds an established peer by its `key_of`. Null if it has gone.
  [[nodiscard]] Peer* find(std::uint64_t key) const;
  [[nodiscard]] const std::unordered_map<std::uint64_t, Peer*>& peers() const {
    return established_;
  }

  [[nodiscard]] std::uint64_t pings() const { return pings_; }
  [[nodiscard]] std::uint64_t refusals() const { return refusals_; }
  void note_refusal() { ++refusals_; }

 private:
  /// The slow path's state for one address of the peer table.
  struct Target {
    std::shared_ptr<PeerEntry> entry;
    Peer* peer = nullptr;
    bool awaited = false;
    std::vector<Dialler::Way> untried;
    Dialler::Way last_way{};
    unsigned hang_ups = 0;  ///< since its name was resolved
    std::unique_ptr<Dialler> dialler;
    Subscription widening;
    std::unique_ptr<pmd::Attempt> stream;
    unsigned failures = 0;
    Deadline not_before{};
    Subscription timer;  ///< until the next dial, or for a connection or the answer to a ping
    Subscription expiry;
  };
  struct Connection {
    std::unique_ptr<Peer> peer;
    Target* target = nullptr;
    bool has_node_info = false;          ///< from the handshake
    std::list<Peer*>::iterator place{};  ///< while it is among `unproved_`
  };

  NodeInfo own_node_info(const pmd::Route& route) override { return hooks_.own_node_info(route); }
  Peer* find_dialler(std::uint64_t exchange) override;
  std::size_t count_peers() override { return established_.size(); }
  Status on_proved(Peer& peer) override;
  void on_node_info(Peer& peer) override;
  void on_signal(Peer& peer, ControlType type, std::uint32_t session) override;
  void on_note(Peer& peer, Bytes note) override;
  void on_silence(Peer& peer) override;
  LaneEvidence lane_evidence(Peer& peer) override;
  void on_end(Peer& peer, const Error& reason) override;

  void on_connection(std::string_view magic, Fd socket, const std::string& address);
  Peer& add(Side side, Fd socket, std::string address, Target* target);
  void ping_again(Target& target);
  [[nodiscard]] Duration timeout_for(const Target* target) const;
  void back_off(Target& target);
  void queue_dial(Target& target);
  void defer_next_dial();
  void resolve_host(Target& target);
  void dial_large_nid(Target& target);
  void dial(Target& target);
  static void add_ways_by_siblings(Target& target);
  void on_dialled(Target& target, Result<Fd> socket, std::size_t way);
  void on_handshake_failed(Target& target, const Peer& peer, const Error& reason);
  void give_up_dialling(Target& target, const Error& reason);
  void give_up(Target& target, const Error& reason);
  void review_expiry(Target& target);

  EventLoop& loop_;
  const DiscoverySettings& settings_;
  PeerTable& table_;
  DiscoveryHooks hooks_;
  std::unordered_map<const PeerEntry*, Target> targets_;
  std::unordered_map<const Peer*, Connection> connections_;
  std::unordered_map<std::uint64_t, Peer*> established_;  ///< by `key_of`
  std::list<Peer*> unproved_;                             ///< accepted, and still in the handshake
  std::deque<Target*> to_dial_;
  Subscription next_dial_;
  std::uint64_t pings_ = 0;
  std::uint64_t refusals_ = 0;
  DiscoveryListener listener_;
};

}  // namespace railyard
