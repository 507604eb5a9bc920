#pragma once

#include "efa_pmd/port_inbox.hpp"
#include "efa_pmd/rdma_qp.hpp"
#include "slowpath/inbox.hpp"

namespace railyard::efa {

class LaneControl;

/// What a lane's two halves share: the `Lane` on its worker, and the `LaneControl` on the slow
/// path. Either may go first. Any thread may use it.
class LaneShared final : public pmd::Gate {
 public:
  LaneShared(std::uint32_t own_token, std::shared_ptr<PortInbox> port_inbox,
             std::shared_ptr<RdmaQp> port_rdma_qp, std::shared_ptr<Inbox> slow_path,
             std::weak_ptr<LaneControl> control, AddressHandle first_handle)
      : token(own_token),
        inbox(std::move(port_inbox)),
        rdma_qp(std::move(port_rdma_qp)),
        slow_path_(std::move(slow_path)),
        control_(std::move(control)),
        first_handle_(std::move(first_handle)) {}

  void post_to_lane(LaneEvent event) const;
  void post_to_control(Function<void(LaneControl&)> task) const;
  /// The handle with which the lane connected, for whoever asks first: its worker, or the slow path
  /// to answer a recall. So a worker that is not polled gathers no handles.
  AddressHandle take_first_handle();

  /// An rkey serves every peer, and lasts as long as its registration.
  bool withdraw(pmd::GroupMask /*groups*/) override { return false; }
  void fence() override { fence(false); }
  void fence_both_ways() override { fence(true); }

  const std::uint32_t token;
  const std::shared_ptr<PortInbox> inbox;
  const std::shared_ptr<RdmaQp> rdma_qp;
  RdmaQp::LaneUse rdma_use;
  std::atomic<Deadline> last_use{};
  std::atomic<bool> has_copied = false;  ///< since the slow path last looked

 private:
  void fence(bool both_ways);

  std::shared_ptr<Inbox> slow_path_;
  std::weak_ptr<LaneControl> control_;
  std::mutex mutex_;
  AddressHandle first_handle_;
};

}  // namespace railyard::efa
