#pragma once

// How lanes are made: the connector repeats `connect` until it is answered, and the acceptor
// repeats `accept` until its lane has heard something. All of this is the slow path's.

#include <map>

#include "eth_pmd/arp.hpp"
#include "eth_pmd/port.hpp"

namespace railyard::eth {

/// The lanes that a rail has made, and that have not ended.
using LaneTable = std::unordered_map<LaneKey, std::weak_ptr<LaneShared>>;

inline bool is_alive(const LaneTable& lane_table, LaneKey key) {
  const auto found = lane_table.find(key);
  return found != lane_table.end() && !found->second.expired();
}

/// The wait before the next of several tries.
inline Duration wait_after(unsigned tries) {
  return std::chrono::milliseconds(8) * (1U << std::min(tries, 5U));
}

inline ConnectInfo connect_info_with(Bytes ticket, const Nic& nic) {
  ConnectInfo info{
      static_cast<std::uint16_t>(nic.packet_size()), static_cast<std::uint16_t>(ticket.size()), {}};
  copy_bytes(info.ticket.data(), ticket);
  return info;
}

inline std::optional<ConnectInfo> read_connect_info(Bytes payload) {
  Decoder decoder(payload);
  const auto info = decoder.get<ConnectInfo>();
  const bool sound = decoder.ok() && info.ticket_size <= info.ticket.size() &&
                     info.packet_size >= packet_size_for(min_mtu);
  return sound ? std::optional(info) : std::nullopt;
}

inline Bytes ticket_in(const ConnectInfo& info) {
  return Bytes(info.ticket).first(info.ticket_size);
}

inline std::unique_ptr<Lane> make_lane(const std::shared_ptr<Nic>& nic,
                                       const HeaderTemplate& header_template,
                                       const ConnectInfo& peers, LaneTable& lane_table) {
  auto lane = std::make_unique<Lane>(nic, header_template,
                                     std::min<std::size_t>(nic->packet_size(), peers.packet_size));
  lane_table[lane->key()] = lane->shared();
  return lane;
}

class Connector : Immovable {
 public:
  using Callback = Function<void(Result<pmd::Connection>)>;

  Connector(std::shared_ptr<Nic> nic, Arp& arp, LaneTable& lane_table)
      : nic_(std::move(nic)), arp_(arp), lane_table_(lane_table) {}

  struct Route {
    Ip peer;
    Ip next_hop;
  };
  std::unique_ptr<pmd::Attempt> connect(Result<Route> route, WorkerSlot slot, Bytes ticket,
                                        Deadline now, Callback on_done);
  /// Takes an `accept` or a `refuse`. False if no attempt waits for it.
  bool on_answer(const Headers& headers, Bytes payload);
  void on_tick(Deadline now);

 private:
  struct ConnectAttempt final : pmd::Attempt, ListHook<> {
    explicit ConnectAttempt(Result<Route> its_route) : route(std::move(its_route)) {}

    Result<Route> route;
    WorkerSlot slot = 0;
    LaneKey key = 0;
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

class Acceptor : Immovable {
 public:
  Acceptor(std::shared_ptr<Nic> nic, pmd::Rail& rail, pmd::RailContext& context,
           LaneTable& lane_table)
      : nic_(std::move(nic)), rail_(rail), context_(context), lane_table_(lane_table) {}

  void on_connect(const Headers& headers, Bytes payload);
  void repeat_and_expire(Deadline now);

 private:
  /// A ticket can be shown only once, so a `connect` that comes again gets the same answer.
  struct Answer {
    HeaderTemplate header_template;
    Type type;
    Buffer payload;
    Deadline expires;
    std::weak_ptr<LaneShared> lane{};
    Deadline next_try{};
    unsigned tries = 0;
  };

  Answer answer_connect(const Headers& headers, const ConnectInfo& info);
  void send(Answer& answer, Deadline now);

  std::shared_ptr<Nic> nic_;
  pmd::Rail& rail_;
  pmd::RailContext& context_;
  LaneTable& lane_table_;
  std::map<LaneKey, Answer> answers_;
};

}  // namespace railyard::eth
