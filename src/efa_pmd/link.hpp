#pragma once

#include "efa_pmd/dialogue.hpp"
#include "efa_pmd/tie.hpp"

namespace railyard::efa {

class Port;

/// The slow path's half of a lane: its handshake, its address handles, and its end.
class Link final : public Dialogue::User, public std::enable_shared_from_this<Link> {
 public:
  /// What a link needs of its rail's manager.
  struct Parts {
    EventLoop& loop;
    const Nic& nic;
    HandleTable& handles;
    /// Lets go of the link with this token.
    Function<void(std::uint32_t)> forget;
  };

  Link(const Parts& parts, std::uint32_t token, const Gid& peer);
  virtual ~Link();

  void connect(Dialogues& dialogues, const Metadata& peer, std::shared_ptr<Port> port, Bytes ticket,
               Function<void(Result<pmd::Connection>)> on_done);
  /// Does nothing once `on_done` has run.
  void give_up();
  std::unique_ptr<pmd::Lane> accept(Dialogue::Ref dialogue, const LaneOffer& offer, Port& port,
                                    Bytes ticket);

  // From the lane.

  void want_handle();
  void release_handle() { own_claim_.release(); }
  void want_door();
  void release_door() { dialogue_->send(Word::released); }
  /// Ends the lane if its far end has gone.
  void check_peer();
  /// Only the first counts.
  void say_farewell(Farewell farewell);
  void on_lane_gone() { parts_.forget(token_); }

 private:
  void on_message(Word word, Decoder fields) override;
  void on_end(const Error& reason) override;

  void send_offer(Word word, const Port& port, Bytes ticket);
  void on_answer(Word word, Decoder fields);
  std::unique_ptr<pmd::Lane> make_lane(const LaneOffer& offer, const Port& port);
  void on_own_handle(const Status& answer);
  void on_hold();
  void on_handle_for_peer(const Status& answer);
  void recall_from_peer();
  void on_farewell(Farewell farewell);

  const Parts& parts_;
  std::uint32_t token_;
  Dialogue::Ref dialogue_;
  std::shared_ptr<Tie> tie_;  ///< once there is a lane

  // While it connects.
  std::shared_ptr<Port> port_;
  Function<void(Result<pmd::Connection>)> on_done_;

  Deadline lent_at_{};
  // These keep a peer from filling the mailroom with answers to nothing.
  bool awaits_door_ = false;
  bool has_door_ = false;
  bool said_farewell_ = false;
  bool ended_ = false;
  Subscription recall_timer_;
  HandleTable::Claim own_claim_;
  /// A device serves RDMA only to those for whom it has a handle.
  HandleTable::Claim claim_for_peer_;
};

/// Nothing, if it is malformed. The ticket follows it.
std::optional<LaneOffer> read_offer(Decoder& fields);
void refuse(Dialogue& dialogue, const Error& reason);

}  // namespace railyard::efa
