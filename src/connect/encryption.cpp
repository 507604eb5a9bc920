#include "connect/encryption.hpp"

#include <algorithm>

namespace railyard {
namespace {

bool is_tcp_on_loopback(const Nid& rail) {
  const auto address = SocketAddress::parse(rail.address);
  return rail.net.traits().on_interface && address && address->is_loopback();
}

}  // namespace

bool may_go_in_clear(const Settings& settings, const Peer& peer, std::initializer_list<Nid> rails) {
  // A tunnel between two hosts may have a loopback address at each end.
  return (!settings.encrypt && peer.node_info().allows_clear) ||
         (peer.direct() && std::ranges::all_of(rails, is_tcp_on_loopback));
}

std::optional<pmd::LaneKeys> lane_keys(const Ticket& ticket, const Digest& secret, Side side) {
  if (ticket.in_clear != 0) {
    return std::nullopt;
  }
  const Digest outward = authenticate(secret, "connector's lane", {bytes_of(ticket)});
  const Digest inward = authenticate(secret, "acceptor's lane", {bytes_of(ticket)});
  return side == Side::dialler ? pmd::LaneKeys{outward, inward} : pmd::LaneKeys{inward, outward};
}

}  // namespace railyard
