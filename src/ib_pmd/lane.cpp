#include "ib_pmd/lane.hpp"

#include "base/errors.hpp"

namespace railyard::ib {
namespace {

constexpr pmd::Capabilities lane_capabilities{.frame_size = pmd::standard_frame_size,
                                              .ordered = true,
                                              .lossless = true,
                                              .checked = true,
                                              .reads = true,
                                              .writes = true};

// How long a closing XRC lane waits for its copies and for the peer's FIN. Giving up ends other
// lanes too, so it outlasts pauses of the link, unless the lane or its initiator has failed.
constexpr Duration close_timeout = std::chrono::seconds(2);
constexpr Duration abort_timeout = std::chrono::milliseconds(20);
constexpr unsigned polls_to_catch_up = 1024;

Error fenced() {
  return {Errc::closed, "its queue pair was fenced, to take back memory that the peer could reach"};
}

class Gate final : public pmd::Gate {
 public:
  Gate(const QpRef& inbound, const QpRef& outbound) : inbound_(inbound), outbound_(outbound) {}

  /// An rkey serves every peer, and lasts as long as its registration.
  bool withdraw(pmd::GroupMask /*groups*/) override { return false; }

  void fence() override {
    if (!retired_) {
      stop(inbound_);
    }
  }
  void fence_both_ways() override {
    fence();
    stop(outbound_);
  }

  /// The peer can no longer reach memory through this lane, and others may still use the queue
  /// pair.
  void retire() { retired_ = true; }

 private:
  static void stop(const std::weak_ptr<ConnectedQp>& known) {
    // A lane that has been destroyed has fenced itself.
    if (const auto qp = known.lock()) {
      qp->fail(fenced());
    }
  }

  std::weak_ptr<ConnectedQp> inbound_;
  std::weak_ptr<ConnectedQp> outbound_;  ///< the same as `inbound_`, except on XRC
  std::atomic<bool> retired_ = false;
};

Error completion_error(ibv_wc_status status, const std::string& device) {
  switch (status) {
    case IBV_WC_REM_ACCESS_ERR:
      return {Errc::bad_key,
              "the peer's NIC refused a copy: a key was used after deregistration, or beyond its "
              "range or rights; revoke keys before destroying their region"};
    case IBV_WC_RETRY_EXC_ERR:
      return fail(Errc::unreachable,
                  "the peer stopped answering on {}; check the link, or raise timeout or "
                  "retry_count in --net",
                  device);
    case IBV_WC_LOC_PROT_ERR:
      return fail(Errc::mapping_failed,
                  "{} could not reach the local memory of a copy; it must stay registered, and be "
                  "writable for a get; if it is a GPU's, check PCIe ACS and the IOMMU",
                  device);
    case IBV_WC_REM_OP_ERR:
      return {Errc::rejected,
              "the peer's NIC could not carry out a request; check it, and for GPU memory PCIe ACS "
              "and the IOMMU there"};
    case IBV_WC_LOC_LEN_ERR:
    case IBV_WC_REM_INV_REQ_ERR:
      return fail(Errc::protocol, "a request on {} was invalid: {}", device,
                  ibv_wc_status_str(status));
    default:
      return fail(Errc::unreachable, "the RDMA connection on {} failed: {}; check the link", device,
                  ibv_wc_status_str(status));
  }
}

}  // namespace

Lane::Lane(std::shared_ptr<LaneShared> shared)
    : pmd::Lane(lane_capabilities),
      queue_(shared->out->pair().sends()),
      wqe_(*shared->out->pair().get(), shared->destination),
      destination_(shared->destination),
      shared_(std::move(shared)),
      gate_(std::make_shared<Gate>(shared_->in, shared_->out)) {}

Lane::~Lane() {
  unlink();  // The list may be the send queue's, which `shared_` keeps alive.
  fence_peer();
  shared_->abandon();
}

void Lane::fence_peer() {
  if (peer_can_reach_memory()) {
    shared_->in->fail(fenced());
  }
  exposed_ = false;
  static_cast<Gate&>(*gate_).retire();
}

void Lane::start(SendRoom& room, verbs::ReceivePool& receives, List<Lane>& closing,
                 pmd::LaneUser* user) {
  shared_room_ = &room;
  receives_ = &receives;
  closing_ = &closing;
  user_ = user;
  delivering_ = user != nullptr;
  stage_ = Stage::open;
}

void Lane::expect_frames(unsigned count) {
  if (stage_ == Stage::open) {
    receives_->change_share(std::exchange(expected_frames_, count), count);
  }
}

void Lane::set_ready() {
  room_ = queue_.direct() ? Room::wqe : Room::staged;
  ready_ = wqe_.frame();
  ready_end_ = ready_ + queue_.max_inline();
  queue_.keep_room_for(*this);
}

std::byte* Lane::make_room(std::size_t size) {
  const bool fits_wqe = size <= queue_.max_inline();
  const auto has_room = [&] {
    return stage_ == Stage::open && queue_.has_room(SendQueue::frame_slots) &&
           (fits_wqe || take_buffer());
  };
  if (!has_room()) [[unlikely]] {
    queue_.flush();  // Frames that are held back would never make room.
    if (!has_room()) {
      shared_room_->wanted = true;
      return nullptr;
    }
  }
  if (fits_wqe) {
    set_ready();
    return ready_;
  }
  // If this claim is not committed, the next one must come here to set `room_` again.
  clear_ready();
  room_ = Room::buffer;
  return verbs::data_of(claimed_->sge);
}

bool Lane::take_buffer() {
  if (claimed_ == nullptr) {
    claimed_ = shared_room_->buffers.take(held_buffers_);
    if (claimed_ == nullptr) {
      return false;
    }
    claimed_->lane = this;
    ++held_buffers_;
  }
  return true;
}

void Lane::commit(std::size_t size, pmd::Flush when) {
  if (when == pmd::Flush::now && room_ == Room::wqe) [[likely]] {
    queue_.send_inline(wqe_, size);
  } else {
    commit_general(size, when);
  }
}

[[gnu::noinline]] void Lane::commit_general(std::size_t size, pmd::Flush when) {
  if (room_ == Room::wqe) {
    queue_.add_inline(wqe_, size);
  } else if (room_ == Room::staged && (when == pmd::Flush::now || !take_buffer())) {
    queue_.send_inline({ready_, size}, destination_);
    return;
  } else {
    if (room_ == Room::staged) {
      std::memcpy(verbs::data_of(claimed_->sge), ready_,
                  size);  // Verbs can hold back only what has a buffer.
    }
    queue_.add_buffer(*std::exchange(claimed_, nullptr), size, destination_);
    if (stage_ == Stage::open && linked()) {
      set_ready();  // The queue still lists the lane, so it has kept room.
    }
  }
  if (when == pmd::Flush::now) {
    queue_.flush();
  }
}

pmd::CopyState Lane::read(std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  return copy(false, copies, cookie);
}

pmd::CopyState Lane::write(std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  return copy(true, copies, cookie);
}

pmd::CopyState Lane::copy(bool write, std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  if (copies.empty()) {
    return pmd::CopyState::done;
  }
  if (stage_ != Stage::open || !queue_.send_copies(*this, destination_, write, copies, cookie)) {
    return pmd::CopyState::busy;
  }
  ++batches_;
  return pmd::CopyState::posted;
}

void Lane::on_batch_done(std::uint64_t cookie) {
  --batches_;
  if (delivering_) {
    user_->on_copied(cookie);
  }
}

std::optional<pmd::RemoteMemory> Lane::expose(const pmd::LocalMemory& memory) {
  // The peer may have said already that it has finished with this lane.
  if (memory.handle == nullptr || stage_ != Stage::open) {
    return {};
  }
  exposed_ = true;
  return pmd::RemoteMemory{.address = reinterpret_cast<std::uintptr_t>(memory.bytes.data()),
                           .key = memory.handle->remote,
                           .rights = static_cast<std::uint64_t>(memory.rights)};
}

std::optional<pmd::Import> Lane::import(const pmd::RemoteMemory& memory, std::size_t /*size*/) {
  if (memory.key > UINT32_MAX) {
    return {};
  }
  return pmd::Import{.memory = memory};
}

void Lane::close() {
  delivering_ = false;
  begin_closing();
}

void Lane::abort() {
  aborted_ = true;
  close();
}

void Lane::on_fin(bool rail_ok) {
  peer_fin_ = rail_ok ? Errc::closed : Errc::peer_lost;
  begin_closing();
}

void Lane::close_if_stopped() {
  if (shared_->out->stopped() || shared_->in->stopped()) {
    begin_closing();
  }
}

void Lane::begin_closing() {
  if (stage_ != Stage::open) {
    return;
  }
  expect_frames(0);
  stage_ = Stage::closing;
  clear_ready();
  closing_->push_back(*this);
  if (!qp().pair().is_shared()) {
    qp().stop();
  }
}

void Lane::advance_close(Deadline now, bool caught_up) {
  if (claimed_ != nullptr) {
    shared_room_->give(*std::exchange(claimed_, nullptr));
    --held_buffers_;
  }
  if (qp().pair().is_shared() && !leave_shared_pairs(now, caught_up)) {
    return;
  }
  // A stopped queue pair must be drained, since its completions say why it stopped.
  if (qp().stopped() && !queue_.finished()) {
    return;
  }
  fence_peer();
  stage_ = Stage::ended;
  if (std::exchange(delivering_, false)) {
    const Error reason = closing_reason();
    const Errc code = reason.code();
    rail_ok_ = code == Errc::closed || code == Errc::bad_key || code == Errc::mapping_failed ||
               code == Errc::rejected;
    user_->on_closed(reason);
  } else if (user_ != nullptr) {
    user_->on_closed(Errc::closed);
  }
}

/// Returns true once neither side can touch this side's memory through the lane.
bool Lane::leave_shared_pairs(Deadline now, bool caught_up) {
  const Duration timeout = aborted_ || qp().stopped() ? abort_timeout : close_timeout;
  close_deadline_ = std::min(close_deadline_, now + timeout);
  // If this worker has paused, what it waits for may lie unread in the completion queue.
  const bool overdue =
      now >= close_deadline_ && (caught_up || ++polls_overdue_ > polls_to_catch_up);
  if (batches_ != 0) {
    if (overdue) {
      qp().fail(fenced());
    }
    return false;
  }
  send_fin();
  return overdue || (caught_up && !peer_can_reach_memory());
}

/// The FIN follows all of the lane's requests, so it tells the peer that none is under way.
void Lane::send_fin() {
  if (!fin_sent_ && qp().pair().is_shared()) {
    // Only the user's own close says anything about the rails.
    const bool rail_ok = delivering_ || rail_ok_;
    fin_sent_ = queue_.send_token(
        {destination_.token | fin_flag | (rail_ok ? rail_ok_flag : 0), destination_.srq});
  }
}

bool Lane::can_destroy() {
  send_fin();
  return held_buffers_ == 0 && (fin_sent_ || qp().stopped());
}

bool Lane::peer_can_reach_memory() const {
  return exposed_ && !peer_fin_ && !shared_->in->stopped();
}

Error Lane::closing_reason() const {
  // A failed completion is the best reason, since the peer's disconnection may only follow from it.
  const std::string device = qp().pair().device().name();
  if (queue_.failed_for_other_than(*this)) {
    return {Errc::closed, "another lane's copy has stopped the queue pair that they share"};
  }
  if (queue_.failure() != IBV_WC_SUCCESS) {
    return completion_error(queue_.failure(), device);
  }
  if (peer_fin_) {
    return {*peer_fin_, "the peer closed the RDMA lane"};
  }
  return qp().reason().value_or(
      shared_->in->reason().value_or(completion_error(IBV_WC_WR_FLUSH_ERR, device)));
}

}  // namespace railyard::ib
