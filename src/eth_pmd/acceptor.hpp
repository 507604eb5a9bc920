#pragma once

#include <map>

#include "eth_pmd/handshake.hpp"

namespace railyard::eth {

/// The accepting side of the handshake, for one rail. The slow path owns it.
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
