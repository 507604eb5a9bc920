#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "perf/row.hpp"

namespace railyard::perf {

/// A row that misses one of these fails the report.
struct Thresholds {
  std::uint64_t min_bandwidth = 0;
  Duration max_p99 = Duration::max();
};

/// Prints each row as soon as it is measured, and judges it.
class Report {
 public:
  Report(const Thresholds& thresholds, bool json) : thresholds_(thresholds), json_(json) {}

  void add(const Row& row);
  void note_interrupt() { complain("interrupted before every row was measured"); }
  /// The error lists what was wrong.
  [[nodiscard]] Status verdict() const;

 private:
  void judge(const Row& row);
  void complain(std::string complaint);

  Thresholds thresholds_;
  bool json_;
  bool begun_ = false;
  std::vector<std::string> complaints_;
  std::size_t unlisted_ = 0;
};

}  // namespace railyard::perf
