#pragma once

#include <vector>

#include "stream/stream.hpp"

namespace railyard {

/// Tells the peer which of its messages were not handled. Any header could overtake such a frame
/// and make the message a success, so the stream withholds "delivered" until the peer has the
/// frame.
class Nacks : Immovable {
 public:
  explicit Nacks(Stream& stream) : stream_(stream) {}

  [[nodiscard]] bool idle() const { return entries_.empty(); }
  [[nodiscard]] bool has_unsent() const { return sent_ < entries_.size(); }
  /// Whether no more messages may be delivered until the peer has caught up.
  [[nodiscard]] bool full() const { return entries_.size() >= most_entries; }

  /// Nacks are added in the order of delivery.
  void add(const wire::Nack& nack);
  /// Forgets those that have arrived, and says whether there were any.
  bool review();
  /// Sends what credits and room allow.
  void pump();
  void clear() {
    entries_ = {};
    sent_ = 0;
  }

 private:
  static constexpr std::size_t most_entries = 8192;

  struct Entry {
    wire::Nack nack;
    std::uint32_t carrier = 0;  ///< the frame in which it was sent
  };

  Stream& stream_;
  std::vector<Entry> entries_;
  std::size_t sent_ = 0;  ///< from the front
};

}  // namespace railyard
