#include "efa_pmd/port.hpp"

#include <algorithm>

#include "base/errors.hpp"

namespace railyard::efa {
namespace {

// A receiver that falls this far behind makes its senders wait, and loses nothing. So a buffer for
// every credit is not needed, which counts on a host with 32 devices.
constexpr unsigned max_receive_buffers = 576;
// For frames that need no credit, and for buffers that wait to be posted again.
constexpr unsigned spare_receive_buffers = 64;

// How long the copies of healthy lanes may hold up a fence.
constexpr auto time_to_finish_copies = std::chrono::milliseconds(20);

}  // namespace

Result<std::shared_ptr<pmd::Port>> Port::open(const std::shared_ptr<const Nic>& nic,
                                              const pmd::PortSpec& spec,
                                              std::shared_ptr<Inbox> slow_path) {
  auto inbox = PortInbox::create();
  if (!inbox) {
    return inbox.error();
  }
  const auto& waker = (*inbox)->waker();
  auto queue = MessageQueue::create(nic,
                                    {.device = nic->device,
                                     .numa_node = spec.numa_node,
                                     .slow_path = std::move(slow_path),
                                     .waker = waker},
                                    {verbs::first_send_buffers, verbs::first_receive_buffers},
                                    {std::clamp(spec.send_credits, 1U, nic->max_sends),
                                     std::min({spec.receive_credits + spare_receive_buffers,
                                               max_receive_buffers, nic->max_receives})});
  if (const Status ready = queue ? waker->watch(queue->srd->fd()) : queue.error(); !ready) {
    return ready.error();
  }
  return std::make_shared<Port>(nic, std::move(*queue), std::move(*inbox));
}

Port::Port(std::shared_ptr<const Nic> nic, MessageQueue queue, std::shared_ptr<PortInbox> inbox)
    : nic_(std::move(nic)),
      frames_(queue.sends),
      queue_(std::move(queue)),
      inbox_(std::move(inbox)),
      waker_(*inbox_->waker()),
      rdma_qp_(std::make_shared<RdmaQp>(nic_, inbox_->waker())),
      rdma_qp_slots_(rdma_qp_->depth()) {}

Port::~Port() { rdma_qp_->shut(); }

pmd::Lane& Port::attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) {
  std::unique_ptr<Lane> own(static_cast<Lane*>(lane.release()));
  own->start(*this, user);
  if (broken_) {
    own->fail(*broken_);
  }
  just_attached_.push_back(own->token());
  service_at_ = {};
  LaneEntry& entry = lanes_[own->token()];
  entry.lane = std::move(own);
  for (LaneEvent& event : std::exchange(entry.events, {})) {
    entry.lane->on_event(event);
  }
  return *entry.lane;
}

bool Port::prepare_wait() {
  const bool timed = service_at_ != no_deadline;
  if (!fetched_.empty() || !fetched_copies_.empty() || (timed && service_at_ <= last_poll_)) {
    return false;
  }
  inbox_->prepare_wait(timed ? std::optional(service_at_ - last_poll_) : std::nullopt);
  // Only later completions raise an event, so look once more after asking for it.
  queue_.srd->arm();
  if (nic_->defunct) [[unlikely]] {
    give_up(defunct_error(*nic_));
  } else {
    fetched_ = queue_.srd->poll(completions_);
  }
  const RdmaQp::Access access(*rdma_qp_);
  catch_up(access);
  if (access.srd() != nullptr) {
    access.srd()->arm();
    fetched_copies_ = access.srd()->poll(copy_completions_);
  }
  return fetched_.empty() && fetched_copies_.empty() && !waker_.woken() && service_at_ > last_poll_;
}

void Port::receive(const Completion& completion) {
  const Bytes frame = queue_.received(completion);
  const auto found = lanes_.find(completion.token);
  if (frame.empty() || found == lanes_.end() || !found->second.lane) [[unlikely]] {
    receive_unusual(completion);
    return;
  }
  found->second.lane->deliver(frame);
  queue_.give_back(completion);
}

std::size_t Port::poll(Deadline now) {
  last_poll_ = now;
  std::size_t work = 0;
  if (waker_.woken()) [[unlikely]] {
    work += handle_events();
  }
  const bool polls_afresh = fetched_.empty();
  const auto completions =
      polls_afresh ? queue_.srd->poll(completions_) : std::exchange(fetched_, {});
  unsigned received = 0;
  for (const Completion& completion : completions) {
    if ((completion.id & receive_flag) != 0) {
      ++received;
      receive(completion);
    } else {
      SendBuffer& frame = *reinterpret_cast<SendBuffer*>(completion.id);
      frame.lane->on_sent(frame, completion.error, now);
    }
  }
  queue_.receives->note_poll(received, completions.size() < completions_.size(), kept_frames_);
  work += completions.size();
  if (!copies_in_flight_.empty()) {
    work += poll_copies(now);
  }
  if (now >= service_at_) [[unlikely]] {
    work += service_lanes(now, polls_afresh && completions.size() < completions_.size());
  }
  queue_.repost();
  return work;
}

void Port::receive_unusual(const Completion& completion) {
  const Bytes packet = queue_.received(completion);
  const std::uint32_t token = completion.token & ~read_request_flag;
  if (is_local(completion.error)) {
    check_queue(explain(completion.error, *nic_, nic_->gid));
  } else if (!packet.empty()) {
    if (!lanes_.contains(token) && waker_.woken()) {
      handle_events();
    }
    if (const auto found = lanes_.find(token); found == lanes_.end()) {
      stray_frames_.add();  // Its lane has gone, or was of an earlier run of this node.
    } else if (!found->second.lane) {
      found->second.frames.push_back(completion);
      ++kept_frames_;
      return;
    } else if (token != completion.token) {
      found->second.lane->on_read_request(packet);
    } else {
      found->second.lane->deliver(packet);
    }
  }
  if (!broken_) {
    queue_.give_back(completion);
  }
}

std::size_t Port::handle_events() {
  std::size_t work = 0;
  for (LaneEvent& event : inbox_->take()) {
    if (event.kind == LaneEvent::Kind::created) {
      lanes_.try_emplace(event.token);
    }
    const auto found = lanes_.find(event.token);
    if (found == lanes_.end() || event.kind == LaneEvent::Kind::created) {
      continue;
    }
    LaneEntry& entry = found->second;
    if (entry.lane) {
      entry.lane->on_event(event);
      ++work;
    } else if (event.kind != LaneEvent::Kind::destroyed) {
      entry.events.push_back(std::move(event));
    } else {
      for (const Completion& completion : entry.frames) {
        queue_.give_back(completion);
      }
      kept_frames_ -= entry.frames.size();
      lanes_.erase(found);
    }
  }
  queue_.adopt_new_receives();
  return work + (frames_.adopt_new() ? 1 : 0);
}

std::size_t Port::service_lanes(Deadline now, bool caught_up) {
  std::size_t work = 0;
  for (const std::uint32_t token : std::exchange(just_attached_, {})) {
    for (const Completion& completion : std::exchange(lanes_.at(token).frames, {})) {
      --kept_frames_;
      receive(completion);
      ++work;
    }
  }
  if (replace_rdma_qp_by_ != no_deadline) {
    replace_rdma_qp_if_ready(now);
  }
  caught_up = caught_up && just_attached_.empty();
  if (std::exchange(ready_room_recalled_, false) && ready_lane_ != nullptr) {
    ready_lane_->release_room();
    ++work;
  }
  List<Lane> lanes;
  lanes.take_all(due_);
  if (now >= wake_at_) {
    wake_at_ = no_deadline;
    lanes.take_all(waiting_);
  }
  service_at_ = just_attached_.empty() ? no_deadline : Deadline{};
  while (Lane* const lane = lanes.pop_front()) {
    const Deadline next = lane->service(now, caught_up);
    if (lane->can_destroy()) {
      lanes_.erase(lane->token());
    } else if (next != no_deadline && !List<Lane>::is_listed(*lane)) {
      waiting_.push_back(*lane);
      wake_at_ = std::min(wake_at_, next);
    }
    ++work;
  }
  service_at_ = std::min({service_at_, wake_at_, replace_rdma_qp_by_});
  return work;
}

/// It is not documented whether a local failure stops the queue pair, so ask the device. Only a
/// fault of the device or of this driver gets here, and the node then opens the rail anew.
void Port::check_queue(const Error& failure) {
  if (!broken_ && !queue_.srd->works()) {
    nic_->defunct = true;
    give_up(failure);
  }
}

void Port::give_up(const Error& failure) {
  if (broken_) {
    return;
  }
  broken_ = failure;
  waker_.unwatch(queue_.srd->fd());
  rdma_qp_->shut();
  for (const auto& [token, entry] : lanes_) {
    if (entry.lane) {
      entry.lane->fail(failure);
    }
  }
}

// One-sided copies, and the fence that replaces their queue pair.

void Port::catch_up(const RdmaQp::Access& access) {
  if (std::exchange(rdma_qp_generation_, access.generation()) == access.generation()) [[likely]] {
    return;
  }
  // The completions that were already fetched came before the old queue pair went.
  List<CopyRequest> ended;
  for (const Completion& completion : fetched_copies_) {
    ended.push_back(*reinterpret_cast<CopyRequest*>(completion.id));
  }
  while (CopyRequest* const request = copies_in_flight_.front()) {
    ++rdma_qp_slots_;
    request->lane->on_copy_lost(*request);
  }
  copies_in_flight_.take_all(ended);
  replace_rdma_qp_by_ = no_deadline;
  schedule_all();
}

std::size_t Port::poll_copies(Deadline now) {
  if (fetched_copies_.empty()) {
    const RdmaQp::Access access(*rdma_qp_);
    catch_up(access);
    if (copies_in_flight_.empty()) {
      return 0;
    }
    fetched_copies_ = access.srd()->poll(copy_completions_);
  }
  const std::size_t count = fetched_copies_.size();
  bool failed_here = false;
  // Take one at a time, since a callback may post a copy, and so call `catch_up`.
  while (!fetched_copies_.empty()) {
    const Completion completion = fetched_copies_.front();
    fetched_copies_ = fetched_copies_.subspan(1);
    auto& request = *reinterpret_cast<CopyRequest*>(completion.id);
    ++rdma_qp_slots_;
    failed_here = failed_here || is_local(completion.error);
    request.lane->on_copy_done(request, completion.error, now);
  }
  if (failed_here) [[unlikely]] {
    RdmaQp::Access access(*rdma_qp_);
    if (access.srd() != nullptr && !access.srd()->works()) {
      access.replace();
    }
    catch_up(access);
  }
  if (count != 0 && (std::exchange(short_of_slots_, false) || replace_rdma_qp_by_ != no_deadline)) {
    schedule_all();
  }
  return count;
}

void Port::replace_rdma_qp_soon(Deadline now) {
  if (replace_rdma_qp_by_ == no_deadline) {
    replace_rdma_qp_by_ = now + time_to_finish_copies;
    service_at_ = {};
  }
}

void Port::replace_rdma_qp_if_ready(Deadline now) {
  const CopyRequest* healthy = copies_in_flight_.front();
  while (healthy != nullptr && !healthy->lane->is_open()) {
    healthy = copies_in_flight_.next(*healthy);
  }
  if (healthy == nullptr || now >= replace_rdma_qp_by_) {
    RdmaQp::Access access(*rdma_qp_);
    access.replace();
    catch_up(access);
  }
}

}  // namespace railyard::efa
