#pragma once

#include "rma/flushes.hpp"
#include "rma/late_writes.hpp"

namespace railyard {

/// What an atomic's operation needs besides an `Op`. It lies in a block of the worker's, so that
/// other operations do not pay for it.
struct AtomicState {
  wire::Atomic request;
  std::uint64_t incarnation;  ///< that the key is from
  std::uint64_t old_value = 0;
  AtomicHandler on_done{};
};

/// A session's own atomics. They leave in order, and the stream delivers each frame exactly once.
/// A NIC's atomics are not used, since nothing tells whether one on a dead lane has happened.
class Atomics : Immovable {
 public:
  Atomics(Operations& ops, LateWrites& late_writes, Flushes& flushes)
      : stream_(ops.stream()), ops_(ops), late_writes_(late_writes), flushes_(flushes) {}

  /// Any thread: checks the atomic, and hands it to the worker.
  static Result<OperationId> submit(Operations& ops, const Atomic& atomic, AtomicHandler& on_done,
                                    CallOptions& options,
                                    const std::shared_ptr<AccessToken>& token = {});

  [[nodiscard]] bool idle() const { return queued_.empty() && sent_.empty(); }

  void start(Op& op);
  /// Sends what credits and room allow.
  void pump();
  /// Returns false if the frame is malformed.
  [[nodiscard]] bool on_fetched(Decoder& body);
  /// Completes an operation that has failed.
  void abandon(Op& op);
  void fail_all(const Error& reason);

 private:
  [[nodiscard]] bool is_stale(const Op& op) const {
    return op.atomic->incarnation != stream_.peer_incarnation();
  }
  bool send_frame();
  void end(Op& op);

  Stream& stream_;
  Operations& ops_;
  LateWrites& late_writes_;
  Flushes& flushes_;
  List<Op> queued_;
  List<Op> sent_;
};

}  // namespace railyard
