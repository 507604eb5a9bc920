#include "tcp_pmd/contact.hpp"

#include <algorithm>

namespace railyard::tcp {
namespace {

// Keeps discovery replies small. An address left out only looks translated, which still works.
constexpr std::size_t most_discovery_hosts = 16;

bool is_translated(const Contact& contact, const SocketAddress& discovered_at) {
  return discovered_at.port() != contact.port ||
         std::ranges::count(contact.discovery_hosts, discovered_at.host()) == 0;
}

}  // namespace

Buffer Contact::encode() const {
  const auto hosts =
      std::span(discovery_hosts).first(std::min(discovery_hosts.size(), most_discovery_hosts));
  Encoder encoder;
  encoder.put(kind).put(port).put(static_cast<std::uint8_t>(hosts.size()));
  for (const std::string& host : hosts) {
    encoder.put_text(host);
  }
  return encoder.take();
}

Contact Contact::decode(Bytes metadata) {
  Decoder decoder(metadata);
  Contact contact{.kind = decoder.get<Kind>(), .port = decoder.get<std::uint16_t>()};
  contact.discovery_hosts.resize(decoder.get<std::uint8_t>());
  for (std::string& host : contact.discovery_hosts) {
    host = decoder.get_text();
  }
  return decoder.ok() && contact.kind <= Kind::own_port ? contact : Contact();
}

std::optional<SocketAddress> destination_of(const pmd::RailInfo& peer, const pmd::Route& route) {
  const Contact contact = Contact::decode(peer.metadata);
  if (contact.kind == Contact::Kind::none) {
    return std::nullopt;
  }
  if (contact.kind == Contact::Kind::as_discovered ||
      (contact.kind == Contact::Kind::discovery_port && is_translated(contact, route.remote))) {
    return route.remote;
  }
  const auto address = SocketAddress::parse(peer.nid.address, contact.port);
  if (!address || address->is_wildcard() || contact.port == 0) {
    return std::nullopt;
  }
  // The route's form keeps the scope of a link-local address.
  return address->same_host(route.remote) ? route.remote.with_port(contact.port) : address;
}

std::optional<unsigned> distance_between(const Interface& from, const SocketAddress& to,
                                         const pmd::Route& route) {
  const bool peer_is_local = route.remote.is_loopback() || route.remote.same_host(route.local);
  if (from.address.family() != to.family() ||
      (to.is_loopback() ? !peer_is_local : from.address.is_loopback())) {
    return std::nullopt;
  }
  if (from.address.same_host(route.local) && to.same_host(route.remote)) {
    return 0;
  }
  return from.address.same_subnet(to, from.prefix_length) ? 1 : 2;
}

}  // namespace railyard::tcp
