#include "discovery/peer.hpp"

#include "base/errors.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

constexpr std::size_t longest_hello = 1 * kib;
constexpr std::size_t longest_message = 64 * kib;

}  // namespace

Peer::Peer(EventLoop& loop, const DiscoverySettings& settings, PeerObserver& observer, Side side,
           Fd socket, std::string address)
    : loop_(loop),
      settings_(settings),
      observer_(observer),
      side_(side),
      address_(std::move(address)),
      handshake_(side, settings.key, settings.versions),
      channel_(loop, std::move(socket), longest_hello,
               {[this](Bytes message) { on_message(message); },
                [this](const Error& reason) { end(reason); }}),
      timer_(loop.after(settings.connect_timeout, [this] {
        end(fail(Errc::unreachable, "no answer within {}",
                 format_duration(settings_.connect_timeout)));
      })) {
  if (side == Side::dialler) {
    channel_.send_preamble(as_bytes(discovery_magic));
  }
  channel_.send(handshake_.hello());
}

void Peer::on_message(Bytes message) {
  Decoder decoder(message);
  const auto type = decoder.get<ControlType>();
  if (type == ControlType::refusal) {
    const Errc code = errc_from_wire(decoder.get<std::uint8_t>());
    end({code, printable(as_text(decoder.rest()).substr(0, longest_hello))});
    return;
  }
  if (!established_) {
    shake_hands(message);
    return;
  }
  *heard_ = true;
  if (type == ControlType::probe) {
    channel_.send(bytes_of(ControlType::alive));
  } else if (type == ControlType::ping) {
    send_card();
  } else if (type == ControlType::card) {
    auto card = NodeCard::decode(decoder.rest());
    if (!card || card->incarnation != card_.incarnation) {
      end({Errc::protocol, "its description of itself is malformed"});
      return;
    }
    card_ = std::move(*card);
    observer_.on_card(*this);
  } else if (type == ControlType::reopen || type == ControlType::closed) {
    observer_.on_signal(*this, type, decoder.get<std::uint32_t>());
  }
}

void Peer::shake_hands(Bytes message) {
  if (!handshake_.greeted()) {
    // No refusal is sent for this: the other side sees the same mismatch in our hello.
    if (const Status greeted = handshake_.on_hello(message); !greeted) {
      end(greeted.error());
      return;
    }
    route_ = {SocketAddress::local_of(channel_.socket()),
              SocketAddress::remote_of(channel_.socket())};
    channel_.set_longest_message(longest_message);
    if (side_ == Side::dialler) {
      channel_.send(handshake_.proof(observer_.own_card(route_)));
    }
    return;
  }
  auto card = handshake_.on_proof(message);
  const Status welcome = card ? observer_.on_proved(*this) : Status(card.error());
  if (!welcome) {
    refuse(welcome.error());
    return;
  }
  if (side_ == Side::listener) {
    channel_.send(handshake_.proof(observer_.own_card(route_)));
  }
  card_ = std::move(*card);
  established_ = true;
  on_keepalive();
  observer_.on_card(*this);
}

void Peer::refuse(const Error& reason) {
  channel_.send(Encoder()
                    .put(ControlType::refusal)
                    .put(reason.code())
                    .append(as_bytes(reason.detail()))
                    .bytes());
  end(reason);
}

void Peer::on_keepalive() {
  if (heard_->exchange(false)) {
    probing_since_.reset();
  } else if (!probing_since_) {
    probing_since_ = loop_.now();
    channel_.send(bytes_of(ControlType::probe));
  } else if (loop_.now() - *probing_since_ >= settings_.peer_timeout) {
    end(fail(Errc::peer_lost, "it has not answered for {} (peer-timeout)",
             format_duration(settings_.peer_timeout)));
    return;
  }
  timer_ = loop_.after(settings_.keepalive, [this] { on_keepalive(); });
}

void Peer::ping() { channel_.send(bytes_of(ControlType::ping)); }

void Peer::send_card() {
  channel_.send(
      Encoder().put(ControlType::card).append(observer_.own_card(route_).encode()).bytes());
}

void Peer::signal(ControlType type, std::uint32_t session) {
  channel_.send(Encoder().put(type).put(session).bytes());
}

void Peer::end(const Error& reason) {
  if (!std::exchange(ended_, true)) {
    channel_.close();
    timer_.reset();
    observer_.on_end(*this, reason);
  }
}

}  // namespace railyard
