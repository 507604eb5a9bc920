#pragma once

#include <vector>

#include "messages/receives.hpp"
#include "messages/sender.hpp"

namespace railyard {

/// A session's incoming tagged messages. It never holds the stream up: what is unexpected is kept,
/// and once too much is, the peer is *paused*. A paused peer sends only offers, whose payloads it
/// keeps until a receive gets them. A peer with too many offers *asks* whether a tag is expected.
class TagInbox : public ListHook<>, public ListHook<Dormant> {
 public:
  /// Envelopes are given `handle`.
  TagInbox(Operations& ops, Sender& sender, Receives& receives, const Session& handle)
      : ops_(ops), stream_(ops.stream()), sender_(sender), receives_(receives), handle_(handle) {
    own_source_.sessions = 1;
  }

  /// Any thread may ask for this one.
  [[nodiscard]] StreamListener& listener() const { return stream_.listener(); }
  [[nodiscard]] const Session& session() const { return kept_handle_ ? kept_handle_ : handle_; }
  [[nodiscard]] TagSource& source() const { return *source_; }
  Status set_source(std::uint32_t number);
  [[nodiscard]] Error reason_for_end() const { return ops_.refusal(); }

  /// Whether a receive is directed at the peer, and so would fail if that were found dead.
  [[nodiscard]] bool awaits_peer() const { return !source_->directed.empty(); }
  /// The session has stopped asking that. The next such receive has it served.
  void go_dormant() { source_->dormant.push_back(*this); }
  [[nodiscard]] bool is_dormant() const { return List<TagInbox, Dormant>::is_listed(*this); }
  void wake();

  // What the peer has sent. Those that return false have found it malformed.

  void on_message(Tag tag, std::uint64_t data, Bytes payload) {
    if (flow_ < Flow::paused || may_come_late(payload)) [[likely]] {
      receives_.on_message({this, tag, data, payload.size()}, payload);
    }
  }
  void on_offer(Tag tag, std::uint64_t data, Bytes body);
  void on_withdrawn(std::uint64_t operation);
  [[nodiscard]] bool on_paused();
  [[nodiscard]] bool on_ask(Decoder& tags);

  /// Until the peer has paused, the credits of its messages bound what more it can send.
  [[nodiscard]] bool withholds_credits() const { return withholds_credits_; }
  /// Releases the credits of a frame of messages, now or when the peer has paused.
  void release(unsigned credits);

  // For the worker's `Receives`.

  /// A receive or a message that names this session keeps it alive, even once it is down.
  void add_user() { ++users_; }
  void drop_user() {
    if (--users_ == 0 && kept_handle_) [[unlikely]] {
      kept_handle_ = {};  // May destroy this.
    }
  }
  /// Copies a message, or ends the session and gives null if the system is out of memory.
  KeptMessagePtr keep(const TagHeader& header, Bytes bytes);
  /// A payload has been kept for want of a receive.
  void on_unexpected();
  void on_extracted(KeptMessage& message);
  void on_posted(const TagMatcher::Filter& filter);
  /// Gets the payload of the offer that the receive has matched, and then calls `on_fetched`.
  void fetch(Receive& receive);
  /// Ends that early, once nothing can write to the buffer.
  void abandon(Receive& receive, const Error& reason);

  [[nodiscard]] bool has_fetches_to_start() const { return !to_fetch_.empty(); }
  void start_fetches();
  [[nodiscard]] bool has_unsent() const { return has_unsent_; }
  void pump();
  /// The session is over. The payloads that have arrived can still be received.
  void clear();

 private:
  friend KeptMessage::Forget;

  enum class Flow : std::uint8_t { open, must_pause, pausing, paused, must_resume };

  void forget(KeptMessage& message);
  [[nodiscard]] bool fits(std::size_t margins) const;
  bool may_come_late(Bytes payload);
  void set_flow(Flow flow);
  void resume_if_room();
  void permit(Tag tag);
  void have_peer_ask_again();
  void note_unsent();
  Status start_get(Receive& receive, std::size_t size);
  void on_got(Receive& receive, const Status& status);

  Operations& ops_;
  Stream& stream_;
  Sender& sender_;
  Receives& receives_;
  const Session& handle_;
  Session kept_handle_;  ///< once the session is down, for as long as it has users
  TagSource own_source_;
  TagSource* source_ = &own_source_;
  std::size_t users_ = 0;
  std::size_t kept_bytes_ = 0;
  bool has_unsent_ = false;
  bool is_over_ = false;

  Flow flow_ = Flow::open;
  bool withholds_credits_ = false;
  unsigned withheld_credits_ = 0;
  std::size_t late_bytes_ = 0;  ///< of whole messages, since the peer said that it had paused

  List<KeptMessage> offers_;  ///< that are unexpected
  std::size_t offer_count_ = 0;
  List<Receive> to_fetch_;
  unsigned gets_ = 0;

  std::vector<Tag> asked_;  ///< and not expected so far
  bool forgot_an_ask_ = false;
  std::vector<Tag> permits_;
  bool owes_permits_ = false;  ///< even if there are none, which has the peer ask again
};

}  // namespace railyard
