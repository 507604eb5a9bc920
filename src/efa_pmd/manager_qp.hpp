#pragma once

#include <deque>

#include "efa_pmd/address_handles.hpp"
#include "efa_pmd/message_queue.hpp"

namespace railyard::efa {

/// A rail's manager queue pair. It carries single packets, and may lose them. The slow path owns
/// it.
class ManagerQp : Immovable {
 public:
  /// They are called from the loop, never from inside `send`.
  struct Callbacks {
    Function<void(const ControlHeader&, Bytes body)> on_packet;
    /// The device has given up on a packet that had this `channel`.
    Function<void(std::uint64_t channel, const Error&)> on_failure;
    /// Any packet's verdict, before `on_failure`.
    Function<void(std::uint64_t channel, VendorError)> on_completion;
  };

  static Result<MessageQueue> open_queue(const std::shared_ptr<const Nic>& nic);
  ManagerQp(EventLoop& loop, std::shared_ptr<const Nic> nic, AddressHandleTable& handles,
            MessageQueue queue, Callbacks callbacks);

  [[nodiscard]] ManagerAddress address() const { return {nic_->gid, queue_.srd->address()}; }
  /// The packet replaces one of the same channel and kind that has not left yet.
  void send(const ManagerAddress& to, const ControlHeader& packet, Bytes body = {});
  /// Whether packets for that device are waiting for an address handle.
  [[nodiscard]] bool lacks_handle_for(const Gid& gid) const;

 private:
  struct ControlPacket {
    QueueAddress to;
    ControlHeader packet;
    Buffer body;
  };
  /// The packets that are going to one device.
  struct Outbox {
    std::optional<AddressHandleTable::Claim> claim;
    std::deque<ControlPacket> packets;
    unsigned in_flight = 0;
  };
  struct Slot {
    std::byte* data = nullptr;
    std::uint32_t lkey = 0;
    Gid gid{};
    std::uint64_t channel = 0;
  };

  void on_answer(const Gid& gid, const Status& answer);
  void post_soon();
  void post_packets();
  void post_first(const Gid& gid, Outbox& outbox);
  void poll();
  void on_sent(const Completion& completion);
  void on_received(Bytes bytes) const;

  EventLoop& loop_;
  std::shared_ptr<const Nic> nic_;
  AddressHandleTable& handles_;
  Callbacks callbacks_;
  std::map<Gid, Outbox> outboxes_;
  MessageQueue queue_;
  std::deque<Slot> slots_;
  std::vector<Slot*> free_slots_;
  std::size_t packets_ = 0;
  bool will_post_ = false;
  Deadline last_traffic_{};
  Subscription post_timer_;
  Subscription poll_timer_;
  Subscription watch_;
};

}  // namespace railyard::efa
