#include "perf/series.hpp"

#include <algorithm>
#include <csignal>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "common/interrupts.hpp"

namespace railyard::perf {
namespace {

std::vector<Request> on_each(const std::vector<RailPair>& pairs,
                             const std::vector<Request>& sizes) {
  std::vector<Request> requests;
  for (const RailPair& pair : pairs) {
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

Result<std::vector<RailPair>> find_pairs(Node& node, const std::string& peer) {
  const auto survey = apps::survey_rails(node, peer);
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
                nids(survey->local_rails), peer, nids(survey->peer.rails));
  }
  return std::vector(survey->pairs.begin(), survey->pairs.end());
}

Status measure_series(Node& node, const std::vector<Request>& sizes,
                      const std::vector<RailPair>& pairs, Report report) {
  const std::vector<Request> requests = pairs.empty() ? sizes : on_each(pairs, sizes);
  const auto worker = node.attach();
  if (!worker) {
    return worker.error();
  }
  const std::atomic<bool>& interrupted = apps::catch_interrupts({SIGINT});
  std::optional<unsigned> peer_worker = requests.front().peer_worker;
  std::optional<Row> last;
  for (Request request : requests) {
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
