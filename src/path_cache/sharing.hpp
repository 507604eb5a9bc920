#pragma once

// One node serves a port's table to the others of its host, over a local socket. docs/protocol.md
// describes the packets.

#include <sys/types.h>

#include <map>
#include <memory>
#include <optional>

#include "base/codec.hpp"
#include "path_cache/settings.hpp"
#include "path_cache/table.hpp"
#include "slowpath/listener.hpp"

namespace railyard::path_cache {

/// The socket on which a node of `user` serves the table of the port `source`.
std::string server_socket_name(uid_t user, const Gid& source);

/// Sends each new version of a table to every local process that connects, since paths are no
/// secret. The loop's thread owns it.
class TableServer : Immovable {
 public:
  static constexpr std::size_t max_clients = 512;

  /// `on_failure` hears of destinations that a client could not reach.
  TableServer(EventLoop& loop, Fd listener, Function<void(const Gid&)> on_failure);

  void share(const Contents& contents);

 private:
  struct Client {
    Fd socket;
    Subscription watch{};
    /// It is empty once the client has all. One that stalls holds no table back, but starts again.
    std::optional<std::size_t> next_record = 0;
  };

  void on_accept(Fd socket);
  /// Returns false once the client has gone.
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

/// Keeps a checked copy of a server's table. The loop's thread owns it.
class TableClient : Immovable {
 public:
  /// Gives null unless root, this process's user or the settings' trusted user serves the table.
  /// `on_change` runs on the loop, and must not destroy the client.
  static std::unique_ptr<TableClient> open(EventLoop& loop, const CacheSettings& settings,
                                           const Gid& source, Function<void()> on_change);
  TableClient(EventLoop& loop, const CacheSettings& settings, const Gid& source,
              Function<void()> on_change);

  void report_failure(const Gid& destination);

  /// It is empty until a whole version has come.
  [[nodiscard]] const std::optional<Contents>& contents() const { return contents_; }
  /// It is a failure once the server has gone, has fallen silent or has sent nonsense.
  [[nodiscard]] const Status& status() const { return status_; }

 private:
  /// Returns false if there is no server. It keeps trying one whose backlog is full.
  bool dial();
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
