// What comes on an encrypted lane. Whatever that is, only what was sealed may come out.

#include <sys/socket.h>

#include <set>

#include "eth_pmd/packet_cipher.hpp"
#include "fuzz/target.hpp"
#include "tcp_pmd/sealed_stream.hpp"

namespace railyard::test::fuzz {
namespace {

constexpr pmd::LaneKeys same_both_ways{};
constexpr std::array<std::string_view, 3> genuine_texts = {"the first", "2", "and the third"};

std::pair<Fd, Fd> connected_sockets() {
  std::array<int, 2> ends{};
  require(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  return {Fd(ends[0]), Fd(ends[1])};
}

/// The first byte says how much is asked for at a time.
void receive_sealed_stream(Bytes input) {
  Decoder decoder(input.first(std::min(input.size(), 64 * kib)));
  Buffer piece(1U + decoder.get<std::uint8_t>());
  auto [near, far] = connected_sockets();
  require(::send(near.get(), decoder.rest().data(), decoder.rest().size(), 0) >= 0);
  near.reset();

  tcp::BlockPool pool;
  tcp::SealedStream stream(same_both_ways);
  std::string text;
  ssize_t count = 0;
  while ((count = stream.receive(far, pool, piece)) > 0 || (count < 0 && errno == EAGAIN)) {
    text += as_text(piece).substr(0, static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  }
  require(count == 0 || stream.has_rejected());
  require(text.empty() || text == "the first" || text == "the first2" ||
          text == "the first2and the third");
}

std::vector<Buffer> sealed_stream_samples() {
  const auto [near, far] = connected_sockets();
  tcp::BlockPool pool;
  tcp::SealedStream stream(same_both_ways);
  Buffer bytes(32 * kib, std::byte{3});
  for (const std::string_view text : genuine_texts) {
    stream.send(near, pool, {as_bytes(text)});
  }
  const auto drain = [&, from = far.get()](std::size_t offset) {
    return offset +
           static_cast<std::size_t>(::recv(from, &bytes[offset], bytes.size() - offset, 0));
  };
  const std::size_t unpadded = drain(1);
  stream.request_padding(pool);
  stream.send(near, pool, {});
  bytes.resize(drain(unpadded));
  return {Encoder().append(Bytes(bytes).first(unpadded)).take(), bytes};
}

/// Each part is a packet, from the driver's own headers on.
void receive_sealed_packets(Bytes input) {
  constexpr std::size_t start = offsetof(eth::Headers, type);
  eth::PacketCipher cipher(same_both_ways);
  eth::PongSealer slow_path(same_both_ways);
  std::set<std::uint64_t> numbers;
  for (const Buffer& part : parts_of(input)) {
    Buffer packet = Encoder().append(Buffer(start)).append(part).take();
    packet.resize(std::clamp(packet.size(), sizeof(eth::Headers), eth::max_mtu));
    eth::Headers headers{};
    std::memcpy(&headers, packet.data(), sizeof headers);
    const MutableBytes sealed = MutableBytes(packet).subspan(sizeof headers);
    if (headers.type == eth::Type::ping) {
      require(!slow_path.answer(headers, sealed, headers));
    } else if (const auto opened = cipher.open(headers, sealed)) {
      require(headers.type == eth::Type::frame && numbers.insert(opened->number).second);
      require(as_text(opened->payload) == genuine_texts.at(opened->number));
    }
  }
}

std::vector<Buffer> sealed_packet_samples() {
  eth::PacketCipher cipher(same_both_ways);
  eth::Headers headers{};
  headers.type = eth::Type::frame;
  std::vector<Buffer> packets;
  for (const std::string_view text : genuine_texts) {
    Buffer payload = Encoder().append(as_bytes(text)).append(Buffer(eth::seal_size)).take();
    packets.push_back(
        Encoder()
            .append(std::as_bytes(std::span(&headers, 1)).subspan(offsetof(eth::Headers, type)))
            .append(cipher.seal(headers, MutableBytes(payload).first(text.size())))
            .take());
  }
  return {join_parts({packets[2], packets[0], packets[0], packets[1]})};
}

}  // namespace

const Target sealed_stream{"sealed_stream", receive_sealed_stream, sealed_stream_samples};
const Target sealed_packets{"sealed_packets", receive_sealed_packets, sealed_packet_samples};

}  // namespace railyard::test::fuzz
