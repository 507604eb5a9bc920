#include "discovery/small_nid.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/text.hpp"

namespace railyard {

Result<Endpoint> complete_small_nid(const Endpoint& endpoint,
                                    const std::optional<SocketAddress>& prefix) {
  if (!prefix) {
    return fail(Errc::unreachable,
                "cannot reach {}: this host has no IPv4 address to complete it with; use the "
                "peer's host address, or a large NID",
                endpoint.to_string());
  }
  const std::string own = prefix->host();
  const auto front = split(own, '.');
  const auto back = split(endpoint.efa_nid->address, '.');
  return Endpoint{fmt::format("{}.{}.{}.{}", front[0], front[1], back[0], back[1]), endpoint.port,
                  endpoint.efa_nid};
}

Status check_small_nid(const Endpoint& host, const Status& pinged,
                       const std::optional<DiscoveryResult>& result) {
  const std::string nid = host.efa_nid->to_string();
  const auto octets = split(host.host, '.');
  const std::string remedy = fmt::format(
      "a small NID is looked for in this host's own {}.{}.0.0/16, so reach a peer outside that by "
      "its host address",
      octets[0], octets[1]);
  if (!pinged) {
    const Error& failure = pinged.error();
    return failure.code() != Errc::unreachable
               ? failure
               : fail(failure.code(), "{} leads nowhere: {}; {}", nid, failure.detail(), remedy);
  }
  if (!result) {
    return {};  // The peer has just been lost, which whoever goes on to use it will find.
  }
  const auto& rails = result->node_info.rails;
  if (std::ranges::find(rails, *host.efa_nid, &pmd::RailInfo::nid) != rails.end()) {
    return {};
  }
  return fail(Errc::no_device, "no such rail: the node at {} has {}, and not {}; {}",
              host.to_string(), list_nids(rails), nid, remedy);
}

}  // namespace railyard
