// A worker inside an application's own epoll loop, which also has a timer: each tick calls a
// server. The thread sleeps in epoll_wait in between. The library's log goes to the application's.
//
// event_loop [node options]

#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <string>

#include <railyard/railyard.hpp>

namespace {

constexpr railyard::HandlerId echo = 1;
constexpr int ticks_wanted = 3;

template <class T>
T check(railyard::Result<T> result) {
  if (!result) {
    std::cerr << "event_loop: " << result.error().message() << '\n';
    std::exit(1);
  }
  if constexpr (!std::is_void_v<T>) {
    return std::move(*result);
  }
}

int check_system(int result) {
  if (result < 0) {
    std::perror("event_loop");
    std::exit(1);
  }
  return result;
}

void watch(int epoll, int descriptor) {
  epoll_event event{.events = EPOLLIN, .data = {.fd = descriptor}};
  check_system(::epoll_ctl(epoll, EPOLL_CTL_ADD, descriptor, &event));
}

int start_timer() {
  const int timer = check_system(::timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
  const timespec period{.tv_sec = 0, .tv_nsec = 20'000'000};
  const itimerspec schedule{.it_interval = period, .it_value = period};
  check_system(::timerfd_settime(timer, 0, &schedule, nullptr));
  return timer;
}

bool has_fired(int timer) {
  std::uint64_t count = 0;
  return ::read(timer, &count, sizeof count) > 0;
}

}  // namespace

int main(int argc, char** argv) {
  railyard::set_log_sink([](railyard::LogLevel level, std::string_view line) {
    std::clog << (level >= railyard::LogLevel::warning ? "[!] " : "[ ] ") << line << '\n';
  });

  auto server = check(railyard::Node::start(argc, argv));
  check(server.launch([](const railyard::Worker& worker) {
    worker.on_call(echo, [](const railyard::Message& request, railyard::Responder responder) {
      check(responder.reply(request.payload()));
    });
  }));

  auto node = check(railyard::Node::start(argc, argv));
  const auto worker = check(node.attach(railyard::Pinning::leave));
  const auto session = check(worker.connect(server.address()));
  int ticks = 0;
  int replies = 0;
  const auto on_reply = [&replies](const railyard::Result<railyard::Message>& reply) {
    std::cout << check(reply).text() << '\n';
    ++replies;
  };

  const int epoll = check_system(::epoll_create1(EPOLL_CLOEXEC));
  const int timer = start_timer();
  watch(epoll, timer);
  watch(epoll, worker.fd());
  while (replies < ticks_wanted) {
    if (worker.poll() == 0 && worker.prepare_wait()) {
      epoll_event event{};
      ::epoll_wait(epoll, &event, 1, -1);
    }
    if (has_fired(timer) && ticks < ticks_wanted) {
      const std::string text = "tick " + std::to_string(++ticks);
      check(session.call(echo, railyard::as_bytes(text), on_reply));
    }
  }
  ::close(timer);
  ::close(epoll);
}
