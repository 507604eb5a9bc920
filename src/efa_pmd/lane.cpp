#include "efa_pmd/lane.hpp"

#include "base/backoff.hpp"
#include "base/errors.hpp"
#include "base/units.hpp"
#include "efa_pmd/link.hpp"
#include "efa_pmd/port.hpp"

namespace railyard::efa {
namespace {

using namespace std::chrono_literals;

constexpr Duration first_retry = 100us;
constexpr Duration slowest_retry = 50ms;
// How long a closing lane waits for its requests and for the peer's word, either of which spares
// the port a new door.
constexpr Duration closing_patience = 20ms;
// For a send buffer, when all are held for other peers.
constexpr Duration wait_for_buffer = 1ms;

// Below this, a put in frames saves the round trip that a pull adds.
constexpr std::size_t shortest_pull = 16 * kib;

pmd::Capabilities capabilities_of(CommonAbilities common) {
  return {.frame_size = pmd::standard_frame_size,
          .lossless = true,
          .checked = true,
          .reads = common.reads,
          .writes = common.reads,
          .shortest_write = common.writes ? 0 : shortest_pull};
}

}  // namespace

Lane::Lane(std::shared_ptr<Tie> tie, const Gid& peer, const LaneOffer& offer,
           CommonAbilities common, Handle handle)
    : pmd::Lane(capabilities_of(common)),
      peer_token_(offer.token),
      frames_to_{handle.get(), offer.frames},
      tie_(std::move(tie)),
      peer_(peer),
      handle_(std::move(handle)),
      handle_loan_{.state = handle_ ? Loan::State::held : Loan::State::none, .fresh = true},
      writes_by_nic_(common.writes) {}

Lane::~Lane() {
  handle_.reset();  // first, so that the slow path is the one to destroy it
  if (port_ == nullptr) {
    tie_->tell_lane({.kind = Notice::Kind::gone});
  }
  tie_->tell_link([](Link& link) { link.on_lane_gone(); });
}

void Lane::start(Port& port, pmd::LaneUser& user) {
  port_ = &port;
  user_ = &user;
  listening_ = true;
  update_posting();
  port.attend(*this);
}

void Lane::update_posting() {
  posting_ = is_open() && handle_loan_.held() && retries_ == 0;
  calm_ = posting_;
}

void Lane::on_turned_away() {
  flush();  // frames that are held back would never make room
  if (is_open() && handle_loan_.state != Loan::State::asked && !handle_loan_.held() &&
      !std::exchange(handle_loan_.wanted, true)) {
    port_->attend(*this);
  }
}

void Lane::on_unusual_send(Frame& frame, VendorError error, Deadline now) {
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
  port_->attend(*this);
}

void Lane::on_post_refused(int number) {
  const Error failure = system_error("post to a queue pair on " + port_->nic_->name, number);
  fail(failure);
  port_->check_queue(failure);
}

Error Lane::error_of(VendorError error) const { return explain(error, *port_->nic_, peer_); }

void Lane::on_notice(Notice& notice) {
  if (notice.kind == Notice::Kind::ended) {
    peer_is_quiet_ = peer_is_quiet_ || notice.farewell.quiet == 1;
    batch_at_fault_ = is_open() ? notice.farewell.batch : batch_at_fault_;
    fail(*notice.reason);
  } else if (notice.kind == Notice::Kind::handle) {
    handle_ = std::move(notice.handle);
    frames_to_.handle = handle_.get();
    handle_loan_ = {.state = Loan::State::held, .fresh = true};
    update_posting();
  } else if (notice.kind == Notice::Kind::door) {
    on_door(notice.door);
  } else {
    // One that has been given back since needs no answer.
    Loan& loan = notice.kind == Notice::Kind::handle_recalled ? handle_loan_ : door_loan_;
    loan.recalled = loan.held();
  }
  port_->attend(*this);
}

Deadline Lane::tend(Deadline now, bool caught_up) {
  if (is_open()) {
    review_loans();
    if (now >= retry_at_ && handle_loan_.held()) {
      retry_at_ = no_deadline;
      post_frames(1);
    }
    confirm_pulls();
    flush();
    post_copies();
  }
  if (!is_open()) {
    return wind_down(now, caught_up);
  }
  const bool unconfirmed = posting_ && copying_ && copying_->to_confirm != 0;
  // A lane with copies waiting is woken when the door has room; the time only keeps it listed.
  const Deadline for_room = unconfirmed || !waiting_copies_.empty()
                                ? now + (unconfirmed ? wait_for_buffer : Duration(1s))
                                : no_deadline;
  return std::min(for_room, handle_loan_.held() ? retry_at_ : no_deadline);
}

void Lane::review_loans() {
  const bool has_copies = !waiting_copies_.empty();
  const bool has_frames = !unposted_.empty() || (copying_ && copying_->to_confirm != 0);
  review_loan(door_loan_, has_copies, copies_in_flight_ != 0, &Link::want_door,
              &Link::release_door);
  review_loan(handle_loan_, has_copies || has_frames, copies_in_flight_ + frames_in_flight_ != 0,
              &Link::want_handle, &Link::release_handle);
  update_posting();
}

void Lane::review_loan(Loan& loan, bool needed, bool in_use, void (Link::*ask)(),
                       void (Link::*give)()) {
  if (std::exchange(loan.fresh, false)) {
    port_->attend(*this);
  } else if (std::exchange(loan.recalled, false) && loan.held()) {
    loan.state = Loan::State::returning;
  }
  if (loan.state == Loan::State::returning && !in_use) {
    loan.state = Loan::State::none;
    if (&loan == &handle_loan_) {
      handle_.reset();
    }
    tie_->tell_link([give](Link& link) { (link.*give)(); });
  }
  if (loan.state == Loan::State::none && (needed || loan.wanted)) {
    loan.state = Loan::State::asked;
    tie_->tell_link([ask](Link& link) { (link.*ask)(); });
  }
}

/// The far end's port drops frames for a lane that it has forgotten, so ask its manager.
bool Lane::is_cut() {
  tie_->tell_link([](Link& link) { link.check_peer(); });
  return false;
}

// The end.

void Lane::close() {
  listening_ = false;
  flush();
  fail(Errc::closed);
}

void Lane::fail(Error reason, Farewell farewell) {
  if (is_open()) {
    reason_ = std::move(reason);
    farewell_ = farewell;
    stage_ = Stage::closing;
    update_posting();
    port_->attend(*this);
  }
}

Deadline Lane::wind_down(Deadline now, bool caught_up) {
  if (stage_ == Stage::ended) {
    return no_deadline;
  }
  if (claimed_ != nullptr) {
    give_back(*std::exchange(claimed_, nullptr));
  }
  while (Frame* const frame = unposted_.pop_front()) {
    give_back(*frame);
  }
  while (CopyRequest* const request = waiting_copies_.front()) {
    port_->copies_.give(*request);
  }
  patience_ends_ = patience_ends_.value_or(now + closing_patience);
  const bool overdue = now >= *patience_ends_;
  const bool peer_can_reach = tie_->door->revoke(tie_->pass) && !peer_is_quiet_;
  // After the frames, so that the peer has them first.
  if (copies_in_flight_ == 0 && (frames_in_flight_ == 0 || overdue) &&
      !std::exchange(said_farewell_, true)) {
    farewell_.quiet = writes_may_land_ ? 0 : 1;
    tie_->tell_link([farewell = farewell_](Link& link) { link.say_farewell(farewell); });
  }
  if (overdue && (copies_in_flight_ != 0 || peer_can_reach)) {
    port_->replace_door_soon(now);
    return port_->replace_door_by_;
  }
  if (!said_farewell_ || peer_can_reach) {
    return *patience_ends_;
  }
  if (!caught_up && !overdue) {
    return now;
  }
  stage_ = Stage::ended;
  const bool by_user = !std::exchange(listening_, false);
  user_->on_closed(by_user ? Error(Errc::closed) : *reason_);
  return no_deadline;
}

}  // namespace railyard::efa
