// For tools/compare: what the machine does with no library. It prints messages a second, where each
// direction of a ping-pong is one. Its two threads take the first two CPUs that are allowed.
//
//   bare line|memcpy|socket-lat|socket-stream BYTES SECONDS

#include <poll.h>
#include <sys/socket.h>

#include <atomic>
#include <iostream>
#include <map>
#include <thread>

#include "base/codec.hpp"
#include "base/cpu.hpp"
#include "base/errors.hpp"
#include "base/socket.hpp"
#include "bench/timing.hpp"

namespace railyard::bench {
namespace {

double line(std::size_t /*size*/, Duration time) {
  struct alignas(2 * cache_line) Line {
    std::atomic<std::uint64_t> count = 0;
  };
  Line ping;
  Line pong;
  const std::jthread echo([&](const std::stop_token& stop) {
    pin_to(1);
    for (std::uint64_t next = 1; !stop.stop_requested();) {
      if (ping.count.load(std::memory_order_acquire) == next) {
        pong.count.store(next++, std::memory_order_release);
      }
    }
  });
  std::uint64_t sent = 0;
  return 2 * rate_of(time, 1024, [&] {
           ping.count.store(++sent, std::memory_order_release);
           while (pong.count.load(std::memory_order_acquire) != sent) {
           }
         });
}

double copy(std::size_t size, Duration time) {
  const Buffer from(size, std::byte{1});
  Buffer to(size);
  return rate_of(time, 16, [&] {
    copy_bytes(to.data(), from);
    asm volatile("" : : "r"(to.data()) : "memory");
  });
}

std::pair<Fd, Fd> connected_sockets() {
  const Fd listener = must(listen_tcp(*SocketAddress::parse("127.0.0.1")));
  Fd near = must(connect_tcp(SocketAddress::local_of(listener)));
  pollfd waiting{.fd = listener.get(), .events = POLLIN, .revents = 0};
  ::poll(&waiting, 1, 10'000);
  Fd far(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK));
  must(far ? Status() : system_error("accept a connection"));
  set_no_delay(far);
  return {std::move(near), std::move(far)};
}

/// Spins until `call`, which is `send` or `recv`, has moved all. False if the other end has closed.
template <class Call>
bool move_all(const Call& call, const Fd& socket, MutableBytes rest) {
  while (!rest.empty()) {
    const ssize_t count = call(socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count == 0 || (count < 0 && errno != EAGAIN)) {
      return false;
    }
    rest = rest.subspan(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  }
  return true;
}

template <bool echoes>
double on_sockets(std::size_t size, Duration time) {
  auto ends = connected_sockets();
  const std::jthread receiver([size, far = std::move(ends.second)] {
    pin_to(1);
    Buffer bytes(echoes ? size : std::max(size, 256 * kib));
    while (move_all(::recv, far, bytes) && (!echoes || move_all(::send, far, bytes))) {
    }
  });
  const Fd near = std::move(ends.first);  // Closed first, which ends the receiver.
  Buffer bytes(size, std::byte{1});
  return (echoes ? 2 : 1) * rate_of(time, 16, [&] {
           const bool moved =
               move_all(::send, near, bytes) && (!echoes || move_all(::recv, near, bytes));
           must(moved ? Status() : system_error("use the socket"));
         });
}

}  // namespace
}  // namespace railyard::bench

int main(int argc, char** argv) try {
  using namespace railyard::bench;
  const std::map<std::string_view, decltype(&line)> cases{{"line", line},
                                                          {"memcpy", copy},
                                                          {"socket-lat", on_sockets<true>},
                                                          {"socket-stream", on_sockets<false>}};
  if (argc != 4 || !cases.contains(argv[1])) {
    throw std::runtime_error("usage: bare line|memcpy|socket-lat|socket-stream BYTES SECONDS");
  }
  pin_to(0);
  std::cout << cases.at(argv[1])(std::stoul(argv[2]), seconds_from(argv[3])) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
