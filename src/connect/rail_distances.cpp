#include "connect/rail_distances.hpp"

#include <algorithm>

namespace railyard {

std::vector<RailDistances::End> RailDistances::ends_of(std::span<const pmd::RailInfo> rails) {
  std::vector<End> ends;
  ends.reserve(rails.size());
  for (const pmd::RailInfo& rail : rails) {
    const std::size_t metadata = std::hash<std::string_view>()(as_text(rail.metadata));
    ends.push_back({rail.id, rail.priority, (metadata << 2U) + (rail.up ? 1 : 2)});
  }
  return ends;
}

void RailDistances::doubt() {
  for (End& end : remote_) {
    end.state = 0;
  }
}

bool RailDistances::update(std::span<LocalRail* const> rails, std::span<const pmd::RailInfo> local,
                           std::span<const pmd::RailInfo> remote, const pmd::Route& route) {
  std::vector<End> ours = ends_of(local);
  std::vector<End> theirs = ends_of(remote);
  if (ours == local_ && theirs == remote_) {
    return false;
  }
  const auto place_in = [](const std::vector<End>& ends, const End& end) {
    return static_cast<std::size_t>(std::ranges::find(ends, end.id, &End::id) - ends.begin());
  };
  std::vector<std::size_t> old_columns(theirs.size());
  std::ranges::transform(theirs, old_columns.begin(),
                         [&](const End& end) { return place_in(remote_, end); });

  std::vector<std::uint8_t> table;
  table.reserve(ours.size() * theirs.size());
  for (std::size_t row = 0; row < ours.size(); ++row) {
    const std::size_t old_row = place_in(local_, ours[row]);
    for (std::size_t column = 0; column < theirs.size(); ++column) {
      const std::size_t old_column = old_columns[column];
      const bool known = old_row < local_.size() && old_column < remote_.size();
      const bool same =
          known && local_[old_row] == ours[row] && remote_[old_column] == theirs[column];
      auto distance = known ? between(old_row, old_column) : std::nullopt;
      // A driver knows no distance while an end is down, but the pair must keep its place.
      if (!same && local[row].nid.net == remote[column].nid.net &&
          ((local[row].up && remote[column].up) || !distance)) {
        distance = rails[row]->driver->distance_to(remote[column], route);
      }
      table.push_back(distance ? static_cast<std::uint8_t>(std::min(*distance, unreachable - 1U))
                               : unreachable);
    }
  }
  const auto same_rail = [](const End& one, const End& other) {
    return one.id == other.id && one.priority == other.priority;
  };
  const bool changed = table != table_ || !std::ranges::equal(ours, local_, same_rail) ||
                       !std::ranges::equal(theirs, remote_, same_rail);
  local_ = std::move(ours);
  remote_ = std::move(theirs);
  table_ = std::move(table);
  return changed;
}

}  // namespace railyard
