#include "shm_pmd/handshake.hpp"

#include <array>

#include "base/errors.hpp"
#include "base/random.hpp"
#include "base/text.hpp"

namespace railyard::shm {
namespace {

// This covers the packets and the segment's layout. A refusal looks the same in every version.
constexpr std::uint8_t version = 2;
constexpr std::uint8_t no_error = 0;
constexpr std::size_t max_detail_size = max_handshake_size - 2;

static_assert(sizeof(EndInfo) == 32 && max_detail_size >= pmd::refusal_detail_size);

}  // namespace

Result<Hello> Hello::decode(Packet packet) {
  if (packet.state != Packet::State::arrived) {
    return fail(Errc::unreachable, "the peer hung up while shared memory was being set up");
  }
  Decoder decoder(packet.bytes);
  const auto peer_version = decoder.get<std::uint8_t>();
  if (const auto code = decoder.get<std::uint8_t>(); code != no_error) {
    return Error(errc_from_wire(code), printable(as_text(decoder.rest())));
  }
  if (peer_version != version) {
    return fail(Errc::incompatible,
                "shared-memory versions {} and {} differ; run one release on this host, or leave "
                "shm out of --net",
                peer_version, version);
  }
  const auto info = decoder.get<EndInfo>();
  const Bytes ticket = decoder.rest();
  if (!decoder.ok() || ticket.size() > pmd::max_ticket_size) {
    return fail(Errc::protocol, "malformed shared-memory handshake");
  }
  return Hello{info, Buffer(ticket.begin(), ticket.end()), std::move(packet.files[0]),
               std::move(packet.files[1])};
}

void send_refusal(const Fd& socket, const Error& reason) {
  Encoder packet;
  packet.put(version).put(reason.code());
  packet.append(as_bytes(reason.detail().substr(0, max_detail_size)));
  send_packet(socket, packet.bytes());
}

Handshake::Handshake(Role role, std::shared_ptr<pmd::Port> port, bool attach)
    : role_(role),
      port_(std::static_pointer_cast<Port>(std::move(port))),
      ours_{random_value<std::uint64_t>(), has_membarrier() ? 1U : 0U, {}} {
  if (attach) {
    token_word_ = std::make_unique<const std::uint64_t>(random_value<std::uint64_t>());
    ours_.token = {reinterpret_cast<std::uintptr_t>(token_word_.get()), *token_word_};
  }
}

Status Handshake::send_hello(const Fd& socket, Bytes ticket, const Fd& segment) const {
  Encoder packet;
  packet.put(version).put(no_error).put(ours_).append(ticket);
  const std::array files{port_->doorbell_file().get(), segment.get()};
  if (send_packet(socket, packet.bytes(), std::span(files).first(segment ? 2 : 1))) {
    return {};
  }
  if (errno == EPIPE || errno == ECONNRESET) {
    return fail(Errc::unreachable, "the peer hung up while shared memory was being set up");
  }
  return system_error("pass shared memory to the peer");
}

Status Handshake::prepare(const Hello& hello, const Fd& segment) {
  if (!hello.doorbell || !segment) {
    return fail(Errc::system,
                "the descriptors of the shared memory did not arrive; raise the descriptor limit "
                "(ulimit -n)");
  }
  auto doorbell = Doorbell::map(hello.doorbell);
  if (!doorbell) {
    return doorbell.error();
  }
  auto mapping = Mapping::of(segment, segment_size);
  if (!mapping) {
    return mapping.error();
  }
  theirs_ = hello.info;
  peer_doorbell_ = std::move(*doorbell);
  segment_ = std::move(*mapping);
  return {};
}

std::unique_ptr<pmd::Lane> Handshake::build(Fd socket) && {
  const pid_t peer = peer_credentials(socket).value_or(ucred{}).pid;
  return std::make_unique<Lane>(LaneParts{
      .role = role_,
      .segment = std::move(segment_),
      .channel = std::make_shared<const Channel>(
          Channel{std::move(socket), port_->doorbell(), std::move(peer_doorbell_)}),
      .own_salt = ours_.salt,
      .peer_salt = theirs_.salt,
      .sleeper_pays = ours_.has_membarrier != 0 && theirs_.has_membarrier != 0,
      .attachment = {std::move(token_word_), peer, theirs_.token},
  });
}

}  // namespace railyard::shm
