#include "monitor/control_address.hpp"

#include <pwd.h>

#include <atomic>
#include <map>
#include <set>
#include <thread>

#include "base/errors.hpp"
#include "base/input_file.hpp"
#include "base/log.hpp"
#include "base/socket.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

// Debian and most other systems give the user ids below this to services.
constexpr uid_t first_ordinary_user = 1000;
constexpr auto pause_for_backlog = std::chrono::milliseconds(10);

std::string socket_name(uid_t user, std::string_view node_name) {
  return fmt::format("railyard/{}/{}", user, node_name);
}

std::string name_of_user(uid_t user) {
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> room(64 * kib);
  ::getpwuid_r(user, &entry, room.data(), room.size(), &found);
  return found != nullptr ? printable(found->pw_name) : fmt::format("#{}", user);
}

uid_t user_at(const Fd& socket) {
  const auto credentials = peer_credentials(socket);
  return credentials ? credentials->uid : static_cast<uid_t>(-1);
}

/// Gives `try_again` if the listener's backlog is still full at the deadline.
Result<Fd> connect_by(Deadline deadline, uid_t user, std::string_view node_name) {
  for (;; std::this_thread::sleep_for(pause_for_backlog)) {
    auto socket = connect_local(socket_name(user, node_name), SOCK_STREAM);
    if (!socket.try_again() || Clock::now() >= deadline) {
      return socket;
    }
  }
}

Error too_busy(std::string_view node_name) {
  return fail(Errc::unreachable,
              "node {} takes no connection, since too many wait for it; it may be stopped",
              quote(node_name));
}

/// The user and node name of each control socket that the kernel lists. Anyone can take any name,
/// so a node is believed only if its listener is the user that it names.
std::set<std::pair<uid_t, std::string>> claimed_nodes() {
  constexpr std::string_view prefix = " @railyard/";
  std::set<std::pair<uid_t, std::string>> claims;
  InputFile sockets("/proc/thread-self/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    const std::size_t start = line.find(prefix);
    if (start == std::string::npos) {
      continue;
    }
    const auto parts = split(std::string_view(line).substr(start + prefix.size()), '/');
    if (const auto user = parse_number(parts[0], 0, UINT32_MAX - 1); user && parts.size() == 2) {
      claims.emplace(static_cast<uid_t>(*user), parts[1]);
    }
  }
  return claims;
}

Result<std::map<uid_t, Fd>> nodes_of_all_users(std::string_view node_name, Deadline deadline) {
  std::map<uid_t, Fd> nodes;
  bool any_is_busy = false;
  for (const auto& [user, name] : claimed_nodes()) {
    if (name == node_name) {
      auto socket = connect_by(deadline, user, node_name);
      any_is_busy = any_is_busy || socket.try_again();
      if (socket && user_at(*socket) == user) {
        nodes[user] = std::move(*socket);
      }
    }
  }
  if (nodes.empty() && any_is_busy) {
    return too_busy(node_name);
  }
  return nodes;
}

Result<Fd> connect_as_root(std::string_view node_name, Deadline deadline) {
  auto found = nodes_of_all_users(node_name, deadline);
  if (!found) {
    return found.error();
  }
  std::map<uid_t, Fd>& nodes = *found;
  if (nodes.empty()) {
    return fail(
        Errc::unreachable,
        "no node of this user, or of another, is named {}; start railyardd, or give its --name",
        quote(node_name));
  }
  if (nodes.size() > 1) {
    std::vector<std::string> users;
    users.reserve(nodes.size());
    for (const auto& [user, socket] : nodes) {
      users.push_back(name_of_user(user));
    }
    return fail(Errc::unreachable,
                "several users have a node named {} ({}); ask as one of them, with sudo -u",
                quote(node_name), join(users));
  }
  // An ordinary user's node must not pass for the host's service.
  static std::atomic<uid_t> last_user = 0;
  auto& [user, socket] = *nodes.begin();
  if (last_user.exchange(user) != user && user >= first_ordinary_user) {
    log(LogLevel::warning, "the node named {} belongs to the user {}", quote(node_name),
        name_of_user(user));
  }
  return std::move(socket);
}

}  // namespace

Result<Fd> listen_for_control(std::string_view node_name) {
  const std::string name = socket_name(::geteuid(), node_name);
  auto socket = listen_local(name, SOCK_STREAM);
  if (socket || socket.error().code() != Errc::in_use) {
    return socket;
  }
  const auto holder = connect_local(name, SOCK_STREAM);
  return fail(Errc::in_use, "{} has the name {}; choose another with --name",
              holder && !is_trusted(*holder)
                  ? "a process of the user " + name_of_user(user_at(*holder))
                  : "another node",
              quote(node_name));
}

void visit_local_nodes(const Function<void(LocalNode, Fd)>& visit) {
  for (const auto& [user, name] : claimed_nodes()) {
    if (user != ::geteuid() && ::geteuid() != 0) {
      continue;
    }
    auto socket = connect_local(socket_name(user, name), SOCK_STREAM);
    if (socket.try_again() || (socket && user_at(*socket) == user)) {
      visit({printable(name), name_of_user(user)}, socket ? std::move(*socket) : Fd());
    }
  }
}

bool is_trusted(const Fd& socket) {
  const uid_t user = user_at(socket);
  return user == ::geteuid() || user == 0;
}

Result<Fd> connect_for_control(std::string_view node_name, Deadline deadline) {
  auto socket = connect_by(deadline, ::geteuid(), node_name);
  if (socket.try_again()) {
    return too_busy(node_name);
  }
  if (socket && is_trusted(*socket)) {
    return socket;
  }
  if (::geteuid() == 0) {
    return connect_as_root(node_name, deadline);
  }
  return fail(Errc::unreachable,
              "no node of this user is named {}; start railyardd, give its --name, or use sudo if "
              "it is another user's",
              quote(node_name));
}

}  // namespace railyard
