#pragma once

#include <vector>

#include "session/link.hpp"

namespace railyard {

/// Tells the peer which of its messages were not handled. Any header could overtake such a frame
/// and make the message a success, so the link withholds "delivered" until the peer has the frame.
class Nacks : Immovable {
 public:
  explicit Nacks(Link& link) : link_(link) {}

  [[nodiscard]] bool idle() const { return entries_.empty(); }
  [[nodiscard]] bool has_unsent() const { return sent_ < entries_.size(); }
  /// Then no more messages may be delivered, until the peer has caught up.
  [[nodiscard]] bool full() const { return entries_.size() >= most_entries; }

  /// In the order of delivery.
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

  Link& link_;
  std::vector<Entry> entries_;
  std::size_t sent_ = 0;  ///< from the front
};

}  // namespace railyard
