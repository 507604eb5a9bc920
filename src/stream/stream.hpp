#pragma once

#include <array>
#include <atomic>

#include "stream/lane_monitor.hpp"
#include "stream/transmitter.hpp"

namespace railyard {

/// Makes one reliable, ordered, flow-controlled stream of frames out of a session's lanes, whatever
/// they lose, repeat or reorder. It knows nothing of what frames mean. This class is the receiving
/// half. The worker owns it.
class Stream : public Transmitter {
 public:
  enum class Phase : std::uint8_t {
    greeting,
    open,
    closed,  ///< frames are still counted, so that the peer learns how far they got
  };

  Stream(WorkerContext& worker, StreamListener& listener, bool connector)
      : Transmitter(worker, listener), connector_(connector) {}

  [[nodiscard]] bool is_connector() const { return connector_; }
  [[nodiscard]] bool is_open() const { return phase_ == Phase::open; }
  [[nodiscard]] bool is_closed() const { return phase_ == Phase::closed; }
  void set_phase(Phase phase);
  [[nodiscard]] LaneMonitor& monitor() { return monitor_; }
  [[nodiscard]] const LaneMonitor& monitor() const { return monitor_; }

  // These two are known once the first lane is there. Any thread may ask for the second.
  [[nodiscard]] std::uint64_t peer_incarnation() const { return peer_incarnation_; }
  [[nodiscard]] std::size_t peer_max_message_size() const {
    return peer_max_message_size_.load(std::memory_order_relaxed);
  }

  void add(LaneBinding binding);
  /// Destroys a lane that has closed, and makes what was on it due.
  void remove(LaneState& lane);
  /// Chooses the lane for small messages again, after a change to any lane's state or attributes.
  void elect_primary();
  /// Gives back all that it holds, once the session is over and has no lanes.
  void clear();

  /// The counters of the lane that brought the last frame, even if it has closed since.
  [[nodiscard]] LaneCounters& inbound() const { return *inbound_; }

  // For the lanes.

  void on_frame(LaneState& lane, Bytes frame, std::size_t tail_size);
  void on_tail(LaneState& lane);
  /// False if the peer does not have those credits.
  [[nodiscard]] bool on_give_back(unsigned credits);

  /// Begins a service, and comes before whatever must know all that the peer has acknowledged.
  void read_unread_header();
  /// Ends a service: flushes, watches the lanes, and acknowledges what cannot wait.
  void acknowledge();
  /// Asks for a service within a moment, for the sake of something that no event will report.
  void serve_soon();
  /// The peer times its lanes by this acknowledgement, or an earlier one may have been lost.
  void ack_now() {
    hasten_ack();
    owes_bitmap_ = !early_.empty();
  }
  bool send_ack(LaneState& lane, const wire::Probe* answered = nullptr,
                std::size_t padded_size = 0);
  /// Takes in the bitmap of the acknowledgement that has just arrived.
  void on_selective_ack(Bytes bitmap) {
    ring_.on_selective(last_received_, bitmap, worker_.loop().now());
  }

 private:
  bool is_intact(LaneState& lane, Bytes frame, std::size_t tail_size);
  bool read_header(LaneState& lane, const wire::Header& header);
  bool may_defer_header(LaneState& lane, std::uint64_t low, std::uint64_t high);
  void on_other_frame(LaneState& lane, Bytes frame, std::size_t tail_size);
  void on_signal(LaneState& lane, const Arrival& arrival, std::size_t tail_size);
  void on_fragment(LaneState& lane, const Arrival& piece);
  void on_new_frame(LaneState& lane, Arrival arrival, std::size_t tail_size);
  void begin_data(LaneState& lane, const Arrival& arrival, std::size_t tail_size);
  template <class Mover>
  void land(LaneState& lane, const Mover& move);
  void end_data(LaneState& lane);
  void sequence(const Arrival& arrival);
  void deliver(const Arrival& arrival);
  void catch_up();
  void tell_lanes_of_window() const;
  void heed(std::uint8_t flags);
  void note_traffic(LaneState& lane);
  [[nodiscard]] bool has(std::uint32_t number) const {
    return wire::before(number, expected_) || (!early_.empty() && early_.has(number));
  }
  /// A connector accepts data early, since the acceptor's first may overtake its `welcome`.
  [[nodiscard]] bool accepts_data() const { return is_open() || (!is_closed() && connector_); }
  [[nodiscard]] bool is_high_water(unsigned owed) const {
    return owed * 100 >= window_ * worker_.settings().credit_high_water_percent;
  }
  [[nodiscard]] bool must_ack() const;
  void on_timer();

  /// The lane of the header that has yet to be read, and the flags of all since the last that was.
  LaneState* unread_lane_ = nullptr;
  std::array<std::uint64_t, 2> unread_header_{};
  std::uint8_t unread_flags_ = 0;
  std::uint32_t last_received_ = 0;  ///< in the last header, which may have been overtaken
  Deadline routine_at_{};            ///< the last poll that had a frame which needed no service
  LaneCounters* inbound_ = nullptr;
  LaneState* heard_on_ = nullptr;
  Phase phase_ = Phase::greeting;
  bool owes_bitmap_ = false;
  const bool connector_;
  EarlyFrames early_;
  Fragments fragments_;
  LaneMonitor monitor_{*this};
  std::shared_ptr<LaneCounters> closed_inbound_;  ///< keeps `inbound_` after its lane has gone
  std::uint64_t peer_incarnation_ = 0;
  std::atomic<std::size_t> peer_max_message_size_ = max_message_size;
  Timer timer_ = Timer::calling<&Stream::on_timer>(this);
};

}  // namespace railyard
