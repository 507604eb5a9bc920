#pragma once

// What the two-process programs of tools/compare share. It needs nothing of Railyard's, so that a
// program can be compiled alone, against any installation of another library.

#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstring>
#include <functional>
#include <iostream>
#include <span>
#include <string>
#include <system_error>
#include <vector>

namespace railyard::bench {

inline constexpr std::size_t line_size = 64;
/// Processors fetch lines in pairs, so two writers keep this far apart.
inline constexpr std::size_t false_sharing_range = 2 * line_size;

inline void check_system(bool succeeded, const char* what) {
  if (!succeeded) {
    throw std::system_error(errno, std::generic_category(), what);
  }
}

/// Memory that lasts as long as the process. `sharing` is `MAP_SHARED` or `MAP_PRIVATE`. Every page
/// is written, since untouched pages all read from one page of zeros, which would flatter a copy.
inline std::span<std::byte> map_memory(std::size_t size, int sharing) {
  void* const start =
      ::mmap(nullptr, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  check_system(start != MAP_FAILED, "mmap");
  return {static_cast<std::byte*>(start), size};
}

/// What railyard-perf does with each payload that it receives.
inline void read_every_line(std::span<const std::byte> payload) {
  std::byte digest = payload.back();
  for (std::size_t offset = 0; offset < payload.size(); offset += line_size) {
    digest ^= payload[offset];
  }
  asm volatile("" : : "r"(digest));
}

/// One way to do a test. Both processes call `run`, and each does its part of `count` repetitions.
struct Method {
  std::string name;
  std::function<void(std::uint64_t count)> run;
};

/// Forks, and pins the two processes to the first two CPUs that are allowed. Both then make the
/// same calls in the same order. If either fails, the other is killed.
class ProcessPair {
 public:
  ProcessPair() : shared_(*new(map_memory(sizeof(Shared), MAP_SHARED).data()) Shared()) {
    cpu_set_t allowed{};
    check_system(::sched_getaffinity(0, sizeof allowed, &allowed) == 0, "sched_getaffinity");
    (void)std::signal(SIGCHLD, [](int) { ::_exit(1); });
    const pid_t child = ::fork();
    check_system(child >= 0, "fork");
    side_ = child == 0 ? 1 : 0;
    ::prctl(PR_SET_PDEATHSIG, is_client() ? 0 : SIGKILL);
    for (std::size_t cpu = 0, seen = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &allowed) && seen++ != side_) {
        CPU_CLR(cpu, &allowed);
      }
    }
    check_system(::sched_setaffinity(0, sizeof allowed, &allowed) == 0, "take a CPU of two");
  }

  /// The client sends first, and keeps the time.
  [[nodiscard]] bool is_client() const { return side_ == 0; }
  /// `progress` is called while a process waits for the other.
  void while_waiting(std::function<void()> progress) { progress_ = std::move(progress); }

  /// Returns what the other process gave.
  std::vector<std::byte> exchange(std::span<const std::byte> ours) {
    Mailbox& outgoing = shared_.mailboxes.at(side_);
    if (ours.size() > outgoing.bytes.size()) {
      throw std::length_error("too much to exchange");
    }
    outgoing.size = ours.size();
    std::ranges::copy(ours, outgoing.bytes.begin());
    meet();
    const Mailbox& incoming = shared_.mailboxes.at(1 - side_);
    std::vector<std::byte> theirs(incoming.bytes.data(), incoming.bytes.data() + incoming.size);
    meet();
    return theirs;
  }

  /// Tries each method briefly, measures the fastest for about `seconds`, and prints its name and
  /// its messages a second as a line of JSON.
  void report_best(const std::vector<Method>& methods, double seconds,
                   unsigned messages_per_repetition) {
    const Method* best = &methods.front();
    double best_rate = 0;
    for (const Method& method : methods) {
      if (const double rate = rate_of(method, seconds / 16); rate > best_rate) {
        best = &method;
        best_rate = rate;
      }
    }
    const double rate = messages_per_repetition * rate_of(*best, seconds, best_rate * seconds);
    if (is_client()) {
      std::cout << R"({"method": ")" << best->name << R"(", "messages_per_s": )" << rate << "}\n"
                << std::flush;
    }
  }

  /// Ends both processes.
  [[noreturn]] void exit() const {
    if (!is_client()) {
      ::pause();
    }
    ::_exit(0);
  }

 private:
  struct alignas(false_sharing_range) Mailbox {
    std::atomic<std::uint64_t> meetings = 0;
    std::size_t size = 0;
    std::array<std::byte, 16384> bytes{};
  };
  struct Shared {
    std::array<Mailbox, 2> mailboxes;
    std::atomic<double> elapsed = 0;
  };

  void meet() {
    const std::uint64_t meeting = ++shared_.mailboxes.at(side_).meetings;
    while (shared_.mailboxes.at(1 - side_).meetings < meeting) {
      progress_();
    }
  }

  /// The clock stops when both have finished, so when the receiver has everything.
  double seconds_for(const Method& method, std::uint64_t count) {
    meet();
    const auto start = std::chrono::steady_clock::now();
    method.run(count);
    meet();
    if (is_client()) {
      shared_.elapsed =
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    meet();
    return shared_.elapsed;
  }

  /// Repetitions a second, in the first run that is long enough. Those before it warm up.
  double rate_of(const Method& method, double seconds, double count = 1) {
    seconds_for(method, 1);
    for (;;) {
      const auto whole = static_cast<std::uint64_t>(std::max(count, 1.0));
      const double elapsed = seconds_for(method, whole);
      const double rate = static_cast<double>(whole) / elapsed;
      if (elapsed >= seconds / 2) {
        return rate;
      }
      count = std::min(rate * seconds, 16 * static_cast<double>(whole));
    }
  }

  Shared& shared_;
  std::size_t side_ = 0;
  std::function<void()> progress_ = [] {};
};

}  // namespace railyard::bench
