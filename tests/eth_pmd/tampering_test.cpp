// An encrypted lane whose packets the test takes off the link, changes and puts back. These run on
// memif, which hands over any bytes as they are.

#include <rte_malloc.h>

#include "eth_pmd/packet.hpp"
#include "eth_pmd/packet_cipher.hpp"
#include "eth_pmd/ports.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;

eth::Headers headers_in(std::string_view packet) {
  eth::Headers headers{};
  std::memcpy(&headers, packet.data(), sizeof headers);
  return headers;
}

/// Sees what a port sends, and sends in its name.
class Tap : Immovable {
 public:
  explicit Tap(const Host& host)
      : port_(port_of(host)), callback_(rte_eth_add_tx_callback(port_, 0, on_burst, this)) {}
  ~Tap() {
    rte_eth_remove_tx_callback(port_, 0, callback_);
    rte_free(const_cast<rte_eth_rxtx_callback*>(callback_));
  }

  /// Gives the packet good lengths and checksums first.
  void inject(eth::Headers headers, std::string_view payload) {
    const std::size_t size = sizeof headers + payload.size();
    headers.ip.total_length = htons(static_cast<std::uint16_t>(size - offsetof(eth::Headers, ip)));
    headers.udp.dgram_len = htons(static_cast<std::uint16_t>(size - offsetof(eth::Headers, udp)));
    headers.ip.hdr_checksum = headers.udp.dgram_cksum = 0;
    rte_mbuf* packet = rte_pktmbuf_alloc(pool_);
    packet->pkt_len = packet->data_len = static_cast<std::uint16_t>(size);
    auto& written = *new (eth::start_of(*packet)) eth::Headers(headers);
    copy_bytes(eth::room_in(*packet), as_bytes(payload));
    written.ip.hdr_checksum = rte_ipv4_cksum(&written.ip);
    written.udp.dgram_cksum = rte_ipv4_udptcp_cksum(&written.ip, &written.udp);
    const bool held = std::exchange(holds, false);
    ASSERT_EQ(rte_eth_tx_burst(port_, 0, &packet, 1), 1);
    holds = held;
    seen.pop_back();
  }
  void inject(std::string_view packet) {
    inject(headers_in(packet), packet.substr(sizeof(eth::Headers)));
  }

  /// Whether packets are kept from their receiver, by making them look like another protocol's.
  bool holds = false;
  std::vector<std::string> seen;

 private:
  static std::uint16_t on_burst(std::uint16_t /*port*/, std::uint16_t /*queue*/, rte_mbuf** packets,
                                std::uint16_t count, void* self) {
    Tap& tap = *static_cast<Tap*>(self);
    for (const rte_mbuf* const packet : std::span(packets, count)) {
      auto& type = reinterpret_cast<rte_ether_hdr*>(eth::start_of(*packet))->ether_type;
      if (type == RTE_BE16(RTE_ETHER_TYPE_IPV4)) {
        tap.pool_ = packet->pool;
        tap.seen.emplace_back(as_text({eth::start_of(*packet), packet->data_len}));
        type = tap.holds ? RTE_BE16(RTE_ETHER_TYPE_IPV6) : type;
      }
    }
    return count;
  }

  std::uint16_t port_;
  const rte_eth_rxtx_callback* callback_;
  rte_mempool* pool_ = nullptr;
};

class EthTampering : public testing::Test {
 protected:
  /// The packets of a frame, which are not delivered.
  std::vector<std::string> intercept(std::string_view frame) {
    outward.seen.clear();
    outward.holds = true;
    std::byte* const room = link.near.lane->claim(frame.size());
    copy_bytes(room, as_bytes(frame));
    link.near.lane->commit(frame.size(), pmd::Flush::now);
    outward.holds = false;
    return outward.seen;
  }

  /// What the acceptor has rejected, once all that was injected has been seen. None of that may
  /// have been delivered.
  std::size_t rejected() {
    rig.send(link.near, "the last");
    EXPECT_EQ(rig.receive(link.far), "the last");
    return link.far.rejected_records;
  }

  Rig rig{eth_driver(true)};
  Link link = rig.link();
  Tap outward{rig.connector};
  Tap inward{rig.acceptor};
};

TEST_F(EthTampering, NothingLegibleLeavesAndEachPacketIsGoodOnceInAnyOrder) {
  const std::string first = intercept("legible first").at(0);
  const std::string second = intercept("legible second").at(0);
  EXPECT_EQ((first + second).find("legible"), std::string::npos);
  for (const std::string& packet : {second, first, first, second}) {
    outward.inject(packet);
  }
  EXPECT_EQ(rig.receive(link.far), "legible second");
  EXPECT_EQ(rig.receive(link.far), "legible first");
  EXPECT_EQ(rejected(), 2U);
}

TEST_F(EthTampering, EveryChangeOrTruncationCostsOnlyThePacket) {
  const std::string genuine = intercept("a frame").at(0);
  std::size_t injected = 0;
  for (std::size_t place = offsetof(eth::Headers, fragment); place < genuine.size(); ++place) {
    // Those would lead to another worker or lane, and so make a stray.
    if (place == offsetof(eth::Headers, to_slot) || place / 8 == offsetof(eth::Headers, lane) / 8) {
      continue;
    }
    std::string changed = genuine;
    changed[place] = static_cast<char>(changed[place] ^ 0x11);
    outward.inject(changed);
    ASSERT_EQ(rejected(), ++injected) << "byte " << place;
  }
  for (std::size_t size = sizeof(eth::Headers); size < genuine.size(); ++size) {
    outward.inject(genuine.substr(0, size));
    ASSERT_EQ(rejected(), ++injected) << "size " << size;
  }
  outward.inject(genuine);
  EXPECT_EQ(rig.receive(link.far), "a frame");
}

TEST_F(EthTampering, ControlPacketsCannotBeForged) {
  const std::string genuine = intercept("ab").at(0);
  const auto source_port = [&] {
    rig.send(link.far, "back");
    EXPECT_EQ(rig.receive(link.near), "back");
    return headers_in(inward.seen.back()).udp.src_port;
  };
  const rte_be16_t port = source_port();
  std::size_t injected = 0;
  for (const eth::Type type : {eth::Type::close, eth::Type::steer, eth::Type::pong}) {
    eth::Headers headers = headers_in(genuine);
    headers.type = type;
    outward.inject(headers, {});
    outward.inject(headers, as_text(bytes_of(port)));
    outward.inject(headers, genuine.substr(sizeof headers));
    EXPECT_EQ(rejected(), injected += 3);
  }
  EXPECT_FALSE(link.far.closed);
  EXPECT_EQ(source_port(), port);
}

TEST_F(EthTampering, OnlyAGenuinePingIsAnsweredAndOnlyOnce) {
  link.near.lane->is_cut();
  rig.until("the pong", [&] { return !inward.seen.empty(); });
  std::string ping = outward.seen.at(0);
  const std::string pong = inward.seen.at(0);
  EXPECT_EQ(pong.size(), ping.size());
  outward.inject(ping);
  ping.back() = 1;  // This makes its number a new one.
  outward.inject(ping);
  rig.until("both to be dropped", [&] { return rig.acceptor.rail->packet_drops().damaged == 2; });
  EXPECT_EQ(inward.seen.size(), 1U);

  EXPECT_EQ(link.near.rejected_records, 0U);
  inward.inject(pong);
  rig.until("the second pong to be rejected", [&] { return link.near.rejected_records == 1; });
}

TEST_F(EthTampering, FragmentsOfTwoFramesNeverMakeOne) {
  const std::size_t size = link.near.lane->capabilities().packet_size + 1;
  const auto old = intercept(pattern(1, size));
  outward.inject(old.at(0));
  // The network drops frames until their 16-bit number comes round again.
  for (unsigned frame = 1; frame <= UINT16_MAX; ++frame) {
    intercept(pattern(0, size));
    rig.acceptor.step(Clock::now());
  }
  const auto recent = intercept(pattern(2, size));
  ASSERT_EQ(headers_in(recent.at(1)).frame, headers_in(old.at(0)).frame);
  outward.inject(recent.at(1));
  outward.inject(old.at(1));
  outward.inject(recent.at(0));
  EXPECT_TRUE(rig.receive(link.far) == pattern(2, size));
  EXPECT_EQ(rejected(), 1U) << "the old fragment is outside the window";
}

TEST(EthReplayWindow, KnowsTheLatestNumbersAndRefusesOlderOnes) {
  constexpr std::uint64_t width = eth::ReplayWindow::width;
  eth::ReplayWindow window;
  for (const std::uint64_t number : {3UL, 1UL, width + 2, width + 1}) {
    ASSERT_TRUE(window.is_new(number)) << number;
    window.add(number);
    ASSERT_FALSE(window.is_new(number)) << number;
  }
  EXPECT_FALSE(window.is_new(2));
  EXPECT_FALSE(window.is_new(3));
  EXPECT_TRUE(window.is_new(4));
  window.add(1000 * width);
  EXPECT_FALSE(window.is_new(999 * width));
  EXPECT_TRUE(window.is_new(999 * width + 1));
}

}  // namespace
}  // namespace railyard::test
