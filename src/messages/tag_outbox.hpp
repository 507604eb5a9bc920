#pragma once

#include <atomic>
#include <mutex>
#include <set>

#include "operations/operations.hpp"

namespace railyard {

/// Lets a peer get a tagged message's payload, for as long as the result lives.
Result<std::shared_ptr<Region>> lend_payload(const WorkerContext& worker, Bytes payload,
                                             const DevicePlace& place);

/// A session's tagged offers, which wait for the peer's receives. They may wait for ever, so they
/// have room of their own, beside the session's queue and its share of the budget. Once that is
/// full, a message is taken only with a *permit*: the peer's word that it expects the tag.
class TagOutbox : Immovable {
 public:
  explicit TagOutbox(Operations& ops) : ops_(ops), stream_(ops.stream()) {}

  // Any thread may call these.

  /// Whether even short messages must be offered.
  [[nodiscard]] bool is_paused() const { return paused_.load(std::memory_order_relaxed); }
  /// Says "try again", and asks the peer about the tag, unless the message may be sent. The charge,
  /// if there is one, pays for the copy of its payload.
  Result<Charge> admit(const SendRequest& request);

  // Only the worker may call these.

  [[nodiscard]] const List<Op>& offers() const { return offers_; }
  [[nodiscard]] bool may_offer() const { return count_.get() < wire::max_tag_offers; }
  /// The offer has left.
  void add(Op& op);
  void remove(Op& op);

  /// Returns false if the peer was not entitled to say so.
  [[nodiscard]] bool on_pause(bool paused);
  [[nodiscard]] bool on_permit(Decoder& tags);

  [[nodiscard]] bool has_unsent() const { return has_unsent_.load(std::memory_order_relaxed); }
  void pump();
  [[nodiscard]] bool owes_writable() const {
    return owes_writable_.load(std::memory_order_relaxed);
  }
  /// Returns true once for each "try again", when a send may have a better chance.
  bool take_writable();

 private:
  [[nodiscard]] bool has_room_for_permitted() const;
  Charge try_charge(std::size_t size);
  Charge try_charge_permitted(std::size_t size);

  Operations& ops_;
  Stream& stream_;
  List<Op> offers_;
  Counter count_;
  std::atomic<bool> paused_ = false;
  std::atomic<bool> has_unsent_ = false;
  std::atomic<bool> owes_writable_ = false;
  bool owes_paused_ = false;
  bool has_news_ = false;  ///< from the peer, since the last `writable`

  std::mutex mutex_;  ///< for the rest
  std::shared_ptr<Account> account_;
  std::shared_ptr<Account> permitted_account_;
  std::optional<std::size_t> permitted_bytes_;  ///< of the shortest copy that lacks only room
  std::size_t wanted_bytes_ = 0;
  std::set<Tag> to_ask_;
  std::optional<Tag> last_asked_;
  std::set<Tag> permits_;
};

}  // namespace railyard
