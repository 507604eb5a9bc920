#include "tcp_pmd/contact.hpp"

#include <algorithm>

namespace railyard::tcp {
namespace {

bool is_own(const SocketAddress& address, std::span<const Interface> own) {
  return address.is_loopback() || std::ranges::any_of(own, [&](const Interface& interface) {
           return interface.address.same_host(address);
         });
}

}  // namespace

Buffer Contact::encode() const { return Encoder().put(kind).put(port).take(); }

Contact Contact::decode(Bytes metadata) {
  Decoder decoder(metadata);
  const Contact contact{.kind = decoder.get<Kind>(), .port = decoder.get<std::uint16_t>()};
  return decoder.ok() && contact.kind <= Kind::own_port ? contact : Contact();
}

std::optional<SocketAddress> destination_of(const pmd::RailInfo& peer, const pmd::Route& route) {
  const Contact contact = Contact::decode(peer.metadata);
  if (contact.kind == Contact::Kind::none) {
    return std::nullopt;
  }
  if (contact.kind == Contact::Kind::as_discovered ||
      (contact.kind == Contact::Kind::discovery_port && route.translated)) {
    return route.is_tcp() ? std::optional(route.remote) : std::nullopt;
  }
  const auto address = SocketAddress::parse(peer.nid.address, contact.port);
  if (!address || address->is_wildcard() || contact.port == 0) {
    return std::nullopt;
  }
  // The route's form keeps the scope of a link-local address.
  return address->same_host(route.remote) ? route.remote.with_port(contact.port) : address;
}

std::optional<unsigned> distance_between(const Interface& from, const SocketAddress& to,
                                         const pmd::Route& route, std::span<const Interface> own) {
  const bool peer_is_local =
      route.is_tcp() && (route.remote.same_host(route.local) || is_own(route.remote, own));
  // Another host's docker0, say, has the address of ours, and connecting would lead back here.
  if (from.address.family() != to.family() || (is_own(to, own) && !peer_is_local) ||
      (from.address.is_loopback() && !to.is_loopback())) {
    return std::nullopt;
  }
  const bool as_discovered = from.address.same_host(route.local) && to.same_host(route.remote);
  return as_discovered || from.address.same_subnet(to, from.prefix_length) ? 0 : 1;
}

}  // namespace railyard::tcp
