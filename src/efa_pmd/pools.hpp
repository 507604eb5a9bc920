#pragma once

// The send buffers and copy requests that a port's lanes share. The worker owns them.

#include <deque>
#include <vector>

#include "base/list.hpp"
#include "efa_pmd/buffers.hpp"

namespace railyard::efa {

class Lane;

/// A send buffer. It is kept until its completion, inline or not, since it may have to go again.
struct SendBuffer : ListHook<> {
  std::byte* data = nullptr;
  Lane* lane = nullptr;
  std::uint32_t size = 0;
  std::uint32_t token = 0;
};

/// Has one buffer for each entry of the send queue, so that the queue is never full.
class SendPool : Immovable {
 public:
  SendPool(const Buffers& buffers, unsigned count) : frames_(count), reserve_(count / 4) {
    for (unsigned index = 0; index < count; ++index) {
      frames_[index].data = buffers.send_buffer(index);
      free_.push_back(&frames_[index]);
    }
  }

  /// Gives a buffer to a lane that has `held` already, or null. The device takes seconds to give up
  /// on a dead peer, so a lane must leave free as many as it holds, and a reserve. Half of that is
  /// for lanes that have few, and half for those that have none.
  SendBuffer* take(unsigned held) {
    if (free_.size() <= held + reserve_) [[unlikely]] {
      if (held >= few || free_.size() <= (held == 0 ? 0 : reserve_ / 2)) {
        return nullptr;
      }
    }
    SendBuffer* const frame = free_.back();
    free_.pop_back();
    return frame;
  }
  void give(SendBuffer& frame) { free_.push_back(&frame); }

 private:
  static constexpr unsigned few = 8;

  std::vector<SendBuffer> frames_;
  std::vector<SendBuffer*> free_;
  unsigned reserve_;
};

/// One RDMA operation.
struct CopyOrder {
  enum class Kind : std::uint8_t {
    read,
    write,
    read_for_peer,  ///< a read that stands in for the peer's write
  };

  Lane* lane = nullptr;
  std::byte* local = nullptr;
  std::uint64_t remote = 0;
  std::uint32_t lkey = 0;
  std::uint32_t rkey = 0;
  std::uint32_t size = 0;
  std::uint8_t batch = 0;
  Kind kind{};
  bool read_back = false;  ///< for a write: whether its last byte is read to flush its batch
};

/// A copy that waits in its lane, or is in flight in its port.
struct CopyRequest : CopyOrder, ListHook<> {};

/// Grows to the most requests that were ever wanted at once, which each lane bounds.
class CopyPool : Immovable {
 public:
  CopyRequest& take() { return free_.empty() ? all_.emplace_back() : *free_.pop_front(); }
  void give(CopyRequest& request) { free_.push_back(request); }

 private:
  std::deque<CopyRequest> all_;
  List<CopyRequest> free_;
};

}  // namespace railyard::efa
