#include "tcp_pmd/lane.hpp"

#include <sys/epoll.h>

#include "base/errors.hpp"
#include "tcp_pmd/port.hpp"
#include "tcp_pmd/socket_state.hpp"

namespace railyard::tcp {

Lane::Lane(Fd socket, const std::optional<pmd::LaneKeys>& keys)
    : pmd::Lane({.frame_size = max_frame_size,
                 .tail_size = max_tail_size,
                 .tails = this,
                 .ordered = true,
                 .lossless = true,
                 .backs_off = true,
                 .checked = true,
                 .encrypted = keys.has_value()}),
      socket_(std::move(socket)),
      sealed_(keys ? std::make_unique<SealedStream>(*keys) : nullptr),
      peer_(SocketAddress::remote_of(socket_)) {
  set_no_delay(socket_);
}

Lane::~Lane() { limit_lingering(socket_); }

bool Lane::is_cut() {
  // Bytes that have yet to arrive would explain the silence, and padding would only add to them.
  if (sealed_ && can_send() && unacknowledged_bytes(socket_) == 0) {
    sealed_->request_padding(port_->blocks());
    flush();
  }
  return retransmissions_go_unanswered(socket_);
}

void Lane::update_epoll(int operation) {
  epoll_event event{.events = blocked_ ? EPOLLIN | EPOLLOUT : EPOLLIN, .data = {.ptr = this}};
  if (::epoll_ctl(port_->fd(), operation, socket_.get(), &event) != 0) {
    close_with(system_error("watch a TCP connection"));
  }
}

void Lane::close() {
  if (!close_reason_) {
    send_buffered();
    close_with(Errc::closed);
  }
}

void Lane::close_with(Error reason) {
  if (!close_reason_) {
    close_reason_ = std::move(reason);
    ready_end_ = ready_;
    port_->schedule(*this);
  }
}

void Lane::close_for_bad_prefix(Prefix prefix) {
  close_with(
      fail(Errc::protocol,
           "the TCP stream from {} is corrupt: it announces a frame of {} bytes and a tail of {}; "
           "check the network, and any proxy on the way",
           peer_.to_string(), prefix.frame_size, prefix.tail_size));
}

void Lane::close_for_bad_record() {
  close_with(fail(Errc::protocol,
                  "an encrypted record from {} failed its check, so it was changed on the way; "
                  "check the network, and any proxy on it",
                  peer_.to_string()));
}

void Lane::close_for_lost_connection(int number) {
  number = number != 0 ? number : send_error_;
  close_with(fail(Errc::peer_lost,
                  "the TCP connection to {} ended: {}; check that the peer still runs",
                  peer_.to_string(), number != 0 ? errno_text(number) : "the peer closed it"));
}

// The lane ends only once it has delivered what had arrived. The shutdown makes sure that reading
// comes to an end, whatever the error was.
void Lane::stop_sending(int number) {
  send_error_ = number;
  ready_end_ = ready_;
  ::shutdown(socket_.get(), SHUT_RDWR);
}

}  // namespace railyard::tcp
