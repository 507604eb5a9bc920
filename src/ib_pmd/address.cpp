#include "ib_pmd/address.hpp"

#include <net/if.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>

#include <fmt/format.h>

#include "base/errors.hpp"
#include "base/input_file.hpp"
#include "base/interfaces.hpp"
#include "base/units.hpp"
#include "path_cache/record.hpp"

namespace railyard::ib {
namespace {

// The top bit of a P_Key is the kind of membership.
constexpr unsigned partition_mask = 0x7fff;

std::string first_word_of(const std::filesystem::path& file) {
  std::string word;
  InputFile(file) >> word;
  return word;
}

PortAddress roce_address(const ibv_gid_entry& entry, std::span<const Interface> interfaces) {
  std::array<char, IF_NAMESIZE> name{};
  ::if_indextoname(entry.ndev_ifindex, name.data());
  PortAddress address{
      .interface = name.data(),
      .ip = {},
      .fabric = entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? Fabric::roce_v2 : Fabric::roce_v1,
      .gid_index = static_cast<std::uint8_t>(entry.gid_index),
      .gid = path_cache::gid_from(entry.gid)};
  sockaddr_in6 raw{};
  raw.sin6_family = AF_INET6;
  std::memcpy(&raw.sin6_addr, entry.gid.raw, sizeof raw.sin6_addr);
  const SocketAddress ip(reinterpret_cast<const sockaddr&>(raw));
  for (const Interface& interface : interfaces) {
    if (interface.address.same_host(ip)) {
      address.ip = ip;
      address.prefix_length = interface.prefix_length;
    }
  }
  return address;
}

/// An IPoIB hardware address ends in its port's GUID, as does the GID.
void add_ipoib_addresses(const ibv_gid& gid, std::span<const Interface> interfaces,
                         std::vector<PortAddress>& addresses) {
  const std::string guid = fmt::format("{:02x}", fmt::join(std::span(gid.raw).last(8), ":"));
  std::error_code error;
  for (std::filesystem::directory_iterator folder("/sys/class/net", error); folder != end(folder);
       folder.increment(error)) {
    const auto pkey = parse_number(first_word_of(folder->path() / "pkey"), 0, UINT16_MAX);
    if (!pkey || !first_word_of(folder->path() / "address").ends_with(guid)) {
      continue;
    }
    PortAddress address{.interface = folder->path().filename(),
                        .ip = {},
                        .pkey = static_cast<std::uint16_t>(*pkey)};
    const auto found = std::ranges::find(interfaces, address.interface, &Interface::name);
    if (found != interfaces.end()) {
      address.ip = found->address;
      address.prefix_length = found->prefix_length;
    }
    addresses.push_back(std::move(address));
  }
  // The folder's order is arbitrary, and a parent's name sorts before its partitions'.
  std::ranges::sort(addresses, {}, &PortAddress::interface);
}

Error no_address(const Settings& settings) {
  if (settings.gid_index) {
    return fail(Errc::no_device,
                "GID {} holds no IP address of an interface that is up; choose another gid_index "
                "from 'ibv_devinfo -v'",
                *settings.gid_index);
  }
  if (settings.pkey) {
    return fail(
        Errc::no_device,
        "no IPoIB interface in partition {:#x} has an IP address; create one and bring it up",
        *settings.pkey);
  }
  return {Errc::no_device, "it has no IP address; give its interface one and bring it up"};
}

}  // namespace

std::vector<PortAddress> list_addresses(const verbs::Device& device, std::uint8_t port) {
  const std::vector<Interface> interfaces = list_interfaces();
  std::vector<PortAddress> addresses;
  for (const ibv_gid_entry& entry : device.gids(port)) {
    if (entry.gid_type == IBV_GID_TYPE_IB) {
      add_ipoib_addresses(entry.gid, interfaces, addresses);
    } else if (entry.gid_index <= UINT8_MAX) {  // A queue pair cannot name a later entry.
      addresses.push_back(roce_address(entry, interfaces));
    }
  }
  return addresses;
}

std::optional<std::uint16_t> choose_pkey(std::span<const std::uint16_t> table,
                                         std::uint16_t wanted) {
  for (const bool full : {true, false}) {
    const auto found = std::ranges::find_if(table, [&](std::uint16_t pkey) {
      return (pkey & partition_mask) != 0 && (pkey > partition_mask) == full &&
             (wanted == any_pkey || ((pkey ^ wanted) & partition_mask) == 0);
    });
    if (found != table.end()) {
      return static_cast<std::uint16_t>(found - table.begin());
    }
  }
  return std::nullopt;
}

Result<PortAddress> choose_address(std::span<const PortAddress> addresses,
                                   std::string_view interface, const Settings& settings) {
  const auto allowed = [&](const PortAddress& address) {
    return address.ip && (interface.empty() || address.interface == interface) &&
           settings.gid_index.value_or(address.gid_index) == address.gid_index &&
           ((settings.pkey.value_or(address.pkey) ^ address.pkey) & partition_mask) == 0;
  };
  const auto rank = [](const PortAddress& address) {
    return std::pair(address.fabric == Fabric::roce_v1, address.ip->family() != AF_INET);
  };
  const PortAddress* best = nullptr;
  for (const PortAddress& address : addresses) {
    if (allowed(address) && (best == nullptr || rank(address) < rank(*best))) {
      best = &address;
    }
  }
  if (best == nullptr) {
    return no_address(settings);
  }
  return *best;
}

}  // namespace railyard::ib
