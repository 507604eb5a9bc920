#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "discovery/node_info.hpp"

namespace railyard {

/// What discovery found at an address.
struct DiscoveryResult {
  NodeInfo node_info;
  std::uint64_t exchange = 0;
};

/// One address in the peer table. Holding it keeps it there. Any thread may use it.
class PeerEntry : Immovable {
 public:
  using Waiter = Function<void(const std::shared_ptr<PeerEntry>&, const Status&)>;

  explicit PeerEntry(Endpoint endpoint) : endpoint_(std::move(endpoint)) {}

  [[nodiscard]] const Endpoint& endpoint() const { return endpoint_; }
  /// What the latest ping found, unless the peer has been lost since.
  [[nodiscard]] std::optional<DiscoveryResult> result() const;
  /// Notes which run of the peer a worker is speaking to; true if it last spoke to another.
  bool restarted_for(unsigned worker, std::uint64_t incarnation);
  [[nodiscard]] bool is_urgent() const { return urgent_; }

 private:
  friend class PeerTable;

  const Endpoint endpoint_;
  mutable std::mutex mutex_;
  std::optional<DiscoveryResult> result_;
  std::vector<Waiter> waiters_;  ///< not empty exactly while a ping is under way
  bool used_ = true;
  std::atomic<bool> urgent_ = false;
  std::map<unsigned, std::uint64_t> incarnations_;
};

/// The peers that this node has asked for, by address. Any thread may look one up; the slow path
/// does the pings and reports on them.
class PeerTable : Immovable {
 public:
  /// An `urgent` look-up is fresh, and cuts short the wait that earlier failures have earned.
  enum class Age : std::uint8_t { any, fresh, urgent };

  /// `request_ping` is called, on the thread that looks, once for all who then wait.
  explicit PeerTable(Function<void(std::shared_ptr<PeerEntry>)> request_ping);
  ~PeerTable();

  /// `waiter` runs exactly once: in this call if the answer is known, or else on the thread that
  /// settles the ping or closes the table. A small EFA NID leads to its host's entry, so one ping
  /// serves all of a node's NIDs.
  void look_up(const Endpoint& endpoint, Age age, PeerEntry::Waiter waiter);

  /// Sets, for each EFA net, the address whose first two octets complete its small NIDs. Any other
  /// net uses the host's primary address.
  void set_efa_prefixes(std::vector<std::pair<Net, SocketAddress>> prefixes);

  /// Updates the entry in place, and answers those who wait.
  static void settle(const std::shared_ptr<PeerEntry>& entry, Result<DiscoveryResult> result);
  /// Fails those who wait, but keeps the result: the peer may still be there.
  static void fail_waiters(const std::shared_ptr<PeerEntry>& entry, const Error& reason);
  static void invalidate(PeerEntry& entry);
  /// Removes the entry if nobody but the caller has held or asked for it since the last call.
  bool expire(const std::shared_ptr<PeerEntry>& entry);
  /// Fails every look-up, present and future.
  void close();

 private:
  struct Entries;

  std::optional<SocketAddress> efa_prefix_on(Net net);
  void look_up_small_nid(const Endpoint& endpoint, Age age, PeerEntry::Waiter waiter);
  void look_up_entry(const Endpoint& endpoint, Age age, PeerEntry::Waiter waiter);

  std::unique_ptr<Entries> entries_;
  Function<void(std::shared_ptr<PeerEntry>)> request_ping_;
};

}  // namespace railyard
