#include "tcp_pmd/socket_state.hpp"

#include <linux/sockios.h>
#include <linux/tcp.h>  // the C library's tcp_info lacks the peer's window
#include <sys/ioctl.h>

#include <algorithm>

#include "base/socket.hpp"

namespace railyard::tcp {
namespace {

constexpr int harmless_backlog = 64 * 1024;
constexpr Duration shortest_stall = std::chrono::milliseconds(10);
constexpr Duration longest_lingering = std::chrono::milliseconds(500);

tcp_info info_of(const Fd& socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  ::getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return info;
}

bool is_unanswered(const tcp_info& info) {
  // Linux answers at most one probe of a closed window in 500 ms, so it may skip one.
  return info.tcpi_retransmits >= 2 || info.tcpi_probes >= (info.tcpi_snd_wnd == 0 ? 3 : 2);
}

bool is_stalled(const tcp_info& info) {
  const std::chrono::milliseconds still(
      std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_sent));
  return still > shortest_stall + 4 * std::chrono::microseconds(info.tcpi_rtt);
}

}  // namespace

bool retransmissions_go_unanswered(const Fd& socket) { return is_unanswered(info_of(socket)); }

int unacknowledged_bytes(const Fd& socket) {
  int count = 0;
  ::ioctl(socket.get(), SIOCOUTQ, &count);
  return count;
}

void limit_lingering(const Fd& socket) {
  const int backlog = unacknowledged_bytes(socket);
  const tcp_info info = info_of(socket);
  // With no whole segment of room, it is the peer's reading that holds the backlog up.
  const bool bulky = backlog > harmless_backlog && info.tcpi_snd_wnd >= info.tcpi_snd_mss;
  if (is_unanswered(info) || (bulky && is_stalled(info))) {
    reset_on_close(socket);
  } else if (bulky) {
    set_user_timeout(socket, longest_lingering);
  }
}

}  // namespace railyard::tcp
