#pragma once

#include <map>

#include "base/list.hpp"
#include "slowpath/event_loop.hpp"

namespace railyard {

/// What the slow path keeps for peers that may never return. An entry is dropped when its time is
/// up, or when it is the oldest of a full list, so that those who stay silent keep no one out.
template <class Key, class Value>
class WaitingList : Immovable {
 public:
  static constexpr std::size_t usual_capacity = 4096;
  /// Gets a value that has left the list by time, or else to make room.
  using OnDropped = Function<void(Value&, bool timed_out)>;

  /// `lifetime` must outlive the list.
  WaitingList(EventLoop& loop, const Duration& lifetime, std::size_t capacity = usual_capacity,
              OnDropped on_dropped = {})
      : loop_(loop), lifetime_(lifetime), capacity_(capacity), on_dropped_(std::move(on_dropped)) {}

  /// A list that has more entries than this stops growing.
  void set_capacity(std::size_t capacity) { capacity_ = capacity; }

  /// Replaces any entry with this key. The value stays where it is until it leaves.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): `try_emplace` moves it
  Value& add(const Key& key, Value value) {
    erase(key);
    if (entries_.size() >= capacity_) {
      drop(*by_age_.front(), false);
    }
    Entry& entry = entries_.try_emplace(key, key, std::move(value)).first->second;
    entry.expiry = loop_.after(lifetime_, [this, &entry] { drop(entry, true); });
    by_age_.push_back(entry);
    return entry.value;
  }

  [[nodiscard]] Value* find(const Key& key) {
    const auto found = entries_.find(key);
    return found != entries_.end() ? &found->second.value : nullptr;
  }

  void erase(const Key& key) { entries_.erase(key); }

 private:
  struct Entry : ListHook<> {
    Entry(Key its_key, Value its_value) : key(std::move(its_key)), value(std::move(its_value)) {}

    Key key;
    Value value;
    Subscription expiry;
  };

  void drop(Entry& entry, bool timed_out) {
    entry.unlink();
    const auto dropped = entries_.extract(entry.key);
    if (on_dropped_) {
      on_dropped_(entry.value, timed_out);
    }
  }

  EventLoop& loop_;
  const Duration& lifetime_;
  std::size_t capacity_;
  OnDropped on_dropped_;
  List<Entry> by_age_;
  std::map<Key, Entry> entries_;
};

}  // namespace railyard
