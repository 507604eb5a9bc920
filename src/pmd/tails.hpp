#pragma once

// An optional part of the driver contract, for a lane that is a byte stream.

#include <railyard/result.hpp>

#include "base/immovable.hpp"

namespace railyard::pmd {

/// What a lane tells its user about tails, under the rules of `LaneUser`.
class TailUser : Immovable {
 public:
  /// Takes the place of `LaneUser::on_frame`. The tail comes before the next frame.
  virtual void on_frame_with_tail(Bytes frame, std::size_t tail_size) = 0;
  /// More of the tail may have arrived: call `Tails::receive_tail` or `Tails::skip_tail`.
  virtual void on_tail() = 0;

 protected:
  TailUser() = default;
  ~TailUser() = default;
};

/// A tail is bulk data that follows a frame, and passes straight between the stream and the user's
/// memory. The rules of `Lane` apply.
class Tails : Immovable {
 public:
  /// Call it between `Port::attach` and the next poll.
  void deliver_tails_to(TailUser& user) { tail_user_ = &user; }

  /// Commits a frame and a tail of 1 to `tail_size` bytes, which leave by the next flush or poll.
  virtual void commit_with_tail(std::size_t size, Bytes tail) = 0;
  /// Moves up to `into.size()` bytes of the current tail, and says how many.
  virtual std::size_t receive_tail(MutableBytes into) = 0;
  /// Drops the rest of the current tail, as it arrives.
  virtual void skip_tail() = 0;

 protected:
  Tails() = default;
  ~Tails() = default;

  TailUser* tail_user_ = nullptr;
};

}  // namespace railyard::pmd
