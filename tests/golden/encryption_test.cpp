#include "connect/encryption.hpp"

#include <sys/socket.h>

#include "eth_pmd/packet.hpp"
#include "eth_pmd/packet_cipher.hpp"
#include "golden/hex.hpp"
#include "tcp_pmd/sealed_stream.hpp"

namespace railyard::test {
namespace {

Digest counting_secret() {
  return load<Digest>(
      from_hex("000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f").data());
}

TEST(Golden, ALanesKeys) {
  Ticket ticket{.connector_worker = 1,
                .acceptor_worker = 2,
                .connector_rail = 3,
                .acceptor_rail = 4,
                .exchange = 5,
                .epoch = 6,
                .session = 7};
  const pmd::LaneKeys near = lane_keys(ticket, counting_secret(), Side::dialler).value();
  const pmd::LaneKeys far = lane_keys(ticket, counting_secret(), Side::listener).value();
  EXPECT_TRUE(
      spells(near.send, "b2799cdeeebd1253c9904f35126d061d8f7e41802127cc84a6927664aed0ccfc"));
  EXPECT_TRUE(spells(far.send, "3611178e38d16de765641ff811c73d31fb5c18ea8e9db19d0a2f7feeb444cfc8"));
  EXPECT_EQ(std::pair(near.receive, far.receive), std::pair(far.send, near.send));

  ticket.in_clear = 1;
  EXPECT_TRUE(spells(bytes_of(ticket).first(2), "0108"));
  EXPECT_FALSE(lane_keys(ticket, counting_secret(), Side::dialler));
}

TEST(Golden, ANodeThatAllowsLanesInTheClear) {
  EXPECT_TRUE(spells(Bytes(NodeInfo{.allows_clear = true}.encode()).subspan(14, 1), "02"));
}

TEST(Golden, TheKeyChangesAtItsLimit) {
  Aead aead(counting_secret());
  const auto sealed = [&aead](std::uint64_t number) {
    Buffer record(4 + Aead::tag_size);
    aead.seal(number, as_bytes("head"), as_bytes("text"), record.data());
    return record;
  };
  EXPECT_TRUE(spells(sealed(0), "5cae3358 8fb7842cae7c0313806845584fde4c37"));
  EXPECT_TRUE(spells(sealed(0xffffff), "be99ccef 11c942e587fb5409fd50258272207b5f"));
  EXPECT_TRUE(spells(sealed(0x1000000), "b04637cc 40d8f5eb1c820302472dea99969acf15"));
}

TEST(Golden, TcpsSealedRecords) {
  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  const Fd near(ends[0]);
  const Fd far(ends[1]);
  tcp::BlockPool pool;
  tcp::SealedStream stream({.send = counting_secret()});
  Buffer bytes(48);
  ASSERT_EQ(stream.send(near, pool, {as_bytes("text"), as_bytes("more")}), 48);
  ASSERT_EQ(::recv(far.get(), bytes.data(), bytes.size(), 0), 48);
  EXPECT_TRUE(spells(bytes,
                     "0400 0100 5cae3358 c79bcaace4e476d24d436a03a87309e0"
                     "0400 0100 48620f10 ae98748f13aebe0befd7a96b75bc2090"));
  using enum tcp::SealedKind;
  EXPECT_TRUE(spells(codes_of({text, padding, padding_request}), "0100 0200 0300"));
}

TEST(Golden, EthernetsSealedPackets) {
  const eth::HeaderTemplate outward({}, 4, {}, 3, 6);
  eth::PacketCipher cipher({.send = counting_secret()});
  Buffer frame = Encoder().append(as_bytes("text")).append(Buffer(eth::seal_size)).take();
  EXPECT_TRUE(spells(
      cipher.seal(outward.headers_for(eth::Type::frame, 0x11, 5), MutableBytes(frame).first(4)),
      "5cae3358 830d08a8bf9635ae1d2858faebd3ea12 0000000000000000"));

  const eth::Headers ping_headers = outward.headers_for(eth::Type::ping);
  Buffer ping(2 + eth::seal_size);
  EXPECT_TRUE(spells(cipher.seal(ping_headers, MutableBytes(ping).first(2)),
                     "250d b6dbc7f5e1f85e89da0a992d5416e6bb 0100000000000000"));
  const auto reply = eth::HeaderTemplate::reply_to(ping_headers);
  eth::PongSealer far({.receive = counting_secret()});
  EXPECT_TRUE(spells(far.answer(ping_headers, ping, reply.headers_for(eth::Type::pong)).value(),
                     "426f 0b106a25f6fbdca78c27235a1b34d805 0100000000000000"));
}

}  // namespace
}  // namespace railyard::test
