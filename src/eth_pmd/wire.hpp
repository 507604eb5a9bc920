#pragma once

// The driver's packets. Its own fields are little-endian. docs/protocol.md explains them.

#include <cstdint>

#include <rte_ether.h>
#include <rte_ip.h>
#include <rte_udp.h>

#include "pmd/offer.hpp"

namespace railyard::eth {

/// An IPv4 address, in network order.
using Ip = rte_be32_t;

/// Names one end of a lane. The connector draws its own, with the lowest bit clear. The next
/// four bits are the lane's index, and end both directions' source ports, so that the lanes of one
/// pair of rails are different flows.
using LaneKey = std::uint64_t;
constexpr LaneKey other_end(LaneKey key) { return key ^ 1U; }

/// A worker's index on a NIC.
using WorkerSlot = std::uint8_t;

enum class Type : std::uint8_t {
  // A worker handles these.
  frame = 1,  ///< a frame, or a fragment of one
  close = 2,
  steer = 3,  ///< a source port, in network order, that leads to the wrong queue
  pong = 4,   ///< as long as its ping

  // The slow path handles these.
  ping = 16,     ///< padding
  connect = 17,  ///< the connector's offer, padding
  answer = 18,   ///< the acceptor's offer, or a refusal
};

struct Headers {
  rte_ether_hdr ethernet;
  rte_ipv4_hdr ip;
  rte_udp_hdr udp;
  Type type;
  std::uint8_t fragment;  ///< 16 times the last fragment's index, plus this one's
  WorkerSlot to_slot;
  WorkerSlot from_slot;
  std::uint16_t frame;  ///< counts the frames that go in fragments
  LaneKey lane;         ///< the end that receives
};
static_assert(sizeof(Headers) == 56 && alignof(Headers) == 8);

/// Every rail receives on this port, so a firewall needs one rule.
inline constexpr std::uint16_t udp_port = default_port;

inline constexpr std::size_t min_mtu = 1280;
inline constexpr std::size_t max_mtu = 9216;
constexpr std::size_t packet_size_for(std::size_t mtu) {
  return mtu + sizeof(rte_ether_hdr) - sizeof(Headers);
}

struct Terms {
  [[nodiscard]] bool is_valid() const { return packet_size >= packet_size_for(min_mtu); }

  std::uint16_t packet_size;  ///< the most that a packet carries after its `Headers`
};

/// On an encrypted lane, a tag and the packet's number follow the payload.
inline constexpr std::size_t seal_size = 24;

inline constexpr std::size_t max_fragments =
    (pmd::standard_frame_size - 1) / (packet_size_for(min_mtu) - seal_size) + 1;
static_assert(max_fragments <= 16);

/// A `connect` is no shorter than any answer, so that forging its sender amplifies nothing.
inline constexpr std::size_t connect_size = pmd::short_refusal_size;

/// A rail's metadata is this one byte.
inline constexpr std::uint8_t wire_version = 1;

}  // namespace railyard::eth
