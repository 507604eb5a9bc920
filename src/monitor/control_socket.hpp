#pragma once

#include <map>
#include <string>

#include <railyard/paths.hpp>
#include <railyard/rails.hpp>

#include "monitor/control_address.hpp"
#include "slowpath/channel.hpp"
#include "slowpath/listener.hpp"

namespace railyard {

/// Answers `railyard status`, `config`, `net`, `fault` and `paths`, for the node's own user and
/// root. The slow path owns it.
class ControlSocket : Immovable {
 public:
  struct Services {
    Function<std::string()> status;
    Function<std::string()> config;
    Function<void(const RailChange&, Function<void(const Status&)> on_done)> change_rails;
    Function<Result<PathCacheReport>(const PathCacheRequest&)> paths;
  };

  static Result<std::unique_ptr<ControlSocket>> open(EventLoop& loop, const std::string& node_name,
                                                     Services services);
  ControlSocket(EventLoop& loop, Fd socket, Services services);

 private:
  void on_accept(Fd socket);
  void on_request(std::uint64_t client, Bytes request);

  EventLoop& loop_;
  Services services_;
  std::map<std::uint64_t, std::unique_ptr<Channel>> clients_;  ///< oldest first
  std::uint64_t last_id_ = 0;
  Listener listener_;
};

/// Asks every node of this host that the user may ask for its status.
std::vector<LocalNode> query_local_nodes();

}  // namespace railyard
