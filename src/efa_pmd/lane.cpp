#include "efa_pmd/lane.hpp"

#include <algorithm>

#include "base/backoff.hpp"
#include "base/errors.hpp"
#include "base/units.hpp"
#include "efa_pmd/lane_control.hpp"
#include "efa_pmd/port.hpp"

namespace railyard::efa {
namespace {

using namespace std::chrono_literals;

constexpr Duration first_retry = 100us;
constexpr Duration slowest_retry = 50ms;
// How long a closing lane waits for its requests and for the peer's FIN. If they come in time, the
// port need not replace its RDMA queue pair.
constexpr Duration close_timeout = 20ms;
// How soon a lane tries again when other lanes hold all the send buffers.
constexpr Duration wait_for_buffer = 1ms;

// A shorter put is quicker in frames, since an emulated write adds a round trip.
constexpr std::size_t min_emulated_write = 16 * kib;

pmd::Capabilities capabilities_of(CommonCaps common) {
  return {.frame_size = pmd::standard_frame_size,
          .lossless = true,
          .checked = true,
          .reads = common.reads,
          .writes = common.reads,
          .shortest_write = common.writes ? 0 : min_emulated_write};
}

}  // namespace

Lane::Lane(std::shared_ptr<LaneShared> shared, const Gid& peer, const LaneOffer& offer,
           CommonCaps common)
    : pmd::Lane(capabilities_of(common)),
      peer_token_(offer.token),
      frames_to_{nullptr, offer.frames},
      shared_(std::move(shared)),
      peer_(peer),
      writes_by_nic_(common.writes) {}

Lane::~Lane() {
  handle_.reset();  // This goes first, so that the slow path is the one to destroy it.
  if (port_ == nullptr) {
    shared_->take_first_handle();
    shared_->post_to_lane({.kind = LaneEvent::Kind::destroyed});
  }
  shared_->post_to_control([](LaneControl& control) { control.on_lane_gone(); });
}

void Lane::start(Port& port, pmd::LaneUser& user) {
  port_ = &port;
  user_ = &user;
  delivering_ = true;
  if (AddressHandle handle = shared_->take_first_handle()) {
    on_handle(std::move(handle));
  }
  port.schedule(*this);
}

void Lane::on_handle(AddressHandle handle) {
  handle_ = std::move(handle);
  frames_to_.handle = handle_.get();
  handle_lease_ = {.state = Lease::State::held, .fresh = true};
  update_posting();
}

void Lane::update_posting() {
  posting_ = is_open() && handle_lease_.held() && retries_ == 0;
  if (!posting_) {
    ready_end_ = ready_;
  }
}

// Frames.

void Lane::expect_frames(unsigned count) {
  if (is_open()) {
    port_->queue_.receives->change_share(std::exchange(expected_frames_, count), count);
  }
}

SendBuffer* Lane::take_buffer() {
  SendBuffer* const frame = port_->frames_.take(buffers_held_);
  if (frame != nullptr) {
    ++buffers_held_;
    frame->lane = this;
  } else {
    port_->recall_ready_room();
  }
  return frame;
}

void Lane::give_back(SendBuffer& frame) {
  --buffers_held_;
  port_->frames_.give(frame);
}

void Lane::release_room() {
  ready_end_ = ready_;
  if (claimed_ != nullptr) {
    give_back(*std::exchange(claimed_, nullptr));
  }
  if (port_->ready_lane_ == this) {
    port_->ready_lane_ = nullptr;
  }
}

std::byte* Lane::make_room(std::size_t /*size*/) {
  if (posting_ && claimed_ == nullptr) [[likely]] {
    claimed_ = take_buffer();
  }
  if (!posting_ || claimed_ == nullptr) [[unlikely]] {
    on_blocked();
    return nullptr;
  }
  return claimed_->data;
}

void Lane::commit(std::size_t size, pmd::Flush when) {
  SendBuffer& frame = *std::exchange(claimed_, nullptr);
  frame.size = static_cast<std::uint32_t>(size);
  frame.token = peer_token_;
  unposted_.push_back(frame);
  if (when == pmd::Flush::now) {
    flush();
  }
  prepare_room();
}

void Lane::prepare_room() {
  ready_end_ = ready_;
  if (port_->ready_lane_ != this && port_->ready_lane_ != nullptr) [[unlikely]] {
    port_->recall_ready_room();
    return;
  }
  port_->ready_lane_ = nullptr;
  claimed_ = posting_ ? take_buffer() : nullptr;
  if (claimed_ != nullptr) [[likely]] {
    port_->ready_lane_ = this;
    ready_ = claimed_->data;
    ready_end_ = ready_ + pmd::standard_frame_size;
  }
}

void Lane::flush() {
  if (posting_ && !unposted_.empty()) {
    post_frames(UINT_MAX);
  }
}

void Lane::post_frames(unsigned limit) {
  Srd& srd = *port_->queue_.srd;
  unsigned count = 0;
  srd.begin_batch();
  for (SendBuffer* frame = unposted_.front(); frame != nullptr && count < limit;
       frame = frame->next, ++count) {
    srd.add_send(reinterpret_cast<std::uintptr_t>(frame), frames_to_, frame->token,
                 {frame->data, frame->size}, frame->lkey);
  }
  if (const int error = srd.end_batch(); error != 0) [[unlikely]] {
    on_post_refused(error);
    return;
  }
  for (frames_in_flight_ += count; count > 0; --count) {
    unposted_.pop_front();
  }
}

void Lane::on_sent(SendBuffer& frame, VendorError error, Deadline now) {
  --frames_in_flight_;
  shared_->last_use.store(now, std::memory_order_relaxed);
  if (error == VendorError::none && posting_) [[likely]] {
    give_back(frame);
  } else {
    on_unusual_send(frame, error, now);
  }
}

void Lane::on_blocked() {
  flush();  // Frames that are held back would never make room.
  if (is_open() && handle_lease_.state != Lease::State::asked && !handle_lease_.held() &&
      !std::exchange(handle_lease_.wanted, true)) {
    port_->schedule(*this);
  }
}

void Lane::on_unusual_send(SendBuffer& frame, VendorError error, Deadline now) {
  if (error == VendorError::not_ready && is_open()) {
    unposted_.push_back(frame);
    if (retry_at_ == no_deadline) {
      // The clock's low bits are jitter enough to keep many senders apart.
      const auto jitter = static_cast<std::uint64_t>(now.time_since_epoch().count());
      retry_at_ = now + backoff(++retries_, first_retry, slowest_retry, jitter);
    }
  } else {
    give_back(frame);
    if (error == VendorError::none) {
      retries_ = 0;
      retry_at_ = no_deadline;
    } else {
      fail(error_of(error));
    }
  }
  if (is_local(error)) {
    port_->check_queue(error_of(error));
  }
  update_posting();
  port_->schedule(*this);
}

void Lane::on_post_refused(int number) {
  const Error failure = system_error("post to a queue pair on " + port_->nic_->name, number);
  fail(failure);
  port_->check_queue(failure);
}

Error Lane::error_of(VendorError error) const { return explain(error, *port_->nic_, peer_); }

void Lane::on_event(LaneEvent& event) {
  if (event.kind == LaneEvent::Kind::ended) {
    peer_is_quiet_ = peer_is_quiet_ || event.fin.quiet == 1;
    batch_at_fault_ = is_open() ? event.fin.batch : batch_at_fault_;
    fail(*event.reason);
  } else if (event.kind == LaneEvent::Kind::handle) {
    on_handle(std::move(event.handle));
  } else if (event.kind == LaneEvent::Kind::rdma_qp) {
    on_rdma_qp(event.rdma_qp);
  } else {
    // A lease that has been given back since the recall needs no answer.
    Lease& lease = event.kind == LaneEvent::Kind::handle_recalled ? handle_lease_ : rdma_qp_lease_;
    lease.recalled = lease.held();
  }
  port_->schedule(*this);
}

Deadline Lane::service(Deadline now, bool caught_up) {
  if (is_open()) {
    review_leases();
    if (now >= retry_at_ && handle_lease_.held()) {
      retry_at_ = no_deadline;
      post_frames(1);
    }
    confirm_reads();
    flush();
    post_copies();
  }
  if (!is_open()) {
    return advance_close(now, caught_up);
  }
  const bool unconfirmed = posting_ && copying_ && copying_->to_confirm != 0;
  // A lane with waiting copies is woken when the RDMA queue has room. The time only keeps it
  // listed.
  const Deadline for_room = unconfirmed || !waiting_copies_.empty()
                                ? now + (unconfirmed ? wait_for_buffer : Duration(1s))
                                : no_deadline;
  return std::min(for_room, handle_lease_.held() ? retry_at_ : no_deadline);
}

void Lane::review_leases() {
  const bool has_copies = !waiting_copies_.empty();
  const bool has_frames = !unposted_.empty() || (copying_ && copying_->to_confirm != 0);
  review_lease(rdma_qp_lease_, has_copies, copies_in_flight_ != 0, &LaneControl::want_rdma_qp,
               &LaneControl::release_rdma_qp);
  review_lease(handle_lease_, has_copies || has_frames, copies_in_flight_ + frames_in_flight_ != 0,
               &LaneControl::want_handle, &LaneControl::release_handle);
  update_posting();
}

void Lane::review_lease(Lease& lease, bool needed, bool in_use, void (LaneControl::*ask)(),
                        void (LaneControl::*give)()) {
  if (std::exchange(lease.fresh, false)) {
    port_->schedule(*this);
  } else if (std::exchange(lease.recalled, false) && lease.held()) {
    lease.state = Lease::State::returning;
  }
  if (lease.state == Lease::State::returning && !in_use) {
    lease.state = Lease::State::none;
    if (&lease == &handle_lease_) {
      handle_.reset();
    }
    shared_->post_to_control([give](LaneControl& control) { (control.*give)(); });
  }
  if (lease.state == Lease::State::none && (needed || lease.wanted)) {
    lease.state = Lease::State::asked;
    shared_->post_to_control([ask](LaneControl& control) { (control.*ask)(); });
  }
}

/// The peer's port silently drops frames for a lane that it has forgotten, so ask its manager.
bool Lane::is_cut() {
  shared_->post_to_control([](LaneControl& control) { control.check_peer(); });
  return false;
}

// Closing.

void Lane::close() {
  delivering_ = false;
  flush();
  fail(Errc::closed);
}

void Lane::fail(Error reason, Fin fin) {
  if (is_open()) {
    reason_ = std::move(reason);
    fin_ = fin;
    expect_frames(0);
    stage_ = Stage::closing;
    update_posting();
    port_->schedule(*this);
  }
}

Deadline Lane::advance_close(Deadline now, bool caught_up) {
  if (stage_ == Stage::ended) {
    return no_deadline;
  }
  release_room();
  while (!unposted_.empty()) {
    give_back(unposted_.pop_front());
  }
  waiting_copies_.take_all(to_read_back_);
  while (CopyRequest* const request = waiting_copies_.front()) {
    port_->copies_.give(*request);
  }
  close_deadline_ = close_deadline_.value_or(now + close_timeout);
  const bool overdue = now >= *close_deadline_;
  const bool peer_can_reach = shared_->rdma_qp->revoke(shared_->rdma_use) && !peer_is_quiet_;
  // The FIN follows the frames, so that the peer has them first.
  if (copies_in_flight_ == 0 && (frames_in_flight_ == 0 || overdue) &&
      !std::exchange(fin_sent_, true)) {
    fin_.quiet = copying_ && copying_->nic_writes != 0 ? 0 : 1;
    shared_->post_to_control([fin = fin_](LaneControl& control) { control.send_fin(fin); });
  }
  if (overdue && (copies_in_flight_ != 0 || peer_can_reach)) {
    port_->replace_rdma_qp_soon(now);
    return port_->replace_rdma_qp_by_;
  }
  if (!fin_sent_ || peer_can_reach) {
    return *close_deadline_;
  }
  if (!caught_up && !overdue) {
    return now;
  }
  stage_ = Stage::ended;
  const bool by_user = !std::exchange(delivering_, false);
  user_->on_closed(by_user ? Error(Errc::closed) : *reason_);
  return no_deadline;
}

}  // namespace railyard::efa
