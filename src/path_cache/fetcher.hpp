#pragma once

#include <memory>

#include "path_cache/umad.hpp"
#include "path_cache/updater.hpp"
#include "slowpath/event_loop.hpp"

namespace railyard::path_cache {

/// Runs a port's `Updater` against its umad device. It polls from a timer, since the descriptor of
/// the fabric simulator does not work with epoll. The loop's thread owns it.
class Fetcher : Immovable {
 public:
  enum class Reports : std::uint8_t { wanted, unwanted };

  /// `on_change` runs on the loop when `contents` has changed, and must not destroy the fetcher.
  Fetcher(EventLoop& loop, const CacheSettings& settings, const PortInfo& port,
          std::unique_ptr<Umad> umad, Reports reports, Function<void()> on_change);
  /// Ends the subscriptions, which waits a moment for the SA.
  ~Fetcher();

  void on_port(const PortInfo& port, bool event);
  void refresh();
  void recheck(const Gid& destination) { updater_.recheck(destination); }

  [[nodiscard]] const Contents& contents() const { return contents_; }
  [[nodiscard]] const Updater& updater() const { return updater_; }
  /// Whether the device has gone or has been reset, so that it must be opened again.
  [[nodiscard]] bool broken() const { return broken_; }

 private:
  void turn();
  void turn_after(Duration wait);
  void receive();
  void claim_reports();
  void unsubscribe(Trap trap);

  EventLoop& loop_;
  const CacheSettings& settings_;
  std::unique_ptr<Umad> umad_;
  Updater updater_;
  Contents contents_;
  Function<void()> on_change_;
  Deadline asked_at_{};
  bool broken_ = false;
  Subscription next_turn_;
  Subscription next_claim_;
};

}  // namespace railyard::path_cache
