#include "perf/row.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "base/text.hpp"
#include "common/json.hpp"
#include "common/output.hpp"

namespace railyard::perf {
namespace {

using apps::Json;

std::string_view name_of(Test test) { return test_names.at(static_cast<std::size_t>(test)); }
std::string_view name_of(Op op) { return op_names.at(static_cast<std::size_t>(op)); }

std::string columns(const std::vector<std::string>& cells, std::string_view last) {
  std::string line;
  for (const std::string& cell : cells) {
    line += fmt::format("{:>12} ", cell);
  }
  return fmt::format("{} {}", line, last);
}

std::vector<std::string> headings_for(const Plan& plan) {
  const std::string size = fmt::format("{} size", name_of(plan.op));
  if (plan.test == Test::lat) {
    return {size, "mean us", "p50 us", "p99 us", "p99.9 us", "max us"};
  }
  std::vector<std::string> headings = {size, "messages", "messages/s", "bandwidth", "worst stall"};
  if (plan.test == Test::pages) {
    headings.insert(headings.end(), {"submit p50", "submit max"});
  }
  return headings;
}

std::string microseconds(double nanoseconds) { return fmt::format("{:.3f}", nanoseconds / 1e3); }

std::string notes_on(const Row& row) {
  std::vector<std::string> notes;
  if (row.pair) {
    notes.push_back(describe(*row.pair));
  } else {
    std::ranges::transform(row.rails, std::back_inserter(notes), &Row::Rail::nid);
  }
  if (const auto count = std::ranges::count(row.rails, true, &Row::Rail::encrypted); count != 0) {
    notes.emplace_back(count == std::ssize(row.rails) ? "encrypted" : "partly encrypted");
  }
  if (row.hosts) {
    notes.push_back(describe(*row.hosts));
  }
  if (row.error) {
    notes.emplace_back("failed");
  } else if (row.plan.verify) {
    notes.push_back(row.faults == Faults() ? "verified" : describe(row.faults));
  }
  return printable(join(notes));
}

}  // namespace

double Row::messages_per_s() const {
  return static_cast<double>(totals.messages) /
         apps::to_seconds(std::max(totals.elapsed, Duration(1)));
}

double Row::bytes_per_s() const { return messages_per_s() * static_cast<double>(plan.bytes()); }

std::string to_json(const Row& row) {
  std::vector<Json> rails;
  rails.reserve(row.rails.size());
  for (const Row::Rail& rail : row.rails) {
    rails.push_back(Json::object({{"nid", rail.nid},
                                  {"driver", rail.driver},
                                  {"encrypted", rail.encrypted},
                                  {"bytes", rail.bytes},
                                  {"replayed_frames", rail.replayed_frames}}));
  }
  std::vector<Json::Field> fields = {
      {"test", name_of(row.plan.test)},
      {"op", name_of(row.plan.op)},
      {"size", row.plan.size},
      {"pages", row.plan.pages},
      {"burst", row.plan.burst},
      {"depth", row.plan.depth},
      {"bidirectional", row.plan.bidirectional},
      {"peer_worker", row.peer_worker},
      {"messages", row.totals.messages},
      {"seconds", apps::to_seconds(row.totals.elapsed)},
      {"messages_per_s", row.messages_per_s()},
      {"bytes_per_s", row.bytes_per_s()},
      {"longest_stall_ms", static_cast<double>(row.totals.longest_stall.count()) / 1e6},
      {"rails", Json::array(rails)}};
  if (row.pair) {
    fields.insert(fields.end(),
                  {{"local_nid", row.pair->local_nid}, {"peer_nid", row.pair->peer_nid}});
  }
  if (const auto& hosts = row.hosts) {
    fields.insert(fields.end(), {{"from", hosts->from.address},
                                 {"from_rank", std::uint64_t{hosts->from.rank}},
                                 {"to", hosts->to.address},
                                 {"to_rank", std::uint64_t{hosts->to.rank}}});
  }
  if (const auto& latency = row.latency) {
    fields.emplace_back("latency_ns", Json::object({{"mean", latency->mean},
                                                    {"p50", latency->p50},
                                                    {"p99", latency->p99},
                                                    {"p999", latency->p999},
                                                    {"max", latency->max}}));
  }
  if (const auto& submit = row.submit) {
    const auto count = [](Duration time) { return static_cast<std::uint64_t>(time.count()); };
    fields.emplace_back("submit_ns",
                        Json::object({{"p50", count(submit->p50)}, {"max", count(submit->max)}}));
  }
  if (row.error) {
    fields.emplace_back("error", row.error->detail());
  } else if (row.plan.verify) {
    fields.insert(fields.end(), {{"lost", row.faults.lost},
                                 {"duplicated", row.faults.duplicated},
                                 {"reordered", row.faults.reordered},
                                 {"corrupt", row.faults.corrupt}});
  }
  return Json::object(fields).dump();
}

std::string table_heading(const Plan& plan) { return columns(headings_for(plan), "rails"); }

std::string table_line(const Row& row) {
  const std::string size =
      (row.plan.pages > 1 ? fmt::format("{} x ", row.plan.pages) : "") + format_size(row.plan.size);
  if (row.error) {
    std::vector<std::string> cells(headings_for(row.plan).size(), "-");
    cells.front() = size;
    return columns(cells, notes_on(row));
  }
  if (const auto& latency = row.latency) {
    return columns(
        {size, microseconds(latency->mean), microseconds(latency->p50), microseconds(latency->p99),
         microseconds(latency->p999), microseconds(latency->max)},
        notes_on(row));
  }
  std::vector<std::string> cells = {
      size, std::to_string(row.totals.messages), fmt::format("{:.0f}", row.messages_per_s()),
      apps::format_bandwidth(row.bytes_per_s()), format_duration(row.totals.longest_stall)};
  if (const auto& submit = row.submit) {
    cells.insert(cells.end(), {format_duration(submit->p50), format_duration(submit->max)});
  }
  return columns(cells, notes_on(row));
}

std::string describe(const Faults& faults) {
  return fmt::format("{} lost, {} duplicated, {} reordered, {} corrupt", faults.lost,
                     faults.duplicated, faults.reordered, faults.corrupt);
}

std::string describe(const RailPair& pair) {
  return fmt::format("{} -> {}", pair.local_nid, pair.peer_nid);
}

std::string describe(const HostPair& pair) {
  const auto name = [](const HostPair::Host& host) {
    return host.address.empty() ? fmt::format("rank {}", host.rank) : host.address;
  };
  return fmt::format("{} -> {}", name(pair.from), name(pair.to));
}

}  // namespace railyard::perf
