#pragma once

#include <list>
#include <unordered_map>

#include "discovery/doorway.hpp"
#include "discovery/peer.hpp"
#include "discovery/peer_table.hpp"

namespace railyard {

/// What discovery needs from the rest of its node, on the slow path.
struct DiscoveryHooks {
  Function<NodeCard(const pmd::Route&)> own_card;
  Function<void(Peer&, ControlType, std::uint32_t session)> on_signal;
  /// An established peer has gone.
  Function<void(Peer&, const Error&)> on_lost;
  /// A connection to the discovery port that is not for discovery. False if it is for nothing.
  Function<bool(std::string_view magic, Fd)> adopt;
  /// A card after the peer's first. It may be empty.
  Function<void(Peer&)> on_card{};
  /// Called again and again while the peer's channel is silent or lost. If the peer can be reached
  /// in some other way, set its `heard`. It may be empty.
  Function<void(Peer&)> on_silence{};
  /// Connects to the node with a large EFA NID. The answer comes later. Needed only for those.
  Function<Result<std::unique_ptr<pmd::Attempt>>(const Nid&, Function<void(Result<Fd>)>)>
      open_stream{};
  /// It may be empty.
  Function<void(Peer&, Bytes note)> on_note{};
};

/// Answers on the discovery port, dials for the peer table, and keeps the peers that result. The
/// slow path owns it.
class Discovery : PeerObserver {
 public:
  Discovery(EventLoop& loop, const DiscoverySettings& settings, PeerTable& table, Fd listener,
            DiscoveryHooks hooks);
  virtual ~Discovery() = default;

  /// Settles the entry, in time.
  void ping(const std::shared_ptr<PeerEntry>& entry);
  /// Takes the far end of a peer's `open_stream`.
  void accept_stream(Fd socket, std::string origin) {
    doorway_.receive(std::move(socket), std::move(origin));
  }
  /// Sends this node's card to every established peer.
  void announce_card();
  /// Null if it has gone.
  [[nodiscard]] Peer* find(std::uint64_t key) const;
  [[nodiscard]] const std::unordered_map<std::uint64_t, Peer*>& peers() const {
    return established_;
  }

  [[nodiscard]] std::uint64_t pings() const { return pings_; }
  [[nodiscard]] std::uint64_t refusals() const { return refusals_; }
  void note_refusal() { ++refusals_; }

 private:
  /// The slow path's side of a table entry.
  struct Dial {
    std::shared_ptr<PeerEntry> entry;
    Peer* peer = nullptr;
    bool awaited = false;
    std::vector<SocketAddress> untried;
    std::unique_ptr<pmd::Attempt> stream;
    unsigned failures = 0;
    Deadline not_before{};
    Subscription timer;  ///< until the next dial, or for the answer to a ping
    Subscription expiry;
  };
  struct Connection {
    std::unique_ptr<Peer> peer;
    Dial* dial = nullptr;
    bool introduced = false;             ///< its first card has come
    std::list<Peer*>::iterator place{};  ///< while it is among `strangers_`
  };

  NodeCard own_card(const pmd::Route& route) override { return hooks_.own_card(route); }
  Status on_proved(Peer& peer) override;
  void on_card(Peer& peer) override;
  void on_signal(Peer& peer, ControlType type, std::uint32_t session) override;
  void on_note(Peer& peer, Bytes note) override;
  void on_silence(Peer& peer) override;
  void on_end(Peer& peer, const Error& reason) override;

  void on_visitor(std::string_view magic, Fd socket, const std::string& address);
  void resume(Fd socket);
  Peer& add(Side side, Fd socket, std::string address, Dial* dial);
  void ping_again(Dial& dial);
  [[nodiscard]] Duration patience_for(const Dial* dial) const;
  void resolve_host(Dial& dial);
  void dial_large_nid(Dial& dial);
  void dial_next(Dial& dial, Error last_error);
  void give_up(Dial& dial, const Error& reason);
  void review_expiry(Dial& dial);

  EventLoop& loop_;
  const DiscoverySettings& settings_;
  PeerTable& table_;
  DiscoveryHooks hooks_;
  std::unordered_map<const PeerEntry*, Dial> dials_;
  std::unordered_map<const Peer*, Connection> connections_;
  std::unordered_map<std::uint64_t, Peer*> established_;  ///< by `key_of`
  std::list<Peer*> strangers_;                            ///< came to us and are not proved yet
  std::uint64_t pings_ = 0;
  std::uint64_t refusals_ = 0;
  Doorway doorway_;
};

}  // namespace railyard
