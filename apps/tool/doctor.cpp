#include <unistd.h>

#include <cstdlib>

#include "base/nid.hpp"
#include "common/output.hpp"
#include "doctor/examine.hpp"
#include "doctor/judge.hpp"
#include "doctor/report.hpp"
#include "tool/commands.hpp"

namespace railyard::apps {
namespace {

bool terminal_takes_colour() {
  const auto value_of = [](const char* name) {
    const char* const value = std::getenv(name);
    return std::string_view(value != nullptr ? value : "");
  };
  return ::isatty(STDOUT_FILENO) != 0 && value_of("NO_COLOR").empty() && value_of("TERM") != "dumb";
}

Status run_doctor(Arguments& arguments) {
  using doctor::Verdict;
  const doctor::Request request{arguments.config(), arguments.config_loaded(),
                                arguments.text("PEER"), arguments.peer_worker()};
  if (arguments.has("PEER")) {
    arguments.take("PEER", Endpoint::parse_peer(request.peer));
  }
  arguments.only_with(peer_worker_option.names, arguments.has("PEER"), "a PEER");
  if (!arguments.status()) {
    return arguments.status();
  }

  const auto [facts, matrix] = doctor::examine(request);
  doctor::Report report{doctor::judge(facts), matrix};
  if (matrix) {
    std::ranges::move(doctor::judge(*matrix), std::back_inserter(report.findings));
  }
  if (arguments.has("--json")) {
    print_line(to_json(report));
  } else {
    for (const std::string& line : to_lines(report, terminal_takes_colour())) {
      print_line(line);
    }
  }
  const std::size_t failures = report.count(Verdict::failure);
  return failures == 0 ? Status()
                       : fail(Errc::application, "found {}; the report has the fix",
                              doctor::counted(failures, "failure"));
}

}  // namespace

Command doctor_command() {
  return {
      .name = "doctor",
      .help = "Check this machine's set-up, and every pair of rails to a peer",
      .options = {{peer_argument.names, "", peer_argument.help}, peer_worker_option, json_option},
      .run = run_doctor,
      .details =
          "Give it the EAL arguments and options that the node will have. It changes\n"
          "nothing, and exits with 1 only if a check fails.",
      .runs_without_config = true};
}

}  // namespace railyard::apps
