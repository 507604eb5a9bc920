#pragma once

#include <bitset>
#include <optional>

#include <railyard/device.hpp>

#include "stream/frame_list.hpp"
#include "stream/wire.hpp"

namespace railyard {

/// A numbered frame that has passed the stream's checks.
struct Arrival {
  Bytes body{};
  std::uint32_t number = 0;
  unsigned credits = 0;  ///< to be released when the frame has been dealt with
  wire::Kind kind{};
  std::uint8_t flags = 0;
};

/// A frame of bulk data. Its bytes land as they come, and only this record waits for its turn.
struct DataFrame : Arrival {
  wire::Data where{};
  std::size_t size = 0;
  std::size_t moved = 0;
  std::optional<Errc> refusal{};
  DeviceLease bounce{};  ///< has the bytes, if their place is on a device
};

/// Frames that have overtaken an earlier one. They keep their credits, which bounds them.
class EarlyFrames : Immovable {
 public:
  struct Frame : FrameBuffer {
    DataFrame arrival;  ///< only its `Arrival` is set, unless it is bulk data
  };

  [[nodiscard]] bool empty() const { return frames_.empty(); }
  [[nodiscard]] bool has(std::uint32_t number) const;
  /// Keeps a copy of the frame. Returns false if the system is out of memory.
  [[nodiscard]] bool add(BlockPool& pool, const Arrival& arrival);
  /// The first frame, if it has this number. It stays until it is erased.
  [[nodiscard]] Frame* first_if(std::uint32_t number) const {
    Frame* const first = frames_.front();
    return first != nullptr && first->arrival.number == number ? first : nullptr;
  }
  void clear() { frames_.clear(); }

  /// For a selective acknowledgement: bit `n` stands for frame `expected + n`.
  [[nodiscard]] std::size_t bitmap_size(std::uint32_t expected) const;
  void write_bitmap(std::uint32_t expected, std::byte* to) const;

 private:
  /// The last frame that does not come after `number`.
  [[nodiscard]] Frame* at_or_before(std::uint32_t number) const;

  FrameList<Frame> frames_;  ///< by number
};

/// Frames that are being replayed in pieces, because the new lane's frames are shorter.
class Fragments : Immovable {
 public:
  struct Frame : FrameBuffer {
    [[nodiscard]] bool whole() const { return have.count() * wire::fragment_size >= bytes.size(); }

    std::uint32_t number = 0;
    std::bitset<wire::max_fragments> have;
  };

  /// The frame that the piece is part of. Null if it does not fit that, if all the frames would be
  /// more than `most_bytes`, or if the system is out of memory.
  Frame* add(BlockPool& pool, std::uint32_t number, const wire::Fragment& fragment, Bytes piece,
             std::size_t most_bytes);
  void erase(std::uint32_t number);
  [[nodiscard]] bool empty() const { return frames_.empty(); }
  void clear() { frames_.clear(); }

 private:
  FrameList<Frame> frames_;
};

}  // namespace railyard
