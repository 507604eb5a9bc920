#pragma once

#include <array>
#include <memory>
#include <span>

#include "efa_pmd/statuses.hpp"
#include "verbs/receive_pool.hpp"

namespace railyard::efa {

struct Completion {
  std::uint64_t id;
  VendorError error;
  // These two are set only for a receive.
  std::uint32_t size;
  std::uint32_t token;
};

// Ids tell completions apart, also because rdma-core 44 calls a read a send.
using verbs::receive_flag;

using Completions = std::array<Completion, 32>;

/// Where a work request goes.
struct Destination {
  ibv_ah* handle = nullptr;
  QueueAddress queue{};
};

/// An SRD queue pair, ready to send, with a completion queue of its own. They go together, because
/// completions that outlive their queue pair are blamed on the next one to get its number.
/// One thread at a time may use it.
class Srd : Immovable {
 public:
  struct Shape {
    unsigned sends = 1;
    unsigned receives = 1;
    bool copies = false;
    /// The qkey is random unless given, so that a peer can tell two owners of one number apart.
    std::optional<std::uint32_t> qkey{};
  };

  static Result<std::unique_ptr<Srd>> create(std::shared_ptr<const Nic> nic, const Shape& shape);

  [[nodiscard]] QueueAddress address() const { return address_; }
  [[nodiscard]] ibv_qp* pair() const { return pair_.get(); }
  /// Asks the device whether the queue pair is still ready to send.
  [[nodiscard]] bool works() const;

  // A batch of work requests shares a doorbell. Nothing may poll in the middle of one.

  void begin_batch() { ibv_wr_start(sender_); }
  void add_send(std::uint64_t id, const Destination& to, std::uint32_t token, Bytes data,
                std::uint32_t lkey) {
    sender_->wr_id = id;
    ibv_wr_send_imm(sender_, token);
    if (data.size() <= inline_size_) {
      ibv_wr_set_inline_data(sender_, const_cast<std::byte*>(data.data()), data.size());
    } else {
      set_memory(data, lkey);
    }
    set_destination(to);
  }
  void add_copy(std::uint64_t id, const Destination& to, bool write, Bytes local,
                std::uint32_t lkey, std::uint64_t remote, std::uint32_t rkey) {
    sender_->wr_id = id;
    (write ? ibv_wr_rdma_write : ibv_wr_rdma_read)(sender_, rkey, remote);
    set_memory(local, lkey);
    set_destination(to);
  }
  /// Posts the batch. Returns 0, or an errno if none of it was posted.
  [[nodiscard]] int end_batch() { return ibv_wr_complete(sender_); }

  /// The queue slots of the completed requests are free when this returns.
  std::span<const Completion> poll(Completions& into) {
    ibv_poll_cq_attr none{};
    if (ibv_start_poll(completions_.get(), &none) != 0) [[likely]] {
      return {};
    }
    return read_completions(into);
  }

  /// Readable once something has completed after `arm`; -1 if the device cannot tell.
  [[nodiscard]] int fd() const { return channel_ ? channel_->fd : -1; }
  /// Asks for an event at the next completion. Poll once more afterwards. It may find that the
  /// device is defunct, and then `fd` stays readable.
  void arm();

 private:
  struct CompletionsDeleter {
    void operator()(ibv_cq_ex* queue) const { ibv_destroy_cq(ibv_cq_ex_to_cq(queue)); }
  };

  explicit Srd(std::shared_ptr<const Nic> nic) : nic_(std::move(nic)) {}

  Status create_completions(unsigned entries);
  Status create_pair(const Shape& shape);
  Status make_ready();

  void set_memory(Bytes data, std::uint32_t lkey) {
    ibv_wr_set_sge(sender_, lkey, reinterpret_cast<std::uintptr_t>(data.data()),
                   static_cast<std::uint32_t>(data.size()));
  }
  void set_destination(const Destination& to) {
    ibv_wr_set_ud_addr(sender_, to.handle, to.queue.number, to.queue.qkey);
  }
  std::span<const Completion> read_completions(Completions& into);

  std::shared_ptr<const Nic> nic_;
  verbs::CompletionChannel channel_;
  std::unique_ptr<ibv_cq_ex, CompletionsDeleter> completions_;
  verbs::QueuePair pair_;
  ibv_qp_ex* sender_ = nullptr;
  unsigned inline_size_ = 0;
  QueueAddress address_{};
};

}  // namespace railyard::efa
