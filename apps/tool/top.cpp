#include <thread>

#include "base/units.hpp"
#include "common/output.hpp"
#include "tool/commands.hpp"
#include "tool/local_node.hpp"
#include "top/screen.hpp"
#include "top/terminal.hpp"

namespace railyard::apps {
namespace {

/// One frame after another, for a file or a pipe.
Status print_frames(const top::Watch& watch, top::View view) {
  for (std::uint64_t frames = 0; watch.frames == 0 || frames < watch.frames;) {
    std::this_thread::sleep_for(watch.interval);
    const top::Style style = top::Terminal::style();
    const auto status = status_of_node(watch.node_name);
    if (!status) {
      print_line(top::fit_line({fmt::format("waiting: {}", status.error().detail())}, style));
      if (++frames == watch.frames) {
        return status.error();
      }
    } else if (view.update(*status); view.has_rates()) {
      print_line(top::fit_line({view.title()}, style));
      for (const std::string& line : view.body(style)) {
        print_line(line);
      }
      ++frames;
    }
    print_line();
    if (std::ferror(stdout) != 0) {
      break;  // `run_program` reports it.
    }
  }
  return {};
}

/// A status a line. A frame at which the node is away has none.
Status print_statuses(const top::Watch& watch) {
  for (std::uint64_t frames = 1; std::ferror(stdout) == 0; ++frames) {
    const auto status = status_of_node(watch.node_name);
    if (status) {
      print_line(status->dump());
    }
    if (frames == watch.frames) {
      return status ? Status() : status.error();
    }
    std::this_thread::sleep_for(watch.interval);
  }
  return {};
}

Status show_top(Arguments& arguments) {
  const bool json = arguments.has("--json");
  const bool on_screen = !json && top::Terminal::is_present();
  const std::uint64_t usual_frames = on_screen ? 0 : 1;
  const top::Watch watch{
      local_name(arguments),
      arguments.take("--interval", parse_duration(arguments.text("--interval"))),
      arguments.has("--count") ? arguments.number("--count", 0, UINT32_MAX) : usual_frames};
  if (watch.interval < std::chrono::milliseconds(10) || watch.interval > std::chrono::hours(1)) {
    arguments.refuse("--interval must be from 10ms to 1h");
  }
  const auto status =
      arguments.status() ? status_of_node(watch.node_name) : arguments.status().error();
  if (!status) {
    return status.error();
  }
  if (json) {
    return print_statuses(watch);
  }
  top::View view;
  view.update(*status);
  return on_screen ? top::show_on_screen(watch, std::move(view))
                   : print_frames(watch, std::move(view));
}

}  // namespace

Command top_command() {
  return {
      "top",
      "Watch the rails, workers and peers of the local node --name (default: default)",
      {{"-i,--interval", "TIME", "The time between frames", "1s"},
       {"-c,--count", "N",
        "End after this many frames; 0 for never (default: 0 on a terminal, but 1 with --json or "
        "into a pipe)"},
       json_option},
      show_top,
      "q quits. The arrows, j and k scroll by a line; Page Up, Page Down, b and space by a page."};
}

}  // namespace railyard::apps
