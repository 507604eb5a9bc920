#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include <railyard/session.hpp>

#include "base/list.hpp"
#include "lcore/mailbox.hpp"
#include "lcore/timers.hpp"
#include "memory/access_token.hpp"
#include "memory/blocks.hpp"
#include "operations/segments.hpp"
#include "stream/tx_ring.hpp"

namespace railyard {

class Operations;
struct AtomicState;

/// Which part of its session has an operation, and so in which list it is.
enum class Stage : std::uint8_t {
  submitted,
  waiting,       ///< in the backlog, for room to start
  issuing,       ///< a put or get with more to start
  transferring,  ///< one with all of it started
  blocked,       ///< a flush behind earlier puts, gets and atomics
  queued,        ///< a message or atomic that has no number yet
  sent,          ///< waiting to hear that it was handled
  called,        ///< waiting for its reply
  ended,         ///< its callback is due
};

/// The progress of a put or get.
struct Transfer {
  enum class Direction : std::uint8_t { put, get };

  Direction direction = Direction::put;
  Segments segments{};
  bool notifies = false;

  std::size_t segment = 0;  ///< the next to start, and how far into it
  std::size_t offset = 0;
  std::size_t awaited_bytes = 0;  ///< asked for in `get` frames
  unsigned posted_copies = 0;
  unsigned device_writes = 0;  ///< to a local device
  unsigned frames = 0;
  unsigned stale_shares = 0;
  bool copied = false;  ///< some of it went one-sided
  bool sent_last = false;
  bool awaits_done = false;
  bool frames_only = false;     ///< a one-sided attempt was refused
  bool owes_flush = false;      ///< a NIC has written to a device of the peer's that needs one
  bool refused_by_nic = false;  ///< the peer's NIC would not reach its device
  /// The segment and offset from which to start again, once nothing is under way.
  std::optional<std::pair<std::size_t, std::size_t>> redo_from{};
};

/// An accepted operation that could not end in the call that submitted it. Its submitter fills it
/// in; from then on only the worker touches it. A put or get that notifies goes on as a message.
struct Op final : Mail,
                  SourceOwner,
                  ListHook<>,
                  ListHook<struct OnOffer>,
                  ListHook<struct HeldBack> {
  explicit Op(OperationId identity) : id(identity) {}

  void deliver() override;
  void on_timer();
  [[nodiscard]] bool held_back() const { return List<Op, HeldBack>::is_listed(*this); }
  [[nodiscard]] bool goes_by_put() const { return static_cast<bool>(on_device); }
  /// Whether its local memory has been taken back, so that it must fail with `loss()`. The answer
  /// holds for as long as the caller's `KeyTable::Reader` lives.
  [[nodiscard]] bool lost_memory(const MemoryDomain& domain) {
    return (token && !token->valid()) || (transfer && transfer->segments.lost_a_region(domain));
  }
  [[nodiscard]] Error loss() const;
  /// Lets the peer read some of its buffer, if the lane can do that for any memory.
  std::optional<pmd::RemoteMemory> lend(const LaneState& lane, Bytes bytes);

  Operations* table = nullptr;
  OperationId id;
  Stage stage = Stage::submitted;
  bool reached_peer = false;  ///< so a failure's outcome is unknown
  bool sent_at_once = false;  ///< so it never held a payload
  bool exposed = false;       ///< the peer may be reading its buffer
  bool counted = false;       ///< its bytes counted as sent when it was exposed
  bool cancelled = false;     ///< by the application, which needs no flush to tell it so
  bool in_backlog = false;    ///< so it does not count against `queue-depth`

  wire::Record record{};
  std::uint64_t call = 0;  ///< or the tag
  std::uint64_t data = 0;  ///< of a tagged message
  Bytes payload{};
  BlockPtr copy{};  ///< holds `payload`, unless that is borrowed
  /// Set if a thread other than the worker's waits for it, and will give up at the deadline.
  std::shared_ptr<AccessToken> token{};
  std::uint32_t frame_number = 0;
  std::uint16_t record_index = 0;  ///< in that frame
  bool pulled = false;
  std::size_t streamed = 0;
  int numa_node = 0;  ///< of `payload`, once it is pulled

  Region on_device{};                      ///< holds `payload`, if that is borrowed device memory
  OperationId filler = OperationId::none;  ///< the put that moves it
  std::shared_ptr<Region> lent{};          ///< lets the peer get `payload`, for a tagged offer

  std::optional<Transfer> transfer{};
  AtomicState* atomic = nullptr;  ///< owned by `on_done`, or else by `copy`
  std::uint64_t serial = 0;       ///< orders it among its session's flushes
  std::size_t blockers = 0;       ///< for a flush: the earlier operations that it waits for

  Precondition precondition{};
  Completion on_done{};
  ReplyHandler on_reply{};
  Deadline deadline = no_deadline;
  Timer timer = Timer::calling<&Op::on_timer>(this);
  std::optional<Error> error{};
};

/// A worker's operations. An id is a place and a count of its uses, so a stale one, from the
/// application or from a peer, finds nothing.
class OpPool : Immovable {
 public:
  static Result<std::unique_ptr<OpPool>> create(unsigned count, int numa_node);
  OpPool(Pool pool, unsigned count);

  // Any thread may call these.

  /// Returns null if the pool has no operation left.
  Op* make(Operations& table, Caller caller) {
    auto* const op = static_cast<Op*>(pool_.take(caller));
    if (op != nullptr) {
      in_use_.add(1, caller);
      op->table = &table;
    }
    return op;
  }
  /// If the pool is empty, the operation comes from the heap and has no id.
  Op& make_anyway(Operations& table, Caller caller);
  /// Makes one that may wait long. It has an id, and leaves the pool to those that are under way.
  Op& make_extra(Operations& table);
  [[nodiscard]] std::size_t extra_count() const { return extras_in_use_.get(); }
  void destroy(Op& op, Caller caller);
  /// Takes back an operation whose fields are all as they were when it was made.
  void give(Op& op, Caller caller) {
    op.id = next_use(op.id);
    pool_.give(&op, caller);
    in_use_.add(-1, caller);
  }
  [[nodiscard]] std::int64_t free_count() const { return count_ - in_use_.get(); }

  // Only the worker may call these.

  /// An extra operation needs this before `set_admitted`.
  void make_findable(const Op& op) {
    admitted_.resize(std::max<std::size_t>(admitted_.size(), place_of(op.id) + 1));
  }
  void set_admitted(const Op& op, Op* value) {
    if (op.id != OperationId::none) {
      admitted_[place_of(op.id)] = value;
    }
  }
  /// An admitted operation of this session that has not ended.
  [[nodiscard]] Op* find(OperationId id, const Operations& table) const {
    Op* const op = place_of(id) < admitted_.size() ? admitted_[place_of(id)] : nullptr;
    const bool live = op != nullptr && op->id == id && op->table == &table;
    return live && op->stage != Stage::ended ? op : nullptr;
  }

 private:
  static constexpr std::uint64_t one_use = std::uint64_t{1} << 32U;

  static std::uint32_t place_of(OperationId id) { return static_cast<std::uint32_t>(id); }
  static OperationId next_use(OperationId id) {
    // The count of uses skips zero, which would make `OperationId::none`.
    const std::uint64_t next = static_cast<std::uint64_t>(id) + one_use;
    return static_cast<OperationId>(next < one_use ? next + one_use : next);
  }

  Pool pool_;  ///< free operations stay constructed, and own nothing
  SplitCounter in_use_;
  const std::int64_t count_;
  std::vector<Op*> admitted_;

  std::mutex extras_mutex_;
  std::deque<Op> extras_;  ///< their places follow the pool's
  std::vector<Op*> free_extras_;
  Counter extras_in_use_;  ///< written under the lock
};

}  // namespace railyard
