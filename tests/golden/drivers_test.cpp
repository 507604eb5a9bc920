#include "efa_pmd/wire.hpp"
#include "eth_pmd/packet.hpp"
#include "golden/hex.hpp"
#include "ib_pmd/wire.hpp"
#include "pmd/offer.hpp"
#include "tcp_pmd/wire.hpp"

namespace railyard::test {
namespace {

TEST(Golden, AnOfferAndARefusal) {
  EXPECT_TRUE(spells(pmd::encode_offer(std::uint8_t{7}, from_hex("abcd")), "02 0300 07 abcd"));
  EXPECT_TRUE(spells(pmd::encode_refusal({Errc::rejected, "no"}), "ff 0300 0d 6e6f"));
}

TEST(Golden, TcpsMagicAndPrefix) {
  EXPECT_TRUE(spells(bytes_of(tcp::lane_magic), "52594c4e"));
  EXPECT_TRUE(spells(bytes_of(tcp::Prefix{.frame_size = 1, .tail_size = 2}), "01000000 02000000"));
  EXPECT_EQ(tcp::head_size(17), 32);
}

TEST(Golden, InfinibandsMetadataAndTerms) {
  const ib::Metadata metadata{.port = 0x1234,
                              .fabric = ib::Fabric::roce_v2,
                              .xrc = ib::XrcMode::where_it_saves,
                              .workers = 3,
                              .rail_id = 5,
                              .gid = {{0xfe, 0x80}},
                              .lid = 6,
                              .manager_lid = 7,
                              .lmc = 2};
  EXPECT_TRUE(spells(metadata.encode(),
                     "3412 02 01 03000000 0500000000000000 fe800000000000000000000000000000"
                     "0600 0700 02 000000"));
  const ib::CmTerms terms{.tag = 8,
                          .mtu = IBV_MTU_2048,
                          .reciprocal = 1,
                          .lane_index = 5,
                          .target = 0x010203,
                          .srq = 0x040506,
                          .port = 0x1234};
  EXPECT_TRUE(spells(bytes_of(terms), "08000000 5c 030201 060504 3412"));
}

TEST(Golden, EfasPacketsBetweenManagers) {
  using enum efa::PacketKind;
  using enum efa::MessageType;
  const efa::ControlHeader packet{
      .version = 1,
      .kind = message,
      .speaks = {.oldest = 1, .newest = 2},
      .from = {.gid = {0xfe, 0x80}, .queue = {.qkey = efa::manager_qkey, .number = 3}},
      .from_incarnation = 4,
      .to_incarnation = 5,
      .channel = 6,
      .number = 7,
      .received = 8};
  EXPECT_TRUE(spells(bytes_of(packet),
                     "52594546 01 03 01 02 fe800000000000000000000000000000 59520000 03000000"
                     "0400000000000000 0500000000000000 0600000000000000 07000000 08000000"));
  EXPECT_TRUE(spells(codes_of({probe, probe_answer, message, ack, reset}), "01 02 03 04 05"));
  EXPECT_TRUE(spells(
      codes_of({request, answer, hold, held, recall, released, closed, ping, stream, bytes, end}),
      "01 02 04 05 06 07 08 09 20 21 22"));
  const efa::LaneOffer offer{.token = 2,
                             .frames = {.qkey = 3, .number = 4},
                             .caps = {.reads = 1, .writes = 0, .part = 0xefa1}};
  EXPECT_TRUE(spells(bytes_of(offer), "02000000 03000000 04000000 01 00 a1ef"));
  EXPECT_TRUE(spells(bytes_of(efa::Fin{.code = Errc::closed, .quiet = 1, .batch = 2}), "10 01 02"));
}

TEST(Golden, EfasPulls) {
  EXPECT_TRUE(spells(bytes_of(efa::ReadRequest{.kind = efa::ReadRequest::Kind::done, .batch = 3}),
                     "02000000 03000000"));
  const efa::ReadSegment pull{
      .source = 1, .destination = 2, .source_rkey = 3, .destination_lkey = 4, .size = 5};
  EXPECT_TRUE(spells(bytes_of(pull),
                     "0100000000000000 0200000000000000 03000000 04000000 0500000000000000"));
  EXPECT_TRUE(spells(bytes_of(efa::join_keys(1, 2)), "02000000 01000000"));
}

TEST(Golden, AnEthernetPacket) {
  using enum eth::Type;
  EXPECT_TRUE(
      spells(codes_of({frame, close, steer, pong, ping, connect, answer}), "01 02 03 04 10 11 12"));
  Buffer bytes(sizeof(eth::Headers) + 2, std::byte{0xab});
  rte_mbuf packet{};
  packet.buf_addr = bytes.data();
  eth::HeaderTemplate({{{2, 0, 0, 0, 0, 1}}, htonl(0x0a000001)}, 4,
                      {{{2, 0, 0, 0, 0, 2}}, htonl(0x0a000002)}, 3, 6)
      .write_headers(packet, false, frame, 2, 0x11, 5);
  EXPECT_TRUE(spells(bytes,
                     "020000000002 020000000001 0800"
                     "45 00 002c 0000 4000 40 11 26bf 0a000001 0a000002"
                     "c003 1f34 0018 51c3"
                     "01 11 03 04 0500 0600000000000000 abab"));
  EXPECT_TRUE(spells(bytes_of(eth::Terms{.packet_size = 1}), "0100"));
}

}  // namespace
}  // namespace railyard::test
