#pragma once

#include "stream/frame_list.hpp"
#include "stream/stream.hpp"

namespace railyard {

/// Applies the peer's atomics as their frames take effect. A frame keeps its credit until its
/// answers have left, which bounds them.
class AtomicTarget : Immovable {
 public:
  explicit AtomicTarget(Stream& stream) : stream_(stream) {}

  [[nodiscard]] bool idle() const { return answers_.empty(); }

  /// Returns false if the frame is malformed.
  [[nodiscard]] bool on_atomics(const Arrival& arrival);
  /// Answers what credits and room allow.
  void pump();
  void clear() { answers_.clear(); }

 private:
  struct Answers : FrameBuffer {
    unsigned credits = 0;
  };

  Stream& stream_;
  FrameList<Answers> answers_;
};

}  // namespace railyard
