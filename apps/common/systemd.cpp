// One datagram, as sd_notify(3) specifies for programs that do not link to libsystemd.

#include "common/systemd.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <cstdlib>

#include "base/errors.hpp"
#include "base/fd.hpp"
#include "base/log.hpp"

namespace railyard::apps {

void notify_systemd(std::string_view state) {
  const char* const named = std::getenv("NOTIFY_SOCKET");
  const std::string_view path = named != nullptr ? named : "";
  if (path.empty()) {
    return;
  }
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t length = path.copy(std::data(address.sun_path), sizeof address.sun_path);
  address.sun_path[0] = path.front() == '@' ? '\0' : path.front();
  const Fd socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (::sendto(socket.get(), state.data(), state.size(), MSG_NOSIGNAL,
               reinterpret_cast<const sockaddr*>(&address),
               static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + length)) < 0) {
    log(LogLevel::warning, "{}", system_error("reach $NOTIFY_SOCKET").detail());
  }
}

}  // namespace railyard::apps
