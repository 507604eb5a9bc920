// The slow path's two kinds of connection, over local sockets: discovery, and the control socket.

#include <railyard/log.hpp>

#include "base/text.hpp"
#include "discovery/discovery.hpp"
#include "discovery/ticket.hpp"
#include "fuzz/target.hpp"
#include "monitor/control_socket.hpp"
#include "path_cache/report.hpp"
#include "path_cache/sa_bytes.hpp"
#include "support/expect.hpp"

namespace railyard::test::fuzz {
namespace {

using namespace std::chrono_literals;

/// The far end of a connection to something on `loop`.
class Caller {
 public:
  Caller(EventLoop& loop, const std::string& name)
      : loop_(loop), socket_(must(connect_local(name, SOCK_STREAM))) {}

  /// What the other end refuses, or has no room for, is dropped.
  void write(Bytes bytes) {
    ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    // A new connection takes a turn to be accepted, and another to show what it is for.
    for (int turn = 0; turn < 3; ++turn) {
      loop_.run_once({});
    }
  }
  void say(Bytes message) { write(Encoder().put_bytes(message).bytes()); }

  /// Empty once the other end has closed.
  Buffer read() {
    Buffer bytes(4096);
    ssize_t count = 0;
    for (const Deadline limit = after(1min);
         (count = ::recv(socket_.get(), bytes.data(), bytes.size(), 0)) < 0 && errno == EAGAIN;) {
      require(Clock::now() < limit);
      loop_.run_once(1ms);
    }
    bytes.resize(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    return bytes;
  }

  /// Whatever has been said, the other end must close too.
  void hang_up() {
    ::shutdown(socket_.get(), SHUT_WR);
    while (!read().empty()) {
    }
  }

 private:
  EventLoop& loop_;
  Fd socket_;
};

std::string socket_name() { return "railyard-fuzz-" + std::to_string(::getpid()); }

NodeInfo sample_node_info() {
  return {.incarnation = 9,
          .versions = {1, 1},
          .workers = 2,
          .max_message_size = max_message_size,
          .name = "n",
          .rails = {{.nid = must(Nid::parse("10.0.0.5@o2ib1")),
                     .metadata = Buffer(3),
                     .id = 7,
                     .priority = 2,
                     .numa_node = 1,
                     .gpu_distances = {0, 3},
                     .leaving = true}}};
}

void check_node_info(const Peer& peer) {
  const NodeInfo& node_info = peer.node_info();
  require(node_info.workers > 0 && node_info.max_message_size >= small_message_size &&
          node_info.max_message_size <= max_message_size);
  require(printable_ascii(node_info.name + node_info.address) ==
          node_info.name + node_info.address);
  require(must(NodeInfo::decode(node_info.encode())).rails.size() == node_info.rails.size());
}

Buffer opening_of(Bytes hello) {
  return Encoder().append(as_bytes(discovery_magic)).put_bytes(hello).take();
}

/// With an odd first byte the caller proves the key, and the rest is its messages inside TLS.
/// Otherwise the rest is what it writes, piece by piece, and must make it no peer.
void visit_discovery(Bytes input) {
  set_log_level(LogLevel::error);
  const DiscoverySettings settings{{Digest{}}, {1, 1}, 1h, 1h, 4h, 1h, 1s, 1s, 8};
  const auto loop = must(EventLoop::create());
  PeerTable table([](const std::shared_ptr<PeerEntry>&) {});
  Decoder decoder(input);
  const bool proves = decoder.get<std::uint8_t>() % 2 != 0;
  unsigned lost = 0;
  const Discovery node(*loop, settings, table, must(listen_local(socket_name(), SOCK_STREAM)),
                       {.own_node_info =
                            [proves](const pmd::Route&) {
                              require(proves);
                              return sample_node_info();
                            },
                        .on_signal = [](Peer&, ControlType, std::uint32_t) {},
                        .on_lost =
                            [&](Peer&, const Error& reason) {
                              require_plain(reason);
                              ++lost;
                            },
                        .adopt = [](std::string_view, Fd) { return false; },
                        .on_node_info = check_node_info});
  Caller caller(*loop, socket_name());
  if (proves) {
    const Handshake handshake(Side::dialler, settings.versions, true);
    caller.write(opening_of(handshake.hello()));
    Tls tls(Tls::Role::client,
            handshake.tls_keys(settings.keys, Decoder(caller.read()).get_bytes()));
    Buffer plain;
    Buffer sealed;
    must(tls.receive({}, plain, sealed));
    caller.write(std::exchange(sealed, {}));
    must(tls.receive(caller.read(), plain, sealed));
    require(tls.established());
    const auto say = [&](Bytes message) {
      tls.send(Encoder().put_bytes(message).bytes(), sealed);
      caller.write(std::exchange(sealed, {}));
    };
    say(Encoder().put(ControlType::node_info).append(sample_node_info().encode()).bytes());
    std::ranges::for_each(parts_of(decoder.rest()), say);
    say(encode_refusal(Errc::shut_down));  // A close alone could be a proxy's.
  } else {
    for (const Buffer& piece : parts_of(decoder.rest())) {
      caller.write(piece);
    }
    require(!Ticket::verify(decoder.rest(), {}, Side::dialler));
  }
  caller.hang_up();
  require(node.peers().empty() && lost == (proves ? 1 : 0));
}

std::vector<Buffer> discovery_samples() {
  using enum ControlType;
  const auto message = [](ControlType type, Bytes fields = {}) {
    return Encoder().put(type).append(fields).take();
  };
  const auto proved = [](Bytes parts) { return Encoder().put('\1').append(parts).take(); };
  const auto unproved = [](Bytes parts) { return Encoder().put('\0').append(parts).take(); };
  // This is what a recorder has, and is good for the listener's first step.
  const Handshake recorded(Side::dialler, {1, 1}, true);
  Buffer plain;
  Buffer client_hello;
  must(Tls(Tls::Role::client, recorded.tls_keys({}, recorded.hello()))
           .receive({}, plain, client_hello));
  return {proved(join_parts({message(ping), message(node_info, sample_node_info().encode())})),
          proved(join_parts({message(probe, Buffer(12, std::byte{1})), message(alive, Buffer(12)),
                             message(ControlType::keys, Buffer(64)), message(reopen, Buffer(4)),
                             message(note, Buffer(9)), encode_refusal({Errc::rejected, "no"})})),
          unproved(join_parts({opening_of(recorded.hello()), client_hello, client_hello})),
          unproved(join_parts({opening_of(Hello{{1, 1}, true, 5}.encode())}))};
}

/// As a node reads it, and as the tool would read it for the node's report.
void visit_control(Bytes input) {
  const auto loop = must(EventLoop::create());
  const ControlSocket node(
      *loop, must(listen_local(socket_name(), SOCK_STREAM)),
      {[] { return std::string("{}"); }, [] { return std::string("name: n"); },
       [](const RailChange& change, const Function<void(const Status&)>& on_done) {
         on_done(change.rails.empty() ? Status(Errc::invalid_argument) : Status());
       },
       [](const PathCacheRequest&) { return Result<PathCacheReport>(PathCacheReport{}); }});
  Caller caller(*loop, socket_name());
  caller.say(input);
  caller.write(input);
  caller.hang_up();
  if (const auto report = path_cache::decode_report(input)) {
    const Buffer encoded = path_cache::encode_report(report);
    require(path_cache::encode_report(path_cache::decode_report(encoded)) == encoded);
  }
}

std::vector<Buffer> control_samples() {
  auto samples = buffers_of({"status", "config"});
  samples.push_back(
      Encoder().append(as_bytes("rails")).put('\4').put_text("tcp").append(Buffer(28)).take());
  samples.push_back(path_cache::encode_request({.refresh = true, .paths_per_dest = 4}));
  PathCacheReport report;
  report.ports.push_back({.device = "mlx5_0:1", .gid = host_gid(0), .paths = paths_to_hosts(1, 2)});
  samples.push_back(path_cache::encode_report(report));
  return samples;
}

}  // namespace

const Target discovery{"discovery", visit_discovery, discovery_samples};
const Target control{"control", visit_control, control_samples};

}  // namespace railyard::test::fuzz
