#pragma once

#include <map>

#include <railyard/status.hpp>

#include "config/settings.hpp"
#include "efa_pmd/rail.hpp"
#include "ib_pmd/rail.hpp"
#include "memory/registry.hpp"
#include "monitor/counter_sum.hpp"
#include "rails/health.hpp"
#include "session/host.hpp"
#include "slowpath/link_watch.hpp"

namespace railyard {

/// One of this node's rails.
struct LocalRail {
  /// A rail whose driver is defunct is `lost` until its lanes have gone, and then `closed`. It
  /// shows as down until another has taken its place.
  enum class Stage : std::uint8_t { joining, serving, lost, closed, draining, abandoned };

  /// Describes the rail as peers see it.
  [[nodiscard]] pmd::RailInfo describe() const;
  [[nodiscard]] Registry::Nic nic() const { return {driver->registrar(), position}; }
  [[nodiscard]] bool is_missing() const { return stage == Stage::lost || stage == Stage::closed; }
  /// Whether it is neither being added nor being removed.
  [[nodiscard]] bool is_settled() const { return stage == Stage::serving || is_missing(); }

  std::unique_ptr<pmd::Rail> driver;
  RailSpec spec{};  ///< what it was opened from
  std::uint16_t id = 0;
  unsigned priority = 0;
  Position position{};
  Stage stage = Stage::serving;
  /// The address that discovery used, if this is a TCP rail that was opened for that reason.
  std::optional<SocketAddress> follows{};

  Health health{};  ///< of its link alone
  bool link_up = true;
  Subscription recovery{};

  Fault fault{};
  bool failed_by_drill = false;
  Subscription end_of_drill{};

  std::map<std::shared_ptr<SessionHost>, RailPort> ports{};
  std::shared_ptr<CounterSum> counters = std::make_shared<CounterSum>();
};

/// A node's rails and each worker's ports on them: the one place that names drivers. A rail's id is
/// never used again. The slow path owns it.
class RailSet : Immovable {
 public:
  /// `on_change` follows each change that peers or sessions must hear of.
  RailSet(const Settings& settings, Topology topology, pmd::RailContext context, ib::Hooks ib_hooks,
          efa::Hooks efa_hooks, Function<void()> on_change);

  /// Opens the rails that the settings name.
  Status open();
  /// Opens the rails of `spec` that are not open yet, and returns them.
  Result<std::vector<LocalRail*>> open(const RailSpec& spec);
  /// Opens rails in place of missing ones, and on the new devices of whole nets. They are joining.
  std::vector<LocalRail*> open_missing(NetType type);
  /// The missing rail that `rail` stands for, if there is one.
  [[nodiscard]] LocalRail* predecessor_of(const LocalRail& rail);
  // For these two, the rail must have no lanes.
  /// Lets go of a lost rail's device, and keeps its description.
  static void close(LocalRail& rail);
  void erase(LocalRail& rail);

  /// If `spec` names no device, its net is a whole net from now on: it takes new devices too.
  void note_net(const RailSpec& spec);
  /// Keeps a whole net from taking up a rail that is being removed. Its last rail ends it.
  void leave_out(const LocalRail& rail);
  /// Whether `spec` is a whole net's, from which no rail has been removed.
  [[nodiscard]] bool is_whole(const RailSpec& spec) const;
  [[nodiscard]] std::shared_ptr<LinkWatch> link_watch() {
    return LinkWatch::share(context_.loop, context_.state<std::weak_ptr<LinkWatch>>());
  }

  /// Follows links, drills and forced scores, and then calls `on_change`.
  void review();
  /// The operator has changed the rails, so the settings no longer describe them.
  void note_edit() { edited_ = true; }
  [[nodiscard]] bool edited() const { return edited_; }
  /// Whether it opens a TCP rail on whichever address a peer finds it by.
  [[nodiscard]] bool follows_any_address() const {
    return follows_discovery_ && context_.discovery_address.is_wildcard();
  }

  [[nodiscard]] std::map<std::uint16_t, LocalRail>& all() { return rails_; }
  [[nodiscard]] LocalRail* find(std::uint16_t id);
  /// The rail that a ticket names, if a lane that came by `entrance` can be one of its.
  [[nodiscard]] LocalRail* find_for(std::uint16_t id, const pmd::Rail& entrance);
  /// Finds rails by NID, net, device or `NET(DEVICE)`. Finding none is an error.
  Result<std::vector<LocalRail*>> select(std::string_view text);
  /// The rails to show, and to use with, a peer that was found over `route`.
  std::vector<LocalRail*> visible(const pmd::Route& route);

  /// Opens the worker's queues on first use, and sends them to it.
  Result<RailPort> port(LocalRail& rail, const std::shared_ptr<SessionHost>& worker) const;
  /// Takes a connection to the discovery port if it is a TCP lane.
  bool adopt(std::string_view magic, Fd socket);
  /// Takes what a peer's `ib::Hooks::send_note` has sent.
  void on_note(std::uint64_t peer, Bytes note);
  /// The addresses that complete small EFA NIDs, for `PeerTable::set_efa_prefixes`.
  [[nodiscard]] std::vector<std::pair<Net, SocketAddress>> efa_prefixes() const;
  /// Connects to a large EFA NID, for `DiscoveryHooks::open_stream`.
  Result<std::unique_ptr<pmd::Attempt>> open_stream(const Nid& peer,
                                                    Function<void(Result<Fd>)> on_done);

  void warn_if_far(const SessionHost& worker) const;
  /// `worked` is how well the rail has done with its best peer, if it has any.
  static NodeStatus::Rail status_of(const LocalRail& rail, std::optional<Health> worked);

 private:
  LocalRail& add(std::unique_ptr<pmd::Rail> driver, RailSpec spec);
  LocalRail* default_tcp_rail(const SocketAddress& local);
  void recover(LocalRail& rail);

  const Settings& settings_;
  const Topology topology_;
  pmd::RailContext context_;
  Function<void()> on_change_;
  std::map<std::uint16_t, LocalRail> rails_;
  std::vector<RailSpec> whole_nets_;
  std::uint16_t next_id_ = 0;
  bool follows_discovery_;
  bool edited_ = false;
};

}  // namespace railyard
