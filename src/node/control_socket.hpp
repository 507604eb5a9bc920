#pragma once

#include <map>
#include <string>

#include "slowpath/channel.hpp"
#include "slowpath/listener.hpp"

namespace railyard {

/// Answers `railyard status`, for the node's own user and root. The slow path owns it.
class ControlSocket : Immovable {
 public:
  static Result<std::unique_ptr<ControlSocket>> open(EventLoop& loop, const std::string& node_name,
                                                     Function<std::string()> status);
  ControlSocket(EventLoop& loop, Fd socket, Function<std::string()> status);

 private:
  void on_accept(Fd socket);

  EventLoop& loop_;
  Function<std::string()> status_;
  std::map<std::uint64_t, std::unique_ptr<Channel>> clients_;  ///< oldest first
  std::uint64_t last_id_ = 0;
  Listener listener_;
};

}  // namespace railyard
