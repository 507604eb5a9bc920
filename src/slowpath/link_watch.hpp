#pragma once

#include <memory>
#include <vector>

#include "base/interfaces.hpp"
#include "base/list.hpp"
#include "slowpath/event_loop.hpp"

namespace railyard {

/// The host's interfaces and addresses, kept current through netlink. The loop's thread owns it.
class LinkWatch : Immovable, public std::enable_shared_from_this<LinkWatch> {
 public:
  /// Leaves the watch when destroyed.
  class Observer : public ListHook<> {
   public:
    /// The callee may add and destroy observers.
    virtual void on_links_changed() = 0;

   protected:
    Observer() = default;
    ~Observer() = default;
  };

  /// Returns the watch in `place`, brought up to date, or a new one if that has gone.
  static std::shared_ptr<LinkWatch> share(EventLoop& loop, std::weak_ptr<LinkWatch>& place);
  explicit LinkWatch(EventLoop& loop);

  /// Whether it hears of changes, which it cannot where netlink is forbidden.
  [[nodiscard]] bool follows() const { return static_cast<bool>(socket_); }
  /// All the interfaces, including those that are down.
  [[nodiscard]] const std::vector<Interface>& interfaces() const { return interfaces_; }
  void add(Observer& observer) { observers_.push_back(observer); }
  [[nodiscard]] const List<Observer>& observers() const { return observers_; }

 private:
  bool reread();
  void on_news();

  EventLoop& loop_;
  Fd socket_;
  std::vector<Interface> interfaces_;
  List<Observer> observers_;
  Subscription watch_;
  Subscription retry_;
};

}  // namespace railyard
