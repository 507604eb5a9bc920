#include "top/view.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "base/units.hpp"
#include "common/output.hpp"
#include "top/line_rate.hpp"

namespace railyard::apps::top {
namespace {

constexpr std::size_t bandwidth_width = 11;
constexpr std::size_t count_width = 6;
constexpr double full_health = 1000;
// Or a trickle would fill the bar of a rail that has no line rate.
constexpr double least_peak = mib;

std::string format_count(double count) {
  for (const auto& [factor, suffix] : {std::pair(1e9, "G"), {1e6, "M"}, {1e3, "k"}}) {
    if (count >= 0.9995 * factor) {
      return fmt::format("{:.3g}{}", count / factor, suffix);
    }
  }
  return count > 0 && count < 10 ? fmt::format("{:.1f}", count) : fmt::format("{:.0f}", count);
}

Cell share_cell(double share) {
  return {fmt::format("{:.0f}%", 100 * share), share < 0.9 ? Tone::good : Tone::poor, share};
}

Tone tone_of_state(const std::string& state) {
  const Tone troubled = state == "down" ? Tone::bad : Tone::poor;
  return state == "up" ? Tone::good : troubled;
}

}  // namespace

/// One rail, worker or peer, now and a moment ago.
class View::Change {
 public:
  Change(Json now, Json before, double seconds)
      : now_(std::move(now)), before_(std::move(before)), seconds_(seconds) {}

  Json operator[](std::string_view field) const { return now_[field]; }

  /// Of their sum.
  [[nodiscard]] double rate(std::initializer_list<std::string_view> counters) const {
    double rise = 0;
    for (const std::string_view counter : counters) {
      // A rail that was removed and added again has begun anew.
      const std::uint64_t count = now_[counter].number();
      const std::uint64_t earlier = before_[counter].number();
      rise += static_cast<double>(count >= earlier ? count - earlier : count);
    }
    return seconds_ > 0 ? rise / seconds_ : 0;
  }
  [[nodiscard]] double load() const { return std::max(rate({"tx_bytes"}), rate({"rx_bytes"})); }

  /// The columns with which every table ends.
  static std::vector<GridColumn> and_rates(std::vector<GridColumn> columns) {
    columns.insert(columns.end(), {{"SENT", 1, bandwidth_width},
                                   {"RECEIVED", 1, bandwidth_width},
                                   {"MSG/S", 4, count_width},
                                   {"DROP/S", 5, count_width},
                                   {"REPLAY/S", 7, count_width},
                                   {"STALL/S", 8, count_width},
                                   {"FAILOVERS", 9, count_width}});
    return columns;
  }
  [[nodiscard]] std::vector<Cell> and_rates_of(std::vector<Cell> cells) const {
    const double drops = rate({"duplicate_frames", "damaged_frames", "rejected_records",
                               "fault_drops", "stray_frames", "damaged_packets", "missed_packets",
                               "unhandled_messages", "refused_requests"});
    const double replays = rate({"replayed_frames"});
    for (Cell cell : {Cell{format_bandwidth(rate({"tx_bytes"}))},
                      {format_bandwidth(rate({"rx_bytes"}))},
                      {format_count(rate({"tx_messages", "rx_messages"}))},
                      {format_count(drops), drops > 0 ? Tone::bad : Tone::plain},
                      {format_count(replays), replays > 0 ? Tone::poor : Tone::plain},
                      {format_count(rate({"credit_stalls", "queue_stalls"}))}}) {
      cells.push_back(seconds_ > 0 ? std::move(cell) : Cell{"-"});
    }
    cells.push_back({now_["failovers"].text(), rate({"failovers"}) > 0 ? Tone::bad : Tone::plain});
    return cells;
  }

 private:
  Json now_;
  Json before_;
  double seconds_;
};

void View::update(Json status) {
  const bool same_run = now_ && (*now_)["incarnation"].text() == status["incarnation"].text();
  before_ = same_run ? now_ : std::nullopt;
  now_ = std::move(status);
  const auto uptime = [](const Json& node) {
    return static_cast<double>(node["uptime_ns"].number());
  };
  seconds_ = same_run ? (uptime(*now_) - uptime(*before_)) / 1e9 : 0;
  peak_ = same_run ? peak_ : least_peak;
  for (const Change& rail : changes("rails", "nid")) {
    peak_ = std::max(peak_, rail.load());
  }
  for (const Json& rail : (*now_)["rails"].items()) {
    line_rates_[rail["nid"].text()] =
        line_rate_of(rail["driver"].text(), rail["device"].text(), sysfs_);
  }
}

std::vector<View::Change> View::changes(std::string_view list, std::string_view key) const {
  std::map<std::string, Json> earlier;
  for (const Json& item : before_ ? (*before_)[list].items() : std::vector<Json>()) {
    earlier.emplace(item[key].text(), item);
  }
  std::vector<Change> changes;
  for (const Json& item : (*now_)[list].items()) {
    const auto found = earlier.find(item[key].text());
    changes.emplace_back(item, found != earlier.end() ? found->second : Json::object({}), seconds_);
  }
  return changes;
}

std::string View::title() const {
  const Json& node = *now_;
  return fmt::format("{} at {}, up {}", node["name"].text(), node["address"].text(),
                     format_uptime(node["uptime_ns"].number()));
}

std::vector<std::string> View::body(const Style& style) const {
  std::vector<std::string> lines;
  for (const auto& table : {rails(style), workers(style), peers(style)}) {
    lines.emplace_back();
    lines.insert(lines.end(), table.begin(), table.end());
  }
  return lines;
}

std::vector<std::string> View::rails(const Style& style) const {
  std::vector<std::vector<Cell>> rows;
  for (const Change& rail : changes("rails", "nid")) {
    const double line_rate = line_rates_.at(rail["nid"].text());
    const std::string state = rail["state"].text();
    const bool drilled = !rail["fault"].text().empty();
    Cell load = share_cell(rail.load() / (line_rate != 0 ? line_rate : peak_));
    load.tone = line_rate != 0 ? load.tone : Tone::good;
    rows.push_back(rail.and_rates_of(
        {{rail["nid"].text()},
         {rail["device"].text()},
         drilled ? Cell{"drill", Tone::poor} : Cell{state, tone_of_state(state)},
         {rail["health"].text(), tone_of_state(state),
          static_cast<double>(rail["health"].number()) / full_health},
         load,
         {line_rate != 0 ? fmt::format("{:g} Gb/s", line_rate * 8 / 1e9) : "peak"}}));
  }
  return lay_out(
      Change::and_rates(
          {{"RAIL"}, {"DEVICE", 10}, {"STATE", 1}, {"HEALTH", 0, 4}, {"LOAD", 0, 4}, {"OF", 6}}),
      std::move(rows), style);
}

std::vector<std::string> View::workers(const Style& style) const {
  std::vector<std::vector<Cell>> rows;
  for (const Change& worker : changes("workers", "index")) {
    const double busy = has_rates() ? std::min(worker.rate({"busy_ns"}) / 1e9, 1.0)
                                    : static_cast<double>(worker["busy_percent"].number()) / 100;
    rows.push_back(
        worker.and_rates_of({{worker["index"].text()},
                             {fmt::format("{:8}", worker["state"].text())},
                             share_cell(busy),
                             {format_duration(Duration(worker["longest_poll_ns"].number()))},
                             {worker["sessions"].text()}}));
  }
  return lay_out(
      Change::and_rates(
          {{"WORKER"}, {"STATE", 6}, {"BUSY", 0, 4}, {"LONGEST POLL", 2, 8}, {"SESSIONS", 10, 1}}),
      std::move(rows), style);
}

std::vector<std::string> View::peers(const Style& style) const {
  std::multimap<double, std::vector<Cell>, std::greater<>> busiest_first;
  for (const Change& peer : changes("peers", "id")) {
    const auto paths = peer["paths"].items();
    const auto active =
        std::ranges::count(paths, "active", [](const Json& path) { return path["state"].text(); });
    const std::uint64_t failed = peer["failed_paths"].number();
    busiest_first.emplace(
        peer.load(),
        peer.and_rates_of({{peer["address"].text()},
                           {peer["name"].text()},
                           {fmt::format("{} active{}", active,
                                        failed != 0 ? fmt::format(", {} failed", failed) : ""),
                            failed != 0 ? Tone::poor : Tone::plain},
                           {peer["sessions"].text()}}));
  }
  if (busiest_first.empty()) {
    return {fit_line({"no peers"}, style)};
  }
  std::vector<std::vector<Cell>> rows;
  rows.reserve(busiest_first.size());
  for (auto& [load, row] : busiest_first) {
    rows.push_back(std::move(row));
  }
  return lay_out(Change::and_rates({{"PEER"}, {"NAME", 3}, {"PATHS", 2}, {"SESSIONS", 6, 1}}),
                 std::move(rows), style);
}

}  // namespace railyard::apps::top
