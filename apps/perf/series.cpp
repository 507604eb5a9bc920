#include "perf/series.hpp"

#include <csignal>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "common/interrupts.hpp"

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

/// Another size would only wait as long again for a pair that cannot connect.
bool rules_out(const Row& earlier, const Request& request) {
  return earlier.pair == request.pair && earlier.error &&
         earlier.error->code() == Errc::unreachable;
}

}  // namespace

Status measure_series(Node& node, const std::vector<Request>& sizes, bool each_rail,
                      Report report) {
  const auto requests = each_rail ? on_each_rail(node, sizes) : Result<std::vector<Request>>(sizes);
  const auto worker = requests ? node.attach() : requests.error();
  if (!worker) {
    return worker.error();
  }
  const std::atomic<bool>& interrupted = apps::catch_interrupts({SIGINT});
  std::optional<unsigned> peer_worker = requests->front().peer_worker;
  std::optional<Row> last;
  for (Request request : *requests) {
    if (interrupted) {
      report.note_interrupt();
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
    report.add(*row);
    last = std::move(*row);
  }
  return report.verdict();
}

}  // namespace railyard::perf
