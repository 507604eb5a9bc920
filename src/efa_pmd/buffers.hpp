#pragma once

#include <vector>

#include "efa_pmd/srd.hpp"
#include "rings/numa_memory.hpp"

namespace railyard::efa {

/// The registered buffers of one queue pair, which must be destroyed first. It keeps those for
/// receiving posted; its owner shares out those for sending.
class Buffers : Immovable {
 public:
  struct Shape {
    unsigned sends = 0;
    unsigned receives = 0;
    std::size_t size = 0;  ///< below 64 KiB, since a receive's length has 16 bits
    int numa_node = -1;
  };

  static Result<std::unique_ptr<Buffers>> create(std::shared_ptr<const Nic> nic,
                                                 const Shape& shape);

  [[nodiscard]] std::uint32_t lkey() const { return lkey_; }
  [[nodiscard]] std::byte* send_buffer(unsigned index) const {
    return memory_.get() + (receives_.size() + index) * size_;
  }

  /// Where a byte can be read to that no one wants.
  [[nodiscard]] std::byte* scratch() const { return scratch_; }

  /// The bytes that a receive brought. They are empty for a failure, and for a write with immediate
  /// data, whose length is not the buffer's.
  [[nodiscard]] Bytes received(const Completion& completion) const {
    const bool whole = completion.error == VendorError::none && completion.size <= size_;
    return {reinterpret_cast<const std::byte*>(receive_of(completion).sge.addr),
            whole ? completion.size : 0};
  }
  void give_back(const Completion& completion) { give_back(receive_of(completion)); }
  /// Posts what has been given back. Returns an errno; the next call tries again.
  int repost(const Srd& queue) {
    ibv_recv_wr* const first = std::exchange(unposted_, nullptr);
    return first != nullptr ? ibv_post_recv(queue.pair(), first, &unposted_) : 0;
  }

 private:
  struct Receive {
    ibv_recv_wr request{};
    ibv_sge sge{};
  };

  Buffers() = default;

  static Receive& receive_of(const Completion& completion) {
    return *reinterpret_cast<Receive*>(completion.id - receive_flag);
  }
  void give_back(Receive& receive) {
    receive.request.next = std::exchange(unposted_, &receive.request);
  }

  std::shared_ptr<const Nic> nic_;
  NumaMemory memory_;
  verbs::MemoryRegion region_;
  std::uint32_t lkey_ = 0;
  std::size_t size_ = 0;
  std::byte* scratch_ = nullptr;
  std::vector<Receive> receives_;
  ibv_recv_wr* unposted_ = nullptr;
};

/// A queue pair for messages, with its receives posted.
struct MessageQueue {
  static Result<MessageQueue> create(const std::shared_ptr<const Nic>& nic,
                                     const Buffers::Shape& shape,
                                     std::optional<std::uint32_t> qkey = {});

  std::unique_ptr<Buffers> buffers;
  std::unique_ptr<Srd> srd;
};

}  // namespace railyard::efa
