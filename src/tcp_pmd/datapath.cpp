// The per-message code. A small message costs one send and one recv.

#include <sys/epoll.h>
#include <sys/uio.h>

#include <algorithm>
#include <cerrno>

#include "tcp_pmd/port.hpp"

namespace railyard::tcp {
namespace {

// A lane with this many unsent bytes refuses claims.
constexpr std::size_t backlog_limit = 128 * kib;
// A tail up to this size costs less to copy than a system call of its own. Pages are such tails.
constexpr std::size_t short_tail = 32 * kib;
// A claim leaves room for a tail that the socket does not take.
constexpr std::size_t longest_record = head_size(max_frame_size) + max_tail_size;
static_assert(alignment + backlog_limit + longest_record + SealedStream::most_overhead <=
              sizeof(Block));

// Any part of a tail that is read into the input buffer is copied twice. So reads grow only while
// frames fill them, and are shortest after a long tail, since another tail usually follows.
constexpr std::size_t read_after_tail = 256;
constexpr std::size_t shortest_read = 16 * kib;
constexpr std::size_t longest_read = 256 * kib;
static_assert(alignment + head_size(max_frame_size) + longest_read <= sizeof(Block));

constexpr unsigned frames_per_turn = 256;

constexpr std::array<std::byte, alignment> zeros{};

iovec to_iovec(Bytes bytes) { return {const_cast<std::byte*>(bytes.data()), bytes.size()}; }

bool would_block(int number) { return number == EAGAIN || number == EINTR; }

}  // namespace

std::byte* Lane::make_room(std::size_t /*size*/) {
  if (backlog() >= backlog_limit && can_send()) [[unlikely]] {
    send_buffered();
  }
  if (backlog() >= backlog_limit || close_reason_ || send_error_ != 0) [[unlikely]] {
    return nullptr;
  }
  output_.reserve(port_->blocks(), longest_record);
  claimed_ = true;
  return output_.end() + sizeof(Prefix);
}

void Lane::end_claim(std::size_t frame_size, std::size_t tail_size) {
  std::byte* const record = output_.end();
  store(record,
        Prefix{static_cast<std::uint32_t>(frame_size), static_cast<std::uint32_t>(tail_size)});
  store(record + sizeof(Prefix) + frame_size, zeros);
  output_.produce(head_size(frame_size));
  claimed_ = false;
}

void Lane::commit(std::size_t size, pmd::Flush flush) {
  end_claim(size, 0);
  if (flush == pmd::Flush::now && can_send()) {
    send_buffered();
  }
  settle_output();
}

void Lane::flush() {
  after_tail_ = false;
  if (can_send()) {
    send_buffered();
  }
  if (!is_busy_polled()) {
    settle_output();
  }
}

void Lane::commit_with_tail(std::size_t size, Bytes tail) {
  end_claim(size, tail.size());
  const Bytes padding = Bytes(zeros).first(padding_after(tail.size()));
  // The first tail leaves at once, since it may be the only one.
  if (std::exchange(after_tail_, true) && tail.size() <= short_tail) {
    hold_tail(tail, padding);
    return;
  }
  if (sealed_) {
    send_sealed(tail, padding);
    settle_output();
    return;
  }
  std::size_t sent = 0;
  if (can_send()) {
    std::array parts = {to_iovec(output_.bytes()), to_iovec(tail), to_iovec(padding)};
    msghdr message{};
    message.msg_iov = parts.data();
    message.msg_iovlen = parts.size();
    sent = count_sent(::sendmsg(socket_.get(), &message, MSG_NOSIGNAL));
    sent -= output_.consume(sent);
  }
  if (sent != 0) {
    output_.bypass(sent);
  }
  const std::size_t sent_of_tail = std::min(sent, tail.size());
  output_.append(tail.subspan(sent_of_tail));
  output_.append(padding.subspan(sent - sent_of_tail));
  update_blocked();
  settle_output();
}

void Lane::hold_tail(Bytes tail, Bytes padding) {
  if (sealed_) {
    sealed_->hold(port_->blocks(), {output_.bytes(), tail, padding});
    output_.consume(output_.size());
  } else {
    output_.append(tail);
    output_.append(padding);
  }
  settle_output();
  port_->schedule(*this);
}

std::size_t Lane::send_sealed(Bytes tail, Bytes padding) {
  const std::size_t sent =
      count_sent(sealed_->send(socket_, port_->blocks(), {output_.bytes(), tail, padding}));
  output_.consume(output_.size());
  update_blocked();
  return sent;
}

std::size_t Lane::send_buffered() {
  if (sealed_) {
    return send_sealed();
  }
  const Bytes bytes = output_.bytes();
  const std::size_t sent =
      bytes.empty() ? 0
                    : count_sent(::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL));
  output_.consume(sent);
  update_blocked();
  return sent;
}

std::size_t Lane::count_sent(ssize_t result) {
  if (result >= 0) [[likely]] {
    port_->note_traffic(*this);
    return static_cast<std::size_t>(result);
  }
  if (!would_block(errno)) {
    stop_sending(errno);
  }
  return 0;
}

void Lane::update_blocked() {
  if (const bool blocked = backlog() != 0; blocked != blocked_) [[unlikely]] {
    blocked_ = blocked;
    if (is_busy_polled()) {
      port_->stop_busy_polling(*this);
    } else {
      update_epoll(EPOLL_CTL_MOD);
    }
  }
}

void Lane::settle_output() {
  ready_ = ready_end_ = nullptr;
  if (claimed_) {
    return;
  }
  if (!is_busy_polled()) {
    output_.release_if_empty(port_->blocks());
  } else if (backlog() < backlog_limit && !close_reason_ && send_error_ == 0) {
    output_.reserve(port_->blocks(), longest_record);
    ready_ = output_.end() + sizeof(Prefix);
    ready_end_ = ready_ + max_frame_size;
  }
}

std::size_t Lane::serve() {
  std::size_t work = 0;
  const bool may_hold_tails = std::exchange(after_tail_, false) && !blocked_;
  if ((std::exchange(writable_, false) || may_hold_tails) && !close_reason_ &&
      send_buffered() != 0) {
    ++work;
  }
  settle_output();
  if (!more_buffered_ && tail_left_ == 0 && fill_input()) {
    ++work;
  }
  more_buffered_ = true;
  unsigned frames = 0;
  for (; frames < frames_per_turn && !close_reason_; ++frames) {
    if (tail_left_ != 0 && offer_tail()) {
      ++work;
    }
    if (tail_left_ != 0 || close_reason_) {
      break;
    }
    if (!deliver_frame()) {
      more_buffered_ = false;
      break;
    }
    ++work;
  }
  // The answer to a lone frame has nothing to share a system call with, and the peer awaits it.
  if (frames == 1 && !output_.empty()) {
    flush();
  }
  // Epoll does not report bytes that are already in the input buffer.
  more_buffered_ = more_buffered_ && !input_.empty();
  // The rest of a partial frame has usually arrived, and the lane holds a block until it is read.
  if (more_buffered_ || (work != 0 && !input_.empty()) || (sealed_ && sealed_->has_input())) {
    port_->schedule(*this);
  }
  if (!is_busy_polled()) {
    input_.release_if_empty(port_->blocks());
  }
  return work;
}

std::size_t Lane::read_socket(MutableBytes into) {
  if (close_reason_) [[unlikely]] {
    return 0;
  }
  const ssize_t result =
      sealed_ ? receive_sealed(into) : ::recv(socket_.get(), into.data(), into.size(), 0);
  if (result > 0) {
    port_->note_traffic(*this);
    return static_cast<std::size_t>(result);
  }
  if (result == 0 || !would_block(errno)) [[unlikely]] {
    close_for_lost_connection(result == 0 ? 0 : errno);
  }
  return 0;
}

ssize_t Lane::receive_sealed(MutableBytes into) {
  const ssize_t result = sealed_->receive(socket_, port_->blocks(), into);
  const int number = errno;
  if (result < 0 && number == EBADMSG) [[unlikely]] {
    close_for_bad_record();
  } else if (sealed_->has_input()) {
    port_->schedule(*this);
  }
  // The peer has asked for padding.
  if (sealed_->unsent() != 0 && can_send()) [[unlikely]] {
    send_sealed();
  }
  errno = number;
  return result;
}

bool Lane::fill_input() {
  const std::size_t wanted = std::min(to_discard_ + read_size_, longest_read);
  input_.reserve(port_->blocks(), wanted);
  const std::size_t size = read_socket({input_.end(), wanted});
  if (size == 0) {
    return false;
  }
  input_.produce(size);
  read_size_ = std::max(2 * size, shortest_read);
  return true;
}

bool Lane::deliver_frame() {
  to_discard_ -= input_.consume(to_discard_);
  const Bytes buffered = input_.bytes();
  if (buffered.size() < sizeof(Prefix)) {
    return false;
  }
  const auto prefix = load<Prefix>(buffered.data());
  if (prefix.frame_size == 0 || prefix.frame_size > max_frame_size ||
      prefix.tail_size > max_tail_size) [[unlikely]] {
    close_for_bad_prefix(prefix);
    return false;
  }
  if (buffered.size() < head_size(prefix.frame_size)) {
    return false;
  }
  input_.consume(head_size(prefix.frame_size));
  const Bytes frame = buffered.subspan(sizeof(Prefix), prefix.frame_size);
  if (prefix.tail_size != 0) {
    tail_left_ = prefix.tail_size;
    to_discard_ = padding_after(prefix.tail_size);
    // A short read of an encrypted lane's buffer takes no system call.
    if (prefix.tail_size > short_tail || sealed_) {
      read_size_ = read_after_tail;
    }
    tail_user_->on_frame_with_tail(frame, prefix.tail_size);
  } else {
    user_->on_frame(frame);
  }
  return true;
}

bool Lane::offer_tail() {
  const std::size_t before = tail_left_;
  tail_user_->on_tail();
  return tail_left_ != before;
}

std::size_t Lane::receive_tail(MutableBytes into) {
  into = into.first(std::min(into.size(), tail_left_));
  copy_bytes(into.data(), input_.bytes().first(std::min(into.size(), input_.size())));
  std::size_t size = input_.consume(into.size());
  if (size < into.size()) {
    const std::size_t direct =
        read_socket(into.subspan(size, std::min(into.size() - size, longest_read)));
    input_.bypass(direct);
    size += direct;
  }
  tail_left_ -= size;
  return size;
}

void Lane::skip_tail() { to_discard_ += std::exchange(tail_left_, 0); }

}  // namespace railyard::tcp
