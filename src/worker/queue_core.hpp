#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>

#include <railyard/completion_queue.hpp>

#include "base/fd.hpp"
#include "base/ref_counted.hpp"

namespace railyard {

/// A `CompletionQueue`'s state. Any thread may use it. No entry is destroyed under its lock, since
/// that may run the application's code.
class QueueCore final : public RefCounted {
 public:
  using Entry = CompletionQueue::Entry;

  QueueCore(std::size_t capacity, Fd event) : capacity_(capacity), event_(std::move(event)) {}

  /// Takes a place for an ending, which `fill` or `unreserve` must follow. False if there is none.
  [[nodiscard]] bool reserve();
  void unreserve();
  void fill(Entry& entry);
  /// Adds a message or a call. False if the queue is closed.
  [[nodiscard]] bool add_message(Entry& entry);
  void add_event(Entry& entry);

  [[nodiscard]] bool empty() const { return size_.load(std::memory_order_relaxed) == 0; }
  std::size_t take(std::span<Entry> entries);
  void sleep_while_empty(Deadline limit);
  int watch();
  /// Drops the entries, present and future.
  void close();

 private:
  /// What an entry holds back until it is taken.
  enum class Role : std::uint8_t { ending, message, event, excess_event };
  struct Node {
    Entry entry;
    Role role = Role::message;
  };

  void add_spare();
  void push(Entry& entry, Role role);
  void on_taken(const Node& node);

  const std::size_t capacity_;
  const Fd event_;
  std::mutex mutex_;
  std::condition_variable filled_;
  std::list<Node> entries_;
  /// At least `unfilled_` of them, so that an ending never needs memory.
  std::list<Node> spare_;
  std::size_t unfilled_ = 0;
  std::size_t reserved_ = 0;  ///< filled or not
  std::size_t events_ = 0;
  bool watched_ = false;
  bool closed_ = false;
  std::atomic<std::size_t> size_ = 0;  ///< of `entries_`, for a look without the lock
};

}  // namespace railyard
