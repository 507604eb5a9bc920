#pragma once

#include <map>
#include <optional>

#include "common/json.hpp"
#include "top/grid.hpp"

namespace railyard::apps::top {

/// What a node's last two statuses show: its rails, workers and peers, with their rates.
class View {
 public:
  explicit View(std::string sysfs = "/sys") : sysfs_(std::move(sysfs)) {}

  /// A status of another run begins afresh.
  void update(Json status);

  [[nodiscard]] bool has_rates() const { return seconds_ > 0; }
  // These two need an update first.
  [[nodiscard]] std::string title() const;
  [[nodiscard]] std::vector<std::string> body(const Style& style) const;

 private:
  class Change;

  /// For each of the list's items, which `key` tells apart.
  [[nodiscard]] std::vector<Change> changes(std::string_view list, std::string_view key) const;
  [[nodiscard]] std::vector<std::string> rails(const Style& style) const;
  [[nodiscard]] std::vector<std::string> workers(const Style& style) const;
  [[nodiscard]] std::vector<std::string> peers(const Style& style) const;

  std::string sysfs_;
  std::optional<Json> before_;
  std::optional<Json> now_;
  double seconds_ = 0;  ///< between them, by the node's clock
  double peak_ = 0;     ///< the most bytes a second that a rail has moved one way
  std::map<std::string, double> line_rates_;  ///< by NID; 0 if unknown
};

}  // namespace railyard::apps::top
