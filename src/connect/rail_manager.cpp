#include "connect/rail_manager.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "slowpath/background.hpp"

namespace railyard {
namespace {

using ChangeKind = RailChange::Kind;
using RailStage = LocalRail::Stage;

constexpr auto removal_review_interval = std::chrono::milliseconds(5);
constexpr auto longest_delay = std::chrono::minutes(1);
constexpr auto longest_drill = std::chrono::hours(24 * 365);

Status check(const RailChange& change) {
  if (change.kind > ChangeKind::clear) {
    return fail(Errc::invalid_argument, "the node does not know this change; upgrade it");
  }
  if (change.kind == ChangeKind::set_health && change.value > Health::full) {
    return fail(Errc::invalid_argument, "a health of {} is too high; give 0 to {}", change.value,
                Health::full);
  }
  if (const bool is_share = change.share > 0 && change.share <= 1;
      change.kind == ChangeKind::drop && !is_share) {
    return fail(Errc::invalid_argument, "cannot drop a share of {}; give more than 0, and up to 1",
                change.share);
  }
  if (change.kind == ChangeKind::delay &&
      (change.delay <= Duration{} || change.delay > longest_delay)) {
    return fail(Errc::invalid_argument,
                "that delay is out of range; give more than 0, and up to 1m");
  }
  if (change.duration < Duration{} || change.duration > longest_drill) {
    return fail(Errc::invalid_argument, "a fault cannot last that long; give up to a year, or 0");
  }
  return {};
}

}  // namespace

void RailManager::apply(const RailChange& change, Done on_done) {
  const Status valid = check(change);
  if (valid && change.kind == ChangeKind::add) {
    add(change.rails, std::move(on_done));
    return;
  }
  const auto rails = valid ? parts_.rails.select(change.rails) : valid.error();
  if (!rails) {
    on_done(rails.error());
  } else if (change.kind == ChangeKind::remove) {
    remove(*rails, std::move(on_done));
  } else {
    for (LocalRail* const rail : *rails) {
      adjust(*rail, change);
    }
    parts_.rails.review();
    on_done({});
  }
}

void RailManager::adjust(LocalRail& rail, const RailChange& change) {
  if (change.kind == ChangeKind::set_priority) {
    rail.priority = change.value;
    parts_.rails.note_edit();
    return;
  }
  if (change.kind == ChangeKind::set_health) {
    rail.health.force(change.value);
    return;
  }
  rail.fault = {.drop_share = change.kind == ChangeKind::drop ? change.share : 0,
                .delay = change.kind == ChangeKind::delay ? change.delay : Duration{}};
  rail.failed_by_drill = change.kind == ChangeKind::fail;
  rail.end_of_drill.reset();
  if (change.duration != Duration{}) {
    rail.end_of_drill = parts_.loop.after(change.duration, [this, &rail] {
      adjust(rail, {.kind = ChangeKind::clear});
      parts_.rails.review();
    });
  }
}

Status RailManager::open_all(std::string_view text, std::vector<LocalRail*>& added) {
  const auto specs = parse_net_spec(text);
  if (!specs) {
    return specs.error();
  }
  for (const RailSpec& spec : *specs) {
    const auto opened = parts_.rails.open(spec);
    if (!opened) {
      return opened.error();
    }
    for (LocalRail* const rail : *opened) {
      rail->stage = RailStage::joining;
      added.push_back(rail);
    }
  }
  if (added.empty()) {
    return fail(Errc::in_use,
                "{} names no device that is not a rail already; see `railyard status`",
                quote(text));
  }
  return {};
}

/// Adds all the rails or none. Peers hear of them once every region is registered with them.
void RailManager::add(std::string_view text, Done on_done) {
  std::vector<LocalRail*> added;
  if (const Status opened = open_all(text, added); !opened) {
    for (LocalRail* const rail : added) {
      parts_.rails.erase(*rail);
    }
    on_done(opened);
    return;
  }
  std::map<std::uint16_t, Registry::Nic> nics;
  for (const LocalRail* const rail : added) {
    nics[rail->id] = rail->nic();
  }
  run_in_background([this, nics, registry = parts_.registry, inbox = parts_.loop.inbox(),
                     on_done = std::move(on_done)]() mutable {
    Status status;
    for (const auto& [id, nic] : nics) {
      status = status && nic.registrar ? registry->add_rail(id, nic) : status;
    }
    for (const auto& [id, nic] : nics) {
      if (!status) {
        registry->remove_rail(id);
      }
    }
    inbox->post([this, nics, status, on_done = std::move(on_done)] {
      for (const auto& [id, nic] : nics) {
        LocalRail& rail = *parts_.rails.find(id);
        if (status) {
          serve(rail);
          parts_.rails.note_net(rail.spec);
          parts_.rails.note_edit();
        } else {
          parts_.rails.erase(rail);
        }
      }
      parts_.rails.review();
      on_done(status);
    });
  });
}

void RailManager::serve(LocalRail& rail) {
  rail.stage = RailStage::serving;
  LocalRail* const old = parts_.rails.predecessor_of(rail);
  if (old == nullptr) {
    return;
  }
  rail.priority = old->spec.priority == rail.spec.priority ? old->priority : rail.priority;
  rail.counters = old->counters;
  // A device that is reset again and again is damped like a link that flaps.
  rail.health = old->health;
  rail.link_up = old->link_up;
  old->stage = RailStage::abandoned;
  removals_.push_back({.rails = {old->id}, .deadline = no_deadline, .on_done = {}});
  review_removals();
}

void RailManager::remove(std::span<LocalRail* const> rails, Done on_done) {
  const auto settled = std::ranges::count_if(
      parts_.rails.all(), [](const auto& entry) { return entry.second.is_settled(); });
  if (!std::ranges::all_of(rails, &LocalRail::is_settled)) {
    on_done(fail(Errc::in_use, "that rail is still being added or removed; try again later"));
    return;
  }
  if (settled == std::ssize(rails)) {
    on_done(
        fail(Errc::invalid_argument, "that would leave the node with no rail; add another first"));
    return;
  }
  Removal& removal = removals_.emplace_back();
  removal.deadline = parts_.loop.now() + parts_.settings.discovery.peer_timeout;
  removal.on_done = std::move(on_done);
  for (LocalRail* const rail : rails) {
    rail->stage = RailStage::draining;
    parts_.rails.leave_out(*rail);
    removal.rails.push_back(rail->id);
  }
  parts_.rails.note_edit();
  parts_.rails.review();
  review_removals();
}

void RailManager::review_removals() {
  for (Removal& removal : removals_) {
    std::erase_if(removal.rails, [this](std::uint16_t id) {
      LocalRail& rail = *parts_.rails.find(id);
      if (parts_.connections.has_lanes_on(rail)) {
        return false;
      }
      parts_.rails.erase(rail);
      run_in_background([registry = parts_.registry, id] { registry->remove_rail(id); });
      return true;
    });
    if (removal.rails.empty() && removal.on_done) {
      removal.on_done({});
    } else if (removal.on_done && parts_.loop.now() >= removal.deadline) {
      // What is on those lanes is replayed on others.
      for (const std::uint16_t id : removal.rails) {
        parts_.rails.find(id)->stage = RailStage::abandoned;
      }
      parts_.rails.review();
      std::exchange(removal.on_done, {})(
          fail(Errc::timed_out,
               "the rail did not drain within peer-timeout, so its lanes are being closed; it goes "
               "once the workers that use it have been polled"));
    }
  }
  removals_.remove_if([](const Removal& removal) { return removal.rails.empty(); });
  if (!removals_.empty()) {
    removal_timer_ = parts_.loop.after(removal_review_interval, [this] { review_removals(); });
  }
}

}  // namespace railyard
