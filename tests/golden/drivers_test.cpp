#include "efa_pmd/wire.hpp"
#include "eth_pmd/packet.hpp"
#include "golden/hex.hpp"
#include "ib_pmd/wire.hpp"
#include "tcp_pmd/wire.hpp"

namespace railyard::test {
namespace {

TEST(Golden, TcpsGreetingAndPrefix) {
  EXPECT_TRUE(spells(bytes_of(tcp::Greeting{.refusal = 13, .size = 40}), "52594c4e 01 0d 2800"));
  EXPECT_TRUE(spells(bytes_of(tcp::Prefix{.frame_size = 1, .tail_size = 2}), "01000000 02000000"));
  EXPECT_EQ(tcp::head_size(17), 32);
}

TEST(Golden, InfinibandsMetadataAndPrivateData) {
  const ib::Metadata metadata{.port = 0x1234,
                              .fabric = ib::Fabric::roce_v2,
                              .xrc = ib::XrcMode::where_it_saves,
                              .rail_id = 5,
                              .gid = {{0xfe, 0x80}},
                              .lid = 6};
  EXPECT_TRUE(spells(metadata.encode(),
                     "3412 02 01 0500000000000000 fe800000000000000000000000000000 0600 00 0000"));
  const Buffer ticket = from_hex("abcd");
  const ib::Offer offer{.xrc = true,
                        .mtu = IBV_MTU_2048,
                        .port = 0x1234,
                        .tag = 8,
                        .target = 0x010203,
                        .srq = 0x040506,
                        .ticket = ticket};
  EXPECT_TRUE(spells(offer.encode(), "01 12 01 04 1234 00000008 010203 040506 abcd"));
  EXPECT_TRUE(spells(ib::encode_refusal({Errc::rejected, "no"}), "01 06 00 0d 6e6f"));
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
  EXPECT_TRUE(spells(codes_of({request, accept, refusal, hold, held, recall, released, closed, ping,
                               stream, bytes, end}),
                     "01 02 03 04 05 06 07 08 09 20 21 22"));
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
  EXPECT_TRUE(spells(codes_of({frame, close, steer, pong, ping, connect, accept, refuse}),
                     "01 02 03 04 10 11 12 13"));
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
  EXPECT_TRUE(spells(bytes_of(eth::ConnectInfo{.packet_size = 1, .ticket_size = 2, .ticket = {}}),
                     "0100 0200" + std::string(2 * 40, '0')));
}

}  // namespace
}  // namespace railyard::test
