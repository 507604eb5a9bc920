#include "efa_pmd/nids.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "efa_pmd/nic.hpp"

namespace railyard::efa {
namespace {

constexpr std::array<std::uint8_t, 4> gid_prefix = {0xfe, 0x80, 0, 0};

}  // namespace

Nid small_nid(Net net, const SocketAddress& host, std::array<std::uint8_t, 2> slot) {
  const auto octets = load<std::array<std::uint8_t, 4>>(host.host_bytes().data());
  return {fmt::format("{}.{}.{}.{}", octets[2], octets[3], slot[0], slot[1]), net};
}

std::optional<Nid> large_nid(Net net, const ManagerAddress& manager) {
  Gid bytes = manager.gid;
  if (!std::equal(gid_prefix.begin(), gid_prefix.end(), bytes.begin())) {
    return std::nullopt;
  }
  bytes[0] = static_cast<std::uint8_t>(manager.queue.number >> 8U);
  bytes[1] = static_cast<std::uint8_t>(manager.queue.number);
  bytes[2] = static_cast<std::uint8_t>(manager.queue.qkey >> 8U);
  bytes[3] = static_cast<std::uint8_t>(manager.queue.qkey);
  return Nid{to_string(bytes), net};
}

std::optional<ManagerAddress> manager_address_of(const Nid& nid) {
  const auto address = SocketAddress::parse(nid.address);
  if (nid.net.type != NetType::efa || !address || address->family() != AF_INET6) {
    return std::nullopt;
  }
  Gid bytes = load<Gid>(address->host_bytes().data());
  const QueueAddress queue{.qkey = unsigned{bytes[2]} << 8U | bytes[3],
                           .number = unsigned{bytes[0]} << 8U | bytes[1]};
  std::ranges::copy(gid_prefix, bytes.begin());
  return ManagerAddress{bytes, queue};
}

}  // namespace railyard::efa
