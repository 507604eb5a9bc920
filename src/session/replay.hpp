#pragma once

#include "session/op.hpp"
#include "session/parcels.hpp"
#include "session/path.hpp"

namespace railyard {

/// Bulk bytes, and what keeps them readable: an operation's buffer, or else a key's range.
struct Source {
  Bytes bytes{};
  Op* op = nullptr;
  KeyName key{};
  DeviceLease staged{};  ///< holds `bytes`, if they are a copy of device memory
};

/// The frames that have been sent and not yet received. Bulk bytes are not copied: they are read
/// again if their source still stands, and a tombstone takes their place if not.
class Replay : Immovable {
 public:
  struct Frame : Parcel {  // `bytes` is the body, up to any bulk bytes
    [[nodiscard]] std::size_t size() const { return bytes.size() + source.bytes.size(); }

    std::uint32_t number = 0;
    wire::Kind kind{};
    std::uint8_t flags = 0;
    bool replayed = false;
    bool disowned = false;
    Path* path = nullptr;  ///< null while it waits to be sent again
    std::uint32_t serial = 0;
    Source source{};
  };

  [[nodiscard]] bool empty() const { return frames_.empty(); }
  [[nodiscard]] bool has_due() const { return due_ != 0; }

  /// What a frame's header says about the frame itself.
  struct Label {
    std::uint32_t number;
    wire::Kind kind;
    std::uint8_t flags;
  };
  /// The caller copies a body of `size` bytes to its `room_of`. Null if the system is out of
  /// memory.
  [[nodiscard]] Frame* keep(BlockPool& pool, Path& path, Label label, std::size_t size,
                            const Source* source);
  static std::byte* room_of(Frame& frame) { return Parcels<Frame>::room_of(frame); }
  /// Every frame before `received` has arrived.
  void on_received(std::uint32_t received, Deadline now);
  /// So have those in the bitmap. Those that their own lane has passed over become due.
  void on_selective(std::uint32_t received, Bytes bitmap, Deadline now);
  /// All that is on this lane becomes due.
  void write_off(const Path& path);
  /// The operation's buffer must not be read again.
  void disown(Op& op) {
    if (op.frames_in_replay != 0) [[unlikely]] {
      forget_source(op);
    }
  }
  void clear();

  /// The first that is due after `previous`, or the first of all.
  [[nodiscard]] Frame* next_due(const Frame* previous) const;
  void on_resent(Frame& frame, Path& path);

 private:
  void on_arrived(Frame& frame, Deadline now);
  void forget_source(Op& op);
  void make_due(Frame& frame);
  void erase(Frame& frame);

  Parcels<Frame> frames_;  ///< by number
  std::size_t due_ = 0;
};

}  // namespace railyard
