// Packets that are not ours or not whole, and a shortage of mbufs. These run on memif, which hands
// over any bytes as they are.

#include <map>
#include <random>

#include <rte_malloc.h>

#include "eth_pmd/packet.hpp"
#include "eth_pmd/ports.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;
using eth::Headers;

class EthPackets : public testing::Test {
 protected:
  EthPackets() {
    const auto note = [](std::uint16_t, std::uint16_t, rte_mbuf** packets, std::uint16_t count,
                         void* self) {
      static_cast<EthPackets*>(self)->genuine =
          as_text({eth::start_of(**packets), (*packets)->data_len});
      static_cast<EthPackets*>(self)->pool = (*packets)->pool;
      return count;
    };
    const rte_eth_rxtx_callback* const callback = rte_eth_add_tx_callback(port, 0, note, this);
    rig.send(link.near, "a genuine frame");
    rte_eth_remove_tx_callback(port, 0, callback);
    rte_free(const_cast<rte_eth_rxtx_callback*>(callback));
    EXPECT_EQ(rig.receive(link.far), "a genuine frame");
  }

  void inject(std::string_view bytes) const {
    rte_mbuf* packet = rte_pktmbuf_alloc(pool);
    packet->pkt_len = packet->data_len = static_cast<std::uint16_t>(bytes.size());
    copy_bytes(eth::start_of(*packet), as_bytes(bytes));
    ASSERT_EQ(rte_eth_tx_burst(port, 0, &packet, 1), 1);
  }

  /// The genuine packet with another payload and other headers, but with good checksums.
  template <class Change>
  [[nodiscard]] std::string forged(std::string_view payload, const Change& change) const {
    std::string bytes = genuine.substr(0, sizeof(Headers)) + std::string(payload);
    auto& headers = *reinterpret_cast<Headers*>(bytes.data());
    headers.ip.total_length =
        htons(static_cast<std::uint16_t>(bytes.size() - offsetof(Headers, ip)));
    headers.udp.dgram_len =
        htons(static_cast<std::uint16_t>(bytes.size() - offsetof(Headers, udp)));
    change(headers);
    headers.ip.hdr_checksum = headers.udp.dgram_cksum = 0;
    headers.ip.hdr_checksum = rte_ipv4_cksum(&headers.ip);
    headers.udp.dgram_cksum = rte_ipv4_udptcp_cksum(&headers.ip, &headers.udp);
    return bytes;
  }

  /// What the acceptor has dropped, once all that was injected has been seen.
  pmd::PacketDrops drops() {
    rig.send(link.near, "the last");
    EXPECT_EQ(rig.receive(link.far), "the last");
    return rig.acceptor.rail->packet_drops();
  }

  Rig rig{eth_driver()};
  Link link = rig.link();
  std::uint16_t port = port_of(rig.connector);
  std::string genuine;
  rte_mempool* pool = nullptr;  ///< the connector's
};

TEST_F(EthPackets, ACopyArrivesAndEthernetsPaddingIsLeftOff) {
  inject(genuine + "padding");
  EXPECT_EQ(rig.receive(link.far), "a genuine frame");
  inject(forged("forged", [](Headers&) {}));
  EXPECT_EQ(rig.receive(link.far), "forged");
  EXPECT_EQ(drops().damaged + drops().foreign, 0U);
}

TEST_F(EthPackets, TheLanesOfAPairAreDifferentFlowsBothWaysHoweverTheyAreSteered) {
  std::map<eth::LaneKey, Headers> connects;
  const auto note = [](std::uint16_t, std::uint16_t, rte_mbuf** packets, std::uint16_t count,
                       void* seen) {
    for (const rte_mbuf* const packet : std::span(packets, count)) {
      if (const Headers& headers = eth::headers_of(*packet);
          headers.ethernet.ether_type == RTE_BE16(RTE_ETHER_TYPE_IPV4) &&
          headers.type == eth::Type::connect) {
        static_cast<decltype(connects)*>(seen)->emplace(headers.lane, headers);
      }
    }
    return count;
  };
  const rte_eth_rxtx_callback* const callback = rte_eth_add_tx_callback(port, 0, note, &connects);
  for (pmd::Route route = rig.route(); route.lane_index < pmd::max_lanes_per_pair;
       ++route.lane_index) {
    const auto attempt =
        rig.connector.rail->connect(rig.connector.port, rig.acceptor.rail->describe(), route,
                                    as_bytes("ticket"), [](const Result<pmd::Connection>&) {});
    rig.until("its request", [&] { return connects.size() > route.lane_index; });
  }
  rte_eth_remove_tx_callback(port, 0, callback);
  rte_free(const_cast<rte_eth_rxtx_callback*>(callback));

  // Between them, the lanes can be steered to every source port, and no two to the same.
  std::set<rte_be16_t> outward;
  std::set<rte_be16_t> inward;
  constexpr unsigned source_ports = 16384;
  for (const auto& [key, headers] : connects) {
    outward.insert(headers.udp.src_port);
    eth::HeaderTemplate reply = eth::HeaderTemplate::reply_to(headers);
    for (unsigned turn = 0; turn < source_ports / pmd::max_lanes_per_pair; ++turn) {
      inward.insert(reply.headers().udp.src_port);
      reply.try_another_source_port();
    }
  }
  EXPECT_EQ(outward.size(), pmd::max_lanes_per_pair);
  EXPECT_EQ(inward.size(), source_ports);
}

TEST_F(EthPackets, EveryTruncationIsCountedAndDropped) {
  for (std::size_t size = 1; size < genuine.size(); ++size) {
    inject(genuine.substr(0, size));
    ASSERT_EQ(drops().damaged, size);
  }
}

TEST_F(EthPackets, EveryFlippedBitIsCountedAndDropped) {
  std::size_t flipped = 0;
  for (std::size_t bit = 0; bit < 8 * genuine.size(); ++bit) {
    if (bit / 8 / RTE_ETHER_ADDR_LEN == 1) {
      continue;  // The sender's MAC address is any router's to change.
    }
    std::string bytes = genuine;
    bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ (1 << (bit % 8)));
    inject(bytes);
    const pmd::PacketDrops dropped = drops();
    ASSERT_EQ(dropped.damaged + dropped.foreign, ++flipped) << "bit " << bit;
  }
}

TEST_F(EthPackets, WholePacketsForOthersAreForeign) {
  const auto changes = std::to_array<void (*)(Headers&)>({
      [](Headers& headers) { headers.ethernet.ether_type = RTE_BE16(RTE_ETHER_TYPE_IPV6); },
      [](Headers& headers) { headers.ethernet.ether_type = RTE_BE16(RTE_ETHER_TYPE_VLAN); },
      [](Headers& headers) { headers.ip.dst_addr = headers.ip.src_addr; },
      [](Headers& headers) { headers.ip.next_proto_id = IPPROTO_TCP; },
      [](Headers& headers) { headers.ip.fragment_offset = RTE_BE16(RTE_IPV4_HDR_MF_FLAG); },
      [](Headers& headers) { headers.udp.dst_port = RTE_BE16(53); },
      [](Headers& headers) { headers.type = eth::Type{200}; },
  });
  std::size_t injected = 0;
  for (const auto change : changes) {
    inject(forged("foreign", change));
    EXPECT_EQ(drops().foreign, ++injected);
  }
  EXPECT_EQ(drops().damaged, 0U);
}

TEST_F(EthPackets, FragmentsThatCannotBeAreDamaged) {
  const std::string full(link.near.lane->capabilities().packet_size, 'x');
  std::size_t injected = 0;
  for (const auto& [fragment, payload] :
       std::to_array<std::pair<std::uint8_t, std::string>>({{0x00, ""},
                                                            {0x00, full + "x"},
                                                            {0x10, "short"},
                                                            {0x12, full},
                                                            {0x11, ""},
                                                            {0x55, full},
                                                            {0xff, "x"}})) {
    inject(forged(payload, [number = fragment](Headers& headers) { headers.fragment = number; }));
    EXPECT_EQ(drops().damaged, ++injected) << int{fragment};
  }
}

TEST_F(EthPackets, FragmentsMayComeInAnyOrderAndTwice) {
  const std::size_t size = link.near.lane->capabilities().packet_size;
  const auto inject_fragment = [&](std::uint16_t frame, std::size_t index) {
    inject(forged(pattern(frame, 2 * size + 5).substr(index * size, size), [&](Headers& headers) {
      headers.fragment = static_cast<std::uint8_t>(0x20 + index);
      headers.frame = frame;
    }));
  };
  for (const auto& [frame, index] : std::to_array<std::pair<std::uint16_t, std::size_t>>(
           {{7, 2}, {8, 1}, {9, 0}, {7, 2}, {8, 2}, {7, 0}, {8, 0}, {9, 2}, {7, 1}})) {
    inject_fragment(frame, index);
  }
  EXPECT_TRUE(rig.receive(link.far) == pattern(8, 2 * size + 5));
  EXPECT_TRUE(rig.receive(link.far) == pattern(7, 2 * size + 5));
  EXPECT_EQ(drops().damaged, 0U);
}

TEST_F(EthPackets, AFrameForAnotherLaneIsAStray) {
  inject(forged("stray", [](Headers& headers) { headers.lane += 2; }));
  drops();
  EXPECT_EQ(rig.acceptor.port->stray_frames(), 1U);
}

TEST_F(EthPackets, NoiseWithGoodChecksumsHarmsNoLane) {
  std::mt19937_64 random(1);  // NOLINT(*-msc*): so that a failure repeats
  rig.acceptor.context.admit = [](pmd::Rail&, Bytes) -> Result<pmd::Admission> {
    return Error(Errc::rejected);
  };
  for (std::size_t round = 0; round < 20'000; ++round) {
    std::string payload(pattern(round, random() % 1400));
    payload.replace(0, random() % 2 * 5, "\x02\x0a\x00\xb2\x05", 5);  // how an offer begins
    inject(forged(payload, [&](Headers& headers) {
      headers.type = static_cast<eth::Type>(random() % 21);
      headers.fragment = static_cast<std::uint8_t>(random());
      headers.to_slot = static_cast<eth::WorkerSlot>(random() % 3 * 127);
      headers.from_slot = static_cast<eth::WorkerSlot>(random());
      headers.lane = random();
    }));
    rig.step();
  }
  rig.until("the noise to be dealt with", [&] { return drops().damaged != 0; });
  EXPECT_FALSE(link.near.closed || link.far.closed);
}

TEST_F(EthPackets, RunningOutOfMbufsPushesBackAndLeaksNone) {
  const auto take_all = [this] {
    std::vector<eth::Packet> taken;
    while (rte_mbuf* const packet = rte_pktmbuf_alloc(pool)) {
      taken.emplace_back(packet);
    }
    return taken;
  };
  for (const std::size_t size : {std::size_t{8}, pmd::standard_frame_size}) {
    rig.idle_for(1s);  // A packet that is still under way would give back its mbuf too soon.
    std::vector<eth::Packet> hoard = take_all();
    ASSERT_FALSE(link.near.try_send(pattern(0, size)));
    rig.idle_for(1s);
    rig.connector.work = 0;
    hoard.clear();
    rig.until("room to be reported", [&] { return rig.connector.work != 0; });
    ASSERT_TRUE(link.near.try_send(pattern(0, size)));
    EXPECT_TRUE(rig.receive(link.far) == pattern(0, size));
  }

  // With packets in every place where they can wait.
  rig.acceptor.rail.reset();
  rig.acceptor.mode = Host::Mode::stopped;
  for (std::byte* room = nullptr; (room = link.near.lane->claim(8)) != nullptr;) {
    link.near.lane->commit(8, pmd::Flush::later);
  }
  link.near.lane->is_cut();
  EXPECT_GT(rte_mempool_in_use_count(pool), 0U);
  rig.connector.port.reset();
  rig.connector.rail.reset();
  EXPECT_EQ(rte_mempool_in_use_count(pool), 0U);
}

}  // namespace
}  // namespace railyard::test
