// A lane's RDMA reads and writes.

#include <bit>

#include "base/errors.hpp"
#include "efa_pmd/port.hpp"

namespace railyard::efa {
namespace {

using Kind = CopyRequest::Kind;

// How often a peer may say that it holds an address handle and still refuse a copy for lack of one.
constexpr unsigned max_refusals_in_a_row = 16;

}  // namespace

std::optional<pmd::RemoteMemory> Lane::expose(const pmd::LocalMemory& memory) {
  if (memory.handle == nullptr || !capabilities().reads) {
    return {};
  }
  const auto start = reinterpret_cast<std::uintptr_t>(memory.bytes.data());
  const auto rights = static_cast<std::uint64_t>(memory.rights);
  if (!writes_by_nic_ && (rights & static_cast<std::uint64_t>(Rights::write)) != 0) {
    allow_reads_into(memory);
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
  const bool writes = kind == Kind::write;
  copying_->nic_writes |= writes ? bit_of(batch) : 0;
  for (std::size_t index = 0; index < copies.size(); ++index) {
    const pmd::Copy& one = copies[index];
    // Each registration is read back, since another may lie on another path of the peer's bus.
    const bool is_last_there =
        index + 1 == copies.size() || copies[index + 1].remote_key != one.remote_key;
    queue_copy({this, one.local, one.remote, lkey_of(one.local_key), rkey_of(one.remote_key),
                static_cast<std::uint32_t>(one.size), batch, kind, writes && is_last_there});
  }
  post_or_schedule_copies();
  return pmd::CopyState::posted;
}

void Lane::post_or_schedule_copies() {
  post_copies();
  if (!waiting_copies_.empty()) {
    port_->schedule(*this);
  }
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

/// A write completes when the peer's device has acknowledged it, and may then still be on its way
/// to memory. A read cannot pass it there, but only one that is posted after that completion.
void Lane::read_back(unsigned batch) {
  const ibv_sge& scratch = port_->queue_.sends->scratch();
  for (CopyRequest* next = to_read_back_.front(); next != nullptr;) {
    if (CopyRequest& request = *std::exchange(next, to_read_back_.next(*next));
        request.batch == batch) {
      static_cast<CopyOrder&>(request) = {.lane = this,
                                          .local = verbs::data_of(scratch),
                                          .remote = request.remote + request.size - 1,
                                          .lkey = scratch.lkey,
                                          .rkey = request.rkey,
                                          .size = 1,
                                          .batch = request.batch,
                                          .kind = Kind::read};
      waiting_copies_.push_back(request);
      ++copying_->own.copies_left[batch];
    }
  }
  post_or_schedule_copies();
}

void Lane::end_batch(unsigned batch) {
  copying_->nic_writes &= ~bit_of(batch);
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
  shared_->has_copied.store(true, std::memory_order_relaxed);
  const unsigned batch = request.batch;
  const Kind kind = request.kind;
  if (request.read_back) {
    to_read_back_.push_back(request);
  } else {
    port_->copies_.give(request);
  }
  if (--(kind == Kind::read_for_peer ? copying_->for_peer : copying_->own).copies_left[batch] !=
      0) {
    return;
  }
  if (kind == Kind::read_for_peer) {
    copying_->to_confirm |= bit_of(batch);
    port_->schedule(*this);
  } else if (kind == Kind::read) {
    end_batch(batch);
  } else if (is_open()) {
    read_back(batch);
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

}  // namespace railyard::efa
