#include "base/fork.hpp"

#include <fcntl.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <bit>

namespace railyard {
namespace {

constexpr std::size_t marks_per_word = 64;
// Linux allows a process this many by default. A page of marks is touched only when it is used.
constexpr std::size_t most_descriptors = std::size_t{1} << 20U;

// NOLINTNEXTLINE(*-non-const-global-variables)
constinit std::array<std::atomic<std::uint64_t>, most_descriptors / marks_per_word> marks{};

void set_mark(int descriptor, bool marked) {
  const auto number = static_cast<std::size_t>(descriptor);
  if (number >= most_descriptors) {
    return;
  }
  std::atomic<std::uint64_t>& word = marks[number / marks_per_word];
  const std::uint64_t bit = std::uint64_t{1} << (number % marks_per_word);
  if (marked) {
    word |= bit;
  } else {
    word &= ~bit;
  }
}

/// This runs in a new child, so it does only what is safe in a signal handler. The descriptors'
/// numbers stay taken, since their owners live on.
void enter_child() {
  forked_from_node = true;
  const Fd nothing(::open("/dev/null", O_RDWR | O_CLOEXEC));
  for (std::size_t index = 0; nothing && index < marks.size(); ++index) {
    for (std::uint64_t bits = marks[index]; bits != 0; bits &= bits - 1) {
      const int descriptor = static_cast<int>(index * marks_per_word) + std::countr_zero(bits);
      ::dup3(nothing.get(), descriptor, O_CLOEXEC);
      set_mark(descriptor, false);
    }
  }
}

}  // namespace

void watch_for_forks() {
  [[maybe_unused]] static const int once = ::pthread_atfork(nullptr, nullptr, enter_child);
}

Error forked_child_error() {
  return Error(Errc::shut_down,
               "this process was forked from one that had started a node, and can use none; fork "
               "before the first node starts, or exec")
      .with(Outcome::not_delivered);
}

Fd closed_on_fork(int descriptor) {
  set_mark(descriptor, true);
  return Fd(descriptor);
}

void close_descriptor(int descriptor) {
  set_mark(descriptor, false);
  ::close(descriptor);
}

}  // namespace railyard
