#include <algorithm>

#include <railyard/node.hpp>

#include "base/text.hpp"
#include "base/units.hpp"
#include "common/json.hpp"
#include "common/output.hpp"
#include "tool/commands.hpp"

namespace railyard::apps {
namespace {

constexpr std::uint64_t most_pings = 1'000'000'000;

struct Times {
  std::uint64_t received = 0;
  Duration least = Duration::max();
  Duration total{};
  Duration most{};

  void add(Duration time) {
    ++received;
    least = std::min(least, time);
    total += time;
    most = std::max(most, time);
  }
  [[nodiscard]] Duration mean() const { return total / received; }
};

void print_json(std::uint64_t sent, const Times& times, const SessionInfo& info) {
  std::vector<Json::Field> fields = {{"sent", sent}, {"received", times.received}};
  if (times.received > 0) {
    const auto count = [](Duration time) { return static_cast<std::uint64_t>(time.count()); };
    fields.insert(fields.end(), {{"local_nid", info.local_nid},
                                 {"peer_nid", info.peer_nid},
                                 {"driver", info.driver},
                                 {"peer_worker", info.peer_worker},
                                 {"round_trip_ns", Json::object({{"min", count(times.least)},
                                                                 {"mean", count(times.mean())},
                                                                 {"max", count(times.most)}})}});
  }
  print_line(Json::object(fields).dump());
}

void print_summary(std::uint64_t sent, const Times& times) {
  if (times.received > 0) {
    print_line(fmt::format("{} sent, {} received; min {}, mean {}, max {}", sent, times.received,
                           format_duration(times.least), format_duration(times.mean()),
                           format_duration(times.most)));
  }
}

Status ping_session(const Session& session, std::uint64_t count, Duration patience, bool json) {
  const auto round_trip = [&]() -> Status {
    const Status flushed = session.flush_and_wait(after(patience));
    if (!flushed && flushed.error().code() == Errc::timed_out && session.status()) {
      return fail(Errc::timed_out, "no answer in {}; check that the peer's worker polls",
                  format_duration(patience));
    }
    return flushed ? flushed : Error(flushed.error().code(), std::string(flushed.error().detail()));
  };
  Status outcome = round_trip();  // connects, and so is not timed
  const SessionInfo info = session.info();
  Times times;
  while (outcome && times.received < count) {
    const Clock::time_point start = Clock::now();
    outcome = round_trip();
    if (const Duration time = Clock::now() - start; outcome) {
      times.add(time);
      if (!json) {
        print_line(fmt::format("reply {} from worker {} of {} over {}: {}", times.received,
                               info.peer_worker, printable(info.peer_nid), info.driver,
                               format_duration(time)));
      }
    }
  }
  const std::uint64_t sent = times.received + (outcome ? 0 : 1);
  if (json) {
    print_json(sent, times, info);
  } else {
    print_summary(sent, times);
  }
  return outcome;
}

Status ping(Arguments& arguments) {
  const std::uint64_t count = arguments.number("--count", 1, most_pings);
  const std::optional<unsigned> peer_worker = arguments.peer_worker();
  const Duration peer_timeout =
      arguments.take("--peer-timeout", parse_duration(arguments.config().get("peer-timeout")));
  auto node = arguments.status() ? Node::start(arguments.config()) : arguments.status().error();
  if (!node) {
    return node.error();
  }
  const auto worker = node->attach();
  const auto session =
      worker ? worker->connect(arguments.text("PEER"), {.worker = peer_worker}) : worker.error();
  if (!session) {
    return session.error();
  }
  // Longer than it takes to find a peer dead, which is the better diagnosis.
  return ping_session(*session, count, 3 * peer_timeout, arguments.has("--json"));
}

}  // namespace

Command ping_command() {
  return {"ping",
          "Time round trips to a node's worker",
          {peer_argument, {"-c,--count", "N", "How many", "3"}, peer_worker_option, json_option},
          ping};
}

}  // namespace railyard::apps
