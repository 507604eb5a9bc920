#include "perf/report.hpp"

#include "base/errors.hpp"
#include "base/text.hpp"
#include "common/output.hpp"

namespace railyard::perf {
namespace {

constexpr std::size_t most_complaints = 16;

}  // namespace

void Report::add(const Row& row) {
  if (!json_ && !std::exchange(begun_, true)) {
    apps::print_line(table_heading(row.plan));
  }
  apps::print_line(json_ ? to_json(row) : table_line(row));
  judge(row);
}

Status Report::verdict() const {
  if (complaints_.empty()) {
    return {};
  }
  return fail(Errc::application, "{}{}", join(complaints_, "; "),
              unlisted_ == 0 ? "" : fmt::format("; and {} more", unlisted_));
}

void Report::judge(const Row& row) {
  const auto fault = [&](std::string_view problem) {
    complain(fmt::format("at {}{}{}, {}", format_size(row.plan.size),
                         row.hosts ? " for " + describe(*row.hosts) : "",
                         row.pair ? " on " + describe(*row.pair) : "", problem));
  };
  if (row.error) {
    fault(row.error->detail());
    return;
  }
  if (row.faults != Faults()) {
    fault("payloads went wrong: " + describe(row.faults));
  }
  if (row.bytes_per_s() < static_cast<double>(thresholds_.min_bandwidth)) {
    fault(apps::format_bandwidth(row.bytes_per_s()) + " is below --min-bandwidth");
  }
  const Duration p99(row.latency ? static_cast<Duration::rep>(row.latency->p99) : 0);
  if (p99 > thresholds_.max_p99) {
    fault(format_duration(p99) + " is above --max-p99");
  }
}

void Report::complain(std::string complaint) {
  if (complaints_.size() < most_complaints) {
    complaints_.push_back(std::move(complaint));
  } else {
    ++unlisted_;
  }
}

}  // namespace railyard::perf
