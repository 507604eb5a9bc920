#pragma once

// The send buffers and copy requests that a port's lanes share. The worker owns them.

#include <deque>

#include "base/list.hpp"
#include "verbs/send_pool.hpp"

namespace railyard::efa {

class Lane;

/// A send buffer. It is kept until its completion, inline or not, since it may have to go again.
struct SendBuffer {
  explicit SendBuffer(const ibv_sge& memory) : data(verbs::data_of(memory)), lkey(memory.lkey) {}

  std::byte* data;
  SendBuffer* next = nullptr;
  Lane* lane = nullptr;
  std::uint32_t lkey;
  std::uint32_t size = 0;
  std::uint32_t token = 0;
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
