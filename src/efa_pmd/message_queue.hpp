#pragma once

#include "efa_pmd/srd.hpp"
#include "verbs/receive_pool.hpp"

namespace railyard::efa {

/// A queue pair for messages, with its buffers. It keeps those for receiving posted; its owner
/// shares out those for sending.
struct MessageQueue {
  struct Counts {
    unsigned sends = 0;
    unsigned receives = 0;
  };

  /// A buffer must be below 64 KiB, since a receive's length has 16 bits.
  static Result<MessageQueue> create(const std::shared_ptr<const Nic>& nic,
                                     const verbs::BufferSource& source, Counts first, Counts most,
                                     std::optional<std::uint32_t> qkey = {});

  /// The bytes that a receive brought. They are empty for a failure, and for a write with immediate
  /// data, whose length is not the buffer's.
  [[nodiscard]] Bytes received(const Completion& completion) const {
    const ibv_sge& buffer = receives->memory_of(completion.id);
    const bool whole = completion.error == VendorError::none && completion.size <= buffer.length;
    return {verbs::data_of(buffer), whole ? completion.size : 0};
  }
  void give_back(const Completion& completion) const { receives->give(completion.id); }
  /// Posts what has been given back or adopted. After a refusal, the next call tries again.
  void repost() const { receives->post(*srd->pair()); }
  void adopt_new_receives() const {
    receives->adopt_new([this](std::uint64_t id, const ibv_sge&) { receives->give(id); });
  }

  std::shared_ptr<verbs::BufferSupply> sends;
  std::unique_ptr<verbs::ReceivePool> receives;
  std::unique_ptr<Srd> srd;  ///< It is last, so that it is destroyed before its buffers.
};

}  // namespace railyard::efa
