#pragma once

// The handshake that makes a lane, on the slow path. The connector repeats `connect` until it is
// answered, and the acceptor repeats `accept` until its lane has received something.

#include <unordered_map>

#include "eth_pmd/arp.hpp"
#include "eth_pmd/port.hpp"

namespace railyard::eth {

/// The lanes that a rail has made, and that have not ended.
using LaneTable = std::unordered_map<LaneKey, std::weak_ptr<LaneShared>>;

inline bool is_alive(const LaneTable& lane_table, LaneKey key) {
  const auto found = lane_table.find(key);
  return found != lane_table.end() && !found->second.expired();
}

/// The wait before the next of several tries.
inline Duration wait_after(unsigned tries) {
  return std::chrono::milliseconds(8) * (1U << std::min(tries, 5U));
}

inline ConnectInfo connect_info_with(Bytes ticket, const Nic& nic) {
  ConnectInfo info{
      static_cast<std::uint16_t>(nic.packet_size()), static_cast<std::uint16_t>(ticket.size()), {}};
  copy_bytes(info.ticket.data(), ticket);
  return info;
}

inline std::optional<ConnectInfo> read_connect_info(Bytes payload) {
  Decoder decoder(payload);
  const auto info = decoder.get<ConnectInfo>();
  const bool sound = decoder.ok() && info.ticket_size <= info.ticket.size() &&
                     info.packet_size >= packet_size_for(min_mtu);
  return sound ? std::optional(info) : std::nullopt;
}

inline Bytes ticket_in(const ConnectInfo& info) {
  return Bytes(info.ticket).first(info.ticket_size);
}

inline std::unique_ptr<Lane> make_lane(const std::shared_ptr<Nic>& nic,
                                       const HeaderTemplate& header_template,
                                       const ConnectInfo& peers,
                                       const std::optional<pmd::LaneKeys>& keys,
                                       LaneTable& lane_table) {
  auto lane = std::make_unique<Lane>(
      nic, header_template, std::min<std::size_t>(nic->packet_size(), peers.packet_size), keys);
  lane_table[lane->key()] = lane->shared();
  return lane;
}

}  // namespace railyard::eth
