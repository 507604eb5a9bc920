#pragma once

#include <deque>
#include <map>
#include <string>

#include <railyard/node.hpp>

#include "base/immovable.hpp"
#include "files/client.hpp"

namespace railyard::apps {

/// The bytes that each rail has carried either way, by NID, for those that have carried any.
using RailBytes = std::map<std::string, std::uint64_t>;

RailBytes bytes_by_rail(const Node& node);

/// A copy's progress bar on standard error, if that is a terminal. Meanwhile log lines go above it.
class CopyDisplay : Immovable {
 public:
  explicit CopyDisplay(const Node& node);
  /// Erases the bar.
  ~CopyDisplay();

  /// Cheap unless it is time to draw.
  void update(const files::Progress& progress);
  /// Prints a line that stays, on a terminal or not.
  void note(std::string_view line) const;

 private:
  struct Sample {
    Clock::time_point time;
    std::uint64_t done = 0;
    RailBytes rails{};
  };

  [[nodiscard]] std::vector<std::string> lines(const files::Progress& progress,
                                               std::size_t width) const;

  const Node& node_;
  bool on_terminal_;
  std::deque<Sample> samples_;  ///< rates are between the first and the last
};

}  // namespace railyard::apps
