#include "tcp_pmd/lane.hpp"

#include <sys/epoll.h>

#include "base/errors.hpp"
#include "tcp_pmd/port.hpp"
#include "tcp_pmd/progress.hpp"

namespace railyard::tcp {

Lane::Lane(Fd socket)
    : pmd::Lane({.frame_size = max_frame_size,
                 .tail_size = max_tail_size,
                 .ordered = true,
                 .lossless = true,
                 .checked = true}),
      socket_(std::move(socket)),
      peer_(SocketAddress::remote_of(socket_)) {
  set_no_delay(socket_);
}

Lane::~Lane() { limit_afterlife(socket_); }

bool Lane::is_cut() { return retries_in_vain(socket_); }

void Lane::watch(int operation) {
  epoll_event event{.events = blocked_ ? EPOLLIN | EPOLLOUT : EPOLLIN, .data = {.ptr = this}};
  if (::epoll_ctl(port_->fd(), operation, socket_.get(), &event) != 0) {
    end(system_error("watch a TCP connection"));
  }
}

void Lane::close() {
  if (!ending_) {
    send_buffered();
    end(Errc::closed);
  }
}

void Lane::end(Error reason) {
  if (!ending_) {
    ending_ = std::move(reason);
    port_->schedule(*this);
  }
}

void Lane::end_for_bad_prefix(Prefix prefix) {
  end(fail(Errc::protocol,
           "the TCP stream from {} is corrupt: it announces a frame of {} bytes and a tail of {}; "
           "check the network, and any proxy on the way",
           peer_.to_string(), prefix.frame_size, prefix.tail_size));
}

void Lane::end_for_lost_connection(int number) {
  number = number != 0 ? number : send_error_;
  end(fail(Errc::peer_lost, "the TCP connection to {} ended: {}; check that the peer still runs",
           peer_.to_string(), number != 0 ? errno_text(number) : "the peer closed it"));
}

// The lane ends only once it has delivered what had arrived. The shutdown makes sure that reading
// comes to an end, whatever the error was.
void Lane::stop_sending(int number) {
  send_error_ = number;
  ::shutdown(socket_.get(), SHUT_RDWR);
}

}  // namespace railyard::tcp
