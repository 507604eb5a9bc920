#include "files/client.hpp"

#include <algorithm>
#include <array>

namespace railyard::files {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t depth = 8;
static_assert(depth <= max_requests);
constexpr Duration interrupt_latency = 100ms;

Extent extent_at(Handle handle, std::uint64_t offset, const File& file) {
  const std::uint64_t size = std::min(max_extent_size, file.attributes().size - offset);
  return {handle, static_cast<std::uint32_t>(size), offset};
}

Status ignore(const Message& /*reply*/) { return {}; }

}  // namespace

/// The calls under way. They share it, since after a failure they outlive the client.
struct Client::Window {
  std::size_t in_flight = 0;
  Status status;
  std::array<Buffer, depth> requests;  ///< borrowed by the calls, in turn

  void note(const Status& outcome) {
    if (status) {
      status = outcome;
    }
  }
};

Client::Client(Worker worker, Session session, const std::atomic<bool>& interrupted)
    : worker_(std::move(worker)),
      session_(std::move(session)),
      interrupted_(interrupted),
      window_(std::make_shared<Window>()) {}

Client::~Client() {
  if (!window_->status) {
    session_.close(Clock::now());
  }
}

template <class OnReply>
Status Client::call(HandlerId handler, Bytes request, OnReply on_reply) {
  const auto on_end = [window = window_, on_reply](const Result<Message>& reply) {
    --window->in_flight;
    if (window->status) {
      window->status = reply ? on_reply(*reply) : reply.error();
    }
  };
  Result<OperationId> accepted = session_.call(handler, request, on_end);
  while (accepted.try_again() && poll()) {
    accepted = session_.call(handler, request, on_end);
  }
  if (accepted) {
    ++window_->in_flight;
  } else {
    window_->note(accepted.error());
  }
  return window_->status;
}

Status Client::wait(std::size_t in_flight) {
  while (window_->status && window_->in_flight > in_flight) {
    (void)poll();  // its verdict is the window's
  }
  return window_->status;
}

Status Client::poll() {
  worker_.poll_or_sleep(after(interrupt_latency));
  if (interrupted_) {
    window_->note(fail(Errc::cancelled, "the copy was interrupted"));
  }
  return window_->status;
}

Result<Opened> Client::open(const Open& request) {
  Result<Opened> opened = Opened();
  Buffer& encoded = window_->requests.front() = encode(request);
  const auto on_reply = [&opened](const Message& reply) {
    opened = decode_opened(reply.payload());
    return Status();
  };
  return call(handler::open, encoded, on_reply) && wait(0) ? opened : window_->status.error();
}

Status Client::upload(File& source, Handle destination) {
  const std::uint64_t size = source.attributes().size;
  // Replies come in order, so once there is room the oldest request is free.
  for (std::uint64_t offset = 0; offset < size && wait(depth - 1); offset += max_extent_size) {
    const Extent extent = extent_at(destination, offset, source);
    Buffer& request = window_->requests.at(offset / max_extent_size % depth);
    request.resize(sizeof extent + extent.size);
    store(request.data(), extent);
    window_->note(source.read(offset, std::span(request).subspan(sizeof extent)));
    if (!window_->status || !call(handler::write, request, ignore)) {
      break;
    }
  }
  if (wait(0)) {
    window_->note(source.finish());
  }
  return window_->status ? finish(destination) : window_->status;
}

Status Client::download(Handle source, File& destination) {
  const std::uint64_t size = destination.attributes().size;
  for (std::uint64_t offset = 0; offset < size && wait(depth - 1); offset += max_extent_size) {
    const Extent extent = extent_at(source, offset, destination);
    const auto on_reply = [&destination, extent](const Message& reply) {
      return reply.payload().size() == extent.size
                 ? destination.write(extent.offset, reply.payload())
                 : apps::malformed("reply to a read");
    };
    if (!call(handler::read, bytes_of(extent), on_reply)) {
      break;
    }
  }
  return wait(0) && finish(source) ? destination.finish() : window_->status;
}

Status Client::finish(Handle handle) {
  return call(handler::finish, bytes_of(handle), ignore) ? wait(0) : window_->status;
}

}  // namespace railyard::files
