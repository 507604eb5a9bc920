#include "connect/hotplug.hpp"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "base/log.hpp"
#include "slowpath/background.hpp"

namespace railyard {
namespace {

constexpr Duration first_search_wait = std::chrono::milliseconds(125);
constexpr Duration longest_search_wait = std::chrono::seconds(16);
constexpr Duration closing_review_interval = std::chrono::milliseconds(10);
// The kernel's notices of new devices do not reach every container, so their list is polled.
constexpr Duration rdma_review_interval = std::chrono::seconds(1);

/// Reads sysfs where libibverbs does. Asking the library could make the kernel look for modules.
std::set<std::string> list_rdma_devices() {
  const char* const moved = ::secure_getenv("SYSFS_PATH");
  const std::filesystem::path sysfs = moved != nullptr ? moved : "/sys";
  std::set<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(sysfs / "class/infiniband", error), end;
       !error && entry != end; entry.increment(error)) {
    names.insert(entry->path().filename());
  }
  return names;
}

}  // namespace

Hotplug::Hotplug(RailManager::Parts parts, RailManager& manager)
    : parts_(std::move(parts)),
      manager_(manager),
      links_(parts_.rails.link_watch()),
      rdma_devices_(list_rdma_devices()) {
  links_->add(*this);
  watch_rdma_devices();
}

void Hotplug::watch_rdma_devices() {
  rdma_timer_ = parts_.loop.after(rdma_review_interval, [this] {
    const std::set<std::string> before = std::exchange(rdma_devices_, list_rdma_devices());
    if (!std::ranges::includes(before, rdma_devices_)) {
      begin_searches(&NetTraits::on_verbs);
    }
    watch_rdma_devices();
  });
}

void Hotplug::on_rails_changed() {
  for (auto& [id, rail] : parts_.rails.all()) {
    if (rail.stage != LocalRail::Stage::serving || !rail.driver->is_defunct()) {
      continue;
    }
    log(LogLevel::warning, "{} has been reset or removed; it will be used again once it is back",
        rail.driver->device());
    rail.stage = LocalRail::Stage::lost;
    // A new region must not wait for the lanes to close, nor be refused by a dead NIC.
    run_in_background([registry = parts_.registry, gone = id] { registry->remove_rail(gone); });
    closing_timer_ = parts_.loop.after({}, [this] { close_lost_rails(); });
    begin_search(rail.spec.net.type);
  }
}

/// Some devices come back only once everything on them has been closed.
void Hotplug::close_lost_rails() {
  for (auto& [id, rail] : parts_.rails.all()) {
    if (rail.stage != LocalRail::Stage::lost) {
      continue;
    }
    if (parts_.connections.has_lanes_on(rail)) {
      closing_timer_ = parts_.loop.after(closing_review_interval, [this] { close_lost_rails(); });
    } else {
      RailSet::close(rail);
      begin_search(rail.spec.net.type);
    }
  }
}

void Hotplug::begin_searches(bool NetTraits::* trait) {
  for (const NetTraits& kind : net_kinds) {
    if (kind.*trait) {
      begin_search(kind.type);
    }
  }
}

void Hotplug::begin_search(NetType type) {
  if (Search& search = searches_[type];
      std::exchange(search.wait, first_search_wait) != first_search_wait) {
    search.timer = parts_.loop.after(search.wait, [this, type] { look(type); });
  }
}

void Hotplug::look(NetType type) {
  for (const LocalRail* const rail : parts_.rails.open_missing(type)) {
    take_up(*rail);
  }
  const bool misses_one = std::ranges::any_of(parts_.rails.all(), [type](const auto& entry) {
    return entry.second.is_missing() && entry.second.spec.net.type == type;
  });
  Search& search = searches_[type];
  if (search.wait == longest_search_wait && !misses_one) {
    search.wait = {};
    return;
  }
  search.wait = std::min(2 * search.wait, longest_search_wait);
  search.timer = parts_.loop.after(search.wait, [this, type] { look(type); });
}

/// Peers hear of the rail once the regions have been registered with it.
void Hotplug::take_up(const LocalRail& rail) {
  run_in_background([this, id = rail.id, nic = rail.nic(), device = rail.driver->device(),
                     registry = parts_.registry, inbox = parts_.loop.inbox()] {
    if (const Status added = nic.registrar ? registry->add_rail(id, nic) : Status(); !added) {
      log(LogLevel::warning, "some regions will cross {} in frames: {}", device,
          added.error().detail());
    }
    inbox->post([this, id, device] {
      log(LogLevel::warning, "{} is a rail now", device);
      manager_.serve(*parts_.rails.find(id));
      parts_.rails.review();
    });
  });
}

}  // namespace railyard
