#pragma once

#include <railyard/rails.hpp>

#include "connect/connection_manager.hpp"

namespace railyard {

/// Makes the operator's changes to a running node's rails. The slow path owns it.
class RailManager : Immovable {
 public:
  /// Gets the result of a change. It is dropped if the node shuts down first.
  using Done = Function<void(const Status&)>;

  struct Parts {
    EventLoop& loop;
    const Settings& settings;
    RailSet& rails;
    ConnectionManager& connections;
    std::shared_ptr<Registry> registry;
  };

  explicit RailManager(Parts parts) : parts_(std::move(parts)) {}

  /// `on_done` runs once, perhaps in this call.
  void apply(const RailChange& change, Done on_done);
  /// Puts a joining rail to use, in place of the missing rail that it stands for, if there is one.
  void serve(LocalRail& rail);

 private:
  struct Removal {
    std::vector<std::uint16_t> rails;
    Deadline deadline;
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
