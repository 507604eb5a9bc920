#include "tool/cp_display.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include <railyard/log.hpp>

#include "base/text.hpp"
#include "common/output.hpp"

namespace railyard::apps {
namespace {

constexpr Duration redraw_interval = std::chrono::milliseconds(200);
constexpr std::size_t samples_in_rate = 10;
constexpr std::size_t widest_copy_bar = 40;
constexpr std::size_t narrowest_copy_bar = 8;
/// Between drawings the cursor rests at the start of the bar, so this erases all of it.
constexpr std::string_view erase_below = "\r\x1b[J";

void write_to_stderr(const std::string& text) { (void)std::fputs(text.c_str(), stderr); }

bool stderr_can_redraw() {
  const char* const terminal = std::getenv("TERM");
  return ::isatty(STDERR_FILENO) != 0 &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

winsize stderr_window() {
  winsize size{};
  const bool known = ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0;
  return known && size.ws_row > 1 && size.ws_col > 1 ? size : winsize{24, 80, 0, 0};
}

std::string time_left(double seconds) {
  const auto whole = static_cast<unsigned>(std::clamp(seconds + 1, 0.0, 100 * 3600.0 - 1));
  return whole < 3600
             ? fmt::format("{}:{:02} left", whole / 60, whole % 60)
             : fmt::format("{}:{:02}:{:02} left", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string copy_bar(double share, std::size_t width) {
  const auto filled = static_cast<std::size_t>(share * static_cast<double>(width));
  return fmt::format("[{}{}] ", std::string(filled, '#'), std::string(width - filled, '-'));
}

}  // namespace

RailBytes bytes_by_rail(const Node& node) {
  RailBytes bytes;
  for (const NodeStatus::Rail& rail : node.status().value_or(NodeStatus()).rails) {
    if (rail.tx_bytes + rail.rx_bytes > 0) {
      bytes[rail.nid] = rail.tx_bytes + rail.rx_bytes;
    }
  }
  return bytes;
}

CopyDisplay::CopyDisplay(const Node& node)
    : node_(node), on_terminal_(stderr_can_redraw()), samples_{{Clock::now()}} {
  if (on_terminal_) {
    set_log_sink([this](LogLevel /*level*/, std::string_view line) { note(line); });
  }
}

CopyDisplay::~CopyDisplay() {
  if (on_terminal_) {
    set_log_sink({});
    write_to_stderr(std::string(erase_below));
  }
}

void CopyDisplay::note(std::string_view line) const {
  write_to_stderr(
      fmt::format("{}railyard: {}\n", on_terminal_ ? erase_below : "", printable(line)));
}

void CopyDisplay::update(const files::Progress& progress) {
  if (!on_terminal_ || Clock::now() < samples_.back().time + redraw_interval) {
    return;
  }
  samples_.push_back(
      {Clock::now(), progress.sent_bytes + progress.kept_bytes, bytes_by_rail(node_)});
  if (samples_.size() > samples_in_rate) {
    samples_.pop_front();
  }
  // Nothing may wrap or scroll out of sight, or the cursor would not find its way back.
  const winsize window = stderr_window();
  const std::size_t width = window.ws_col - 1U;
  std::vector<std::string> all = lines(progress, width);
  all.resize(std::min<std::size_t>(all.size(), window.ws_row - 1U));
  std::string text = "\r";
  for (const std::string& line : all) {
    text += fmt::format("{}\x1b[K\n", line.substr(0, width));
  }
  write_to_stderr(fmt::format("{}\x1b[J\x1b[{}A", text, all.size()));
}

std::vector<std::string> CopyDisplay::lines(const files::Progress& progress,
                                            std::size_t width) const {
  if (progress.phase == files::Phase::listing) {
    return {"connecting, and listing the files"};
  }
  const Sample& first = samples_.front();
  const Sample& last = samples_.back();
  const auto rate = [&](std::uint64_t before, std::uint64_t now) {
    return static_cast<double>(now - std::min(before, now)) / to_seconds(last.time - first.time);
  };
  const std::uint64_t total = std::max(progress.totals.bytes, last.done);
  const double share = total == 0 ? 1 : static_cast<double>(last.done) / static_cast<double>(total);
  const double overall = rate(first.done, last.done);

  std::string state = "waiting";
  if (progress.phase != files::Phase::sending) {
    state = progress.phase == files::Phase::comparing ? "comparing" : "syncing";
  } else if (overall > 0) {
    state = time_left(static_cast<double>(total - last.done) / overall);
  }
  const std::string figures =
      fmt::format("{:3}%  {:>9} of {}  {:>11}  {:<12}", static_cast<unsigned>(100 * share),
                  format_size(last.done), format_size(total), format_bandwidth(overall), state);
  const std::size_t room = std::min(width - std::min(width, figures.size() + 3), widest_copy_bar);
  std::vector lines{(room >= narrowest_copy_bar ? copy_bar(share, room) : "") + figures};
  if (progress.totals.files > 1) {
    lines.push_back(fmt::format("  {} of {} files", progress.files, progress.totals.files));
  }
  for (const auto& [nid, bytes] : last.rails) {
    const auto before = first.rails.find(nid);
    const double carried = rate(before == first.rails.end() ? 0 : before->second, bytes);
    lines.push_back(fmt::format("  {:>11}  {}", format_bandwidth(carried), printable(nid)));
  }
  return lines;
}

}  // namespace railyard::apps
