#pragma once

#include <memory>
#include <vector>

#include <railyard/worker.hpp>

namespace railyard {

/// A worker's callbacks. One may replace any, itself included, while it runs.
class Handlers {
 public:
  void set(HandlerId id, MessageHandler handler) {
    replace(place(messages_, id), std::move(handler));
  }
  void set(HandlerId id, CallHandler handler) { replace(place(calls_, id), std::move(handler)); }
  void set(SessionHandler handler) { replace(session_, std::move(handler)); }
  void set(AcceptHandler handler) { replace(accept_, std::move(handler)); }

  // Each of these returns null if the handler is not set.
  [[nodiscard]] const MessageHandler* message(HandlerId id) const {
    return id < messages_.size() ? messages_[id].get() : nullptr;
  }
  [[nodiscard]] const CallHandler* call(HandlerId id) const {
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

 private:
  template <class Slot>
  static Slot& place(std::vector<Slot>& slots, HandlerId id) {
    slots.resize(std::max<std::size_t>(slots.size(), id + 1U));
    return slots[id];
  }

  template <class Handler>
  void replace(std::unique_ptr<Handler>& slot, Handler handler) {
    if (slot) {
      replaced_.emplace_back(std::move(slot));
    }
    slot = handler ? std::make_unique<Handler>(std::move(handler)) : nullptr;
  }

  std::vector<std::unique_ptr<MessageHandler>> messages_;
  std::vector<std::unique_ptr<CallHandler>> calls_;
  std::unique_ptr<SessionHandler> session_;
  std::unique_ptr<AcceptHandler> accept_;
  std::vector<std::shared_ptr<void>> replaced_;
  std::uint64_t misses_ = 0;
};

}  // namespace railyard
