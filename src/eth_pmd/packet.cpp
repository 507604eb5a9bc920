#include "eth_pmd/packet.hpp"

#include <netinet/in.h>

#include <rte_ip_frag.h>

namespace railyard::eth {
namespace {

constexpr std::uint8_t time_to_live = 64;
// The dynamic ports of RFC 6335.
constexpr std::uint16_t first_source_port = 49152;
constexpr unsigned source_ports = 16384;

rte_be16_t source_port(std::uint64_t number) {
  return rte_cpu_to_be_16(static_cast<std::uint16_t>(first_source_port + number % source_ports));
}

/// Some drivers shift a packet by two bytes, to align its IP header.
void align(rte_mbuf& packet) {
  if (const auto skew = static_cast<std::uint16_t>(packet.data_off % alignof(Headers))) {
    std::memmove(start_of(packet) - skew, start_of(packet), packet.data_len);
    packet.data_off -= skew;
  }
}

bool has_good_ip_checksum(const rte_mbuf& packet) {
  return (packet.ol_flags & RTE_MBUF_F_RX_IP_CKSUM_MASK) == RTE_MBUF_F_RX_IP_CKSUM_GOOD ||
         rte_raw_cksum(&headers_of(packet).ip, sizeof(rte_ipv4_hdr)) == UINT16_MAX;
}

/// A checksum of 0 stands for none, which a NIC passes.
bool has_good_udp_checksum(const rte_mbuf& packet) {
  const Headers& headers = headers_of(packet);
  return headers.udp.dgram_cksum != 0 &&
         ((packet.ol_flags & RTE_MBUF_F_RX_L4_CKSUM_MASK) == RTE_MBUF_F_RX_L4_CKSUM_GOOD ||
          rte_ipv4_udptcp_cksum_verify(&headers.ip, &headers.udp) == 0);
}

bool is_known(Type type) {
  return (type >= Type::frame && type <= Type::pong) ||
         (type >= Type::ping && type <= Type::answer);
}

}  // namespace

Verdict inspect(rte_mbuf& packet, const Endpoint& self) {
  align(packet);
  const Headers& headers = headers_of(packet);
  if (packet.data_len < sizeof(rte_ether_hdr)) {
    return Verdict::damaged;
  }
  if (headers.ethernet.ether_type == RTE_BE16(RTE_ETHER_TYPE_ARP)) {
    return Verdict::arp;
  }
  if (headers.ethernet.ether_type != RTE_BE16(RTE_ETHER_TYPE_IPV4) || packet.nb_segs != 1 ||
      rte_is_same_ether_addr(&headers.ethernet.dst_addr, &self.mac) == 0) {
    return Verdict::foreign;
  }
  if (packet.data_len < offsetof(Headers, type)) {
    return Verdict::damaged;
  }
  // The driver sends no IP options and no IP fragments.
  if (headers.ip.version_ihl != RTE_IPV4_VHL_DEF) {
    return Verdict::foreign;
  }
  if (!has_good_ip_checksum(packet)) {
    return Verdict::damaged;
  }
  if (headers.ip.dst_addr != self.ip || headers.ip.next_proto_id != IPPROTO_UDP ||
      rte_ipv4_frag_pkt_is_fragmented(&headers.ip) != 0 ||
      headers.udp.dst_port != RTE_BE16(udp_port)) {
    return Verdict::foreign;
  }
  const std::size_t size = sizeof(rte_ether_hdr) + rte_be_to_cpu_16(headers.ip.total_length);
  if (size > packet.data_len ||
      size != offsetof(Headers, udp) + rte_be_to_cpu_16(headers.udp.dgram_len) ||
      size < offsetof(Headers, type) || !has_good_udp_checksum(packet)) {
    return Verdict::damaged;
  }
  packet.pkt_len = packet.data_len = static_cast<std::uint16_t>(size);
  return size >= sizeof(Headers) && is_known(headers.type) ? Verdict::ours : Verdict::foreign;
}

HeaderTemplate::HeaderTemplate(const Endpoint& from, WorkerSlot from_slot, const Endpoint& to,
                               WorkerSlot to_slot, LaneKey to_end) {
  headers_.ethernet = {to.mac, from.mac, RTE_BE16(RTE_ETHER_TYPE_IPV4)};
  headers_.ip.version_ihl = RTE_IPV4_VHL_DEF;
  headers_.ip.fragment_offset = RTE_BE16(RTE_IPV4_HDR_DF_FLAG);
  headers_.ip.time_to_live = time_to_live;
  headers_.ip.next_proto_id = IPPROTO_UDP;
  headers_.ip.src_addr = from.ip;
  headers_.ip.dst_addr = to.ip;
  headers_.udp.src_port = source_port(to_end >> 1U);
  headers_.udp.dst_port = RTE_BE16(udp_port);
  headers_.to_slot = to_slot;
  headers_.from_slot = from_slot;
  headers_.lane = to_end;
}

HeaderTemplate HeaderTemplate::reply_to(const Headers& received) {
  return {{received.ethernet.dst_addr, received.ip.dst_addr},
          received.to_slot,
          {received.ethernet.src_addr, received.ip.src_addr},
          received.from_slot,
          other_end(received.lane)};
}

void HeaderTemplate::write_headers(rte_mbuf& packet, bool offloads_checksums, Type type,
                                   std::size_t size, std::uint8_t fragment,
                                   std::uint16_t frame) const {
  const auto length = static_cast<std::uint16_t>(sizeof(Headers) + size);
  packet.pkt_len = packet.data_len = length;
  Headers& headers = *new (start_of(packet)) Headers(headers_for(type, fragment, frame));
  headers.ip.total_length =
      rte_cpu_to_be_16(static_cast<std::uint16_t>(length - offsetof(Headers, ip)));
  headers.udp.dgram_len =
      rte_cpu_to_be_16(static_cast<std::uint16_t>(length - offsetof(Headers, udp)));
  if (offloads_checksums) {
    packet.ol_flags = RTE_MBUF_F_TX_IPV4 | RTE_MBUF_F_TX_IP_CKSUM | RTE_MBUF_F_TX_UDP_CKSUM;
    packet.l2_len = sizeof(rte_ether_hdr);
    packet.l3_len = sizeof(rte_ipv4_hdr);
  } else {
    headers.ip.hdr_checksum = rte_ipv4_cksum(&headers.ip);
    headers.udp.dgram_cksum = rte_ipv4_udptcp_cksum(&headers.ip, &headers.udp);
  }
}

void HeaderTemplate::try_another_source_port() {
  headers_.udp.src_port =
      source_port(rte_be_to_cpu_16(headers_.udp.src_port) + pmd::max_lanes_per_pair);
}

}  // namespace railyard::eth
