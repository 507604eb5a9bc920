#pragma once

#include <deque>

#include "memory/gpu_use.hpp"
#include "stream/tx_ring.hpp"

namespace railyard {

/// Copies device bytes that are about to go in frames into bounce buffers, ahead of their turn, so
/// that the device and the lane work at the same time.
class ReadAhead : Immovable {
 public:
  struct Run {
    std::uint64_t operation;
    const DevicePlace& place;
    Bytes bytes;
  };

  /// The staged beginning of `first`; "try again" while it is being copied. `each(visit)` shows
  /// what is to be sent from `first` on, in order, until `visit` says false.
  template <class Each>
  Result<Source> front(const Run& first, const Each& each) {
    if (const Status allowed = first.place.may_stage(); !allowed) {
      return allowed.error();
    }
    if (!slices_.empty() &&
        (!begins_with(first.operation) || slices_.front().from != first.bytes.data())) {
      clear();
    }
    if (staged_ <= depth / 2) {
      std::size_t skip = staged_;
      each([&](const Run& run) {
        const std::size_t skipped = std::min(skip, run.bytes.size());
        skip -= skipped;
        return add(run.operation, run.place, run.bytes.subspan(skipped));
      });
      start_batch();
    }
    return take_front(first.bytes.size());
  }
  /// Records that `size` bytes of what `front` gave have been sent.
  void consume(std::size_t size);

  [[nodiscard]] bool empty() const { return slices_.empty(); }
  [[nodiscard]] bool begins_with(std::uint64_t operation) const {
    return !slices_.empty() && slices_.front().operation == operation;
  }

 private:
  static constexpr std::size_t depth = 4 * mib;

  struct Slice {
    std::uint64_t operation;
    const std::byte* from;
    DeviceLease bounce;
    Bytes bytes;
    bool ends_batch = false;
    std::optional<Error> error{};
  };

  bool add(std::uint64_t operation, const DevicePlace& place, Bytes bytes);
  void start_batch();
  Result<Source> take_front(std::size_t most);
  void clear();

  std::deque<Slice> slices_;
  std::size_t staged_ = 0;
  std::size_t ready_ = 0;  ///< slices whose copies have ended
  std::size_t unstarted_ = 0;
  std::size_t unstarted_bytes_ = 0;
  bool halted_ = false;  ///< by an error, after which no more is read until it has been told
  std::shared_ptr<Device> device_;
  BounceAllocator bounces_;
  CopyBatch batch_;
  CopyQueue queue_;  ///< last, so that its copies end before their buffers go
};

}  // namespace railyard
