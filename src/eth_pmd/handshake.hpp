#pragma once

// How lanes are made: the connector repeats `connect` until it is answered, and the acceptor
// repeats `accept` until its lane has heard something. All of this is the slow path's.

#include <map>

#include "eth_pmd/arp.hpp"
#include "eth_pmd/port.hpp"

namespace railyard::eth {

/// The lanes that a rail has made, and that have not ended.
using Roster = std::unordered_map<LaneKey, std::weak_ptr<Life>>;

inline bool lives(const Roster& roster, LaneKey key) {
  const auto found = roster.find(key);
  return found != roster.end() && !found->second.expired();
}

/// The wait before the next of several tries.
inline Duration wait_after(unsigned tries) {
  return std::chrono::milliseconds(8) * (1U << std::min(tries, 5U));
}

inline Greeting greeting_with(Bytes ticket, const Nic& nic) {
  Greeting greeting{
      static_cast<std::uint16_t>(nic.packet_size()), static_cast<std::uint16_t>(ticket.size()), {}};
  copy_bytes(greeting.ticket.data(), ticket);
  return greeting;
}

inline std::optional<Greeting> read_greeting(Bytes payload) {
  Decoder decoder(payload);
  const auto greeting = decoder.get<Greeting>();
  const bool sound = decoder.ok() && greeting.ticket_size <= greeting.ticket.size() &&
                     greeting.packet_size >= packet_size_for(least_mtu);
  return sound ? std::optional(greeting) : std::nullopt;
}

inline Bytes ticket_in(const Greeting& greeting) {
  return Bytes(greeting.ticket).first(greeting.ticket_size);
}

inline std::unique_ptr<Lane> make_lane(const std::shared_ptr<Nic>& nic, const Envelope& envelope,
                                       const Greeting& peers, Roster& roster) {
  auto lane = std::make_unique<Lane>(nic, envelope,
                                     std::min<std::size_t>(nic->packet_size(), peers.packet_size));
  roster[lane->key()] = lane->life();
  return lane;
}

class Dialler : Immovable {
 public:
  using Callback = Function<void(Result<pmd::Connection>)>;

  Dialler(std::shared_ptr<Nic> nic, Arp& arp, Roster& roster)
      : nic_(std::move(nic)), arp_(arp), roster_(roster) {}

  struct Way {
    Ip peer;
    Ip next_hop;
  };
  std::unique_ptr<pmd::Attempt> dial(Result<Way> way, Seat seat, Bytes ticket, Deadline now,
                                     Callback on_done);
  /// Takes an `accept` or a `refuse`. False if no attempt waits for it.
  bool on_answer(const Headers& headers, Bytes payload);
  void on_tick(Deadline now);

 private:
  struct Dial final : pmd::Attempt, ListHook<> {
    explicit Dial(Result<Way> its_way) : way(std::move(its_way)) {}

    Result<Way> way;
    Seat seat = 0;
    LaneKey key = 0;
    Greeting greeting{};
    Callback on_done;
    Deadline begun{};
    Deadline next_try{};
    unsigned tries = 0;
    bool found_hop = false;
  };

  [[nodiscard]] std::optional<Envelope> envelope_of(const Dial& dial) const;
  void advance(Dial& dial, Deadline now);
  static void finish(Dial& dial, Result<pmd::Connection> outcome);

  std::shared_ptr<Nic> nic_;
  Arp& arp_;
  Roster& roster_;
  List<Dial> dials_;
};

class Acceptor : Immovable {
 public:
  Acceptor(std::shared_ptr<Nic> nic, pmd::Rail& rail, pmd::RailContext& context, Roster& roster)
      : nic_(std::move(nic)), rail_(rail), context_(context), roster_(roster) {}

  void on_connect(const Headers& headers, Bytes payload);
  void repeat_and_expire(Deadline now);

 private:
  /// A ticket can be shown only once, so a `connect` that comes again gets the same answer.
  struct Answer {
    Envelope envelope;
    Type type;
    Buffer payload;
    Deadline expires;
    std::weak_ptr<Life> lane{};
    Deadline next_try{};
    unsigned tries = 0;
  };

  Answer judge(const Headers& headers, const Greeting& greeting);
  void send(Answer& answer, Deadline now);

  std::shared_ptr<Nic> nic_;
  pmd::Rail& rail_;
  pmd::RailContext& context_;
  Roster& roster_;
  std::map<LaneKey, Answer> answers_;
};

}  // namespace railyard::eth
