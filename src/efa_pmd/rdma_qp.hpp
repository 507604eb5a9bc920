#pragma once

#include <mutex>

#include "efa_pmd/srd.hpp"
#include "verbs/waker.hpp"

namespace railyard::efa {

/// The queue pair through which all of a port's RDMA passes, in both directions. SRD has no
/// connection to break, so the only way to stop a copy is to replace this queue pair with one of
/// another number, and to keep the old number from being used again. Frames have their own, and
/// never notice. Any thread may use it.
class RdmaQp : Immovable {
 public:
  /// Which generations of the queue pair one lane has used. They count from 1. Only `RdmaQp`, or
  /// the holder of an `Access`, touches this.
  struct LaneUse {
    bool revoked = false;
    std::uint64_t advertised = 0;     ///< the generation that the peer was last told of
    std::uint64_t read_for_peer = 0;  ///< the one through which the lane last read for the peer
    std::uint64_t posted = 0;         ///< the one to which it last posted any copy
  };

  /// A lock under which the worker uses the queue pair, so that no other thread replaces it.
  class Access {
   public:
    explicit Access(RdmaQp& rdma_qp) : lock_(rdma_qp.mutex_), rdma_qp_(rdma_qp) {}

    /// Null if there is none, and none could be made.
    [[nodiscard]] Srd* srd() const { return rdma_qp_.srd_.get(); }
    [[nodiscard]] std::uint64_t generation() const { return rdma_qp_.generation_; }
    Status open() { return rdma_qp_.open(); }
    void replace() { rdma_qp_.replace(); }

   private:
    std::scoped_lock<std::mutex> lock_;
    RdmaQp& rdma_qp_;
  };

  RdmaQp(std::shared_ptr<const Nic> nic, std::shared_ptr<verbs::Waker> waker);

  [[nodiscard]] unsigned depth() const { return depth_; }

  struct Advertisement {
    QueueAddress address;
    /// It must be kept for as long as the peer may aim a copy at the address.
    Reservation reservation;
  };

  /// Says where the peer's copies go, or gives `Errc::closed` if the lane's use is revoked.
  Result<Advertisement> advertise(LaneUse& rdma_use);
  /// Revokes the lane's use, and says whether the peer knows the present queue pair.
  bool revoke(LaneUse& rdma_use);
  /// Revokes the lane's use, and replaces the queue pair if the peer could still reach it. With
  /// `both_ways`, it also does so if one of the lane's own copies could still be in it.
  void fence(LaneUse& rdma_use, bool both_ways);
  /// Destroys the queue pair, and never makes another.
  void shut();

 private:
  Status open();
  void replace();
  void retire();

  std::shared_ptr<const Nic> nic_;
  std::shared_ptr<verbs::Waker> waker_;
  unsigned depth_;
  std::mutex mutex_;
  std::unique_ptr<Srd> srd_;  ///< made on first use
  std::uint64_t generation_ = 1;
  bool shut_ = false;
};

}  // namespace railyard::efa
