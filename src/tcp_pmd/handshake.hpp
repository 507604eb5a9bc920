#pragma once

// Turns a connection into a lane: a ticket goes out, and a ticket or a refusal comes back.

#include <list>

#include "pmd/rail.hpp"
#include "slowpath/dialler.hpp"
#include "tcp_pmd/wire.hpp"

namespace railyard::tcp {

/// Beyond this many, the oldest handshake is refused, so that silent connections cannot keep
/// others out.
inline constexpr std::size_t max_pending_handshakes = 1024;

/// The refusal of a connection that came by another interface than its rail's, while the
/// neighbours' ARP caches are being corrected.
inline constexpr Errc wrong_interface = Errc::no_device;

/// Reads one greeting, and not a byte of what follows it.
class GreetingReader {
 public:
  /// Returns the peer's ticket, or its refusal as an error. It says `try_again` until the whole
  /// greeting has arrived.
  Result<Buffer> read(const Fd& socket, const SocketAddress& peer);
  [[nodiscard]] bool has_begun() const { return !received_.empty(); }

 private:
  Status read_up_to(std::size_t size, const Fd& socket, const SocketAddress& peer);

  Buffer received_;
};

/// Connects a lane. A load balancer hands each connection to any of its nodes, and only the one
/// that was discovered knows the ticket, so the connector goes on until it meets that one.
class Connector final : public pmd::Attempt {
 public:
  using Callback = Function<void(Result<pmd::Connection>)>;

  /// There is at least one way. Only that to `route.remote` can lead to several nodes.
  Connector(EventLoop& loop, std::vector<Dialler::Way> ways, const pmd::Route& route, Bytes ticket,
            Callback on_done);
  /// An attempt that ends with `error`.
  Connector(EventLoop& loop, Error error, Callback on_done);

  [[nodiscard]] bool has_reached_host() const override {
    return SocketAddress::remote_of(socket_).family() != AF_UNSPEC;
  }

 private:
  void dial(Duration head_start);
  void on_dialled(Result<Fd> socket, std::size_t way);
  void on_readable();
  void on_refused(const Error& reason);
  void on_missed(const Error& reason, unsigned cost);
  void finish(Result<pmd::Connection> result);

  EventLoop& loop_;
  std::vector<Dialler::Way> ways_;
  pmd::Route route_;
  Buffer ticket_;
  Callback on_done_;
  std::unique_ptr<Dialler> dialler_;
  std::size_t way_ = 0;  ///< of `socket_`
  unsigned misses_ = 0;
  unsigned pauses_ = 0;
  /// Connections to the wrong nodes, which count against those with a balancer that goes by load.
  std::vector<Fd> missed_;
  GreetingReader reader_;
  Fd socket_;
  Subscription subscription_;
};

/// A rail's incoming connections, until each has been admitted or refused.
class Acceptor : Immovable {
 public:
  /// `prepare` gets each socket that has shown a ticket, and may refuse it.
  Acceptor(pmd::Rail& rail, pmd::RailContext& context, Function<Status(const Fd&)> prepare)
      : rail_(rail), context_(context), prepare_(std::move(prepare)) {}

  void add(Fd socket);

 private:
  struct Handshake {
    Fd socket;
    SocketAddress peer;
    GreetingReader reader;
    bool refused = false;
    Subscription watch;
    Subscription timer;
  };
  using Position = std::list<Handshake>::iterator;

  void on_readable(Position handshake);
  static void refuse(Position handshake, const Error& reason);

  pmd::Rail& rail_;
  pmd::RailContext& context_;
  Function<Status(const Fd&)> prepare_;
  std::list<Handshake> pending_;
};

}  // namespace railyard::tcp
