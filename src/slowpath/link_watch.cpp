#include "slowpath/link_watch.hpp"

#include <linux/rtnetlink.h>

namespace railyard {
namespace {

constexpr int notices_per_turn = 256;
constexpr auto pause_before_rereading = std::chrono::milliseconds(100);

Fd subscribe_to_links() {
  Fd socket(::socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE));
  const sockaddr_nl groups{.nl_family = AF_NETLINK,
                           .nl_pad = 0,
                           .nl_pid = 0,
                           .nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
  if (socket &&
      ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&groups), sizeof groups) != 0) {
    socket.reset();
  }
  return socket;
}

}  // namespace

std::shared_ptr<LinkWatch> LinkWatch::share(EventLoop& loop, std::weak_ptr<LinkWatch>& place) {
  auto watch = place.lock();
  if (watch) {
    watch->reread();  // the notice of a change may still wait in the socket
  } else {
    place = watch = std::make_shared<LinkWatch>(loop);
  }
  return watch;
}

LinkWatch::LinkWatch(EventLoop& loop) : loop_(loop), socket_(subscribe_to_links()) {
  if (reread() && socket_) {
    watch_ = loop.watch(socket_.get(), EPOLLIN, [this](std::uint32_t) { on_news(); });
  } else {
    socket_.reset();
  }
}

bool LinkWatch::reread() {
  auto interfaces = list_all_interfaces();
  if (interfaces) {
    interfaces_ = std::move(*interfaces);
  }
  return interfaces.has_value();
}

void LinkWatch::on_news() {
  // Notices are dropped unread. Listing everything anew is also right after some were lost.
  for (int count = 0; count < notices_per_turn && ::recv(socket_.get(), nullptr, 0, 0) >= 0;
       ++count) {
  }
  if (!reread()) {
    retry_ = loop_.after(pause_before_rereading, [this] { on_news(); });
    return;
  }
  const auto keep_alive = shared_from_this();
  List<Observer> untold;
  untold.take_all(observers_);
  while (Observer* const observer = untold.pop_front()) {
    observers_.push_back(*observer);
    observer->on_links_changed();
  }
}

}  // namespace railyard
