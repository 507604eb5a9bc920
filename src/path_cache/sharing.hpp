#pragma once

// One node lends a port's table to the others of its host, over a local socket. docs/protocol.md
// has the packets.

#include <sys/types.h>

#include <map>
#include <memory>
#include <optional>

#include "base/codec.hpp"
#include "path_cache/settings.hpp"
#include "path_cache/table.hpp"
#include "slowpath/listener.hpp"

namespace railyard::path_cache {

/// Where a node of `user` lends the table of the port `source`.
std::string server_socket_name(uid_t user, const Gid& source);

/// Sends each new version to every local process that connects: paths are no secret. The loop's
/// thread owns it.
class TableServer : Immovable {
 public:
  static constexpr std::size_t max_clients = 512;

  /// `on_failure` hears of destinations that a borrower could not reach.
  TableServer(EventLoop& loop, Fd listener, Function<void(const Gid&)> on_failure);

  void share(const Contents& contents);

 private:
  struct Client {
    Fd socket;
    Subscription watch{};
    /// Nothing once it has all. A client that stalls holds no table back: it starts again.
    std::optional<std::size_t> next_record = 0;
  };

  void on_accept(Fd socket);
  /// False once the client has gone.
  bool serve(Client& client);
  bool send_parts(Client& client);
  void send_keepalives();

  EventLoop& loop_;
  Function<void(const Gid&)> on_failure_;
  Contents contents_;
  std::map<int, Client> clients_;  ///< by descriptor
  Listener listener_;
  Subscription next_keepalive_;
};

/// Keeps a checked copy of a lender's table. The loop's thread owns it.
class TableClient : Immovable {
 public:
  /// Null unless root, this process's user or the settings' trusted one lends the table.
  /// `on_change` runs on the loop, and must not destroy the borrower.
  static std::unique_ptr<TableClient> open(EventLoop& loop, const CacheSettings& settings,
                                           const Gid& source, Function<void()> on_change);
  TableClient(EventLoop& loop, const CacheSettings& settings, const Gid& source, Fd socket,
              Function<void()> on_change);

  void report_failure(const Gid& destination);

  /// Nothing until a whole version has come.
  [[nodiscard]] const std::optional<Contents>& contents() const { return contents_; }
  /// A failure once the lender has gone, has fallen silent or has sent nonsense.
  [[nodiscard]] const Status& status() const { return status_; }

 private:
  void receive();
  Status take(Bytes packet);
  void reset_timeout();
  void end(Error reason);

  EventLoop& loop_;
  const CacheSettings& settings_;
  Gid source_;
  Fd socket_;
  Function<void()> on_change_;
  std::vector<PathRecord> gathered_;
  std::optional<Contents> contents_;
  Status status_;
  Subscription watch_;
  Subscription timeout_;
};

}  // namespace railyard::path_cache
