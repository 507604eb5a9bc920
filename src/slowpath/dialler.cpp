#include "slowpath/dialler.hpp"

#include "base/errors.hpp"

namespace railyard {

Dialler::Dialler(EventLoop& loop, std::vector<Way> ways, Duration head_start, Callback on_done)
    : loop_(loop), ways_(std::move(ways)), head_start_(head_start), on_done_(std::move(on_done)) {
  begin_next();
}

void Dialler::add(const Way& way) {
  ways_.push_back(way);
  if (ways_.size() == calls_.size() + 1) {
    begin_next();
  }
}

void Dialler::begin_next() {
  const std::size_t index = calls_.size();
  const Way& way = ways_[index];
  Call& call = calls_.emplace_back();
  if (auto socket = connect_tcp(way.to, way.from, way.interface)) {
    call.socket = std::move(*socket);
    call.watch =
        loop_.watch(call.socket.get(), EPOLLOUT, [this, index](std::uint32_t) { on_ready(index); });
  } else {
    call.watch =
        loop_.after({}, [this, index, error = socket.error()] { on_failed(index, error); });
  }
  timer_ = calls_.size() < ways_.size() ? loop_.after(
                                              head_start_, [this] { begin_next(); })
                                        : Subscription();
}

void Dialler::on_ready(std::size_t way) {
  Call& call = calls_[way];
  int number = 0;
  socklen_t size = sizeof number;
  ::getsockopt(call.socket.get(), SOL_SOCKET, SO_ERROR, &number, &size);
  call.watch.reset();
  Fd socket = std::move(call.socket);
  // A reset follows a connection that was made, so it is for the caller's first read to find.
  if (number == 0 || number == ECONNRESET || number == EPIPE) {
    finish(std::move(socket), way);
  } else {
    on_failed(way, {Errc::unreachable, errno_text(number)});
  }
}

void Dialler::on_failed(std::size_t way, const Error& error) {
  if (way == 0) {
    first_error_ = error;
  }
  if (++failures_ == ways_.size()) {
    finish(first_error_, 0);
  } else if (calls_.size() < ways_.size()) {
    begin_next();
  }
}

void Dialler::finish(Result<Fd> socket, std::size_t way) {
  timer_.reset();
  calls_.clear();
  const Callback on_done = std::move(on_done_);
  on_done(std::move(socket), way);
}

}  // namespace railyard
