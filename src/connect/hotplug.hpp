#pragma once

#include <set>

#include "connect/rail_manager.hpp"

namespace railyard {

/// Keeps a node's rails in step with the machine's devices. It closes a rail whose device has been
/// reset or removed, and opens one when that is back, or when a net that names no device gains one.
/// The slow path owns it.
class Hotplug final : LinkWatch::Observer {
 public:
  /// It must be made before the rails are opened, so that it misses no device.
  Hotplug(RailManager::Parts parts, RailManager& manager);

  void on_rails_changed();

 private:
  /// A device can be listed some time before it can be opened, so each search looks several times.
  struct Search {
    Duration wait{};  ///< before the next look, or 0 once the search has ended
    Subscription timer{};
  };

  void on_links_changed() override { begin_searches(&NetTraits::on_interface); }
  void watch_rdma_devices();
  void close_lost_rails();
  /// Begins a search on each kind of net that has this trait.
  void begin_searches(bool NetTraits::* trait);
  void begin_search(NetType type);
  void look(NetType type);
  void take_up(const LocalRail& rail);

  RailManager::Parts parts_;
  RailManager& manager_;
  std::shared_ptr<LinkWatch> links_;
  std::set<std::string> rdma_devices_;
  Subscription rdma_timer_;
  Subscription closing_timer_;
  std::map<NetType, Search> searches_;
};

}  // namespace railyard
