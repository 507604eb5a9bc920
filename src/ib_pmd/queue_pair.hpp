#pragma once

#include "ib_pmd/send_queue.hpp"

namespace railyard::ib {

class QueuePair : Immovable {
 public:
  /// Creates an RC queue pair or an XRC initiator, according to `queues`.
  static Result<std::unique_ptr<QueuePair>> create(std::shared_ptr<Queues> queues);
  /// An XRC target has no queues of its own, and serves every worker's SRQ in the domain.
  static Result<std::unique_ptr<QueuePair>> create_target(std::shared_ptr<verbs::Device> device,
                                                          XrcDomain domain);
  /// Creates an RC queue pair for one request, with a completion queue of its own and no worker.
  static Result<std::unique_ptr<QueuePair>> create_alone(std::shared_ptr<verbs::Device> device);
  ~QueuePair();

  [[nodiscard]] ibv_qp* get() const { return pair_.get(); }
  [[nodiscard]] const verbs::Device& device() const { return *device_; }
  [[nodiscard]] bool is_shared() const { return pair_->qp_type != IBV_QPT_RC; }
  /// Only the worker uses the send queue. A queue pair without a worker has none.
  [[nodiscard]] SendQueue& sends() const { return *sends_; }

 private:
  QueuePair() = default;

  std::shared_ptr<verbs::Device> device_;
  XrcDomain domain_;
  std::shared_ptr<Queues> queues_;
  verbs::CompletionQueue own_completions_;
  verbs::QueuePair pair_;
  std::unique_ptr<SendQueue> sends_;
};

}  // namespace railyard::ib
