#pragma once

#include <list>

#include "efa_pmd/control_channel.hpp"

namespace railyard::efa {

/// Keeps the reservations of lanes that ended before their peer said that its RDMA had. It asks
/// each such peer from time to time, and lets go once the lane's far end or its process has gone.
/// A peer that is only stopped keeps its reservation, however long. The slow path owns it.
class Quarantine : Immovable {
 public:
  /// A peer that still runs has dropped the number long before, whether it was idle or copying.
  static constexpr Duration default_silence = std::chrono::minutes(10);

  /// A peer whose very device has not answered for `silence` is taken to be dead.
  Quarantine(EventLoop& loop, ControlChannels& channels, Duration silence = default_silence)
      : loop_(loop), channels_(channels), silence_(silence) {}

  /// `token` is the lane's name at the peer.
  void add(const Metadata& peer, std::uint32_t token, Reservation reservation);
  /// Keeps the reservations, and asks no more.
  void stop();

 private:
  class Suspect final : public ControlChannel::User {
   public:
    Suspect(Quarantine& all, const Metadata& peer, std::uint32_t token, Reservation reservation);
    virtual ~Suspect() = default;

    void ask();
    /// Ends the question, and sets the time for the next.
    void rest();

    ControlChannel::Ref channel;
    /// When to ask, or to give up on the answer.
    Deadline due{};
    bool cleared = false;

   private:
    void on_message(MessageType type, Decoder fields) override;
    void on_completion(VendorError error) override;
    void on_end(const Error& reason) override;

    Quarantine& all_;
    Metadata peer_;
    std::uint32_t token_;
    Reservation reservation_;
    Deadline reached_at_;
    unsigned questions_ = 0;
  };

  void review_after(Duration wait);
  void review();

  EventLoop& loop_;
  ControlChannels& channels_;
  Duration silence_;
  std::list<Suspect> suspects_;  ///< the one that was asked last comes last
  bool stopped_ = false;
  Subscription timer_;
};

}  // namespace railyard::efa
