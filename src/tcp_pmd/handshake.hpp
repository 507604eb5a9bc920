#pragma once

// Turns a connection into a lane: a ticket goes out, and a ticket or a refusal comes back.

#include <list>

#include "pmd/rail.hpp"
#include "tcp_pmd/wire.hpp"

namespace railyard::tcp {

/// Beyond this many, the oldest handshake is refused, so that silent connections cannot keep
/// others out.
inline constexpr std::size_t max_pending_handshakes = 1024;

/// Reads one greeting, and not a byte of what follows it.
class GreetingReader {
 public:
  /// Returns the peer's ticket, or its refusal as an error. It says `try_again` until the whole
  /// greeting has arrived.
  Result<Buffer> read(const Fd& socket, const SocketAddress& peer);

 private:
  Status read_up_to(std::size_t size, const Fd& socket, const SocketAddress& peer);

  Buffer received_;
};

class Connector final : public pmd::Attempt {
 public:
  using Callback = Function<void(Result<pmd::Connection>)>;

  Connector(EventLoop& loop, const SocketAddress& to, const std::optional<SocketAddress>& from,
            Bytes ticket, Callback on_done);
  /// An attempt that ends with `error`.
  Connector(EventLoop& loop, Error error, Callback on_done);

  [[nodiscard]] bool has_reached_host() const override {
    return SocketAddress::remote_of(socket_).family() != AF_UNSPEC;
  }

 private:
  void fail_later(Error error);
  void on_connected();
  void on_readable();
  void finish(Result<pmd::Connection> result);

  EventLoop& loop_;
  SocketAddress peer_;
  Buffer ticket_;
  Callback on_done_;
  GreetingReader reader_;
  Fd socket_;
  Subscription subscription_;
};

/// A rail's incoming connections, until each has been admitted or refused.
class Acceptor : Immovable {
 public:
  Acceptor(pmd::Rail& rail, pmd::RailContext& context) : rail_(rail), context_(context) {}

  void add(Fd socket);

 private:
  struct Handshake {
    Fd socket;
    SocketAddress peer;
    GreetingReader reader;
    Subscription watch;
    Subscription timer;
  };
  using Position = std::list<Handshake>::iterator;

  void on_readable(Position handshake);
  void refuse(Position handshake, const Error& reason);

  pmd::Rail& rail_;
  pmd::RailContext& context_;
  std::list<Handshake> pending_;
};

}  // namespace railyard::tcp
