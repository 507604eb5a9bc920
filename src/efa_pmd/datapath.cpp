// The per-message code of lanes and ports.

#include "efa_pmd/port.hpp"

namespace railyard::efa {

SendBuffer* Lane::take_buffer() {
  SendBuffer* const frame = port_->frames_.take(buffers_held_);
  if (frame != nullptr) {
    ++buffers_held_;
    frame->lane = this;
  }
  return frame;
}

void Lane::give_back(SendBuffer& frame) {
  --buffers_held_;
  port_->frames_.give(frame);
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

void Port::receive(const Completion& completion) {
  const Bytes frame = queue_.buffers->received(completion);
  const auto found = lanes_.find(completion.token);
  if (frame.empty() || found == lanes_.end() || !found->second.lane) [[unlikely]] {
    receive_unusual(completion);
    return;
  }
  found->second.lane->deliver(frame);
  queue_.buffers->give_back(completion);
}

void Port::handle(const Completion& completion, Deadline now) {
  if ((completion.id & receive_flag) != 0) {
    receive(completion);
  } else {
    SendBuffer& frame = *reinterpret_cast<SendBuffer*>(completion.id);
    frame.lane->on_sent(frame, completion.error, now);
  }
}

std::size_t Port::poll(Deadline now) {
  last_poll_ = now;
  std::size_t work = 0;
  if (inbox_->has_events()) [[unlikely]] {
    work += handle_events();
  }
  const bool polls_afresh = fetched_.empty();
  const auto completions =
      polls_afresh ? queue_.srd->poll(completions_) : std::exchange(fetched_, {});
  for (const Completion& completion : completions) {
    handle(completion, now);
  }
  work += completions.size();
  if (!copies_in_flight_.empty()) {
    work += poll_copies(now);
  }
  if (now >= service_at_) [[unlikely]] {
    work += service_lanes(now, polls_afresh && completions.size() < completions_.size());
  }
  queue_.buffers->repost(*queue_.srd);
  return work;
}

}  // namespace railyard::efa
