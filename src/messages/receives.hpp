#pragma once

#include <deque>
#include <map>
#include <mutex>

#include <railyard/tags.hpp>

#include "lcore/mailbox.hpp"
#include "messages/tag_matcher.hpp"
#include "stream/context.hpp"

namespace railyard {

class Receives;
class TagInbox;
struct Receive;  // NOLINT(cppcoreguidelines-virtual-class-destructor): it is final
struct Dormant;

/// What a receive can be directed at: one session, or all that have been given the same number.
struct TagSource {
  List<Receive> directed;
  unsigned sessions = 0;            ///< that are not down
  List<TagInbox, Dormant> dormant;  ///< those that must be told of the next directed receive
  std::optional<std::uint32_t> number;
};

/// All that is known of a tagged message but its payload.
struct TagHeader {
  TagInbox* inbox = nullptr;
  Tag tag = 0;
  std::uint64_t data = 0;
  std::size_t size = 0;
};

/// A message that outlives its frame. Its payload follows it in one block, or for an offer the key
/// to the sender's.
struct KeptMessage : TagMatcher::Unexpected, ListHook<> {
  struct Forget {
    void operator()(KeptMessage* message) const;
  };

  [[nodiscard]] TagHeader header() const { return {inbox, tag, data, size}; }
  [[nodiscard]] MutableBytes bytes() const { return storage->bytes().subspan(sizeof *this); }

  TagInbox* inbox = nullptr;
  Block* storage = nullptr;
  std::uint64_t data = 0;
  std::size_t size = 0;
  std::optional<std::uint64_t> offer{};  ///< the sender's operation, while that awaits an answer
  Errc failure{};                        ///< for that answer
};
using KeptMessagePtr = std::unique_ptr<KeptMessage, KeptMessage::Forget>;

/// A receive, probe or claim. Its submitter fills it in; from then on only the worker touches it.
struct Receive final : Mail, TagMatcher::Posted, ListHook<> {
  enum class Kind : std::uint8_t { receive, probe, claim };
  enum class Stage : std::uint8_t {
    free,  ///< or in the mailbox
    posted,
    fetching,  ///< has matched an offer
    ended,     ///< its callback is due
    claimed,   ///< holds a message for a `ClaimedMessage`
  };

  Receive(Receives& owner, ReceiveId identity) : table(owner), id(identity) {}

  void deliver() override;
  void on_timer();

  Receives& table;
  ReceiveId id;
  Receive* next_free = nullptr;
  Kind kind = Kind::receive;
  Stage stage = Stage::free;
  bool on_device = false;
  MutableBytes buffer{};
  ReceiveHandler on_done{};
  /// Set if a thread other than the worker's waits for it, and will give up at the deadline.
  std::shared_ptr<AccessToken> token{};

  // These matter only until it is admitted.
  TagInbox* from = nullptr;
  std::optional<std::uint32_t> source_number{};
  ReceiveId claim = ReceiveId::none;
  Deadline deadline = no_deadline;

  TagHeader matched{};
  Status status{};
  KeptMessagePtr message{};
  Timer timer = Timer::calling<&Receive::on_timer>(this);
  ClaimHandler on_claim{};
  Region region{};                      ///< of `buffer`, for the get
  OperationId get = OperationId::none;  ///< that fetches an offered payload
};

/// A receive as the application hands it over. Nothing is moved out of it unless it is accepted.
struct ReceiveRequest {
  Receive::Kind kind = Receive::Kind::receive;
  Tag tag = 0;
  Tag mask = 0;
  TagInbox* from = nullptr;
  std::optional<std::uint32_t> source_number{};
  ReceiveId claim = ReceiveId::none;  ///< whose message it takes, instead of matching
  MutableBytes buffer{};
  ReceiveHandler* on_done = nullptr;
  ClaimHandler* on_claim = nullptr;
  Deadline deadline = no_deadline;
  bool on_host = false;
  const std::shared_ptr<AccessToken>* token = nullptr;
};

/// One worker's receives, probes and claims, and the tagged messages that wait for them.
class Receives : Immovable {
 public:
  static constexpr std::size_t most_receives = std::size_t{1} << 20U;

  explicit Receives(WorkerContext& worker) : worker_(worker) {}

  // Any thread may call these.

  Result<ReceiveId> submit(const ReceiveRequest& request);
  /// `submit` for the commonest receive: the worker's own, into memory that is known to be the
  /// host's, with no deadline, and ahead of its message. Null if it did nothing.
  Receive* post_now(const ReceiveRequest& request) {
    if (request.kind != Receive::Kind::receive || request.claim != ReceiveId::none ||
        request.token != nullptr || request.deadline != no_deadline ||
        !worker_.owner().is_caller() || own_free_ == nullptr || stopped_ ||
        (!request.on_host && !worker_.is_known_host(request.buffer))) {
      return nullptr;
    }
    Receive& receive = *own_free_;
    TagSource* const from = source_of(request.from, request.source_number);
    receive.filter = {request.tag, request.mask, from};
    if (matcher_.find(receive.filter) != nullptr || (from != nullptr && from->sessions == 0)) {
      return nullptr;
    }
    own_free_ = receive.next_free;
    --own_free_count_;
    receive.kind = Receive::Kind::receive;
    receive.on_device = false;
    receive.buffer = request.buffer;
    receive.on_done = std::move(*request.on_done);
    post(receive, from);
    return &receive;
  }
  void cancel(ReceiveId id);
  /// Drops the message that a claim holds.
  void discard(ReceiveId claim);
  [[nodiscard]] std::size_t posted_count() const { return matcher_.posted_count(); }
  [[nodiscard]] std::size_t unexpected_count() const { return matcher_.unexpected_count(); }

  // Only the worker may call these.

  /// Gives a message that has just arrived to its receive, or else keeps it.
  void on_message(const TagHeader& header, Bytes payload);
  /// The same for an offer, which it returns if that is unexpected.
  KeptMessage* on_offer(KeptMessagePtr message);
  /// Takes an unexpected message out of matching.
  KeptMessagePtr extract(KeptMessage& message);
  /// Whether such a message would find a receive, probe or claim.
  [[nodiscard]] bool expects(Tag tag, const TagSource& source) {
    return matcher_.find(tag, &source) != nullptr;
  }
  /// Tells the inbox of each filter that is posted, until it unlinks itself.
  void watch_filters(TagInbox& inbox);
  TagSource& source(std::uint32_t number);
  /// Fails the receives that are directed at the source.
  void fail_all(TagSource& directed_at, const Error& reason);
  /// A receive that had matched an offer is over. Its callback runs later.
  void on_fetched(Receive& receive, const Status& status);

  void run_callbacks();
  /// Once no session is left: fails every receive, and drops every message.
  void clear();
  /// `clear`, after which it refuses receives. The mailbox must be closed.
  void stop();

 private:
  friend Receive;

  /// Brings a poll in which to run callbacks.
  struct Wakeup final : Mail {
    explicit Wakeup(Receives& owner) : table(owner) {}
    void deliver() override;
    Receives& table;
    bool is_sent = false;
  };

  TagSource* source_of(const TagInbox* session, std::optional<std::uint32_t> number) {
    return session != nullptr || number ? &find_source(session, number) : nullptr;
  }
  TagSource& find_source(const TagInbox* session, std::optional<std::uint32_t> number);

  Receive* make(bool by_worker);
  Receive* make_under_lock();
  Result<ReceiveId> mail(Receive& receive, const ReceiveRequest& request);
  void release(Receive& receive);
  void recycle(Receive& receive);
  void free_under_lock(Receive& receive);
  Receive* find(ReceiveId id);

  void admit(Receive& receive);
  void post(Receive& receive, TagSource* from) {
    receive.stage = Receive::Stage::posted;
    matcher_.add(receive);
    if (from != nullptr) {
      from->directed.push_back(receive);
    }
    if (!watchers_.empty() || (from != nullptr && !from->dormant.empty())) [[unlikely]] {
      announce(receive.filter, from);
    }
  }
  void admit_claimed(Receive& receive);
  void on_found(Receive& receive, KeptMessage& message);
  void announce(const TagMatcher::Filter& filter, TagSource* from);
  void on_other_message(TagHeader header, Bytes payload);
  void keep(Receive* claim, const TagHeader& header, Bytes payload);
  Receive* match(const TagHeader& header);
  void unpost(Receive& receive);
  bool may_take(Receive& receive);
  void take(Receive& receive, KeptMessagePtr message);
  void land(Receive& receive, Bytes payload);
  Status copy_with_care(const Receive& receive, Bytes payload);

  void fail(Receive& receive, const Error& reason);
  void end(Receive& receive);
  void run_callback(Receive& receive, const Status& status, const TagHeader& header);
  void run_claim_handler(Receive& claim);

  WorkerContext& worker_;
  TagMatcher matcher_;
  List<Receive> ended_;
  List<TagInbox> watchers_;
  Receive* own_free_ = nullptr;  ///< which only the worker uses, and so without the lock
  std::size_t own_free_count_ = 0;
  bool stopped_ = false;
  Wakeup wakeup_{*this};
  std::map<std::uint32_t, TagSource> sources_;

  std::mutex mutex_;  ///< for the next two
  std::deque<Receive> all_;
  Receive* shared_free_ = nullptr;
};

}  // namespace railyard
