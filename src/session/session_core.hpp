#pragma once

#include <atomic>
#include <mutex>

#include "session/datapath.hpp"

namespace railyard {

/// A `Session`'s state: its datapath, and how it comes up, sleeps through idleness and goes down.
/// The worker owns it, save where a comment says "any thread".
class SessionCore final : public Datapath, public ListHook<InHost> {
 public:
  enum class Role : std::uint8_t { connector, acceptor };

  /// Any thread may create a session. The worker must then `join` it.
  static SessionRef create(std::shared_ptr<SessionHost> host, Role role, std::string peer,
                           Bytes greeting);

  // Any thread may call these.

  /// A handle is a reference that also keeps a connector's session open.
  void add_handle();
  void drop_handle();
  void close(Deadline deadline);
  [[nodiscard]] Status status() const { return ops_.status(); }
  [[nodiscard]] SessionInfo info() const override;
  /// Runs `task(*this)` on the worker: at once, if that is the caller.
  template <class Task>
  void on_worker(Task task) {
    if (host_->owner().is_caller()) {
      task(*this);
    } else {
      host_->loop().mailbox().post(
          [self = SessionRef(*this), task = std::move(task)]() mutable { task(*self); });
    }
  }

  // Only the worker may call these.

  void join();
  void attach(LaneBinding binding);
  void configure_lane(LaneId id, LaneConfig config);
  /// The peer may have given up on lanes that look fine from here, since nothing is sent on them.
  void check_lanes(bool peer_asked);
  /// The node is shutting down: tells the peer that new calls are refused.
  void begin_drain();
  void begin_close(Deadline deadline, Errc reason);
  void abort(const Error& reason) override;
  /// The slow path has lost the peer, or heard that it has closed this session.
  void on_peer_gone(const Error& reason);
  /// Does all that the poll has made due.
  void service();

  [[nodiscard]] void* user_data() const { return user_data_.get(); }
  void set_user_data(std::shared_ptr<void> data) {
    // Once down, nothing would release it, and it may hold a handle to this session.
    if (state_ != State::down) {
      user_data_ = std::move(data);
    }
  }

  /// Any thread: whether a completion queue holds a `writable` event of this session.
  std::atomic<bool> writable_queued = false;

 private:
  enum class State : std::uint8_t {
    connecting,  ///< waiting for its first lane
    greeting,    ///< waiting for `hello` or `welcome`
    open,        ///< with any number of lanes, or none
    lingering,   ///< has said `close`, and gives that a moment to arrive
    ending,      ///< waiting for the fences, and then for its last service
    down,
  };

  SessionCore(std::shared_ptr<SessionHost> host, Role role, std::string peer, Bytes greeting);

  void on_frame(const Arrival& frame) override;
  void on_lane_answered(LaneId lane) override;
  void on_lanes_changed() override;
  void on_lane_stalled(LaneId lane, Duration silence) override;
  void on_silent(Duration silence) override;
  void on_bulk() override;
  void on_lane_busy(LaneId lane) override;
  void request_lanes(const Gpus& gpus) override;
  void on_lane_closed(LaneState& lane, const Error& cause) override;
  void protocol_error(const char* what) override;

  void on_greeting(Bytes greeting);
  void on_goodbye(Bytes body);
  void become(State state, std::optional<wire::Kind> signal = {});
  void send_signal();
  void say_goodbye(const Error& reason);
  void set_reason(const Error& reason);
  /// Returns false if the session has ended.
  bool review_state();
  void retire();
  void start_ticking();
  void schedule_tick();
  void on_tick();
  void set_awaits_peer(bool awaits);
  void on_close_timer();

  State state_ = State::connecting;
  std::optional<wire::Kind> signal_;  ///< a lifecycle frame that must go next
  std::optional<Errc> closing_;
  bool owes_draining_ = false;  ///< the frame that says so
  bool was_up_ = false;
  bool asked_for_lanes_ = false;  ///< and none has answered since
  bool peer_knows_end_ = false;
  bool awaits_peer_ = false;  ///< as `activity_` has been told
  std::shared_ptr<void> user_data_;
  Buffer greeting_;
  std::shared_ptr<PeerActivity> activity_;
  std::optional<Error> verdict_;  ///< the slow path's, while the lanes are read once more
  Deadline close_deadline_ = no_deadline;
  std::uint32_t frames_at_tick_ = 0;
  std::uint32_t heard_at_tick_ = 0;
  Duration quiet_for_{};
  Timer tick_timer_ = Timer::calling<&SessionCore::on_tick>(this);
  Timer close_timer_ = Timer::calling<&SessionCore::on_close_timer>(this);

  std::atomic<int> handles_ = 0;
  mutable std::mutex mutex_;                 ///< for `info_`, which other threads read
  std::shared_ptr<const SessionInfo> info_;  ///< the primary lane's, once there has been one
};

}  // namespace railyard
