#include "efa_pmd/address_handles.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/log.hpp"

namespace railyard::efa {
namespace {

using namespace std::chrono_literals;

// A handle is kept long enough for a handshake, and to repay the two firmware commands that it
// costs.
constexpr Duration min_hold_time = 10ms;
constexpr Duration idle_after = 20ms;
// A recalled handle that is not back by then is stuck behind a dead peer or an unpolled worker.
constexpr Duration recall_takes = 50ms;
// Nothing tells when another process has made room.
constexpr Duration retry_when_full = 5ms;
// An unheld handle outlasts the gap between keepalives, and then goes back to the other processes.
constexpr Duration unheld_lasts = 5s;
// Another process that finds the table full has no way to say so. This interval is well within
// `connect-timeout`.
constexpr Duration look_for_shortage_every = 2s;

}  // namespace

Result<AddressHandle> create_handle(const Nic& nic, const Gid& gid) {
  ibv_ah_attr wanted{};
  wanted.grh.dgid = std::bit_cast<ibv_gid>(gid);
  wanted.is_global = 1;
  wanted.port_num = 1;
  if (ibv_ah* const made = ibv_create_ah(nic.device->domain(), &wanted)) {
    return AddressHandle(made, [device = nic.device](ibv_ah* handle) { ibv_destroy_ah(handle); });
  }
  if (errno == ENOMEM) {
    return AddressHandle();
  }
  if (errno == EINVAL) {
    return fail(Errc::unreachable,
                "{} knows no device {}; both instances must be in one availability zone and VPC",
                nic.name, to_string(gid));
  }
  return system_error("create an address handle on " + nic.name);
}

bool AddressHandleTable::Claim::take_if_ready() {
  const auto found = table_.entries_.find(gid_);
  if (!handle_ && found != table_.entries_.end()) {
    Entry& entry = found->second;
    if (entry.handle && (!entry.recalled || !callbacks_.on_recall)) {
      handle_ = entry.handle;
      entry.holders.push_back(*this);
    }
  }
  return handle_ != nullptr;
}

bool AddressHandleTable::Claim::request() {
  if (take_if_ready()) {
    return true;
  }
  Entry& entry = table_.entries_[gid_];
  entry.waiters.push_back(*this);
  if (!std::exchange(entry.queued, true)) {
    table_.queue_.push_back(gid_);
    table_.review_within({});
  }
  return false;
}

void AddressHandleTable::Claim::release() {
  unlink();
  recalled_ = false;
  if (std::exchange(handle_, nullptr)) {
    Entry& entry = table_.entries_.at(gid_);
    entry.last_release = table_.loop_.now();
    if (callbacks_.last_use) {
      entry.last_use = std::max(entry.last_use, callbacks_.last_use());
    }
    if (entry.holders.empty()) {
      table_.review_within(entry.recalled ? Duration{} : unheld_lasts);
    }
  }
}

/// Entries change only from here, so no callback is ever made from inside a claim's call.
void AddressHandleTable::review_within(Duration wait) {
  if (loop_.now() + wait < review_due_) {
    review_due_ = loop_.now() + wait;
    timer_ = loop_.after(wait, [this] { review(); });
  }
}

void AddressHandleTable::review() {
  review_due_ = no_deadline;
  drop_unheld();
  // What callbacks add waits for the next review.
  auto place = queue_.begin();
  for (std::size_t left = queue_.size(); left > 0; --left) {
    Entry& entry = entries_.at(*place);
    if (entry.handle && !entry.waiters.empty()) {
      ++place;  // Its last turn has not ended yet.
    } else if (serve(*place, entry)) {
      place = queue_.erase(place);
    } else {
      make_room();
      break;
    }
  }
  if (!queue_.empty()) {
    review_within(retry_when_full);
  }
}

void AddressHandleTable::drop_unheld() {
  const Deadline now = loop_.now();
  for (auto place = entries_.begin(); place != entries_.end();) {
    Entry& entry = place->second;
    if (entry.handle && entry.holders.empty()) {
      if (entry.recalled || now >= entry.last_release + unheld_lasts) {
        entry.handle.reset();
        entry.recalled.reset();
        --count_;
      } else {
        review_within(entry.last_release + unheld_lasts - now);
      }
    } else if (entry.recalled && now >= *entry.recalled + recall_takes) {
      // A holder that is stuck must not shut out the same peer's other lanes for good.
      entry.recalled.reset();
      entry.made = now;
      entry.last_use = Clock::now();
      grant(entry, {});
    }
    place = entry.handle || entry.queued ? std::next(place) : entries_.erase(place);
  }
}

bool AddressHandleTable::serve(const Gid& gid, Entry& entry) {
  Status answer;
  if (!entry.waiters.empty()) {
    auto made = count_ < limit_ ? create_handle(*nic_, gid) : AddressHandle();
    if (made && !*made) {
      return false;
    }
    if (made) {
      entry.handle = std::move(*made);
      entry.made = entry.last_release = loop_.now();
      if (++count_ == 1) {
        look_for_shortage_later();
      }
    } else {
      answer = made.error();
    }
  }
  entry.queued = false;
  grant(entry, answer);
  return true;
}

void AddressHandleTable::grant(Entry& entry, const Status& answer) {
  List<Claim> waiters;
  waiters.take_all(entry.waiters);
  while (Claim* const claim = waiters.pop_front()) {
    claim->take_if_ready();
    claim->callbacks_.on_answer(answer);
  }
}

/// Recalls a handle for each peer that waits, less those that are on their way back already.
void AddressHandleTable::make_room() {
  if (!std::exchange(warned_, true)) {
    log(LogLevel::warning,
        "{} has no room for more address handles (this node holds {}), so its peers take turns; "
        "spread them over more devices",
        nic_->name, count_);
  }
  const Deadline now = loop_.now();
  std::size_t wanted = 0;
  // The idle come first, by their last use; then the busy, by the start of their turn.
  std::multimap<std::pair<bool, Deadline>, Entry*> victims;
  std::size_t returning = 0;
  for (auto& [gid, entry] : entries_) {
    wanted += !entry.handle && !entry.waiters.empty() ? 1U : 0U;
    returning += entry.recalled ? 1U : 0U;
    if (entry.handle && !entry.recalled && now >= entry.made + min_hold_time) {
      const Deadline used = last_use_of(entry);
      const bool busy = used + idle_after > Clock::now();
      victims.emplace(std::pair(busy, busy ? entry.made : used), &entry);
    }
  }
  for (const auto& [rank, entry] : victims) {
    if (returning++ >= wanted) {
      break;
    }
    recall(*entry, now);
    review_within(entry->holders.empty() ? Duration{} : retry_when_full);
  }
}

Deadline AddressHandleTable::last_use_of(const Entry& entry) {
  Deadline used = entry.last_use;
  for (Claim* claim = entry.holders.front(); claim != nullptr; claim = entry.holders.next(*claim)) {
    used = claim->callbacks_.last_use ? std::max(used, claim->callbacks_.last_use()) : used;
  }
  return used;
}

void AddressHandleTable::look_for_shortage_later() {
  shortage_timer_ = loop_.after(look_for_shortage_every, [this] {
    std::vector<Entry*> idle;
    for (auto& [gid, entry] : entries_) {
      if (entry.handle && last_use_of(entry) + look_for_shortage_every < Clock::now()) {
        idle.push_back(&entry);
      }
    }
    // Only making one more shows whether there is room.
    if (const auto spare = idle.empty() ? Error(Errc::closed) : create_handle(*nic_, nic_->gid);
        spare && !*spare) {
      for (Entry* const entry : idle) {
        recall(*entry, loop_.now());
      }
      review_within({});
    }
    if (count_ != 0) {
      look_for_shortage_later();
    }
  });
}

void AddressHandleTable::recall(Entry& entry, Deadline now) {
  entry.recalled = now;
  List<Claim> holders;
  holders.take_all(entry.holders);
  while (Claim* const claim = holders.front()) {
    entry.holders.push_back(*claim);
    if (claim->callbacks_.on_recall && !std::exchange(claim->recalled_, true)) {
      claim->callbacks_.on_recall();
    }
  }
}

}  // namespace railyard::efa
