// One-sided copies: lanes' batches, and the pulls that stand in for writes.

#include <algorithm>
#include <bit>

#include "base/errors.hpp"
#include "efa_pmd/port.hpp"

namespace railyard::efa {
namespace {

using Kind = CopyRequest::Kind;

// The peer has said each time that it holds a handle.
constexpr unsigned most_refusals_in_a_row = 16;
constexpr std::size_t most_writable_ranges = 4096;

constexpr std::uint64_t bit_of(unsigned batch) { return std::uint64_t{1} << batch; }

}  // namespace

std::optional<pmd::RemoteMemory> Lane::expose(const pmd::LocalMemory& memory) {
  if (memory.handle == nullptr || !capabilities().reads) {
    return {};
  }
  const auto start = reinterpret_cast<std::uintptr_t>(memory.bytes.data());
  const auto rights = static_cast<std::uint64_t>(memory.rights);
  if (!writes_by_nic_ && (rights & static_cast<std::uint64_t>(Rights::write)) != 0) {
    const std::uint32_t lkey = lkey_of(memory.handle->local);
    if (writable_.size() == most_writable_ranges && !writable_.contains(lkey)) {
      writable_.clear();  // A pull into one of these costs the lane, and is then repeated.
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
    return ask_to_pull(copies, cookie);
  }
  if (!door_loan_.held() || !handle_loan_.held()) [[unlikely]] {
    // Not queued, since the user would take the wait for the lane's silence.
    on_turned_away();
    if (!door_loan_.held() && !std::exchange(door_loan_.wanted, true)) {
      port_->attend(*this);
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
    port_->attend(*this);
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
  if (listening_) {
    user_->on_copied(copying_->cookies[batch]);
  }
}

void Lane::post_copies() {
  if (waiting_copies_.empty() || !is_open() || !door_loan_.held() || !handle_loan_.held() ||
      port_->replace_door_by_ != no_deadline) {
    return;
  }
  Door::Access access(*port_->door_);
  port_->catch_up(access);
  if (!is_open() || tie_->pass.revoked) {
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
  // A lane leaves as many places as it has, since a dead peer's copies hold theirs for long.
  for (; !waiting_copies_.empty() && copies_in_flight_ + 2 * count < port_->door_places_; ++count) {
    CopyRequest& request = *waiting_copies_.front();
    srd.add_copy(reinterpret_cast<std::uintptr_t>(&request), {handle_.get(), peer_door_},
                 request.kind == Kind::write, {request.local, request.size}, request.lkey,
                 request.remote, request.rkey);
    tie_->pass.pulled = request.kind == Kind::pull ? access.generation() : tie_->pass.pulled;
    tie_->pass.posted = access.generation();
    posted.push_back(request);
  }
  if (const int error = srd.end_batch(); error != 0) [[unlikely]] {
    waiting_copies_.take_all(posted);
    fail(system_error("post a copy on " + port_->nic_->name, error));
    port_->replace_door_soon(port_->last_poll_);
    return;
  }
  port_->copies_in_flight_.take_all(posted);
  port_->door_places_ -= count;
  copies_in_flight_ += count;
  port_->short_of_places_ = port_->short_of_places_ || !waiting_copies_.empty();
}

void Lane::on_copy_done(CopyRequest& request, VendorError error, Deadline now) {
  --copies_in_flight_;
  tie_->last_use.store(now, std::memory_order_relaxed);
  if (error != VendorError::none || !calm_ || !door_loan_.held()) [[unlikely]] {
    port_->attend(*this);
  }
  if (error != VendorError::none) [[unlikely]] {
    on_copy_failed(request, error);
    return;
  }
  refusals_in_a_row_ = 0;
  const unsigned batch = request.batch;
  const bool for_peer = request.kind == Kind::pull;
  port_->copies_.give(request);
  if (--(for_peer ? copying_->pulls : copying_->own).copies_left[batch] != 0) {
    return;
  }
  if (for_peer) {
    copying_->to_confirm |= bit_of(batch);
    port_->attend(*this);
  } else {
    end_batch(batch);
  }
}

void Lane::on_copy_failed(CopyRequest& request, VendorError error) {
  waiting_copies_.push_back(request);
  // Its other packets may still be on their way.
  writes_may_land_ = writes_may_land_ || request.kind == Kind::write;
  if (error == VendorError::flushed) {
    on_copy_cancelled(request);
  } else if (is_local(error) || is_silence(error)) {
    fail_for_copy(request, error);
  } else {
    // The peer may only have replaced its door, or dropped its handle. Ask it.
    if (!refusal_ || refusal_->second == VendorError::no_handle_at_peer) {
      refusal_.emplace(request, error);
    }
    door_loan_.state = Loan::State::returning;
  }
}

void Lane::on_door(QueueAddress door) {
  const bool moved = std::exchange(peer_door_, door) != door;
  door_loan_ = {.state = Loan::State::held, .fresh = true};
  const auto refusal = std::exchange(refusal_, std::nullopt);
  if (!refusal || !is_open()) {
    return;
  }
  if (moved) {
    writes_may_land_ = false;
  } else if (refusal->second != VendorError::no_handle_at_peer ||
             ++refusals_in_a_row_ == most_refusals_in_a_row) {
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
  } else if (copy.kind != Kind::pull) {
    batch_at_fault_ = is_open() ? copy.batch : batch_at_fault_;
    fail(reason, {Errc::closed});
  } else {
    fail({Errc::closed, std::string(reason.detail())},
         {.code = error == VendorError::bad_lkey ? Errc::bad_key : Errc::mapping_failed,
          .batch = copy.batch});
  }
}

std::optional<std::uint64_t> Lane::batch_at_fault() const {
  const bool posted = copying_ && batch_at_fault_ < most_batches &&
                      (copying_->own.busy & bit_of(batch_at_fault_)) != 0;
  return posted ? std::optional(copying_->cookies[batch_at_fault_]) : std::nullopt;
}

void Lane::on_copy_lost(CopyRequest& request) {
  --copies_in_flight_;
  waiting_copies_.push_back(request);
  on_copy_cancelled(request);
  port_->attend(*this);
}

/// A read is simply posted again. A write could land on top of its repeat, so the peer must fence.
void Lane::on_copy_cancelled(const CopyRequest& request) {
  if (request.kind == Kind::write) {
    writes_may_land_ = true;
    fail({Errc::closed, "another lane's fence cancelled a write of this one"}, {Errc::closed});
  }
}

// Pulls.

pmd::CopyState Lane::ask_to_pull(std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  Frame* const frame = posting_ ? take_frame() : nullptr;
  if (frame == nullptr) {
    on_turned_away();
    return pmd::CopyState::busy;
  }
  const unsigned batch = begin_batch(copies.size(), cookie);
  copying_->sent_as_pulls |= bit_of(batch);
  std::byte* place = frame->data + sizeof(Errand);
  for (const pmd::Copy& one : copies) {
    store(place, Pull{reinterpret_cast<std::uintptr_t>(one.local), one.remote,
                      rkey_of(one.local_key), lkey_of(one.remote_key), one.size});
    place += sizeof(Pull);
  }
  queue_errand(*frame, {Errand::Kind::pull, batch}, copies.size() * sizeof(Pull));
  flush();
  return pmd::CopyState::posted;
}

void Lane::queue_errand(Frame& frame, Errand errand, std::size_t body_size) {
  store(frame.data, errand);
  frame.size = static_cast<std::uint32_t>(sizeof errand + body_size);
  frame.token = peer_token_ | errand_flag;
  unposted_.push_back(frame);
}

void Lane::on_errand(Bytes packet) {
  Decoder decoder(packet);
  const auto errand = decoder.get<Errand>();
  const std::uint64_t bit = errand.batch < most_batches ? bit_of(errand.batch) : 0;
  if (errand.kind == Errand::Kind::pulled && (copying().sent_as_pulls & bit) != 0) {
    copying_->sent_as_pulls &= ~bit;
    end_batch(errand.batch);
  } else if (errand.kind == Errand::Kind::pull && (~copying().pulls.busy & bit) != 0) {
    on_pull(errand.batch, decoder);
  } else {
    fail({Errc::protocol, "the peer sent something that is not a frame"});
  }
}

void Lane::on_pull(unsigned batch, Decoder pulls) {
  const std::size_t count = pulls.rest().size() / sizeof(Pull);
  if (count == 0 || count > pmd::max_copies) {
    fail({Errc::protocol, "the peer asked for a malformed pull"});
  }
  for (std::size_t index = 0; index < count && is_open(); ++index) {
    const auto pull = pulls.get<Pull>();
    // The device would write wherever the lkey reaches.
    const auto range = writable_.find(pull.destination_lkey);
    if (range == writable_.end() || pull.size == 0 || pull.size > pmd::max_copy_size ||
        pull.destination < range->second.first || pull.destination > range->second.second ||
        pull.size > range->second.second - pull.destination) {
      fail({Errc::closed, "the peer tried to write to memory that it has not been shown"},
           {Errc::bad_key});
    } else {
      queue_copy({this, reinterpret_cast<std::byte*>(pull.destination), pull.source,
                  pull.destination_lkey, pull.source_rkey, static_cast<std::uint32_t>(pull.size),
                  static_cast<std::uint8_t>(batch), Kind::pull});
    }
  }
  copying_->pulls.busy |= bit_of(batch);
  copying_->pulls.copies_left[batch] = static_cast<std::uint8_t>(count);
  port_->attend(*this);
}

void Lane::confirm_pulls() {
  while (posting_ && copying_ && copying_->to_confirm != 0) {
    Frame* const frame = take_frame();
    if (frame == nullptr) {
      return;
    }
    const auto batch = static_cast<unsigned>(std::countr_zero(copying_->to_confirm));
    copying_->to_confirm &= ~bit_of(batch);
    copying_->pulls.busy &= ~bit_of(batch);
    queue_errand(*frame, {Errand::Kind::pulled, batch}, 0);
  }
}

}  // namespace railyard::efa
