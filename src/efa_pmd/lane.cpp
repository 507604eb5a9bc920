#include "efa_pmd/lane.hpp"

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
// How long a closing lane waits for its requests and for the peer's word, either of which spares
// the port a new door.
constexpr Duration close_timeout = 20ms;
// For a send buffer, when all are held for other peers.
constexpr Duration wait_for_buffer = 1ms;

// Below this, a put in frames saves the round trip that a pull adds.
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
           CommonCaps common, AddressHandle handle)
    : pmd::Lane(capabilities_of(common)),
      peer_token_(offer.token),
      frames_to_{handle.get(), offer.frames},
      shared_(std::move(shared)),
      peer_(peer),
      handle_(std::move(handle)),
      handle_lease_{.state = handle_ ? Lease::State::held : Lease::State::none, .fresh = true},
      writes_by_nic_(common.writes) {}

Lane::~Lane() {
  handle_.reset();  // first, so that the slow path is the one to destroy it
  if (port_ == nullptr) {
    shared_->post_to_lane({.kind = LaneEvent::Kind::destroyed});
  }
  shared_->post_to_control([](LaneControl& control) { control.on_lane_gone(); });
}

void Lane::start(Port& port, pmd::LaneUser& user) {
  port_ = &port;
  user_ = &user;
  delivering_ = true;
  update_posting();
  port.schedule(*this);
}

void Lane::update_posting() { posting_ = is_open() && handle_lease_.held() && retries_ == 0; }

void Lane::on_blocked() {
  flush();  // frames that are held back would never make room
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
    handle_ = std::move(event.handle);
    frames_to_.handle = handle_.get();
    handle_lease_ = {.state = Lease::State::held, .fresh = true};
    update_posting();
  } else if (event.kind == LaneEvent::Kind::rdma_qp) {
    on_rdma_qp(event.rdma_qp);
  } else {
    // One that has been given back since needs no answer.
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
  // A lane with copies waiting is woken when the door has room; the time only keeps it listed.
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

/// The far end's port drops frames for a lane that it has forgotten, so ask its manager.
bool Lane::is_cut() {
  shared_->post_to_control([](LaneControl& control) { control.check_peer(); });
  return false;
}

// The end.

void Lane::close() {
  delivering_ = false;
  flush();
  fail(Errc::closed);
}

void Lane::fail(Error reason, Fin fin) {
  if (is_open()) {
    reason_ = std::move(reason);
    fin_ = fin;
    stage_ = Stage::closing;
    update_posting();
    port_->schedule(*this);
  }
}

Deadline Lane::advance_close(Deadline now, bool caught_up) {
  if (stage_ == Stage::ended) {
    return no_deadline;
  }
  if (claimed_ != nullptr) {
    give_back(*std::exchange(claimed_, nullptr));
  }
  while (SendBuffer* const frame = unposted_.pop_front()) {
    give_back(*frame);
  }
  while (CopyRequest* const request = waiting_copies_.front()) {
    port_->copies_.give(*request);
  }
  close_deadline_ = close_deadline_.value_or(now + close_timeout);
  const bool overdue = now >= *close_deadline_;
  const bool peer_can_reach = shared_->rdma_qp->revoke(shared_->rdma_use) && !peer_is_quiet_;
  // After the frames, so that the peer has them first.
  if (copies_in_flight_ == 0 && (frames_in_flight_ == 0 || overdue) &&
      !std::exchange(fin_sent_, true)) {
    fin_.quiet = writes_may_land_ ? 0 : 1;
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
