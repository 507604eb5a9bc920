#include "top/terminal.hpp"

#include <langinfo.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <clocale>
#include <cstdio>
#include <cstdlib>

#include <fmt/core.h>

namespace railyard::apps::top {
namespace {

std::string_view environment(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool locale_is_utf8() {
  const locale_t locale = ::newlocale(LC_CTYPE_MASK, "", nullptr);  // NOLINT(misc-misplaced-const)
  if (locale == nullptr) {
    return false;
  }
  const bool utf8 = std::string_view(::nl_langinfo_l(CODESET, locale)) == "UTF-8";
  ::freelocale(locale);
  return utf8;
}

/// A serial line knows no size.
winsize window() {
  winsize size{};
  const bool known = ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col != 0;
  return known && size.ws_row != 0 ? size : winsize{24, 80, 0, 0};
}

void put(std::string_view text) {
  (void)std::fwrite(text.data(), 1, text.size(), stdout);
  (void)std::fflush(stdout);
}

}  // namespace

bool Terminal::is_present() {
  const std::string_view kind = environment("TERM");
  return ::isatty(STDOUT_FILENO) != 0 && !kind.empty() && kind != "dumb";
}

Style Terminal::style() {
  static const bool blocks = locale_is_utf8();
  if (::isatty(STDOUT_FILENO) == 0) {
    return {};
  }
  // The last column stays empty, since terminals differ on what writing there does.
  return {.width = window().ws_col - std::size_t{1},
          .colour = is_present() && environment("NO_COLOR").empty(),
          .blocks = blocks};
}

std::size_t Terminal::rows() { return window().ws_row; }

Terminal::Terminal() {
  // A job in the background stops at the first of these, before it reads the shell's own modes.
  if (termios modes{}; ::tcdrain(STDIN_FILENO) == 0 && ::tcgetattr(STDIN_FILENO, &modes) == 0) {
    before_ = modes;
    modes.c_lflag &= ~tcflag_t{ICANON | ECHO};
    modes.c_cc[VMIN] = 1;
    modes.c_cc[VTIME] = 0;
    ::tcsetattr(STDIN_FILENO, TCSANOW, &modes);
  }
  put("\x1b[?1049h\x1b[?25l");  // the other screen, with no cursor
}

Terminal::~Terminal() {
  put("\x1b[?25h\x1b[?1049l");
  if (before_) {
    ::tcsetattr(STDIN_FILENO, TCSANOW, &*before_);
  }
}

void Terminal::draw(std::span<const std::string> lines) {
  // Over the last frame, since clearing first would flicker.
  std::string frame = "\x1b[H";
  for (const std::string& line : lines) {
    frame += fmt::format("{}{}\x1b[K", &line == lines.data() ? "" : "\r\n", line);
  }
  put(frame + "\x1b[J");
}

}  // namespace railyard::apps::top
