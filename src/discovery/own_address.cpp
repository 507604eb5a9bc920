#include "discovery/own_address.hpp"

#include <list>

#include "base/interfaces.hpp"
#include "base/log.hpp"
#include "base/text.hpp"

namespace railyard {
namespace {

bool asks_for_loopback(const std::string& host) {
  return SocketAddress::parse(host) || host.starts_with("localhost") ||
         host.ends_with("localhost") || host == "ip6-loopback";
}

}  // namespace

Result<Fd> listen_at(const Endpoint& place) {
  const auto addresses = resolve(place.host, place.port);
  if (!addresses) {
    return addresses.error();
  }
  // Debian's /etc/hosts gives the host's own name 127.0.1.1, sometimes beside its real address.
  std::list<SocketAddress> in_order(addresses->begin(), addresses->end());
  in_order.sort(
      [](const auto& one, const auto& other) { return !one.is_loopback() && other.is_loopback(); });
  std::optional<Error> first_error;
  for (const SocketAddress& address : in_order) {
    auto socket = listen_tcp(address);
    if (socket && address.is_loopback() && !asks_for_loopback(place.host)) {
      log(LogLevel::warning,
          "{} stands for {} here, a loopback address that no other host can reach; listen on this "
          "host's IP address or on 0.0.0.0, or correct /etc/hosts",
          quote(place.host), address.host());
    }
    if (socket || socket.error().code() == Errc::in_use) {
      return socket;
    }
    first_error = first_error.value_or(socket.error());
  }
  return first_error.value_or(Errc::unreachable);
}

std::string advertised_address(const std::optional<Endpoint>& given, const SocketAddress& bound) {
  if (given) {
    return Endpoint{given->host, given->port != 0 ? given->port : bound.port()}.to_string();
  }
  if (!bound.is_wildcard()) {
    return bound.to_string();
  }
  const auto outward = outward_address(bound.family());
  if (outward && outward->is_guess) {
    log(LogLevel::warning,
        "giving out {} as this node's address, which is a guess, since no default route works; if "
        "other hosts cannot reach it, set --advertise or listen on one address",
        outward->address.host());
  }
  return Endpoint{outward ? outward->address.host() : "127.0.0.1", bound.port()}.to_string();
}

}  // namespace railyard
