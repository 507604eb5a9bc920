#include "tcp_pmd/sealed_stream.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

namespace railyard::tcp {
namespace {

// This many sealed bytes are still in the cache when they are copied to or from the socket.
constexpr std::size_t sealed_batch_size = 256 * kib;

constexpr std::size_t sealed_size(std::size_t text_size) {
  return sizeof(SealedHeader) + text_size + Aead::tag_size;
}

bool is_possible(SealedHeader header) {
  return header.size != 0 && header.size <= Aead::max_text_size;
}

}  // namespace

void SealedStream::seal(BlockPool& pool, SealedKind kind, Bytes text) {
  const SealedHeader header{static_cast<std::uint16_t>(text.size()), kind};
  output_.reserve(pool, sealed_size(text.size()));
  store(output_.end(), header);
  sealer_.seal(records_sealed_++, bytes_of(header), text, output_.end() + sizeof header);
  output_.produce(sealed_size(text.size()));
}

Bytes SealedStream::seal_front(BlockPool& pool, Bytes text) {
  const std::size_t size = std::min(text.size(), Aead::max_text_size);
  seal(pool, SealedKind::text, text.first(size));
  return text.subspan(size);
}

void SealedStream::hold(BlockPool& pool, std::initializer_list<Bytes> parts) {
  for (Bytes part : parts) {
    while (!part.empty()) {
      part = seal_front(pool, part);
    }
  }
}

ssize_t SealedStream::send(const Fd& socket, BlockPool& pool, std::initializer_list<Bytes> parts) {
  ssize_t sent = 0;
  int error = 0;
  const auto send_sealed = [&] {
    if (error == 0 && !output_.empty()) {
      const ssize_t count =
          ::send(socket.get(), output_.bytes().data(), output_.size(), MSG_NOSIGNAL);
      if (count < 0) {
        error = errno;
        return;
      }
      sent += count;
      output_.consume(static_cast<std::size_t>(count));
      error = output_.empty() ? 0 : EAGAIN;
    }
  };
  for (Bytes part : parts) {
    while (!part.empty()) {
      part = seal_front(pool, part);
      if (output_.size() >= sealed_batch_size) {
        send_sealed();
      }
    }
  }
  send_sealed();
  output_.release_if_empty(pool);
  error = error != 0 ? error : EAGAIN;
  errno = error;
  return sent != 0 && error == EAGAIN ? sent : -1;
}

void SealedStream::request_padding(BlockPool& pool) {
  if (!std::exchange(awaits_padding_, true)) {
    pad(pool, SealedKind::padding_request);
  }
}

void SealedStream::pad(BlockPool& pool, SealedKind kind) {
  static constexpr std::array<std::byte, Aead::max_text_size> padding{};
  // A longer backlog serves as well, and this bounds what the peer's requests can add to it.
  if (output_.size() < sealed_size(padding.size())) {
    seal(pool, kind, padding);
  }
}

bool SealedStream::has_record() const {
  if (input_.size() < sizeof(SealedHeader)) {
    return false;
  }
  const auto header = load<SealedHeader>(input_.bytes().data());
  return !is_possible(header) || input_.size() >= sealed_size(header.size);
}

void SealedStream::open_record(BlockPool& pool) {
  const auto header = load<SealedHeader>(input_.bytes().data());
  if (!is_possible(header) ||
      !opener_.open(records_opened_++, bytes_of(header),
                    {input_.begin() + sizeof header, header.size + Aead::tag_size})) [[unlikely]] {
    state_ = State::bad_record;
    return;
  }
  if (header.kind == SealedKind::text) [[likely]] {
    input_.consume(sizeof header);
    text_left_ = header.size;
    awaits_padding_ = false;
    return;
  }
  input_.consume(sealed_size(header.size));
  if (header.kind == SealedKind::padding_request) {
    pad(pool, SealedKind::padding);
  }
}

std::size_t SealedStream::take_text(BlockPool& pool, MutableBytes into) {
  std::size_t taken = 0;
  while (taken < into.size() && state_ != State::bad_record && has_input()) {
    if (text_left_ == 0) {
      open_record(pool);
      continue;
    }
    const std::size_t size = std::min(text_left_, into.size() - taken);
    copy_bytes(into.data() + taken, input_.bytes().first(size));
    taken += size;
    text_left_ -= size;
    input_.consume(text_left_ == 0 ? size + Aead::tag_size : size);
  }
  return taken;
}

ssize_t SealedStream::read_socket(const Fd& socket, BlockPool& pool) {
  // Part of a record is usually left over, and moving it keeps the reads in the same pages.
  input_.compact(pool);
  const ssize_t count = ::recv(socket.get(), input_.end(), sealed_batch_size, 0);
  if (count > 0) {
    input_.produce(static_cast<std::size_t>(count));
  } else if (!input_.empty() && (count == 0 || (errno != EAGAIN && errno != EINTR))) {
    state_ = State::cut_short;
  }
  return count;
}

ssize_t SealedStream::receive(const Fd& socket, BlockPool& pool, MutableBytes into) {
  const ssize_t count = has_input() ? 1 : read_socket(socket, pool);
  const int error = count > 0 ? EAGAIN : errno;
  const std::size_t taken = take_text(pool, into);
  input_.release_if_empty(pool);
  if (taken != 0 || count == 0) {
    return static_cast<ssize_t>(taken);
  }
  errno = state_ == State::bad_record ? EBADMSG : error;
  return -1;
}

}  // namespace railyard::tcp
