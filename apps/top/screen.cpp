#include "top/screen.hpp"

#include <sys/signalfd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "base/errors.hpp"
#include "slowpath/background.hpp"
#include "slowpath/event_loop.hpp"
#include "tool/local_node.hpp"
#include "top/terminal.hpp"

namespace railyard::apps::top {
namespace {

constexpr auto patience_for_answer = std::chrono::seconds(2);

sigset_t set_of(std::initializer_list<int> signals) {
  sigset_t set{};
  ::sigemptyset(&set);
  for (const int number : signals) {
    ::sigaddset(&set, number);
  }
  return set;
}

/// The node is asked on another thread, so that keys work while it does not answer.
class Screen : Immovable {
 public:
  Screen(EventLoop& loop, Fd signals, Watch watch, View view)
      : loop_(loop),
        signals_(std::move(signals)),
        watch_(std::move(watch)),
        view_(std::move(view)) {}

  void run() {
    terminal_.emplace();
    const Subscription signals =
        loop_.watch(signals_.get(), EPOLLIN, [this](auto) { on_signal(); });
    if (terminal_->has_keys()) {
      keys_ = loop_.watch(STDIN_FILENO, EPOLLIN, [this](auto) { on_keys(); });
    }
    timer_ = loop_.after(watch_.interval, [this] { ask(); });
    draw();
    while (!done_) {
      loop_.run_once(std::chrono::minutes(1));
    }
  }

 private:
  void ask() {
    run_in_background([this, inbox = loop_.inbox(), name = watch_.node_name] {
      inbox->post([this, status = status_of_node(name)] { on_status(status); });
    });
    timer_ = loop_.after(patience_for_answer, [this] {
      trouble_ = "the node does not answer; it may be stopped";
      draw();
    });
  }

  void on_status(const Result<Json>& status) {
    trouble_ = status ? "" : fmt::format("waiting: {}", status.error().detail());
    if (status) {
      view_.update(*status);
      done_ = done_ || (view_.has_rates() && ++frames_ == watch_.frames);
    }
    timer_ = loop_.after(watch_.interval, [this] { ask(); });
    draw();
  }

  void on_signal() {
    signalfd_siginfo signal{};
    if (::read(signals_.get(), &signal, sizeof signal) <= 0) {
      return;
    }
    if (signal.ssi_signo == SIGTSTP) {
      suspend();
    } else if (signal.ssi_signo != SIGWINCH && signal.ssi_signo != SIGCONT) {
      done_ = true;
    }
    draw();
  }

  void suspend() {
    terminal_.reset();
    const sigset_t stop = set_of({SIGTSTP});
    (void)std::raise(SIGTSTP);
    ::pthread_sigmask(SIG_UNBLOCK, &stop, nullptr);  // The process stands here until `fg`.
    ::pthread_sigmask(SIG_BLOCK, &stop, nullptr);
    terminal_.emplace();
  }

  void on_keys() {
    std::array<char, 256> room{};
    const ssize_t count = ::read(STDIN_FILENO, room.data(), room.size());
    done_ = done_ || count == 0 || (count < 0 && errno != EINTR && errno != EAGAIN);
    const auto page = static_cast<std::ptrdiff_t>(body_rows());
    const auto moves =
        std::to_array<std::pair<std::string_view, std::ptrdiff_t>>({{"j", 1},
                                                                    {"\x1b[B", 1},
                                                                    {"k", -1},
                                                                    {"\x1b[A", -1},
                                                                    {" ", page},
                                                                    {"\x1b[6~", page},
                                                                    {"b", -page},
                                                                    {"\x1b[5~", -page}});
    for (std::string_view keys(room.data(), static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
         !keys.empty(); keys.remove_prefix(1)) {
      done_ = done_ || keys.front() == 'q';
      for (const auto& [key, lines] : moves) {
        scrolled_ += keys.starts_with(key) ? lines : 0;
      }
    }
    draw();
  }

  /// Between the title and the last line.
  static std::size_t body_rows() { return std::max<std::size_t>(Terminal::rows(), 2) - 2; }

  void draw() {
    const Style style = Terminal::style();
    // Figures that have stopped must not pass for live ones.
    const auto body = trouble_.empty()
                          ? view_.body(style)
                          : std::vector{std::string(), fit_line({trouble_, Tone::bad}, style)};
    const auto shown = static_cast<std::ptrdiff_t>(std::min(body.size(), body_rows()));
    const std::ptrdiff_t hidden = std::ssize(body) - shown;
    scrolled_ = std::clamp<std::ptrdiff_t>(scrolled_, 0, hidden);

    std::vector lines{fit_line({view_.title(), Tone::heading}, style)};
    lines.insert(lines.end(), body.begin() + scrolled_, body.begin() + scrolled_ + shown);
    lines.resize(1 + body_rows());
    lines.push_back(
        fit_line({hidden == 0 ? "q quits"
                              : fmt::format("q quits; arrows scroll ({} above, {} below)",
                                            scrolled_, hidden - scrolled_)},
                 style));
    lines.resize(std::min(lines.size(), Terminal::rows()));
    Terminal::draw(lines);
  }

  EventLoop& loop_;
  Fd signals_;
  Watch watch_;
  View view_;
  std::optional<Terminal> terminal_;
  std::string trouble_;
  std::ptrdiff_t scrolled_ = 0;
  std::uint64_t frames_ = 0;
  bool done_ = false;
  Subscription keys_;
  Subscription timer_;
};

}  // namespace

Status show_on_screen(const Watch& watch, View view) {
  const sigset_t caught = set_of({SIGINT, SIGQUIT, SIGTERM, SIGHUP, SIGTSTP, SIGCONT, SIGWINCH});
  Fd signals(::signalfd(-1, &caught, SFD_NONBLOCK | SFD_CLOEXEC));
  const auto loop = signals ? EventLoop::create() : system_error("wait for signals");
  if (!loop) {
    return loop.error();
  }
  ::pthread_sigmask(SIG_BLOCK, &caught, nullptr);
  Screen(**loop, std::move(signals), watch, std::move(view)).run();
  return {};
}

}  // namespace railyard::apps::top
