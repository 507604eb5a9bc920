// The per-message code of lanes and ports.

#include <algorithm>

#include "ib_pmd/lane.hpp"
#include "ib_pmd/port.hpp"

namespace railyard::ib {
namespace {

// No more than a lane's own entries, so that one which is out of room always has a completion on
// its way.
constexpr unsigned signal_interval = own_entries;

constexpr unsigned entries_to_borrow(std::uint64_t outstanding) {
  return outstanding > own_entries ? static_cast<unsigned>(outstanding - own_entries) : 0;
}

}  // namespace

bool Lane::has_room_for(unsigned requests) const {
  const std::uint64_t outstanding = issued_ - completed_;
  return outstanding + requests <= send_queue_depth &&
         entries_to_borrow(outstanding + requests) <=
             entries_to_borrow(outstanding) + pool_->spare_entries;
}

void Lane::set_progress(std::uint64_t issued, std::uint64_t completed) {
  pool_->spare_entries += entries_to_borrow(issued_ - completed_);
  pool_->spare_entries -= entries_to_borrow(issued - completed);
  issued_ = issued;
  completed_ = completed;
}

bool Lane::take_buffer() {
  if (!posting_ || !has_room_for(1)) {
    return false;
  }
  if (claimed_ == nullptr) {
    claimed_ = pool_->take(held_buffers_);
    if (claimed_ == nullptr) {
      return false;
    }
    ++held_buffers_;
  }
  return true;
}

void Lane::give_back(SendBuffer& buffer) {
  --held_buffers_;
  pool_->give(buffer);
}

std::byte* Lane::claim(std::size_t /*size*/) {
  if (!take_buffer()) [[unlikely]] {
    flush();  // frames that are held back would never make room
    if (!take_buffer()) {
      pool_->note_shortage();
      return nullptr;
    }
  }
  return claimed_->data();
}

void Lane::commit(std::size_t size, pmd::Flush when) {
  SendBuffer& buffer = *std::exchange(claimed_, nullptr);
  set_progress(issued_ + 1, completed_);
  buffer.piece.length = static_cast<std::uint32_t>(size);
  buffer.request.wr_id = issued_;
  buffer.request.send_flags = size <= inline_size_ ? unsigned{IBV_SEND_INLINE} : 0U;
  buffer.request.next = nullptr;
  if (unposted_.front() != nullptr) {
    unposted_.back().request.next = &buffer.request;
  }
  unposted_.push_back(buffer);
  // A buffer comes back only with a completion, unless its bytes were copied inline.
  wants_signal_ = wants_signal_ || size > inline_size_;
  if (when == pmd::Flush::now) {
    flush();
  }
}

void Lane::flush() {
  if (unposted_.front() == nullptr || !posting_) {
    return;
  }
  if (std::exchange(wants_signal_, false) || issued_ - signalled_ >= signal_interval) {
    unposted_.back().request.send_flags |= IBV_SEND_SIGNALED;
    signalled_ = issued_;
  }
  post(unposted_.front()->request);
  while (unposted_.front() != nullptr) {
    SendBuffer& buffer = unposted_.pop_front();
    if ((buffer.request.send_flags & IBV_SEND_INLINE) != 0) {
      give_back(buffer);
    } else {
      in_flight_.push_back(buffer);
    }
  }
}

void Lane::post(ibv_send_wr& first) {
  ibv_send_wr* refused = nullptr;
  if (const int error = ibv_post_send(pair_, &first, &refused); error != 0) [[unlikely]] {
    on_post_refused(error);
  }
}

pmd::CopyState Lane::read(std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  return copy(IBV_WR_RDMA_READ, copies, cookie);
}

pmd::CopyState Lane::write(std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  return copy(IBV_WR_RDMA_WRITE, copies, cookie);
}

pmd::CopyState Lane::copy(ibv_wr_opcode opcode, std::span<const pmd::Copy> copies,
                          std::uint64_t cookie) {
  if (copies.empty()) {
    return pmd::CopyState::done;
  }
  flush();  // requests must be posted in the order of their numbers
  const auto count = static_cast<unsigned>(copies.size());
  if (!posting_ || !has_room_for(count) ||
      batches_posted_ - batches_completed_ == batches_.size()) {
    return pmd::CopyState::busy;
  }
  std::array<ibv_send_wr, pmd::max_copies> requests;
  std::array<ibv_sge, pmd::max_copies> pieces;
  for (unsigned index = 0; index < count; ++index) {
    const pmd::Copy& one = copies[index];
    pieces[index] = {.addr = reinterpret_cast<std::uintptr_t>(one.local),
                     .length = static_cast<std::uint32_t>(one.size),
                     .lkey = static_cast<std::uint32_t>(one.local_key)};
    const bool last = index + 1 == count;
    ibv_send_wr& request = requests[index];
    request.wr_id = issued_ + index + 1;
    request.next = last ? nullptr : &requests[index + 1];
    request.sg_list = &pieces[index];
    request.num_sge = 1;
    request.opcode = opcode;
    request.send_flags = last ? unsigned{IBV_SEND_SIGNALED} : 0U;
    request.wr.rdma = {.remote_addr = one.remote,
                       .rkey = static_cast<std::uint32_t>(one.remote_key)};
  }
  set_progress(issued_ + count, completed_);
  signalled_ = issued_;
  batches_[batches_posted_++ % batches_.size()] = {.last_request = issued_, .cookie = cookie};
  post(requests.front());
  return pmd::CopyState::posted;
}

void Lane::complete(std::uint64_t number) {
  set_progress(issued_, number);
  while (in_flight_.front() != nullptr && in_flight_.front()->request.wr_id <= number) {
    give_back(in_flight_.pop_front());
  }
  // Every batch ends in a signalled request, so a completion ends at most one.
  const Batch& oldest = batches_[batches_completed_ % batches_.size()];
  if (batches_completed_ != batches_posted_ && oldest.last_request == number) {
    ++batches_completed_;
    if (!closed_) {
      user_->on_copied(oldest.cookie);
    }
  }
}

void Port::fetch_completions() {
  if (fetched_ == 0) {
    const int count = ibv_poll_cq(queues_->completions.get(), static_cast<int>(completions_.size()),
                                  completions_.data());
    fetched_ = static_cast<unsigned>(std::max(count, 0));
  }
}

Port::Member* Port::member_of(std::uint32_t pair_number) {
  auto found = members_.find(pair_number);
  if (found == members_.end()) [[unlikely]] {
    adopt_newcomers();
    found = members_.find(pair_number);
  }
  return found != members_.end() ? &found->second : nullptr;
}

void Port::handle(const ibv_wc& completion) {
  Member* const member = member_of(completion.qp_num);
  if (member != nullptr && member->lane && completion.status == IBV_WC_SUCCESS) [[likely]] {
    if (completion.wr_id < drain_marker) {
      member->lane->complete(completion.wr_id);
      return;
    }
    // A write with immediate data also takes a buffer, and its length is not the buffer's.
    if (completion.opcode == IBV_WC_RECV && completion.byte_len != 0 &&
        member->stage != Stage::unattached) [[likely]] {
      member->lane->deliver(receive_pool_.frame(completion));
      member->last_turn = receive_pool_.give(completion.wr_id);
      return;
    }
  }
  handle_unusual(completion, member);
}

std::size_t Port::poll(Deadline now) {
  std::size_t work = 0;
  if (queues_->bell.rung()) [[unlikely]] {
    work += review(now);
  }
  fetch_completions();
  const unsigned count = std::exchange(fetched_, 0);
  for (const ibv_wc& completion : std::span(completions_).first(count)) {
    handle(completion);
  }
  if (may_have_lost_buffers_ && receive_pool_.lap_ended()) [[unlikely]] {
    reclaim_buffers();
  }
  receive_pool_.post();
  if (!draining_.empty()) [[unlikely]] {
    work += drain(now, count == 0);
  }
  if (send_pool_.room_returned()) [[unlikely]] {
    send_pool_.forget_shortage();
    ++work;
  }
  return work + count;
}

}  // namespace railyard::ib
