#pragma once

#include <array>
#include <vector>

#include "operations/operations.hpp"

namespace railyard {

/// The sender's half of the rendezvous for messages that do not fit a frame. An offer takes the
/// message's place in the order. The receiver then reads the payload itself, or pulls it: in
/// chunks, or from device memory by a put.
class Offers : Immovable {
 public:
  explicit Offers(Operations& ops) : ops_(ops), stream_(ops.stream()) {}

  [[nodiscard]] bool idle() const {
    return pulled_.empty() && endings_.empty() && unfilled_ == 0 && !reserves_half_;
  }
  /// The receiver keeps the credits of all that waits behind an offer, and its put needs some.
  [[nodiscard]] bool blocks_queue() const { return unfilled_ != 0; }
  [[nodiscard]] bool lets_pass(const Op& op) const {
    return unfilled_ == 0 || (op.goes_by_put() && stream_.was_delivered(by_put_.front()));
  }

  /// Has an offer's frame ask for credits, if with more a message of its size could go whole.
  [[nodiscard]] std::uint8_t flags_for(const Op& op) const;
  /// Sends the offer, or returns false if there is no room.
  bool send(Op& op);
  void send_endings();
  /// Sends what has been pulled. True if it stopped only to keep the poll short.
  bool send_chunks();
  /// Returns false if the peer asked for something that it cannot have been offered.
  [[nodiscard]] bool on_pull(std::uint32_t number, Bytes key);
  /// The operation, which may be any message, is ending early.
  void abandon(Op& op);

 private:
  /// An offer is filled, or withdrawn with an error.
  struct Ending {
    std::uint32_t offer;
    std::optional<Errc> error;
  };

  void reserve_for_chunks();
  void fill(Op& op, const Key& key);
  void on_filled(std::uint32_t offer, OperationId message, const Status& status);

  Operations& ops_;
  Stream& stream_;
  List<Op, OnOffer> offered_;
  List<Op, OnOffer> pulled_;
  std::vector<Ending> endings_;
  unsigned unfilled_ = 0;  ///< offers `by_put`
  bool reserves_half_ = false;
  /// The latest offers `by_put`. They are fewer than the credits that requests always have, which
  /// leaves one for puts.
  std::array<std::uint32_t, wire::base_credits / 2 - 1> by_put_{};
};

}  // namespace railyard
