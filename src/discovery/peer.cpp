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
// A listener rests for longer than its dialler, so that only one of the two probes.
constexpr int listeners_extra_rest_rounds = 2;
// The peer's own reload may be a moment behind, or the word of it be on its way.
constexpr int rounds_without_common_key = 5;

/// A zone is left out, since each host has its own name for the link.
std::string spelling_of_end(const SocketAddress& end) { return end.with_zone(0).to_string(); }

Error unknown_exchange() {
  return {Errc::unreachable, "it has restarted, or has given this node up"};
}

}  // namespace

Peer::Peer(EventLoop& loop, const DiscoverySettings& settings, PeerObserver& observer, Side side,
           Fd socket, std::string address, Duration timeout)
    : loop_(loop),
      settings_(settings),
      observer_(observer),
      side_(side),
      address_(std::move(address)),
      handshake_(side, settings.versions, !settings.keys.empty()),
      liveness_(settings.keepalive, settings.peer_timeout,
                side == Side::listener ? listeners_quiet_rounds : 1),
      activity_(std::make_shared<PeerActivity>(loop.inbox(), [this] { wake(); })),
      timer_(loop.after(timeout, [this, timeout] {
        end(fail(Errc::unreachable, "no answer within {}", format_duration(timeout)));
      })) {
  open_channel(std::move(socket));
}

Peer::~Peer() {
  activity_->forget_callback();
  say_goodbye();
}

Channel::Callbacks Peer::channel_callbacks() {
  return {[this](Bytes message) { on_message(message); },
          [this](const Error& reason) { on_channel_end(reason); }};
}

void Peer::open_channel(Fd socket) {
  if (channel_) {
    channel_->abort();
  }
  channel_ =
      std::make_unique<Channel>(loop_, std::move(socket), longest_hello, channel_callbacks());
  if (side_ == Side::dialler) {
    channel_->add_preamble(as_bytes(discovery_magic));
    channel_->send(handshake_.hello());
  }
}

void Peer::on_message(Bytes message) {
  Decoder decoder(message);
  const auto type = decoder.get<ControlType>();
  if (type == ControlType::refusal) {
    const Errc code = errc_from_wire(decoder.get<std::uint8_t>());
    on_refusal({code, printable(as_text(decoder.rest()).substr(0, longest_hello))});
  } else if (!channel_->secure() && side_ == Side::dialler) {
    on_listeners_hello(message);
  } else if (!channel_->secure()) {
    on_diallers_hello(message);
  } else if (type == ControlType::keys) {
    const Bytes proofs = decoder.take(std::min(decoder.rest().size(), most_keys * sizeof(Digest)));
    key_proofs_.assign(proofs.begin(), proofs.end());
    review_keys();
  } else if (established_) {
    on_control(type, decoder);
  } else if (type == ControlType::node_info) {
    on_introduction(decoder.rest());
  } else {
    refuse({Errc::protocol, "it has not described itself"});
  }
}

void Peer::on_refusal(const Error& reason) {
  if (lost_ && !direct_) {
    suspect_exit(reason);  // A load balancer may have chosen another node.
  } else {
    channel_->close();
    end(reason);
  }
}

void Peer::on_control(ControlType type, Decoder fields) {
  note_message();
  if (type == ControlType::probe || type == ControlType::alive) {
    const auto signals = fields.get<std::uint64_t>();
    if (type == ControlType::probe) {
      send_keepalive(ControlType::alive, signals);
    } else {
      std::erase_if(unconfirmed_, [&](const Signal& sent) { return sent.number <= signals; });
    }
    review_rest(std::chrono::milliseconds(fields.get<std::uint32_t>()));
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

// The handshake.

void Peer::on_listeners_hello(Bytes message) {
  const auto hello = handshake_.on_hello(message);
  if (!hello && lost_ && hello.error().code() == Errc::protocol) {
    channel_->abort();
  } else if (!hello) {
    on_refusal(hello.error());
  } else {
    const auto keys = lost_ ? std::span(&handshake_.secret(), 1) : std::span(settings_.keys);
    channel_->start_tls(Tls::Role::client, handshake_.tls_keys(keys, message),
                        [this](const Digest& secret) { on_secured(secret); });
  }
}

void Peer::on_diallers_hello(Bytes message) {
  const auto hello = handshake_.on_hello(message);
  if (!hello && hello.error().code() == Errc::auth_failed) {
    channel_->send(handshake_.hello());  // The dialler sees the same mismatch in it.
    end(hello.error());
  } else if (!hello) {
    refuse(hello.error());
  } else if (hello->resumes == 0) {
    channel_->send(handshake_.hello());
    channel_->start_tls(Tls::Role::server, handshake_.tls_keys(settings_.keys, message),
                        [this](const Digest& secret) { on_secured(secret); });
  } else if (const Peer* const earlier = observer_.find_dialler(hello->resumes)) {
    channel_->send(handshake_.hello());
    channel_->start_tls(Tls::Role::server,
                        handshake_.tls_keys({&earlier->handshake_.secret(), 1}, message),
                        [this, exchange = hello->resumes](const Digest&) { hand_over(exchange); });
  } else {
    refuse(unknown_exchange());
  }
}

void Peer::on_secured(const Digest& secret) {
  if (lost_) {
    on_resumed();
    return;
  }
  handshake_.finish(secret);
  learn_route();
  if (side_ == Side::dialler) {
    introduce();
  }
}

void Peer::introduce() {
  send_keys();
  send(Encoder().put(ControlType::node_info).append(own_node_info().encode()).bytes());
}

void Peer::on_introduction(Bytes encoded) {
  auto node_info = NodeInfo::decode(encoded);
  const Status welcome = node_info ? observer_.on_proved(*this) : Status(node_info.error());
  if (!welcome) {
    refuse(welcome.error());
    return;
  }
  if (side_ == Side::listener || node_info_is_stale_) {
    introduce();
  }
  established_ = true;
  review_keys();
  limit_retries();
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
  node_info_is_stale_ = false;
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
    node_info_is_stale_ = true;
  }
}

void Peer::send_note(Bytes note) { send(Encoder().put(ControlType::note).append(note).bytes()); }

void Peer::signal(ControlType type, std::uint32_t session) {
  if (unconfirmed_.size() == most_unconfirmed_signals) {
    unconfirmed_.pop_front();
  }
  unconfirmed_.push_back({++last_signal_, type, session});
  send(Encoder().put(type).put(session).bytes());
  wake();
}

void Peer::refuse(const Error& reason) {
  send(encode_refusal(reason));
  end(reason);
}

void Peer::end(const Error& reason) {
  if (std::exchange(ended_, true)) {
    return;
  }
  if (channel_) {
    say_goodbye();
    channel_->close();
  }
  resting_ = false;
  timer_.reset();
  search_timer_.reset();
  key_task_.reset();
  key_timer_.reset();
  observer_.on_end(*this, reason);
}

// Keys. Each side shows all that it holds, so that the other can remove one without asking.

void Peer::on_keys_changed() {
  key_task_ = loop_.defer(loop_.now(), [this] {
    // Before that, the keys are yet to be shown.
    if (handshake_.exchange() != 0) {
      send_keys();
      review_keys();
    }
  });
}

void Peer::send_keys() {
  send(Encoder().put(ControlType::keys).append(handshake_.prove(settings_.keys)).bytes());
}

void Peer::review_keys() {
  if (settings_.keys.empty() || handshake_.proves_any(key_proofs_, settings_.keys)) {
    key_timer_.reset();
  } else if (!key_timer_) {
    key_timer_ = loop_.after(rounds_without_common_key * settings_.keepalive, [this] {
      log(LogLevel::warning, "dropped {}: it shares no cluster key with this node any more",
          address_);
      refuse({Errc::auth_failed, "the two nodes share no cluster key any more"});
    });
  }
}

// Liveness.

void Peer::note_message() {
  last_message_ = loop_.now();
  spoke_ = true;
  silent_ = false;
  search_timer_.reset();
}

void Peer::send_keepalive(ControlType type, std::uint64_t signals) {
  const auto rest = std::chrono::floor<std::chrono::milliseconds>(std::min<Duration>(
      rest_among(observer_.count_peers(), settings_.probes_per_round, settings_.keepalive),
      std::chrono::milliseconds(UINT32_MAX)));
  own_rest_ = rest;
  send(Encoder().put(type).put(signals).put(static_cast<std::uint32_t>(rest.count())).bytes());
}

/// Both sides take the longer of the rests that they ask for, so that many small nodes do not
/// swamp one that they all know.
void Peer::review_rest(Duration asked) {
  const Duration rest =
      std::max(own_rest_, std::min<Duration>(asked, longest_rest_rounds * settings_.keepalive));
  // Only the dialler can mend a cut connection, and it notices none while it rests.
  if (side_ == Side::listener) {
    liveness_.excuse_until(loop_.now() + rest);
  }
  if (rest == Duration{} || !unconfirmed_.empty() || !activity_->try_rest()) {
    wake();
    return;
  }
  resting_ = true;
  liveness_.on_life(loop_.now());
  const int extra_rounds = side_ == Side::listener ? listeners_extra_rest_rounds : 0;
  timer_ = loop_.after(rest + extra_rounds * settings_.keepalive, [this] { wake(); });
}

void Peer::wake() {
  if (!std::exchange(resting_, false)) {
    return;
  }
  if (side_ == Side::dialler) {
    liveness_.excuse_until(loop_.now());
  }
  liveness_.set_awaited(activity_->awaited(), loop_.now());
  // What was heard in the rest may be long past.
  activity_->take_heard();
  spoke_ = false;
  probe();
}

void Peer::probe() {
  send_keepalive(ControlType::probe, last_signal_);
  timer_ = loop_.after(settings_.keepalive, [this] { on_keepalive(); });
}

bool Peer::review_life() {
  if (activity_->take_heard()) {
    liveness_.on_life(loop_.now());
  }
  liveness_.set_awaited(activity_->awaited(), loop_.now());
  if (liveness_.timed_out(loop_.now())) {
    end(fail(Errc::peer_lost, "it has not answered for {} (peer-timeout)",
             format_duration(settings_.peer_timeout)));
  }
  return !ended_;
}

void Peer::on_keepalive() {
  const bool spoke = std::exchange(spoke_, false);
  if (spoke) {
    liveness_.on_life(loop_.now());
  }
  if (!review_life()) {
    return;
  }
  probe();
  if (!spoke) {
    begin_search();
  }
}

void Peer::begin_search() {
  wake();
  if (!std::exchange(silent_, true)) {
    search_timer_ = loop_.after(next_search_ - loop_.now(), [this] { search(); });
  }
}

void Peer::search() {
  // A message just before the channel was lost has yet to count.
  if (spoke_) {
    liveness_.on_life(last_message_);
  }
  if (!review_life()) {
    return;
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
    hung_up_ = reason.code() == Errc::unreachable;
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
    // Nothing else is sent while the answer is awaited, and only a socket that sends finds a cut.
    set_keepalive(channel_->socket(), true);
  }
}

void Peer::hand_over(std::uint64_t exchange) {
  Peer* const earlier = observer_.find_dialler(exchange);
  if (earlier == nullptr) {
    refuse(unknown_exchange());
    return;
  }
  earlier->channel_->abort();
  earlier->channel_ = std::move(channel_);
  earlier->channel_->set_callbacks(earlier->channel_callbacks());
  earlier->limit_retries();
  earlier->on_resumed();
  end(Errc::closed);
}

void Peer::on_resumed() {
  log(LogLevel::info, "resumed the discovery connection with {}", address_);
  lost_ = false;
  liveness_.on_resumed();
  note_message();
  learn_route();
  set_keepalive(channel_->socket(), false);
  introduce();
  for (const Signal& sent : unconfirmed_) {
    send(Encoder().put(sent.type).put(sent.session).bytes());
  }
}

}  // namespace railyard
