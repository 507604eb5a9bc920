#pragma once

#include <unordered_map>

#include "efa_pmd/manager_qp.hpp"

namespace railyard::efa {

class ControlChannels;

/// Carries messages between two rails' managers, whole, in order and once each. It begins with a
/// probe, which finds a version that both speak and learns the other's incarnation. One message is
/// in flight at a time, and is repeated until it is acknowledged. The slow path owns it.
class ControlChannel : Immovable {
 public:
  /// A user may leave the channel from inside any of these calls.
  class User : Immovable {
   public:
    virtual void on_message(MessageType type, Decoder fields) = 0;
    /// The probe was answered, or a message acknowledged, and nothing more is waiting.
    virtual void on_idle() {}
    /// The device has delivered one of the channel's packets, or failed to.
    virtual void on_completion(VendorError /*error*/) {}
    /// The channel has ended, and makes no call after this one.
    virtual void on_end(const Error& reason) = 0;

   protected:
    User() = default;
    ~User() = default;
  };

  /// Leaves a channel. What has been sent is still delivered, unless the probe is unanswered.
  struct Leave {
    void operator()(ControlChannel* channel) const { channel->leave(); }
  };
  using Ref = std::unique_ptr<ControlChannel, Leave>;

  ControlChannel(ControlChannels& all, std::uint64_t id, const Metadata& peer, std::uint8_t version)
      : all_(all), id_(id), peer_(peer), version_(version) {}

  [[nodiscard]] const ManagerAddress& peer() const { return peer_.manager; }
  [[nodiscard]] const Metadata& peer_metadata() const { return peer_; }
  [[nodiscard]] bool idle() const { return stage_ == Stage::open && outgoing_.empty(); }
  [[nodiscard]] std::size_t backlog() const { return outgoing_.size(); }
  void report_to(User& user) { user_ = &user; }
  /// From now on silence does not end the channel. The peer's exit or restart still does.
  void disable_timeout() { timeout_disabled_ = true; }
  /// `fields` is shorter than `max_message_size`.
  void send(MessageType type, Bytes fields = {});

 private:
  friend class ControlChannels;
  enum class Stage : std::uint8_t { probing, open, ended };

  void leave();
  void start_transmitting();
  void transmit();
  void post(PacketKind kind, Bytes body = {});
  void on_packet(const ControlHeader& packet, Bytes body);
  void on_probe_answer(const ControlHeader& packet);
  void on_completion(VendorError error);
  void on_failure(const Error& reason);
  void proceed();
  void end(const Error& reason);

  ControlChannels& all_;
  std::uint64_t id_;
  Metadata peer_;
  std::uint8_t version_;
  Stage stage_ = Stage::probing;
  User* user_ = nullptr;
  bool timeout_disabled_ = false;

  std::list<Buffer> outgoing_;
  std::uint32_t acknowledged_ = 0;
  std::uint32_t received_ = 0;
  Subscription timer_;
};

/// All the control channels of one rail, and its manager queue pair. It outlives their users.
class ControlChannels : Immovable {
 public:
  struct Settings {
    Duration timeout{};  ///< for the answer to one packet
    Versions versions{};
  };

  /// `on_incoming` gets each channel that a peer opens, with its first message.
  ControlChannels(EventLoop& loop, std::shared_ptr<const Nic> nic, AddressHandleTable& handles,
                  MessageQueue queue, const Settings& settings,
                  Function<void(ControlChannel::Ref, MessageType, Decoder)> on_incoming);

  [[nodiscard]] Metadata metadata() const { return {manager_qp_.address(), incarnation_}; }
  ControlChannel::Ref begin(const Metadata& peer, ControlChannel::User& user);
  /// Whether any channel has something left to deliver.
  [[nodiscard]] bool busy() const;
  void end_all(const Error& reason);

 private:
  friend class ControlChannel;

  void on_packet(const ControlHeader& packet, Bytes body);
  /// Finds a channel by its number at the peer.
  [[nodiscard]] std::shared_ptr<ControlChannel> find_ours(std::uint64_t theirs) const;
  void accept(const ControlHeader& packet, Bytes body);
  void answer(const ControlHeader& question, PacketKind kind);
  [[nodiscard]] ControlHeader header(PacketKind kind, std::uint8_t version) const;

  EventLoop& loop_;
  Settings settings_;
  std::uint64_t incarnation_;
  Function<void(ControlChannel::Ref, MessageType, Decoder)> on_incoming_;
  ManagerQp manager_qp_;
  // They are shared, so that a channel survives being left from inside its own call.
  std::unordered_map<std::uint64_t, std::shared_ptr<ControlChannel>> channels_;
  std::size_t orphans_ = 0;  ///< how many channels have no user
};

}  // namespace railyard::efa
