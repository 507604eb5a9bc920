#pragma once

#include <map>

#include <railyard/worker.hpp>

#include "address_vector.hpp"
#include "completions.hpp"

namespace railyard::ofi {

/// Another endpoint. It lives as long as the one that has met it.
struct Peer {
  [[nodiscard]] const Session& session() const { return sessions.front(); }
  /// An operation with the peer has failed. If that was for its loss, no other entry need say so.
  void on_error_entry() { has_unconfirmed = has_unconfirmed && session().status(); }

  std::uint32_t source = 0;  ///< by which receives are directed at it
  /// Everything goes by the first. There is a second for a while if both sides dialled at once.
  std::vector<Session> sessions;
  /// What went by a session that this side has given up may still be on its way.
  bool is_moving = false;
  /// Why the last session ended, while there is none. It is not dialled again, since messages may
  /// be missing from the order, until it dials or its address is inserted anew.
  std::optional<Error> loss;
  /// A send has completed before the peer had it, and no error entry has cast doubt on that.
  bool has_unconfirmed = false;
  /// An acknowledgement would cost TCP a packet of its own, which is dearer than a longer copy.
  bool prefers_copies = false;
  /// A copy has had to queue since a send was last confirmed.
  bool is_behind = false;
  /// What its regions' keys stand for. An entry says "try again" while the peer is being asked.
  std::unordered_map<std::uint64_t, Result<Key>> keys;
};

/// Whether a session ended for this reason because one side closed its endpoint.
inline bool is_orderly(const Error& reason) {
  return reason.code() == Errc::closed || reason.code() == Errc::shut_down;
}

/// An endpoint's peers and its sessions with them, which open on first use.
class Peers {
 public:
  /// `name` is the endpoint's own.
  Peers(const Worker& worker, const Address& name, Completions& completions);

  int bind(AddressVector& addresses);
  [[nodiscard]] bool is_bound() const { return static_cast<bool>(addresses_); }
  void on_removed(const AddressVector& addresses, fi_addr_t index);

  /// Gives a peer that has either a session or a loss, or null if there is no such address. Only
  /// the worker's thread may call it.
  Peer* reach(fi_addr_t index) {
    Peer* const known = index < by_index_.size() ? by_index_[index] : nullptr;
    return known != nullptr && !known->sessions.empty() ? known : dial(index);
  }

  /// Ends an operation that went to the peer.
  void end(Peer& peer, Operation operation, const Status& status);
  /// Reports an operation that a session would not take, and gives what its call must return.
  ssize_t refuse(Peer& peer, Operation operation, const Error& error);

  /// Asks for confirmation of the sends that have completed without, as an endpoint closes.
  void flush(Deadline deadline, Progress& progress);
  [[nodiscard]] bool is_flushed() const { return flushes_ == 0; }

 private:
  Peer* dial(fi_addr_t index);
  Peer& named(std::string_view name);
  static Status join(Peer& peer, const Session& session);
  Status on_accept(const Session& session, std::string_view greeting);
  void move_to_second(Peer& peer);
  void on_down(Peer& peer, const Session& session);
  void report_end(const Error& reason, bool had_unconfirmed);

  const Worker& worker_;
  Completions& completions_;
  std::string greeting_;
  Use<AddressVector> addresses_;
  std::vector<Peer*> by_index_;
  std::map<std::string, Peer, std::less<>> by_name_;
  unsigned flushes_ = 0;
};

}  // namespace railyard::ofi
