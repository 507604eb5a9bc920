#include "perf/series.hpp"

#include <csignal>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "common/interrupts.hpp"
#include "common/output.hpp"

namespace railyard::perf {
namespace {

/// Every size, on each pair of rails that could reach each other.
Result<std::vector<Request>> on_each_rail(Node& node, const std::vector<Request>& sizes) {
  const std::string& address = sizes.front().peer;
  const auto survey = apps::survey_rails(node, address);
  if (!survey) {
    return survey.error();
  }
  if (survey->pairs.empty()) {
    const auto nids = [](const auto& rails) {
      std::vector<std::string> names;
      std::ranges::transform(rails, std::back_inserter(names), [](auto& rail) { return rail.nid; });
      return join(names);
    };
    return fail(Errc::incompatible,
                "no rail of this node ({}) can reach one of {} ({}); give both a net with --net",
                nids(survey->local_rails), address, nids(survey->peer.rails));
  }
  std::vector<Request> requests;
  for (const RailPair& pair : survey->pairs) {
    for (const Request& size : sizes) {
      requests.emplace_back(size).pair = pair;
    }
  }
  return requests;
}

/// Adds what is wrong with the row.
void judge(const Row& row, const Thresholds& thresholds, std::vector<std::string>& complaints) {
  const auto complain = [&](std::string_view problem) {
    complaints.push_back(fmt::format("at {}{}, {}", format_size(row.plan.size),
                                     row.pair ? " on " + describe(*row.pair) : "", problem));
  };
  if (row.error) {
    complain(row.error->detail());
    return;
  }
  if (row.faults != Faults()) {
    complain("payloads went wrong: " + describe(row.faults));
  }
  if (row.bytes_per_s() < static_cast<double>(thresholds.min_bandwidth)) {
    complain(apps::format_bandwidth(row.bytes_per_s()) + " is below --min-bandwidth");
  }
  const Duration p99(row.latency ? static_cast<Duration::rep>(row.latency->p99) : 0);
  if (p99 > thresholds.max_p99) {
    complain(format_duration(p99) + " is above --max-p99");
  }
}

/// Another size would only wait as long again for a pair that cannot connect.
bool rules_out(const Row& earlier, const Request& request) {
  return earlier.pair == request.pair && earlier.error &&
         earlier.error->code() == Errc::unreachable;
}

}  // namespace

Status measure_series(Node& node, const Series& series) {
  const auto requests = series.each_rail ? on_each_rail(node, series.requests)
                                         : Result<std::vector<Request>>(series.requests);
  const auto worker = requests ? node.attach() : requests.error();
  if (!worker) {
    return worker.error();
  }
  const std::atomic<bool>& interrupted = apps::catch_interrupts({SIGINT});
  std::vector<std::string> complaints;
  std::optional<unsigned> peer_worker = requests->front().peer_worker;
  std::optional<Row> last;
  for (Request request : *requests) {
    if (interrupted) {
      complaints.emplace_back("interrupted before every row was measured");
      break;
    }
    // Each row has a session of its own, but all must meet the same worker.
    request.peer_worker = peer_worker;
    auto row = last && rules_out(*last, request) ? Result<Row>(*last->error)
                                                 : measure(node, *worker, request, interrupted);
    if (row) {
      peer_worker = row->peer_worker;
    } else if (request.pair && row.error().code() != Errc::bad_config) {
      row = Row{.plan = request.plan, .pair = request.pair, .error = row.error()};
    } else {
      return row.error();
    }
    if (!series.json && !last) {
      apps::print_line(table_heading(row->plan));
    }
    apps::print_line(series.json ? to_json(*row) : table_line(*row));
    judge(*row, series.thresholds, complaints);
    last = std::move(*row);
  }
  return complaints.empty() ? Status() : Error(Errc::application, join(complaints, "; "));
}

}  // namespace railyard::perf
