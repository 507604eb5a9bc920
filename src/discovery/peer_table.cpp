#include "discovery/peer_table.hpp"

#include <shared_mutex>

#include <oneapi/tbb/concurrent_hash_map.h>

#include "base/interfaces.hpp"
#include "discovery/small_nid.hpp"

namespace railyard {

struct PeerTable::Entries {
  using Value = std::shared_ptr<PeerEntry>;
  using Map = tbb::concurrent_hash_map<std::string, Value, tbb::tbb_hash_compare<std::string>,
                                       std::allocator<std::pair<const std::string, Value>>>;

  Map map;
  /// Shared by all but `close`, since the map cannot be walked while it changes.
  std::shared_mutex closing;
  bool closed = false;

  std::mutex prefixes_mutex;
  std::vector<std::pair<Net, SocketAddress>> prefixes;
};

std::optional<DiscoveryResult> PeerEntry::result() const {
  const std::lock_guard lock(mutex_);
  return result_;
}

bool PeerEntry::restarted_for(unsigned worker, std::uint64_t incarnation) {
  const std::lock_guard lock(mutex_);
  std::uint64_t& known = incarnations_.try_emplace(worker, incarnation).first->second;
  return std::exchange(known, incarnation) != incarnation;
}

PeerTable::PeerTable(Function<void(std::shared_ptr<PeerEntry>)> request_ping)
    : entries_(std::make_unique<Entries>()), request_ping_(std::move(request_ping)) {}

PeerTable::~PeerTable() = default;

void PeerTable::set_efa_prefixes(std::vector<std::pair<Net, SocketAddress>> prefixes) {
  const std::lock_guard lock(entries_->prefixes_mutex);
  entries_->prefixes = std::move(prefixes);
}

std::optional<SocketAddress> PeerTable::efa_prefix_on(Net net) {
  std::unique_lock lock(entries_->prefixes_mutex);
  for (const auto& [own, prefix] : entries_->prefixes) {
    if (own == net) {
      return prefix;
    }
  }
  lock.unlock();
  return primary_address();
}

void PeerTable::look_up(const Endpoint& endpoint, Age age, PeerEntry::Waiter waiter) {
  if (endpoint.host.empty() && !endpoint.efa_nid->is_large_efa()) {
    look_up_small_nid(endpoint, age, std::move(waiter));
  } else {
    look_up_entry(endpoint, age, std::move(waiter));
  }
}

void PeerTable::look_up_small_nid(const Endpoint& endpoint, Age age, PeerEntry::Waiter waiter) {
  const auto host = complete_small_nid(endpoint, efa_prefix_on(endpoint.efa_nid->net));
  if (!host) {
    waiter({}, host.error());
    return;
  }
  auto check = [this, endpoint, host = *host, age, waiter = std::move(waiter)](
                   const std::shared_ptr<PeerEntry>& entry, const Status& found) mutable {
    const Status answer = check_small_nid(host, found, found ? entry->result() : std::nullopt);
    if (found && !answer && age == Age::any) {
      look_up_small_nid(endpoint, Age::fresh, std::move(waiter));  // It may have restarted.
    } else {
      waiter(entry, answer);
    }
  };
  look_up_entry(*host, age, std::move(check));
}

void PeerTable::look_up_entry(const Endpoint& endpoint, Age age, PeerEntry::Waiter waiter) {
  std::shared_lock open(entries_->closing);
  if (entries_->closed) {
    open.unlock();
    waiter({}, Error(Errc::shut_down));
    return;
  }
  Entries::Map::accessor place;
  if (entries_->map.insert(place, endpoint.to_string())) {
    place->second = std::make_shared<PeerEntry>(endpoint);
  }
  const std::shared_ptr<PeerEntry> entry = place->second;
  place.release();

  std::unique_lock lock(entry->mutex_);
  entry->used_ = true;
  if (entry->result_ && age == Age::any) {
    lock.unlock();
    open.unlock();
    waiter(entry, {});
    return;
  }
  entry->urgent_ = entry->urgent_ || age == Age::urgent;
  entry->waiters_.push_back(std::move(waiter));
  if (entry->waiters_.size() == 1) {
    lock.unlock();
    request_ping_(entry);
  }
}

void PeerTable::settle(const std::shared_ptr<PeerEntry>& entry, Result<DiscoveryResult> result) {
  const Status status = result ? Status() : Status(result.error());
  std::unique_lock lock(entry->mutex_);
  entry->result_ = result ? std::optional(std::move(*result)) : std::nullopt;
  entry->urgent_ = false;
  const auto waiters = std::exchange(entry->waiters_, {});
  lock.unlock();
  for (const PeerEntry::Waiter& waiter : waiters) {
    waiter(entry, status);
  }
}

void PeerTable::fail_waiters(const std::shared_ptr<PeerEntry>& entry, const Error& reason) {
  std::unique_lock lock(entry->mutex_);
  const auto waiters = std::exchange(entry->waiters_, {});
  lock.unlock();
  for (const PeerEntry::Waiter& waiter : waiters) {
    waiter(entry, reason);
  }
}

void PeerTable::invalidate(PeerEntry& entry) {
  const std::lock_guard lock(entry.mutex_);
  entry.result_.reset();
}

bool PeerTable::expire(const std::shared_ptr<PeerEntry>& entry) {
  const std::shared_lock open(entries_->closing);
  Entries::Map::accessor place;
  if (!entries_->map.find(place, entry->endpoint().to_string())) {
    return true;
  }
  std::unique_lock lock(entry->mutex_);
  // A new reference can come only through the place that we hold.
  const bool held = entry.use_count() > 2 || !entry->waiters_.empty();
  const bool used = std::exchange(entry->used_, held) || held;
  lock.unlock();
  return !used && entries_->map.erase(place);
}

void PeerTable::close() {
  std::unique_lock alone(entries_->closing);
  entries_->closed = true;
  Entries::Map all;
  all.swap(entries_->map);
  alone.unlock();
  for (const auto& [address, entry] : all) {
    settle(entry, Error(Errc::shut_down));
  }
}

}  // namespace railyard
