// Ethernet packets, one for each part of the input, through inspection and assembly.

#include "eth_pmd/packet.hpp"
#include "eth_pmd/reassembly.hpp"
#include "fuzz/target.hpp"

namespace railyard::test::fuzz {
namespace {

constexpr eth::Endpoint sender{{{2, 0, 0, 0, 0, 1}}, 1};
constexpr eth::Endpoint receiver{{{2, 0, 0, 0, 0, 2}}, 2};
constexpr std::size_t packet_size = eth::packet_size_for(eth::min_mtu);

rte_mbuf mbuf_over(Buffer& bytes, std::uint16_t skew = 0) {
  rte_mbuf packet{};
  packet.buf_addr = bytes.data();
  packet.data_off = skew;
  packet.nb_segs = 1;
  packet.pkt_len = packet.data_len = static_cast<std::uint16_t>(bytes.size() - skew);
  return packet;
}

/// The first byte of a part says how the NIC delivers the rest.
void receive_packet(Bytes part, eth::Reassembly& reassembly) {
  Decoder decoder(part);
  const unsigned manner = decoder.get<std::uint8_t>();
  const auto skew = static_cast<std::uint16_t>(manner & 2U);
  Buffer bytes = Encoder().append(Buffer(skew)).append(decoder.rest()).take();
  const std::size_t size = bytes.size() - skew;
  bytes.resize(std::max(bytes.size(), sizeof(eth::Headers) + skew));  // as any mbuf has room for
  rte_mbuf packet = mbuf_over(bytes, skew);
  packet.pkt_len = packet.data_len = static_cast<std::uint16_t>(size);
  // Without this, few inputs would get past the checksums.
  if ((manner & 1U) != 0) {
    packet.ol_flags = RTE_MBUF_F_RX_IP_CKSUM_GOOD | RTE_MBUF_F_RX_L4_CKSUM_GOOD;
  }
  if (eth::inspect(packet, receiver) != eth::Verdict::ours) {
    return;
  }
  const eth::Headers& headers = eth::headers_of(packet);
  const Bytes payload = eth::payload_of(packet);
  require(headers.ip.dst_addr == receiver.ip && sizeof headers + payload.size() <= size);
  if (eth::Reassembly::is_plausible(headers, payload.size(), packet_size)) {
    const std::size_t whole = reassembly.add(headers, payload, packet_size).size();
    require(whole == 0 || (whole - 1) / packet_size == headers.fragment / 16U);
    require(whole <= pmd::standard_frame_size);
  }
}

void receive_packets(Bytes input) {
  eth::Reassembly reassembly;
  for (const Buffer& part : parts_of(input)) {
    receive_packet(part, reassembly);
  }
}

Buffer sealed(std::uint8_t manner, eth::Type type, std::size_t size, std::uint8_t fragment = 0) {
  Buffer bytes(sizeof(eth::Headers) + size);
  rte_mbuf packet = mbuf_over(bytes);
  eth::HeaderTemplate(sender, 0, receiver, 1, 6).write_headers(packet, false, type, size, fragment);
  return Encoder().put(manner).append(bytes).take();
}

std::vector<Buffer> packet_samples() {
  using enum eth::Type;
  return {join_parts({sealed(0, frame, 32), sealed(3, connect, eth::connect_size)}),
          join_parts({sealed(1, frame, 5, 0x11), sealed(1, frame, packet_size, 0x10)})};
}

}  // namespace

const Target packets{"packets", receive_packets, packet_samples};

}  // namespace railyard::test::fuzz
