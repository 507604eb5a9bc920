#include "eth_pmd/arp.hpp"

#include <rte_arp.h>

#include "base/log.hpp"
#include "eth_pmd/settings.hpp"

namespace railyard::eth {
namespace {

constexpr Duration between_requests = std::chrono::milliseconds(4);
constexpr Duration neighbour_lifetime = std::chrono::seconds(30);
constexpr rte_ether_addr broadcast{{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}};

struct ArpPacket {
  rte_ether_hdr ethernet;
  rte_arp_hdr arp;
};

bool is_for_ipv4(const rte_arp_hdr& arp) {
  return arp.arp_hardware == RTE_BE16(RTE_ARP_HRD_ETHER) &&
         arp.arp_protocol == RTE_BE16(RTE_ETHER_TYPE_IPV4) && arp.arp_hlen == RTE_ETHER_ADDR_LEN &&
         arp.arp_plen == sizeof(Ip) && rte_is_valid_assigned_ether_addr(&arp.arp_data.arp_sha) != 0;
}

}  // namespace

std::optional<rte_ether_addr> Arp::find(Ip ip) const {
  const auto found = neighbours_.find(ip);
  return found == neighbours_.end() ? std::nullopt : found->second.mac;
}

void Arp::ask(Ip ip, Deadline now) {
  Neighbour& neighbour = neighbours_[ip];
  if (now >= neighbour.asked_at + between_requests) {
    neighbour.asked_at = now;
    send(RTE_ARP_OP_REQUEST, {broadcast, ip});
  }
}

void Arp::announce() { send(RTE_ARP_OP_REQUEST, {broadcast, nic_.endpoint().ip}); }

void Arp::on_packet(const rte_mbuf& packet) {
  if (packet.data_len < sizeof(ArpPacket)) {
    nic_.count_damaged();
    return;
  }
  const rte_arp_hdr& arp = reinterpret_cast<const ArpPacket*>(start_of(packet))->arp;
  if (!is_for_ipv4(arp)) {
    nic_.count_foreign();
    return;
  }
  const Endpoint sender{arp.arp_data.arp_sha, arp.arp_data.arp_sip};
  const Endpoint& self = nic_.endpoint();
  if (sender.ip == self.ip) {
    if (rte_is_same_ether_addr(&sender.mac, &self.mac) == 0 &&
        !std::exchange(warned_of_duplicate_, true)) {
      log(LogLevel::warning, "another host claims {}, the address of {}; give each its own",
          to_string(self.ip), nic_.ethdev().name);
    }
    return;
  }
  if (const auto known = neighbours_.find(sender.ip); known != neighbours_.end()) {
    known->second.mac = sender.mac;
  }
  if (arp.arp_opcode == RTE_BE16(RTE_ARP_OP_REQUEST) && arp.arp_data.arp_tip == self.ip) {
    send(RTE_ARP_OP_REPLY, sender);
  }
}

void Arp::expire(Deadline now) {
  std::erase_if(neighbours_, [now](const auto& entry) {
    return now > entry.second.asked_at + neighbour_lifetime;
  });
}

void Arp::send(std::uint16_t operation, const Endpoint& to) {
  Packet packet = nic_.new_packet();
  if (!packet) {
    return;
  }
  packet->pkt_len = packet->data_len = RTE_ETHER_MIN_LEN - RTE_ETHER_CRC_LEN;
  std::fill_n(start_of(*packet), packet->data_len, std::byte{0});
  const Endpoint& self = nic_.endpoint();
  new (start_of(*packet)) ArpPacket{
      {to.mac, self.mac, RTE_BE16(RTE_ETHER_TYPE_ARP)},
      {RTE_BE16(RTE_ARP_HRD_ETHER),
       RTE_BE16(RTE_ETHER_TYPE_IPV4),
       RTE_ETHER_ADDR_LEN,
       sizeof(Ip),
       rte_cpu_to_be_16(operation),
       {self.mac, self.ip, operation == RTE_ARP_OP_REPLY ? to.mac : rte_ether_addr{}, to.ip}}};
  nic_.queue_of(0).post(std::move(packet));
}

}  // namespace railyard::eth
