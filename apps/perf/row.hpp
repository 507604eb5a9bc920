#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/survey.hpp"
#include "perf/checker.hpp"
#include "perf/plan.hpp"

namespace railyard::perf {

using apps::RailPair;

struct HostPair {
  struct Host {
    std::size_t rank = 0;  ///< or its place in `--hosts`
    std::string address;   ///< empty for a rank that did not join
  };
  Host from;
  Host to;
};

/// The result for one size. With `bidirectional`, it covers both directions.
struct Row {
  /// In nanoseconds.
  struct Latency {
    double mean = 0;
    double p50 = 0;
    double p99 = 0;
    double p999 = 0;
    double max = 0;
  };
  /// How long the call takes that submits a list of pages.
  struct Submit {
    Duration p50{};
    Duration max{};
  };
  struct Rail {
    std::string nid;
    std::string driver;
    bool encrypted = false;
    std::uint64_t bytes = 0;
    std::uint64_t replayed_frames = 0;
  };

  Plan plan;
  std::optional<RailPair> pair{};   ///< if the session was kept to one
  std::optional<HostPair> hosts{};  ///< in a pattern
  std::optional<Error> error{};     ///< why nothing below was measured
  unsigned peer_worker = 0;
  RunTotals totals{};
  std::optional<Latency> latency{};
  std::optional<Submit> submit{};
  std::vector<Rail> rails{};
  Faults faults{};

  [[nodiscard]] double messages_per_s() const;
  [[nodiscard]] double bytes_per_s() const;
};

std::string to_json(const Row& row);
/// Columns have fixed widths, so that each row can be printed as soon as it is measured.
std::string table_heading(const Plan& plan);
std::string table_line(const Row& row);
std::string describe(const Faults& faults);
std::string describe(const RailPair& pair);
std::string describe(const HostPair& pair);

}  // namespace railyard::perf
