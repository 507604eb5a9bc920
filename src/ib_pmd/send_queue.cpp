#include "ib_pmd/send_queue.hpp"

#include <algorithm>

#include "base/units.hpp"
#include "ib_pmd/lane.hpp"

namespace railyard::ib {
namespace {

void describe(const pmd::Copy& copy, bool write, ibv_send_wr& request, ibv_sge& sge) {
  sge = {.addr = reinterpret_cast<std::uintptr_t>(copy.local),
         .length = static_cast<std::uint32_t>(copy.size),
         .lkey = static_cast<std::uint32_t>(copy.local_key)};
  request.sg_list = &sge;
  request.num_sge = 1;
  request.opcode = write ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
  request.wr.rdma = {.remote_addr = copy.remote,
                     .rkey = static_cast<std::uint32_t>(copy.remote_key)};
}

}  // namespace

void SendQueue::start(SendRoom& room, Function<void(int)> on_refusal) {
  shared_room_ = &room;
  on_refusal_ = std::move(on_refusal);
  return_cq_quota();
}

void SendQueue::keep_room_for(Lane& lane) { ready_lanes_.push_back(lane); }

[[gnu::noinline]] void SendQueue::borrow_or_clear_ready() {
  if (!ready_lanes_.empty() && !borrow(frame_slots)) {
    while (Lane* const lane = ready_lanes_.pop_front()) {
      lane->clear_ready();
    }
  }
}

[[gnu::noinline]] void SendQueue::send_inline_with_upkeep(mlx5::InlineWqe& wqe, std::size_t size) {
  if (held_ != 0 || wqe.length(size) > 2 * mlx5::block_size) {
    add_inline(wqe, size);
    ring();
    return;
  }
  wqe.set_signalled(take_signal());
  post_inline(wqe, size);
  wqe.set_signalled(false);
  keep_room();
  update_plain_until();
}

bool SendQueue::borrow(unsigned slots) {
  const std::uint64_t wanted = issued_ + slots - completed_;
  if (stopped_ || wanted > depth_ || wanted > cq_quota_ + shared_room_->spare_entries) {
    return false;
  }
  const auto more = static_cast<unsigned>(std::min<std::uint64_t>(
      round_up(wanted - cq_quota_, signal_interval), shared_room_->spare_entries));
  shared_room_->spare_entries -= more;
  cq_quota_ += more;
  limit_ = completed_ + std::min(cq_quota_, depth_);
  return true;
}

/// It leaves the room that `keep_room` has promised.
void SendQueue::return_cq_quota() {
  const auto needed = static_cast<unsigned>(
      std::clamp<std::uint64_t>(issued_ + frame_slots - completed_, own_entries, cq_quota_));
  shared_room_->spare_entries += std::exchange(cq_quota_, needed) - needed;
  limit_ = stopped_ ? 0 : completed_ + std::min(cq_quota_, depth_);
  update_plain_until();
}

void SendQueue::add_buffer(SendBuffer& buffer, std::size_t size, Destination destination) {
  last_ = issued_++;
  buffer.sge.length = static_cast<std::uint32_t>(size);
  buffer.request.wr_id = issued_;
  const bool goes_inline = !direct() && size <= inline_size_;
  // A buffer comes back only with a completion, unless its bytes were copied inline.
  signal_at_ = goes_inline ? signal_at_ : 0;
  if (direct()) {
    ring_->add_send(last_, destination, buffer.sge);
    in_flight_.push_back(buffer);
    hold_back();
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
  keep_room();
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
  shared_room_->give(buffer);
}

bool SendQueue::send_copies(Lane& lane, Destination destination, bool write,
                            std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  // A NIC acknowledges a write that is still on its way to memory, but no read of that memory can
  // overtake it. Each region is read back, since a GPU's lies on another way than the host's.
  std::array<pmd::Copy, pmd::max_copies> read_backs;
  std::size_t regions = 0;
  for (std::size_t index = 0; write && index < copies.size(); ++index) {
    if (index + 1 == copies.size() || copies[index + 1].remote_key != copies[index].remote_key) {
      read_backs[regions++] = shared_room_->read_back(copies[index]);
    }
  }
  const auto writes = write ? copies : std::span<const pmd::Copy>();
  const auto reads = write ? std::span<const pmd::Copy>(read_backs.data(), regions) : copies;
  const auto slots = static_cast<unsigned>(writes.size() + reads.size());

  flush();  // Verbs must be given requests in the order of their numbers.
  if (batches_posted_ - batches_completed_ == batches_.size() || !has_room(slots)) {
    return false;
  }
  batches_[batches_posted_++ % batches_.size()] = {
      .first = issued_ + 1, .last = issued_ + slots, .cookie = cookie, .lane = &lane};
  signal_at_ = 0;
  if (direct()) {
    add_copies(destination, true, writes);
    add_copies(destination, false, reads);
    ring();
  } else {
    post_copies(destination, writes, reads);
    keep_room();
  }
  return true;
}

void SendQueue::add_copies(Destination destination, bool write, std::span<const pmd::Copy> copies) {
  for (const pmd::Copy& one : copies) {
    last_ = issued_++;
    ring_->add_copy(last_, destination, write, one);
    hold_back();
  }
}

void SendQueue::post_copies(Destination destination, std::span<const pmd::Copy> writes,
                            std::span<const pmd::Copy> reads) {
  std::array<ibv_send_wr, 2 * pmd::max_copies> requests;
  std::array<ibv_sge, 2 * pmd::max_copies> sges;
  const std::size_t count = writes.size() + reads.size();
  for (std::size_t index = 0; index < count; ++index) {
    const bool write = index < writes.size();
    const pmd::Copy& one = write ? writes[index] : reads[index - writes.size()];
    const bool last = index + 1 == count;
    ibv_send_wr& request = requests[index];
    describe(one, write, request, sges[index]);
    request.wr_id = ++issued_;
    request.next = last ? nullptr : &requests[index + 1];
    request.send_flags = last && take_signal() ? unsigned{IBV_SEND_SIGNALED} : 0U;
    request.qp_type.xrc.remote_srqn = destination.srq;
  }
  post(requests.front());
}

bool SendQueue::send_token(Destination destination) {
  flush();
  if (!has_room(1)) {
    return false;
  }
  signal_at_ = 0;
  if (!direct()) {
    return post_unbuffered({}, destination);
  }
  last_ = issued_++;
  ring_->add_send(last_, destination, {});
  hold_back();
  ring();
  return true;
}

void SendQueue::send_inline(Bytes frame, Destination destination) {
  post_frames();
  if (!stopped_) [[likely]] {
    post_unbuffered(frame, destination);
  }
}

bool SendQueue::post_unbuffered(Bytes frame, Destination destination) {
  ibv_sge sge{.addr = reinterpret_cast<std::uintptr_t>(frame.data()),
              .length = static_cast<std::uint32_t>(frame.size()),
              .lkey = 0};
  ibv_send_wr request{};
  request.wr_id = ++issued_;
  request.sg_list = &sge;
  request.num_sge = frame.empty() ? 0 : 1;
  request.opcode = IBV_WR_SEND_WITH_IMM;
  request.send_flags = (frame.empty() ? 0U : unsigned{IBV_SEND_INLINE}) |
                       (take_signal() ? unsigned{IBV_SEND_SIGNALED} : 0U);
  request.imm_data = htobe32(destination.token);
  request.qp_type.xrc.remote_srqn = destination.srq;
  const bool posted = post(request) == 0;
  keep_room();
  return posted;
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

void SendQueue::on_failure(std::uint64_t number, ibv_wc_status status) {
  if (failure_ != IBV_WC_SUCCESS || status == IBV_WC_WR_FLUSH_ERR) {
    return;
  }
  failure_ = status;
  const Batch& oldest = batches_[batches_completed_ % batches_.size()];
  const bool of_memory = status == IBV_WC_LOC_PROT_ERR || status == IBV_WC_REM_ACCESS_ERR;
  if (of_memory && batches_completed_ != batches_posted_ && oldest.first <= number) {
    failed_lane_ = oldest.lane;
  }
}

void SendQueue::stop() {
  stopped_ = true;
  limit_ = 0;
  held_ = 0;
  plain_until_ = 0;
  borrow_or_clear_ready();
}

bool SendQueue::post_marker() {
  last_ = issued_++;
  marker_ = issued_;
  if (direct()) {
    ring_->add_nothing(last_);
    ring_->ask_for_completion(last_);
    ring_->ring(last_, issued_, false);
    return true;
  }
  ibv_send_wr request{};
  request.wr_id = marker_;
  request.opcode = IBV_WR_RDMA_WRITE;
  request.send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  return ibv_post_send(pair_, &request, &refused) == 0;
}

void SendQueue::finish() {
  for (SendList* const list : {&unposted_, &in_flight_}) {
    while (list->front() != nullptr) {
      give_back(list->pop_front());
    }
  }
  while (batches_completed_ != batches_posted_) {
    batches_[batches_completed_++ % batches_.size()].lane->on_batch_abandoned();
  }
  completed_ = issued_;
  return_cq_quota();
  finished_ = true;
}

}  // namespace railyard::ib
