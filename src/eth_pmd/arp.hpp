#pragma once

#include <map>

#include "eth_pmd/nic.hpp"

namespace railyard::eth {

/// Resolves addresses by RFC 826, on the slow path. It remembers only the neighbours that it has
/// asked for.
class Arp : Immovable {
 public:
  explicit Arp(Nic& nic) : nic_(nic) {}

  /// Gives nothing unless `ask` has had an answer lately.
  [[nodiscard]] std::optional<rte_ether_addr> find(Ip ip) const;
  /// Sends a request, unless it has just done so.
  void ask(Ip ip, Deadline now);
  /// Tells switches and neighbours that the address is now on this port.
  void announce();
  void on_packet(const rte_mbuf& packet);
  void expire(Deadline now);

 private:
  struct Neighbour {
    std::optional<rte_ether_addr> mac;
    Deadline asked_at;
  };

  void send(std::uint16_t operation, const Endpoint& to);

  Nic& nic_;
  std::map<Ip, Neighbour> neighbours_;
  bool warned_of_duplicate_ = false;
};

}  // namespace railyard::eth
