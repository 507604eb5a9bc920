#pragma once

#include <cstdint>

#include <railyard/types.hpp>

namespace railyard {

/// How many packets may be on their way over a lane whose network drops what it cannot carry, and
/// how soon a silence means loss. The window is TCP Veno's (Fu and Liew, 2003), and loss is found
/// as by RACK-TLP (RFC 8985). Serial numbers are the `LaneStats`'s, and so is the late stamping.
class Congestion {
 public:
  explicit Congestion(std::size_t packet_size) : packet_size_(packet_size) {}

  [[nodiscard]] bool is_open() const { return in_flight_ + fragments_ < window_; }
  /// Whether the next frame should ask to be acknowledged at once. Acknowledgements open the
  /// window, so there must be several in each.
  [[nodiscard]] bool wants_ack() const {
    return std::min(in_flight_, unasked_) + 1 >= std::min(window_ / 4, most_unasked);
  }

  void on_sent(std::uint32_t serial, std::size_t bytes, bool asks_ack);
  /// Fragments are not acknowledged singly. They count until a probe has followed them through.
  void on_fragment(std::size_t bytes) { fragments_ += packets_in(bytes); }
  void on_arrived(std::uint32_t serial, std::size_t bytes, bool replayed, Deadline now);
  void on_lost(std::uint32_t serial, std::size_t bytes);

  void on_probe(std::uint32_t serial, Deadline now);
  void on_answer(std::uint32_t serial, Deadline now);
  /// Starts the clocks, and says when to probe if nothing is heard until then.
  Deadline stamp(Deadline now);
  void on_idle() { on_progress(); }
  /// Runs each second, and forgets reordering that has ceased.
  void age() { reordering_ = std::max(reordering_ / 2, least_reordering); }

  [[nodiscard]] bool has_fragments() const { return fragments_ != 0; }
  /// A frame is lost once it has been overtaken by this many.
  [[nodiscard]] std::uint32_t reordering() const { return reordering_; }
  [[nodiscard]] unsigned window() const { return window_; }

 private:
  static constexpr Deadline unstamped{};
  static constexpr unsigned most_unasked = 16;
  static constexpr std::uint32_t least_reordering = 3;

  enum class Timing : std::uint8_t { nothing, frame, probe };

  [[nodiscard]] unsigned packets_in(std::size_t bytes) const {
    return bytes <= packet_size_ ? 1 : static_cast<unsigned>((bytes - 1) / packet_size_ + 1);
  }
  [[nodiscard]] bool has_queue() const;
  void grow(unsigned packets);
  void end_timing(Deadline now);
  void on_progress();

  std::size_t packet_size_;
  unsigned in_flight_ = 0;
  unsigned fragments_ = 0;
  unsigned unasked_ = 0;  ///< since a frame last asked for an acknowledgement
  unsigned window_ = 10;  ///< RFC 6928
  unsigned slow_start_until_ = UINT32_MAX;
  unsigned towards_growth_ = 0;
  bool filled_ = false;  ///< since the window last changed, it has been in use

  std::uint32_t newest_sent_ = 0;
  std::uint32_t newest_arrived_ = 0;
  std::uint32_t recovering_until_ = 0;  ///< losses up to this have been answered for
  bool recovering_ = false;
  std::uint32_t reordering_ = least_reordering;

  Timing timing_ = Timing::nothing;
  std::uint32_t timed_serial_ = 0;
  Deadline timed_since_ = unstamped;
  Duration least_round_trip_ = Duration::max();
  Duration last_round_trip_{};
  Duration mean_round_trip_{};
  Duration deviation_{};
  Deadline quiet_since_ = unstamped;
  unsigned probes_ = 0;  ///< since the last progress
};

}  // namespace railyard
