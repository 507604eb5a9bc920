#include "discovery/peer.hpp"

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

constexpr std::size_t longest_hello = 1 * kib;
constexpr std::size_t longest_message = 64 * kib;
constexpr std::size_t most_unconfirmed_signals = 4096;
// With `keepalive` at most a quarter of `peer-timeout`, this leaves time to resume.
constexpr int keepalives_until_lost = 2;
constexpr Duration longest_search_interval = std::chrono::milliseconds(250);
// A proxy may close only the listener's connection. The dialler then takes two rounds to notice.
constexpr int listeners_quiet_rounds = 3;

/// A zone is left out, since each host has its own name for the link.
std::string spelling_of_end(const SocketAddress& end) { return end.with_zone(0).to_string(); }

}  // namespace

Peer::Peer(EventLoop& loop, const DiscoverySettings& settings, PeerObserver& observer, Side side,
           Fd socket, std::string address, Duration timeout)
    : loop_(loop),
      settings_(settings),
      observer_(observer),
      side_(side),
      address_(std::move(address)),
      handshake_(side, settings.keys, settings.versions),
      liveness_(settings.keepalive, settings.peer_timeout,
                side == Side::listener ? listeners_quiet_rounds : 1),
      timer_(loop.after(timeout, [this, timeout] {
        end(fail(Errc::unreachable, "no answer within {}", format_duration(timeout)));
      })) {
  open_channel(std::move(socket));
  if (side == Side::dialler) {
    channel_->send_preamble(as_bytes(discovery_magic));
  }
  channel_->send(handshake_.hello());
}

void Peer::open_channel(Fd socket) {
  if (channel_) {
    channel_->abort();
  }
  channel_ = std::make_unique<Channel>(
      loop_, std::move(socket), longest_hello,
      Channel::Callbacks{[this](Bytes message) { on_message(message); },
                         [this](const Error& reason) { on_channel_end(reason); }});
}

void Peer::on_message(Bytes message) {
  Decoder decoder(message);
  const auto type = decoder.get<ControlType>();
  if (type == ControlType::refusal) {
    const Errc code = errc_from_wire(decoder.get<std::uint8_t>());
    const Error refusal(code, printable(as_text(decoder.rest()).substr(0, longest_hello)));
    if (lost_ && !direct_) {
      suspect_exit(refusal);  // A load balancer may have chosen another node.
    } else {
      channel_->close();
      end(refusal);
    }
  } else if (!established_) {
    shake_hands(message);
  } else if (!lost_) {
    on_control(type, decoder);
  } else if (handshake_.is_resume_answer(message)) {
    on_resumed();
  } else {
    channel_->abort();
  }
}

void Peer::on_control(ControlType type, Decoder fields) {
  note_message();
  if (type == ControlType::probe) {
    send(Encoder().put(ControlType::alive).put(fields.get<std::uint64_t>()).bytes());
  } else if (type == ControlType::alive) {
    const auto confirmed = fields.get<std::uint64_t>();
    std::erase_if(unconfirmed_, [&](const Signal& sent) { return sent.number <= confirmed; });
  } else if (type == ControlType::ping) {
    send_node_info();
  } else if (type == ControlType::node_info) {
    auto node_info = NodeInfo::decode(fields.rest());
    if (!node_info || node_info->incarnation != node_info_.incarnation) {
      end({Errc::protocol, "its description of itself is malformed"});
      return;
    }
    take_node_info(std::move(*node_info));
  } else if (type == ControlType::note) {
    observer_.on_note(*this, fields.rest());
  } else if (type == ControlType::reopen || type == ControlType::closed ||
             type == ControlType::stalled || type == ControlType::park) {
    observer_.on_signal(*this, type, fields.get<std::uint32_t>());
  }
}

void Peer::shake_hands(Bytes message) {
  if (!handshake_.greeted()) {
    // No refusal is sent for this: the other side sees the same mismatch in our hello.
    if (const Status greeted = handshake_.on_hello(message); !greeted) {
      end(greeted.error());
      return;
    }
    learn_route();
    if (side_ == Side::dialler) {
      channel_->send(handshake_.proof(own_node_info()));
    }
    return;
  }
  auto node_info = handshake_.on_proof(message);
  const Status welcome = node_info ? observer_.on_proved(*this) : Status(node_info.error());
  if (!welcome) {
    refuse(welcome.error());
    return;
  }
  if (side_ == Side::listener) {
    channel_->send(handshake_.proof(own_node_info()));
  }
  established_ = true;
  limit_retries();
  if (proof_is_stale_) {
    send_node_info();
  }
  note_message();
  on_keepalive();
  take_node_info(std::move(*node_info));
}

/// Records the two ends of a channel on which the other side has answered.
void Peer::learn_route() {
  const Fd& socket = channel_->socket();
  channel_->set_longest_message(longest_message);
  // A socket that has just been reset has no remote address any more.
  if (const auto remote = SocketAddress::remote_of(socket); remote.family() != AF_UNSPEC) {
    route_.local = SocketAddress::local_of(socket);
    route_.remote = remote;
    round_trip_ = round_trip_time(socket);
  }
}

/// Keeps a cut connection from backing off for minutes. A peer that is only stopped still
/// acknowledges, and so is not affected. Congestion may cost the connection, but not the peer.
void Peer::limit_retries() {
  set_user_timeout(channel_->socket(), keepalives_until_lost * (settings_.keepalive + round_trip_));
}

NodeInfo Peer::own_node_info() {
  NodeInfo node_info = observer_.own_node_info(route_);
  node_info.channel_end = spelling_of_end(route_.local);
  node_info.channel_far_end = spelling_of_end(route_.remote);
  proof_is_stale_ = false;
  return node_info;
}

void Peer::take_node_info(NodeInfo node_info) {
  node_info_ = std::move(node_info);
  route_.translated = node_info_.channel_end != spelling_of_end(route_.remote);
  direct_ = !route_.translated && node_info_.channel_far_end == spelling_of_end(route_.local);
  route_.peer = key_of(*this);
  observer_.on_node_info(*this);
}

void Peer::send(Bytes message) {
  if (!lost_) {
    channel_->send(message);
  }
}

/// A close alone could be a proxy's, and would have to be checked.
void Peer::say_goodbye() {
  if (established_) {
    send(encode_refusal({Errc::unreachable, "it has shut down, or has given this node up"}));
  }
}

void Peer::ping() { send(bytes_of(ControlType::ping)); }

void Peer::send_node_info() {
  if (established_) {
    send(Encoder().put(ControlType::node_info).append(own_node_info().encode()).bytes());
  } else {
    proof_is_stale_ = true;
  }
}

void Peer::send_note(Bytes note) { send(Encoder().put(ControlType::note).append(note).bytes()); }

void Peer::signal(ControlType type, std::uint32_t session) {
  if (unconfirmed_.size() == most_unconfirmed_signals) {
    unconfirmed_.pop_front();
  }
  unconfirmed_.push_back({++last_signal_, type, session});
  send(Encoder().put(type).put(session).bytes());
}

void Peer::refuse(const Error& reason) {
  channel_->send(encode_refusal(reason));
  end(reason);
}

void Peer::end(const Error& reason) {
  if (!std::exchange(ended_, true)) {
    say_goodbye();
    channel_->close();
    timer_.reset();
    search_timer_.reset();
    observer_.on_end(*this, reason);
  }
}

// Liveness.

void Peer::note_message() {
  last_message_ = loop_.now();
  spoke_ = true;
  silent_ = false;
  search_timer_.reset();
}

void Peer::on_keepalive() {
  const bool spoke = std::exchange(spoke_, false);
  if (heard_->exchange(false) || spoke) {
    liveness_.on_life(loop_.now());
  }
  if (liveness_.timed_out(loop_.now())) {
    end(fail(Errc::peer_lost, "it has not answered for {} (peer-timeout)",
             format_duration(settings_.peer_timeout)));
    return;
  }
  // The probe is sent even behind a request to resume, since only a socket that sends can find that
  // it is cut.
  channel_->send(Encoder().put(ControlType::probe).put(lost_ ? 0 : last_signal_).bytes());
  timer_ = loop_.after(settings_.keepalive, [this] { on_keepalive(); });
  if (!spoke) {
    begin_search();
  }
}

void Peer::begin_search() {
  if (!std::exchange(silent_, true)) {
    search_timer_ = loop_.after(next_search_ - loop_.now(), [this] { search(); });
  }
}

void Peer::search() {
  if (heard_->exchange(false)) {
    liveness_.on_life(loop_.now());
  }
  if (lost_ && liveness_.has_exited(loop_.now(), observer_.lane_evidence(*this))) {
    end(sign_of_exit_);
    return;
  }
  // A proxy acknowledges what it no longer passes on, so the socket would never fail.
  if (!lost_ && !direct_ && side_ == Side::dialler &&
      loop_.now() - last_message_ >= settings_.peer_timeout / 2) {
    lose_channel({Errc::unreachable, "nothing comes on it"});
  }
  const Duration interval = std::min(settings_.keepalive / 2, longest_search_interval);
  next_search_ = loop_.now() + interval;
  search_timer_ = loop_.after(interval, [this] { search(); });
  if (lost_ && side_ == Side::dialler) {
    redial();
  }
  observer_.on_silence(*this);
}

// Losing the channel, and resuming on another.

void Peer::on_channel_end(const Error& reason) {
  const int error = channel_->socket_error();
  const bool is_nonsense = reason.code() == Errc::protocol;
  if (!established_ || (!lost_ && error == 0 && (direct_ || is_nonsense))) {
    hung_up_ = !handshake_.greeted() && !is_nonsense;
    end(reason);
  } else if (error == ECONNREFUSED) {
    suspect_exit({Errc::unreachable, "nothing listens at its address any more"});
  } else if (error == 0 && !direct_) {
    suspect_exit(reason);
  } else {
    lose_channel(reason);
  }
}

void Peer::lose_channel(const Error& reason) {
  if (!std::exchange(lost_, true)) {
    log(LogLevel::info, "lost the discovery connection with {}: {}", address_, reason.detail());
    // If congestion has lengthened the round trip, attempts to resume must be given that long.
    round_trip_ = std::max(round_trip_, round_trip_time(channel_->socket()));
    begin_search();
  }
  channel_->abort();
}

void Peer::suspect_exit(const Error& sign) {
  sign_of_exit_ = {Errc::unreachable, std::string(sign.detail())};
  liveness_.on_sign_of_exit(loop_.now());
  lose_channel(sign);
}

void Peer::redial() {
  if (const Fd& attempt = channel_->socket()) {
    // A new attempt is quicker than the kernel's next SYN, but not than a busy listener.
    const bool connected = SocketAddress::remote_of(attempt).family() != AF_UNSPEC;
    if (loop_.now() - dialled_at_ < (connected ? settings_.connect_timeout : 2 * round_trip_)) {
      return;
    }
  }
  if (auto socket = connect_tcp(route_.remote)) {
    dialled_at_ = loop_.now();
    open_channel(std::move(*socket));
    limit_retries();
    channel_->send_preamble(as_bytes(resume_magic));
    channel_->send_preamble(bytes_of(handshake_.request_resume()));
  }
}

bool Peer::resume(const ResumeRequest& request, Fd& socket) {
  if (!handshake_.accept_resume(request)) {
    return false;
  }
  open_channel(std::move(socket));
  limit_retries();
  channel_->send(handshake_.resume_answer());
  on_resumed();
  return true;
}

void Peer::on_resumed() {
  log(LogLevel::info, "resumed the discovery connection with {}", address_);
  lost_ = false;
  liveness_.on_resumed();
  note_message();
  learn_route();
  send_node_info();
  for (const Signal& sent : unconfirmed_) {
    send(Encoder().put(sent.type).put(sent.session).bytes());
  }
}

}  // namespace railyard
