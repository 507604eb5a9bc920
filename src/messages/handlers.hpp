#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include <railyard/status.hpp>
#include <railyard/worker.hpp>

#include "base/counter.hpp"

namespace railyard {

/// A worker's callbacks. One may replace any, itself included, while it runs.
class Handlers {
 public:
  /// A handler that counts its runs.
  template <class Handler>
  struct Counted {
    template <class... Arguments>
    void operator()(Arguments&&... arguments) const {
      runs.add();
      handler(std::forward<Arguments>(arguments)...);
    }

    Handler handler;
    mutable Counter runs{};
  };

  void set(HandlerId id, MessageHandler handler) { replace(messages_, id, std::move(handler)); }
  void set(HandlerId id, CallHandler handler) { replace(calls_, id, std::move(handler)); }
  void set(SessionHandler handler) { replace(session_, std::move(handler)); }
  void set(AcceptHandler handler) { replace(accept_, std::move(handler)); }

  // Each of these returns null if the handler is not set.
  [[nodiscard]] const Counted<MessageHandler>* message(HandlerId id) const {
    return id < messages_.size() ? messages_[id].get() : nullptr;
  }
  [[nodiscard]] const Counted<CallHandler>* call(HandlerId id) const {
    return id < calls_.size() ? calls_[id].get() : nullptr;
  }
  [[nodiscard]] const SessionHandler* session() const { return session_.get(); }
  [[nodiscard]] const AcceptHandler* accept() const { return accept_.get(); }

  /// Counts a message that found no handler, and says how many have.
  std::uint64_t count_miss() { return ++misses_; }

  /// Destroys the handlers that were replaced. No callback may be running.
  void release_replaced() {
    if (!replaced_.empty()) {
      std::exchange(replaced_, {}).clear();
    }
  }

  /// Destroys every handler. No callback may be running.
  void clear() {
    std::unique_lock lock(mutex_);
    const auto gone = std::pair(std::exchange(messages_, {}), std::exchange(calls_, {}));
    lock.unlock();
    set(SessionHandler());
    set(AcceptHandler());
    release_replaced();
  }

  /// Any thread: lists the handlers that have numbers.
  [[nodiscard]] std::vector<NodeStatus::Handler> status() const {
    std::vector<NodeStatus::Handler> all;
    const auto add = [&all](const auto& slots, const char* kind) {
      for (std::size_t id = 0; id < slots.size(); ++id) {
        if (slots[id]) {
          all.push_back({static_cast<HandlerId>(id), kind, slots[id]->runs.get()});
        }
      }
    };
    const std::lock_guard lock(mutex_);
    add(messages_, "message");
    add(calls_, "call");
    return all;
  }

 private:
  template <class Handler>
  using Slots = std::vector<std::unique_ptr<Counted<Handler>>>;

  template <class Handler>
  void replace(Slots<Handler>& slots, HandlerId id, Handler handler) {
    auto next = handler ? std::make_unique<Counted<Handler>>(std::move(handler)) : nullptr;
    const std::lock_guard lock(mutex_);
    slots.resize(std::max<std::size_t>(slots.size(), id + 1U));
    if (slots[id] && next) {
      next->runs.set(slots[id]->runs.get());
    }
    if (slots[id]) {
      replaced_.emplace_back(std::move(slots[id]));
    }
    slots[id] = std::move(next);
  }

  template <class Handler>
  void replace(std::unique_ptr<Handler>& slot, Handler handler) {
    if (slot) {
      replaced_.emplace_back(std::move(slot));
    }
    slot = handler ? std::make_unique<Handler>(std::move(handler)) : nullptr;
  }

  Slots<MessageHandler> messages_;
  Slots<CallHandler> calls_;
  std::unique_ptr<SessionHandler> session_;
  std::unique_ptr<AcceptHandler> accept_;
  std::vector<std::shared_ptr<void>> replaced_;
  std::uint64_t misses_ = 0;
  mutable std::mutex mutex_;  ///< for changes to the slots, and for other threads that read them
};

}  // namespace railyard
