#include "efa_pmd/lane.hpp"

#include <algorithm>
#include <bit>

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

using Kind = CopyRequest::Kind;

// How often a peer may say that it holds an address handle and still refuse a copy for lack of one.
constexpr unsigned max_refusals_in_a_row = 16;
constexpr std::size_t max_writable_ranges = 4096;

constexpr std::uint64_t bit_of(unsigned batch) { return std::uint64_t{1} << batch; }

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
  handle_.reset();  // This goes first, so that the slow path is the one to destroy it.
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

void Lane::update_posting() {
  posting_ = is_open() && handle_lease_.held() && retries_ == 0;
  if (!posting_) {
    ready_end_ = ready_;
  }
}

// Frames.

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
  const std::uint32_t lkey = port_->queue_.buffers->lkey();
  unsigned count = 0;
  srd.begin_batch();
  for (SendBuffer* frame = unposted_.front(); frame != nullptr && count < limit;
       frame = unposted_.next(*frame), ++count) {
    srd.add_send(reinterpret_cast<std::uintptr_t>(frame), frames_to_, frame->token,
                 {frame->data, frame->size}, lkey);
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
    handle_ = std::move(event.handle);
    frames_to_.handle = handle_.get();
    handle_lease_ = {.state = Lease::State::held, .fresh = true};
    update_posting();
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

// One-sided copies.

std::optional<pmd::RemoteMemory> Lane::expose(const pmd::LocalMemory& memory) {
  if (memory.handle == nullptr || !capabilities().reads) {
    return {};
  }
  const auto start = reinterpret_cast<std::uintptr_t>(memory.bytes.data());
  const auto rights = static_cast<std::uint64_t>(memory.rights);
  if (!writes_by_nic_ && (rights & static_cast<std::uint64_t>(Rights::write)) != 0) {
    const std::uint32_t lkey = lkey_of(memory.handle->local);
    if (writable_.size() == max_writable_ranges && !writable_.contains(lkey)) {
      writable_.clear();  // A write to a forgotten range closes the lane, and is replayed.
    }
    auto& [low, high] = writable_.try_emplace(lkey, start, start).first->second;
    low = std::min<std::uint64_t>(low, start);
    high = std::max<std::uint64_t>(high, start + memory.bytes.size());
  }
  return pmd::RemoteMemory{.address = start, .key = memory.handle->remote, .rights = rights};
}

std::optional<pmd::Import> Lane::import(const pmd::RemoteMemory& memory, std::size_t /*size*/) {
  return capabilities().reads ? std::optional(pmd::Import{.memory = memory}) : std::nullopt;
}

pmd::CopyState Lane::read(std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  return copy(Kind::read, copies, cookie);
}

pmd::CopyState Lane::write(std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  return copy(Kind::write, copies, cookie);
}

Lane::Copying& Lane::copying() {
  if (!copying_) [[unlikely]] {
    copying_ = std::make_unique<Copying>();
  }
  return *copying_;
}

pmd::CopyState Lane::copy(Kind kind, std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  if (!capabilities().reads) {
    return pmd::CopyState::refused;
  }
  if (copies.empty()) {
    return pmd::CopyState::done;
  }
  if (!is_open() || copying().own.busy == UINT64_MAX) {
    return pmd::CopyState::busy;
  }
  if (kind == Kind::write && !writes_by_nic_) {
    return send_read_request(copies, cookie);
  }
  if (!rdma_qp_lease_.held() || !handle_lease_.held()) [[unlikely]] {
    // The copy is not queued, since the user would take the wait for the lane's silence.
    on_blocked();
    if (!rdma_qp_lease_.held() && !std::exchange(rdma_qp_lease_.wanted, true)) {
      port_->schedule(*this);
    }
    return pmd::CopyState::busy;
  }
  const auto batch = static_cast<std::uint8_t>(begin_batch(copies.size(), cookie));
  for (const pmd::Copy& one : copies) {
    queue_copy({this, one.local, one.remote, lkey_of(one.local_key), rkey_of(one.remote_key),
                static_cast<std::uint32_t>(one.size), batch, kind});
  }
  post_copies();
  if (!waiting_copies_.empty()) {
    port_->schedule(*this);
  }
  return pmd::CopyState::posted;
}

void Lane::queue_copy(const CopyOrder& order) {
  CopyRequest& request = port_->copies_.take();
  static_cast<CopyOrder&>(request) = order;
  waiting_copies_.push_back(request);
}

unsigned Lane::begin_batch(std::size_t copies, std::uint64_t cookie) {
  const auto batch = static_cast<unsigned>(std::countr_one(copying_->own.busy));
  copying_->own.busy |= bit_of(batch);
  copying_->own.copies_left[batch] = static_cast<std::uint8_t>(copies);
  copying_->cookies[batch] = cookie;
  return batch;
}

void Lane::end_batch(unsigned batch) {
  copying_->own.busy &= ~bit_of(batch);
  if (delivering_) {
    user_->on_copied(copying_->cookies[batch]);
  }
}

void Lane::post_copies() {
  if (waiting_copies_.empty() || !is_open() || !rdma_qp_lease_.held() || !handle_lease_.held() ||
      port_->replace_rdma_qp_by_ != no_deadline) {
    return;
  }
  RdmaQp::Access access(*port_->rdma_qp_);
  port_->catch_up(access);
  if (!is_open() || shared_->rdma_use.revoked) {
    return;
  }
  if (const Status opened = access.open(); !opened) {
    fail(opened.error());
    return;
  }
  Srd& srd = *access.srd();
  List<CopyRequest> posted;
  unsigned count = 0;
  srd.begin_batch();
  // A lane leaves as many slots free as it holds, since a dead peer's copies hold theirs for long.
  for (; !waiting_copies_.empty() && copies_in_flight_ + 2 * count < port_->rdma_qp_slots_;
       ++count) {
    CopyRequest& request = *waiting_copies_.front();
    srd.add_copy(reinterpret_cast<std::uintptr_t>(&request), {handle_.get(), peer_rdma_qp_},
                 request.kind == Kind::write, {request.local, request.size}, request.lkey,
                 request.remote, request.rkey);
    shared_->rdma_use.read_for_peer =
        request.kind == Kind::read_for_peer ? access.generation() : shared_->rdma_use.read_for_peer;
    shared_->rdma_use.posted = access.generation();
    posted.push_back(request);
  }
  if (const int error = srd.end_batch(); error != 0) [[unlikely]] {
    waiting_copies_.take_all(posted);
    fail(system_error("post a copy on " + port_->nic_->name, error));
    port_->replace_rdma_qp_soon(port_->last_poll_);
    return;
  }
  port_->copies_in_flight_.take_all(posted);
  port_->rdma_qp_slots_ -= count;
  copies_in_flight_ += count;
  port_->short_of_slots_ = port_->short_of_slots_ || !waiting_copies_.empty();
}

void Lane::on_copy_done(CopyRequest& request, VendorError error, Deadline now) {
  --copies_in_flight_;
  shared_->last_use.store(now, std::memory_order_relaxed);
  if (error != VendorError::none || !posting_ || !rdma_qp_lease_.held()) [[unlikely]] {
    port_->schedule(*this);
  }
  if (error != VendorError::none) [[unlikely]] {
    on_copy_failed(request, error);
    return;
  }
  refusals_in_a_row_ = 0;
  const unsigned batch = request.batch;
  const bool for_peer = request.kind == Kind::read_for_peer;
  port_->copies_.give(request);
  if (--(for_peer ? copying_->for_peer : copying_->own).copies_left[batch] != 0) {
    return;
  }
  if (for_peer) {
    copying_->to_confirm |= bit_of(batch);
    port_->schedule(*this);
  } else {
    end_batch(batch);
  }
}

void Lane::on_copy_failed(CopyRequest& request, VendorError error) {
  waiting_copies_.push_back(request);
  // Other packets of a failed write may still be on their way.
  writes_may_land_ = writes_may_land_ || request.kind == Kind::write;
  if (error == VendorError::flushed) {
    on_copy_cancelled(request);
  } else if (is_local(error) || is_silence(error)) {
    fail_for_copy(request, error);
  } else {
    // The peer may only have replaced its RDMA queue pair, or dropped its handle, so ask it.
    if (!refusal_ || refusal_->second == VendorError::no_handle_at_peer) {
      refusal_.emplace(request, error);
    }
    rdma_qp_lease_.state = Lease::State::returning;
  }
}

void Lane::on_rdma_qp(QueueAddress rdma_qp) {
  const bool moved = std::exchange(peer_rdma_qp_, rdma_qp) != rdma_qp;
  rdma_qp_lease_ = {.state = Lease::State::held, .fresh = true};
  const auto refusal = std::exchange(refusal_, std::nullopt);
  if (!refusal || !is_open()) {
    return;
  }
  if (moved) {
    writes_may_land_ = false;
  } else if (refusal->second != VendorError::no_handle_at_peer ||
             ++refusals_in_a_row_ == max_refusals_in_a_row) {
    fail_for_copy(refusal->first, refusal->second);
  } else if (writes_may_land_) {
    fail({Errc::closed, "the peer dropped its address handle in the middle of a write"},
         {Errc::closed});
  }
}

/// A fault of memory is blamed on the operation's own side, and not on the rails.
void Lane::fail_for_copy(const CopyOrder& copy, VendorError error) {
  const Error reason = error_of(error);
  if (error != VendorError::bad_lkey && error != VendorError::bad_rkey) {
    fail(reason);
  } else if (copy.kind != Kind::read_for_peer) {
    batch_at_fault_ = is_open() ? copy.batch : batch_at_fault_;
    fail(reason, {Errc::closed});
  } else {
    fail({Errc::closed, std::string(reason.detail())},
         {.code = error == VendorError::bad_lkey ? Errc::bad_key : Errc::mapping_failed,
          .batch = copy.batch});
  }
}

std::optional<std::uint64_t> Lane::batch_at_fault() const {
  const bool posted = copying_ && batch_at_fault_ < max_batches &&
                      (copying_->own.busy & bit_of(batch_at_fault_)) != 0;
  return posted ? std::optional(copying_->cookies[batch_at_fault_]) : std::nullopt;
}

void Lane::on_copy_lost(CopyRequest& request) {
  --copies_in_flight_;
  waiting_copies_.push_back(request);
  on_copy_cancelled(request);
  port_->schedule(*this);
}

/// A read is simply posted again. A write could land on top of its repeat, so the peer must fence.
void Lane::on_copy_cancelled(const CopyRequest& request) {
  if (request.kind == Kind::write) {
    writes_may_land_ = true;
    fail({Errc::closed, "another lane's fence cancelled a write of this one"}, {Errc::closed});
  }
}

// Emulated writes: where the device has no RDMA write, the target reads instead.

pmd::CopyState Lane::send_read_request(std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  SendBuffer* const frame = posting_ ? take_buffer() : nullptr;
  if (frame == nullptr) {
    on_blocked();
    return pmd::CopyState::busy;
  }
  const unsigned batch = begin_batch(copies.size(), cookie);
  copying_->sent_as_requests |= bit_of(batch);
  std::byte* place = frame->data + sizeof(ReadRequest);
  for (const pmd::Copy& one : copies) {
    store(place, ReadSegment{reinterpret_cast<std::uintptr_t>(one.local), one.remote,
                             rkey_of(one.local_key), lkey_of(one.remote_key), one.size});
    place += sizeof(ReadSegment);
  }
  queue_read_request(*frame, {ReadRequest::Kind::read, batch}, copies.size() * sizeof(ReadSegment));
  flush();
  return pmd::CopyState::posted;
}

void Lane::queue_read_request(SendBuffer& frame, ReadRequest read_request, std::size_t body_size) {
  store(frame.data, read_request);
  frame.size = static_cast<std::uint32_t>(sizeof read_request + body_size);
  frame.token = peer_token_ | read_request_flag;
  unposted_.push_back(frame);
}

void Lane::on_read_request(Bytes packet) {
  Decoder decoder(packet);
  const auto read_request = decoder.get<ReadRequest>();
  const std::uint64_t bit = read_request.batch < max_batches ? bit_of(read_request.batch) : 0;
  if (read_request.kind == ReadRequest::Kind::done && (copying().sent_as_requests & bit) != 0) {
    copying_->sent_as_requests &= ~bit;
    end_batch(read_request.batch);
  } else if (read_request.kind == ReadRequest::Kind::read &&
             (~copying().for_peer.busy & bit) != 0) {
    read_for_peer(read_request.batch, decoder);
  } else {
    fail({Errc::protocol, "the peer sent something that is not a frame"});
  }
}

void Lane::read_for_peer(unsigned batch, Decoder segments) {
  const std::size_t count = segments.rest().size() / sizeof(ReadSegment);
  if (count == 0 || count > pmd::max_copies) {
    fail({Errc::protocol, "the peer asked for a malformed pull"});
  }
  for (std::size_t index = 0; index < count && is_open(); ++index) {
    const auto segment = segments.get<ReadSegment>();
    // The device would write wherever the lkey reaches.
    const auto range = writable_.find(segment.destination_lkey);
    if (range == writable_.end() || segment.size == 0 || segment.size > pmd::max_copy_size ||
        segment.destination < range->second.first || segment.destination > range->second.second ||
        segment.size > range->second.second - segment.destination) {
      fail({Errc::closed, "the peer tried to write to memory that it has not been shown"},
           {Errc::bad_key});
    } else {
      queue_copy({this, reinterpret_cast<std::byte*>(segment.destination), segment.source,
                  segment.destination_lkey, segment.source_rkey,
                  static_cast<std::uint32_t>(segment.size), static_cast<std::uint8_t>(batch),
                  Kind::read_for_peer});
    }
  }
  copying_->for_peer.busy |= bit_of(batch);
  copying_->for_peer.copies_left[batch] = static_cast<std::uint8_t>(count);
  port_->schedule(*this);
}

void Lane::confirm_reads() {
  while (posting_ && copying_ && copying_->to_confirm != 0) {
    SendBuffer* const frame = take_buffer();
    if (frame == nullptr) {
      return;
    }
    const auto batch = static_cast<unsigned>(std::countr_zero(copying_->to_confirm));
    copying_->to_confirm &= ~bit_of(batch);
    copying_->for_peer.busy &= ~bit_of(batch);
    queue_read_request(*frame, {ReadRequest::Kind::done, batch}, 0);
  }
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
  while (SendBuffer* const frame = unposted_.pop_front()) {
    give_back(*frame);
  }
  while (CopyRequest* const request = waiting_copies_.front()) {
    port_->copies_.give(*request);
  }
  close_deadline_ = close_deadline_.value_or(now + close_timeout);
  const bool overdue = now >= *close_deadline_;
  const bool peer_can_reach = shared_->rdma_qp->revoke(shared_->rdma_use) && !peer_is_quiet_;
  // The FIN follows the frames, so that the peer has them first.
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
