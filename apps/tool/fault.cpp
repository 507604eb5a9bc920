#include <array>
#include <charconv>

#include "base/text.hpp"
#include "base/units.hpp"
#include "common/output.hpp"
#include "tool/commands.hpp"
#include "tool/local_node.hpp"

namespace railyard::apps {
namespace {

enum class FaultAction : std::uint8_t { drop, delay, fail, clear, show };
constexpr auto fault_actions =
    std::to_array<std::string_view>({"drop", "delay", "fail", "clear", "show"});

constexpr std::string_view fault_details =
    R"(RAILS is a NID, a net, a device, NET(DEVICE) or all. A rail has one fault at a time; drop and
delay act on the frames that this node sends. Each action then prints the rails that have a fault.

Examples:
  railyard fault drop tcp1 --for 30s          silent loss of everything
  railyard fault drop mlx5_0 --rate 10%
  railyard fault delay 10.1.0.5@tcp1 --by 5ms
  railyard fault fail 'o2ib0(mlx5_1)'         as if its link were down
  railyard fault clear                        on every rail
  railyard fault show --name trainer)";

/// `0.1` or `10%`.
Result<double> parse_share(std::string_view text) {
  const bool percent = text.ends_with('%');
  const char* const end = text.data() + text.size() - (percent ? 1 : 0);
  double share = 0;
  const bool whole = std::from_chars(std::to_address(text.begin()), end, share).ptr == end;
  share /= percent ? 100 : 1;
  if (whole && share > 0 && share <= 1) {
    return share;
  }
  return fail(Errc::bad_config, "{} is not above 0 and at most 1; write it like 0.1 or 10%",
              quote(text));
}

Duration read_time(Arguments& arguments, std::string_view name) {
  if (!arguments.has(name)) {
    return {};
  }
  const Duration time = arguments.take(name, parse_duration(arguments.text(name)));
  if (time == Duration::zero()) {
    arguments.refuse(fmt::format("{} must be more than 0", name));
  }
  return time;
}

std::vector<RailChange> read_fault(Arguments& arguments) {
  const auto action =
      arguments.take("ACTION", parse_choice<FaultAction>(arguments.text("ACTION"), fault_actions));
  arguments.only_with("--rate", action == FaultAction::drop, "fault drop");
  arguments.only_with("--by", action == FaultAction::delay, "fault delay");
  arguments.only_with("--for", action < FaultAction::clear, "fault drop, delay and fail");
  arguments.only_with("RAILS", action != FaultAction::show, "fault drop, delay, fail and clear");
  if (action == FaultAction::show) {
    return {};
  }
  const std::string rails =
      action == FaultAction::clear && !arguments.has("RAILS") ? "all" : arguments.text("RAILS");
  if (rails.empty()) {
    arguments.refuse("RAILS is missing; see 'railyard fault --help'");
  }
  if (action == FaultAction::delay && !arguments.has("--by")) {
    arguments.refuse("the delay is missing; give it like --by 5ms");
  }
  using enum RailChange::Kind;
  return {{.kind = std::array{drop, delay, fail, clear}.at(static_cast<std::size_t>(action)),
           .rails = rails,
           .share = arguments.take("--rate", parse_share(arguments.text("--rate"))),
           .delay = read_time(arguments, "--by"),
           .duration = read_time(arguments, "--for")}};
}

Status change_faults(Arguments& arguments) {
  auto rails = change_local_rails(arguments, read_fault(arguments));
  if (!rails) {
    return rails.error();
  }
  std::erase_if(*rails, [](const Json& rail) { return rail["fault"].text().empty(); });
  if (arguments.has("--json")) {
    print_line(Json::object({{"rails", Json::array(*rails)}}).dump());
  } else if (rails->empty()) {
    print_line("no rail has a fault");
  } else {
    print_rails(*rails);
  }
  return {};
}

}  // namespace

Command fault_command() {
  return {"fault",
          "For drills, make rails of the local node --name (default: default) misbehave",
          {{.names = "ACTION",
            .placeholder = "",
            .help = "drop, delay, fail, clear or show",
            .required = true},
           {"RAILS", "", "Which rails"},
           {"--rate", "SHARE", "For drop: how many of the frames, as in 0.1 or 10%", "100%"},
           {"--by", "TIME", "For delay: how long each frame is held, as in 5ms"},
           {"--for", "TIME", "End the fault after this (default: when it is cleared)"},
           json_option},
          change_faults,
          fault_details};
}

}  // namespace railyard::apps
