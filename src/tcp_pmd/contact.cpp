#include "tcp_pmd/contact.hpp"

namespace railyard::tcp {
namespace {

/// The zone in a link-local NID is the peer's name for the link, so ours takes its place.
std::optional<SocketAddress> address_of(const Nid& nid, std::uint16_t port, const Interface& from) {
  const auto address = SocketAddress::parse(nid.address.substr(0, nid.address.find('%')), port);
  return address && !address->is_wildcard() && port != 0
             ? std::optional(address->with_zone(from.index))
             : std::nullopt;
}

}  // namespace

Buffer Contact::encode() const { return Encoder().put(kind).put(port).put(pinned_port).take(); }

Contact Contact::decode(Bytes metadata) {
  Decoder decoder(metadata);
  const Contact contact{.kind = decoder.get<Kind>(),
                        .port = decoder.get<std::uint16_t>(),
                        .pinned_port = decoder.get<std::uint16_t>()};
  return decoder.ok() && contact.kind <= Kind::own_port ? contact : Contact();
}

std::vector<SocketAddress> destinations_of(const pmd::RailInfo& peer, const pmd::Route& route,
                                           const Interface& from, std::span<const Interface> own) {
  using enum Contact::Kind;
  const Contact contact = Contact::decode(peer.metadata);
  const bool follows_route =
      contact.kind == as_discovered || (contact.kind == discovery_port && route.translated);
  std::vector<SocketAddress> destinations;
  if (follows_route && route.is_tcp()) {
    destinations.push_back(route.remote);
  }
  for (const std::uint16_t port : {contact.port, contact.pinned_port}) {
    const auto address = contact.kind != none ? address_of(peer.nid, port, from) : std::nullopt;
    // A proxy on loopback is commonly a tunnel, which lanes must not leave.
    if (address && (!follows_route ||
                    (route.translated && address->is_loopback() == route.remote.is_loopback()))) {
      destinations.push_back(*address);
    }
  }
  std::erase_if(destinations,
                [&](const SocketAddress& to) { return !distance_between(from, to, route, own); });
  return destinations;
}

std::optional<unsigned> distance_between(const Interface& from, const SocketAddress& to,
                                         const pmd::Route& route, std::span<const Interface> own) {
  const bool peer_is_local =
      route.is_tcp() && (route.remote.same_host(route.local) || is_own_address(route.remote, own));
  // Another host's docker0, say, has the address of ours, and connecting would lead back here.
  if (from.address.family() != to.family() || (is_own_address(to, own) && !peer_is_local) ||
      (from.address.is_loopback() && !to.is_loopback()) ||
      (to.is_link_local() && to.zone() != from.index)) {
    return std::nullopt;
  }
  const bool as_discovered = from.address.same_host(route.local) && to.same_host(route.remote);
  return as_discovered || from.is_on_link(to) ? 0 : 1;
}

}  // namespace railyard::tcp
