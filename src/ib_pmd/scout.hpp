#pragma once

#include "ib_pmd/queue_pair.hpp"

namespace railyard::ib {

/// A short-lived RC queue pair that shows whether a path carries packets. Connecting a queue pair
/// sends none, and LIDs repeat from one fabric to the next. A lane's own queue pair cannot serve,
/// since only its worker may post to it. The slow path owns a scout.
class Scout {
 public:
  static Result<Scout> create(std::shared_ptr<verbs::Device> device);

  [[nodiscard]] const QueuePair& pair() const { return *pair_; }
  /// Sends an empty write to the scout that this one is connected to.
  Status send() const;
  /// How that write has ended, if it has.
  [[nodiscard]] std::optional<ibv_wc_status> poll() const;

 private:
  explicit Scout(std::unique_ptr<QueuePair> pair) : pair_(std::move(pair)) {}

  std::unique_ptr<QueuePair> pair_;
};

}  // namespace railyard::ib
