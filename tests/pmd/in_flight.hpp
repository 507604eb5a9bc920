#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <vector>

namespace railyard::test {

class End;

/// The frames that one host has sent over a network that may drop them, and that have yet to come.
/// With these the rig does a session's part: it holds back, sends again, and knows a duplicate.
/// It knows a frame by its bytes, so a test must not send the same ones on two lanes of a host.
class InFlight {
 public:
  struct Frame {
    End* from;
    std::string bytes;
  };

  [[nodiscard]] bool is_full() const { return frames_.size() >= window; }
  void on_sent(End& from, std::string_view frame) {
    frames_.push_back({&from, std::string(frame)});
  }
  void on_closed(const End& end) {
    std::erase_if(frames_, [&end](const Frame& frame) { return frame.from == &end; });
  }

  /// False for a second copy of a frame that was sent twice.
  bool on_arrived(std::string_view frame) {
    const auto found = std::ranges::find(frames_, frame, &Frame::bytes);
    if (found == frames_.end()) {
      return !sent_twice_.contains(frame);
    }
    frames_.erase(found);
    return true;
  }

  const std::vector<Frame>& to_send_again() {
    for (const Frame& frame : frames_) {
      sent_twice_.insert(frame.bytes);
    }
    return frames_;
  }

 private:
  static constexpr std::size_t window = 32;

  std::vector<Frame> frames_;
  std::set<std::string, std::less<>> sent_twice_;
};

}  // namespace railyard::test
