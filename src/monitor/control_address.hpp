#pragma once

// Where a node's control socket is, and who is believed at either end. An abstract socket has no
// file mode, and anyone can take any name, so each end asks the kernel who the other is.

#include <string>
#include <string_view>

#include <railyard/function.hpp>
#include <railyard/result.hpp>

#include "base/fd.hpp"

namespace railyard {

struct LocalNode {
  std::string name;
  std::string user;
  std::string status{};  ///< as JSON; empty if the node has not answered
};

Result<Fd> listen_for_control(std::string_view node_name);
/// Whether the other end is this user, or root.
bool is_trusted(const Fd& socket);
/// Connects to this user's node of that name. If root has none, it connects to that of the one user
/// who has. It waits until the deadline for room in the node's backlog.
Result<Fd> connect_for_control(std::string_view node_name, Deadline deadline);
/// Connects to each of this user's nodes in turn, or for root to every user's. The socket is empty
/// if the node's backlog is full.
void visit_local_nodes(const Function<void(LocalNode, Fd)>& visit);

}  // namespace railyard
