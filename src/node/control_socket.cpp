#include "node/control_socket.hpp"

#include <railyard/status.hpp>

#include "base/errors.hpp"
#include "base/socket.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

constexpr std::string_view status_request = "status";
constexpr std::size_t most_clients = 32;
constexpr auto patience = std::chrono::seconds(10);

std::string socket_name(std::string_view node_name) {
  return fmt::format("railyard/{}/{}", ::geteuid(), node_name);
}

/// An abstract socket has no file mode, so each end checks the other.
bool is_trusted(const Fd& socket) {
  const auto credentials = peer_credentials(socket);
  return credentials && (credentials->uid == ::geteuid() || credentials->uid == 0);
}

}  // namespace

Result<std::unique_ptr<ControlSocket>> ControlSocket::open(EventLoop& loop,
                                                           const std::string& node_name,
                                                           Function<std::string()> status) {
  auto socket = listen_local(socket_name(node_name), SOCK_STREAM);
  if (!socket && socket.error().code() == Errc::in_use) {
    return fail(Errc::in_use, "another node has the name {}; choose another with --name",
                quote(node_name));
  }
  if (!socket) {
    return socket.error();
  }
  return std::make_unique<ControlSocket>(loop, std::move(*socket), std::move(status));
}

ControlSocket::ControlSocket(EventLoop& loop, Fd socket, Function<std::string()> status)
    : loop_(loop),
      status_(std::move(status)),
      listener_(loop, std::move(socket), [this](Fd client) { on_accept(std::move(client)); }) {}

void ControlSocket::on_accept(Fd socket) {
  if (!is_trusted(socket)) {
    return;
  }
  std::erase_if(clients_, [](const auto& client) { return !client.second->socket(); });
  if (clients_.size() == most_clients) {
    clients_.erase(clients_.begin());
  }
  const std::uint64_t id = ++last_id_;
  const auto on_request = [this, id](Bytes request) {
    if (as_text(request) == status_request) {
      clients_.at(id)->send(as_bytes(status_()));
    } else {
      clients_.at(id)->close();
    }
  };
  clients_[id] = std::make_unique<Channel>(loop_, std::move(socket), kib,
                                           Channel::Callbacks{on_request, [](const Error&) {}});
}

Result<std::string> query_status(std::string_view name) {
  auto socket = connect_local(socket_name(name), SOCK_STREAM);
  if (!socket || !is_trusted(*socket)) {
    return fail(Errc::unreachable,
                "no node of this user is named {}; start railyardd, or give its --name",
                quote(name));
  }
  const auto loop = EventLoop::create();
  if (!loop) {
    return loop.error();
  }
  std::optional<Result<std::string>> answer;
  const auto on_silence = [&] {
    answer = fail(Errc::unreachable, "node {} did not answer; it may be stopped", quote(name));
  };
  Channel channel(**loop, std::move(*socket), 256 * mib,
                  {[&](Bytes message) { answer = std::string(as_text(message)); },
                   [&](const Error&) { on_silence(); }});
  channel.send(as_bytes(status_request));
  const Subscription timer = (*loop)->after(patience, on_silence);
  while (!answer) {
    (*loop)->run_once(patience);
  }
  return *answer;
}

}  // namespace railyard
