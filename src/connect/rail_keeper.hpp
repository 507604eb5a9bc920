#pragma once

#include <railyard/rails.hpp>

#include "connect/switchboard.hpp"

namespace railyard {

/// Makes the operator's changes to a running node's rails. The slow path owns it.
class RailKeeper : Immovable {
 public:
  /// Dropped if the node shuts down first.
  using Done = Function<void(const Status&)>;

  struct Parts {
    EventLoop& loop;
    const Settings& settings;
    RailSet& rails;
    Switchboard& switchboard;
    std::shared_ptr<Registry> registry;
  };

  explicit RailKeeper(Parts parts) : parts_(std::move(parts)) {}

  /// `on_done` runs once, perhaps in this call.
  void apply(const RailChange& change, Done on_done);

 private:
  struct Removal {
    std::vector<std::uint16_t> rails;
    Deadline patience_ends;
    Done on_done;
  };

  void add(std::string_view text, Done on_done);
  Status open_all(std::string_view text, std::vector<LocalRail*>& added);
  void remove(std::span<LocalRail* const> rails, Done on_done);
  void review_removals();
  void adjust(LocalRail& rail, const RailChange& change);

  Parts parts_;
  std::list<Removal> removals_;
  Subscription removal_timer_;
};

}  // namespace railyard
