#pragma once

#include "eth_pmd/handshake.hpp"

namespace railyard::eth {

/// The connecting side of the handshake, for one rail. The slow path owns it.
class Connector : Immovable {
 public:
  using Callback = Function<void(Result<pmd::Connection>)>;

  Connector(std::shared_ptr<Nic> nic, Arp& arp, LaneTable& lane_table)
      : nic_(std::move(nic)), arp_(arp), lane_table_(lane_table) {}

  struct Route {
    Ip peer;
    Ip next_hop;
  };
  std::unique_ptr<pmd::Attempt> connect(Result<Route> route, WorkerSlot slot,
                                        const pmd::Route& discovered, Bytes ticket, Deadline now,
                                        Callback on_done);
  /// Takes an `accept` or a `refuse`. False if no attempt waits for it.
  bool on_answer(const Headers& headers, Bytes payload);
  void on_tick(Deadline now);

 private:
  struct ConnectAttempt final : pmd::Attempt, ListHook<> {
    explicit ConnectAttempt(Result<Route> its_route) : route(std::move(its_route)) {}

    Result<Route> route;
    WorkerSlot slot = 0;
    LaneKey key = 0;
    std::optional<pmd::LaneKeys> keys;
    ConnectInfo info{};
    Callback on_done;
    Deadline begun{};
    Deadline next_try{};
    unsigned tries = 0;
    bool found_hop = false;
  };

  [[nodiscard]] std::optional<HeaderTemplate> header_template_of(
      const ConnectAttempt& attempt) const;
  void advance(ConnectAttempt& attempt, Deadline now);
  static void finish(ConnectAttempt& attempt, Result<pmd::Connection> outcome);

  std::shared_ptr<Nic> nic_;
  Arp& arp_;
  LaneTable& lane_table_;
  List<ConnectAttempt> attempts_;
};

}  // namespace railyard::eth
