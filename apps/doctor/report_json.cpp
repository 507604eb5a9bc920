#include <algorithm>
#include <array>

#include "common/json.hpp"
#include "doctor/report.hpp"

namespace railyard::doctor {
namespace {

using apps::Json;

constexpr auto verdict_names =
    std::to_array<std::string_view>({"not_applicable", "ok", "warning", "failure"});
constexpr auto state_names = std::to_array<std::string_view>(
    {"ok", "other_net", "no_route", "down", "unreachable", "stalls", "skipped"});

template <class Item, class Convert>
Json array_of(const std::vector<Item>& items, const Convert& convert) {
  std::vector<Json> converted;
  std::ranges::transform(items, std::back_inserter(converted), convert);
  return Json::array(converted);
}

Json json_of_finding(const Finding& finding) {
  return Json::object(
      {{"check", finding.check},
       {"verdict", verdict_names.at(static_cast<std::size_t>(finding.verdict))},
       {"subjects", array_of(finding.subjects, [](const std::string& name) { return Json(name); })},
       {"summary", finding.summary},
       {"fix", finding.fix}});
}

Json json_of_matrix(const Matrix& matrix) {
  const auto nid_of = [](const RailEnd& rail) { return Json(rail.nid); };
  const auto json_of_pair = [&](const PairResult& pair) {
    std::vector<Json::Field> fields = {
        {"local_nid", matrix.local_rails[pair.local].nid},
        {"peer_nid", matrix.peer_rails[pair.peer].nid},
        {"state", state_names.at(static_cast<std::size_t>(pair.state))}};
    if (pair.state == PairState::ok) {
      fields.emplace_back("round_trip_ns", static_cast<std::uint64_t>(pair.round_trip.count()));
    } else if (pair.error) {
      fields.emplace_back("error", pair.error->detail());
    }
    return Json::object(fields);
  };
  return Json::object({{"address", matrix.address},
                       {"name", matrix.name},
                       {"local_rails", array_of(matrix.local_rails, nid_of)},
                       {"peer_rails", array_of(matrix.peer_rails, nid_of)},
                       {"pairs", array_of(matrix.pairs, json_of_pair)}});
}

}  // namespace

std::size_t Report::count(Verdict verdict) const {
  return static_cast<std::size_t>(std::ranges::count(findings, verdict, &Finding::verdict));
}

std::string to_json(const Report& report) {
  std::vector<Json::Field> fields = {{"failures", std::uint64_t{report.count(Verdict::failure)}},
                                     {"warnings", std::uint64_t{report.count(Verdict::warning)}},
                                     {"findings", array_of(report.findings, json_of_finding)}};
  if (report.matrix) {
    fields.emplace_back("peer", json_of_matrix(*report.matrix));
  }
  return Json::object(fields).dump();
}

}  // namespace railyard::doctor
