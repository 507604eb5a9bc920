// The per-message code of lanes, send queues, bays and ports.

#include <algorithm>

#include "base/units.hpp"
#include "ib_pmd/port.hpp"

namespace railyard::ib {

std::byte* Lane::make_room(std::size_t size) {
  claimed_wqe_ = size <= wqe_limit_ && queue_.has_spare_room();
  return claimed_wqe_ ? wqe_.frame() : claim_otherwise(size);
}

[[gnu::noinline]] std::byte* Lane::claim_otherwise(std::size_t size) {
  const bool fits_wqe = size <= wqe_limit_;
  const auto has_room = [&] {
    return stage_ == Stage::open && queue_.has_room(SendQueue::frame_slots) &&
           (fits_wqe || take_buffer());
  };
  if (!has_room()) [[unlikely]] {
    queue_.flush();  // frames that are held back would never make room
    if (!has_room()) {
      pool_->note_shortage();
      return nullptr;
    }
  }
  claimed_wqe_ = fits_wqe;
  return fits_wqe ? wqe_.frame() : claimed_->data();
}

bool Lane::take_buffer() {
  if (claimed_ == nullptr) {
    claimed_ = pool_->take(held_buffers_);
    if (claimed_ == nullptr) {
      return false;
    }
    claimed_->lane = this;
    ++held_buffers_;
  }
  return true;
}

void Lane::commit(std::size_t size, pmd::Flush when) {
  if (!claimed_wqe_ || when != pmd::Flush::now || !queue_.send_alone(wqe_, size)) [[unlikely]] {
    commit_otherwise(size, when);
  }
}

[[gnu::noinline]] void Lane::commit_otherwise(std::size_t size, pmd::Flush when) {
  if (claimed_wqe_) {
    queue_.add_wqe(wqe_, size);
  } else {
    queue_.add_frame(*std::exchange(claimed_, nullptr), size, destination_);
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

bool SendQueue::borrow(unsigned slots) {
  const std::uint64_t wanted = issued_ + slots - completed_;
  if (stopped_ || wanted > depth_ || wanted > cq_quota_ + pool_->spare_entries) {
    return false;
  }
  const auto more = static_cast<unsigned>(
      std::min<std::uint64_t>(round_up(wanted - cq_quota_, signal_interval), pool_->spare_entries));
  pool_->spare_entries -= more;
  cq_quota_ += more;
  limit_ = completed_ + std::min(cq_quota_, depth_);
  return true;
}

void SendQueue::return_cq_quota() {
  const auto needed = static_cast<unsigned>(
      std::clamp<std::uint64_t>(issued_ - completed_, own_entries, cq_quota_));
  pool_->spare_entries += std::exchange(cq_quota_, needed) - needed;
  limit_ = stopped_ ? 0 : completed_ + std::min(cq_quota_, depth_);
}

void SendQueue::add_frame(SendBuffer& buffer, std::size_t size, Destination destination) {
  last_ = issued_++;
  buffer.sge.length = static_cast<std::uint32_t>(size);
  buffer.request.wr_id = issued_;
  const bool goes_inline = !direct() && size <= inline_size_;
  // A buffer comes back only with a completion, unless its bytes were copied inline.
  signal_at_ = goes_inline ? signal_at_ : 0;
  if (direct()) {
    ring_->add_send(last_, destination, buffer.sge);
    in_flight_.push_back(buffer);
    return;
  }
  buffer.request.send_flags = goes_inline ? unsigned{IBV_SEND_INLINE} : 0U;
  buffer.request.imm_data = htobe32(destination.token);
  buffer.request.qp_type.xrc.remote_srqn = destination.srq;
  buffer.request.next = nullptr;
  if (unposted_.front() != nullptr) {
    unposted_.back().request.next = &buffer.request;
  }
  unposted_.push_back(buffer);
}

void SendQueue::post_frames() {
  if (unposted_.front() == nullptr || stopped_) {
    return;
  }
  if (take_signal()) {
    unposted_.back().request.send_flags |= IBV_SEND_SIGNALED;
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

int SendQueue::post(ibv_send_wr& first) {
  ibv_send_wr* refused = nullptr;
  const int error = ibv_post_send(pair_, &first, &refused);
  if (error != 0) [[unlikely]] {
    stop();
    on_refusal_(error);
  }
  return error;
}

void SendQueue::give_back(SendBuffer& buffer) {
  buffer.lane->on_buffer_returned();
  pool_->give(buffer);
}

bool SendQueue::send_copies(Lane& lane, Destination destination, bool write,
                            std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  flush();  // verbs must be given requests in the order of their numbers
  if (batches_posted_ - batches_completed_ == batches_.size() ||
      !has_room(static_cast<unsigned>(copies.size()))) {
    return false;
  }
  batches_[batches_posted_++ % batches_.size()] = {
      .first = issued_ + 1, .last = issued_ + copies.size(), .cookie = cookie, .lane = &lane};
  signal_at_ = 0;
  if (!direct()) {
    post_copies(destination, write, copies);
    return true;
  }
  for (const pmd::Copy& one : copies) {
    last_ = issued_++;
    ring_->add_copy(last_, destination, write, one);
  }
  ring();
  return true;
}

void SendQueue::post_copies(Destination destination, bool write,
                            std::span<const pmd::Copy> copies) {
  std::array<ibv_send_wr, pmd::max_copies> requests;
  std::array<ibv_sge, pmd::max_copies> sges;
  for (std::size_t index = 0; index < copies.size(); ++index) {
    const pmd::Copy& one = copies[index];
    sges[index] = {.addr = reinterpret_cast<std::uintptr_t>(one.local),
                   .length = static_cast<std::uint32_t>(one.size),
                   .lkey = static_cast<std::uint32_t>(one.local_key)};
    const bool last = index + 1 == copies.size();
    ibv_send_wr& request = requests[index];
    request.wr_id = ++issued_;
    request.next = last ? nullptr : &requests[index + 1];
    request.sg_list = &sges[index];
    request.num_sge = 1;
    request.opcode = write ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
    request.send_flags = last && take_signal() ? unsigned{IBV_SEND_SIGNALED} : 0U;
    request.wr.rdma = {.remote_addr = one.remote,
                       .rkey = static_cast<std::uint32_t>(one.remote_key)};
    request.qp_type.xrc.remote_srqn = destination.srq;
  }
  post(requests.front());
}

void SendQueue::complete(const Completion& completion) {
  // A ring reports only the low 16 bits of a request's first block.
  const std::uint64_t number =
      direct() ? completed_ + static_cast<std::uint16_t>(completion.id - completed_) + 1
               : completion.id;
  if (completion.status != IBV_WC_SUCCESS || number == marker_) [[unlikely]] {
    marker_returned_ = marker_returned_ || number == marker_;
    on_failure(number, number == marker_ ? IBV_WC_WR_FLUSH_ERR : completion.status);
    return;
  }
  completed_ = number;
  return_cq_quota();
  while (in_flight_.front() != nullptr && in_flight_.front()->request.wr_id <= number) {
    give_back(in_flight_.pop_front());
  }
  // Every batch ends in a signalled request, so a completion ends at most one.
  const Batch& oldest = batches_[batches_completed_ % batches_.size()];
  if (batches_completed_ != batches_posted_ && oldest.last == number) {
    ++batches_completed_;
    oldest.lane->on_batch_done(oldest.cookie);
  }
}

void SrqGroup::fetch_completions() {
  if (fetched_ != 0) {
    return;
  }
  if (auto& ring = queues_->completion_ring) {
    fetched_ = ring->poll(completions_);
    return;
  }
  std::array<ibv_wc, std::tuple_size_v<decltype(completions_)>> entries;
  const int count =
      ibv_poll_cq(queues_->completions.get(), static_cast<int>(entries.size()), entries.data());
  for (; static_cast<int>(fetched_) < count; ++fetched_) {
    const ibv_wc& entry = entries[fetched_];
    // A write with immediate data also takes a buffer, and its length is not the buffer's.
    const bool is_stray = entry.status == IBV_WC_SUCCESS && (entry.wr_id & receive_flag) != 0 &&
                          (entry.opcode != IBV_WC_RECV || (entry.wc_flags & IBV_WC_WITH_IMM) == 0);
    completions_[fetched_] = {entry.wr_id, entry.qp_num,
                              is_stray ? IBV_WC_REM_INV_REQ_ERR : entry.status, entry.byte_len,
                              be32toh(entry.imm_data)};
  }
}

SrqGroup::QpEntry* SrqGroup::find_qp(std::uint32_t qp_num) {
  const auto found = qps_.find(qp_num);
  return found != qps_.end() ? &found->second : nullptr;
}

void SrqGroup::handle_send(const Completion& completion) {
  // Null if it is late, from a queue pair whose marker was given up on.
  if (const QpEntry* const entry = find_qp(completion.qp_num)) [[likely]] {
    if (completion.status != IBV_WC_SUCCESS) [[unlikely]] {
      entry->qp->stop();
    }
    entry->qp->pair().sends().complete(completion);
  }
}

void SrqGroup::handle(const Completion& completion) {
  if ((completion.id & receive_flag) == 0) {
    handle_send(completion);
    return;
  }
  const auto found =
      completion.status == IBV_WC_SUCCESS ? lanes_.find(completion.token) : lanes_.end();
  if (found == lanes_.end() || found->second.receiving == nullptr || completion.size == 0)
      [[unlikely]] {
    handle_unusual_receive(completion);
    return;
  }
  LaneEntry& entry = found->second;
  entry.receiving->deliver(receive_pool_.frame(completion));
  entry.last_sequence = receive_pool_.give(completion.id);
}

std::size_t SrqGroup::poll(Deadline now) {
  const bool polls_afresh = fetched_ == 0;
  fetch_completions();
  const unsigned count = std::exchange(fetched_, 0);
  for (const Completion& completion : std::span(completions_).first(count)) {
    handle(completion);
  }
  if (may_have_lost_buffers_ && receive_pool_.lap_ended()) [[unlikely]] {
    reclaim_buffers();
  }
  receive_pool_.post();
  std::size_t work = count;
  if (!draining_.empty()) [[unlikely]] {
    work += drain(now, count == 0);
  }
  if (!closing_.empty() || (work != 0 && !lingering_.empty())) [[unlikely]] {
    work += end_lanes(now, polls_afresh && count < completions_.size());
  }
  if (send_pool_.room_returned()) [[unlikely]] {
    send_pool_.forget_shortage();
    ++work;
  }
  return work;
}

std::size_t Port::poll(Deadline now) {
  std::size_t work = 0;
  if (spec_.waker->woken()) [[unlikely]] {
    work += check_state(now);
  }
  for (SrqGroup* const srq_group : polled_) {
    work += srq_group != nullptr ? srq_group->poll(now) : 0;
  }
  return work;
}

}  // namespace railyard::ib
