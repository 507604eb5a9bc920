#include "efa_pmd/port.hpp"

#include <algorithm>

namespace railyard::efa {
namespace {

// A receiver that falls this far behind makes its senders wait, and loses nothing. So a buffer for
// every credit is not needed, which counts on a host with 32 devices.
constexpr unsigned most_receive_buffers = 576;
// For frames that need no credit, and for buffers that wait to be posted again.
constexpr unsigned spare_receive_buffers = 64;

}  // namespace

Result<std::shared_ptr<pmd::Port>> Port::open(const std::shared_ptr<const Nic>& nic,
                                              const pmd::PortSpec& spec) {
  const Buffers::Shape shape{.sends = std::clamp(spec.send_credits, 1U, nic->most_sends),
                             .receives = std::min({spec.receive_credits + spare_receive_buffers,
                                                   most_receive_buffers, nic->most_receives}),
                             .size = pmd::standard_frame_size,
                             .numa_node = spec.numa_node};
  auto mailroom = Mailroom::create();
  auto queue = mailroom ? MessageQueue::create(nic, shape) : mailroom.error();
  if (const Status ready = queue ? (*mailroom)->watch(queue->srd->fd()) : queue.error(); !ready) {
    return ready.error();
  }
  return std::make_shared<Port>(nic, std::move(*queue), shape.sends, std::move(*mailroom));
}

Port::Port(std::shared_ptr<const Nic> nic, MessageQueue queue, unsigned send_buffers,
           std::shared_ptr<Mailroom> mailroom)
    : nic_(std::move(nic)),
      frames_(*queue.buffers, send_buffers),
      queue_(std::move(queue)),
      mailroom_(std::move(mailroom)),
      door_(std::make_shared<Door>(nic_, mailroom_)),
      door_places_(door_->depth()) {}

Port::~Port() { door_->shut(); }

pmd::Lane& Port::attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) {
  std::unique_ptr<Lane> own(static_cast<Lane*>(lane.release()));
  own->start(*this, user);
  if (broken_) {
    own->fail(*broken_);
  }
  just_attached_.push_back(own->token());
  tend_at_ = {};
  Member& member = members_[own->token()];
  member.lane = std::move(own);
  for (Notice& notice : std::exchange(member.notices, {})) {
    member.lane->on_notice(notice);
  }
  return *member.lane;
}

bool Port::prepare_wait() {
  const bool timed = tend_at_ != no_deadline;
  if (!fetched_.empty() || !fetched_copies_.empty() || (timed && tend_at_ <= last_poll_)) {
    return false;
  }
  mailroom_->prepare_wait(timed ? std::optional(tend_at_ - last_poll_) : std::nullopt);
  // Only later completions raise an event, so look once more after asking for it.
  queue_.srd->arm();
  fetched_ = queue_.srd->poll(completions_);
  const Door::Access access(*door_);
  catch_up(access);
  if (access.srd() != nullptr) {
    access.srd()->arm();
    fetched_copies_ = access.srd()->poll(copy_completions_);
  }
  return fetched_.empty() && fetched_copies_.empty() && !mailroom_->has_mail() &&
         tend_at_ > last_poll_;
}

void Port::receive_unusual(const Completion& completion) {
  const Bytes packet = queue_.buffers->received(completion);
  const std::uint32_t token = completion.token & ~errand_flag;
  if (is_local(completion.error)) {
    check_queue(explain(completion.error, *nic_, nic_->gid));
  } else if (!packet.empty()) {
    if (!members_.contains(token) && mailroom_->has_mail()) {
      read_mail();
    }
    if (const auto found = members_.find(token); found == members_.end()) {
      stray_frames_.add();  // For a lane that has gone, or for an earlier run of this node.
    } else if (!found->second.lane) {
      found->second.frames.push_back(completion);
      return;
    } else if (token != completion.token) {
      found->second.lane->on_errand(packet);
    } else {
      found->second.lane->deliver(packet);
    }
  }
  if (!broken_) {
    queue_.buffers->give_back(completion);
  }
}

std::size_t Port::read_mail() {
  std::size_t work = 0;
  for (Notice& notice : mailroom_->take()) {
    if (notice.kind == Notice::Kind::born) {
      members_.try_emplace(notice.token);
    }
    const auto found = members_.find(notice.token);
    if (found == members_.end() || notice.kind == Notice::Kind::born) {
      continue;
    }
    Member& member = found->second;
    if (member.lane) {
      member.lane->on_notice(notice);
      ++work;
    } else if (notice.kind != Notice::Kind::gone) {
      member.notices.push_back(std::move(notice));
    } else {
      for (const Completion& completion : member.frames) {
        queue_.buffers->give_back(completion);
      }
      members_.erase(found);
    }
  }
  return work;
}

std::size_t Port::tend_lanes(Deadline now, bool caught_up) {
  std::size_t work = 0;
  for (const std::uint32_t token : std::exchange(just_attached_, {})) {
    for (const Completion& completion : std::exchange(members_.at(token).frames, {})) {
      receive(completion);
      ++work;
    }
  }
  if (replace_door_by_ != no_deadline) {
    replace_door_if_ready(now);
  }
  caught_up = caught_up && just_attached_.empty();
  List<Lane> lanes;
  lanes.take_all(due_);
  if (now >= wake_at_) {
    wake_at_ = no_deadline;
    lanes.take_all(waiting_);
  }
  tend_at_ = just_attached_.empty() ? no_deadline : Deadline{};
  while (Lane* const lane = lanes.pop_front()) {
    const Deadline next = lane->tend(now, caught_up);
    if (lane->is_spent()) {
      members_.erase(lane->token());
    } else if (next != no_deadline && !List<Lane>::is_listed(*lane)) {
      waiting_.push_back(*lane);
      wake_at_ = std::min(wake_at_, next);
    }
    ++work;
  }
  tend_at_ = std::min({tend_at_, wake_at_, replace_door_by_});
  return work;
}

/// Whether that stops the queue pair is not documented, so ask. Only a fault of the device or of
/// this driver gets here, and the worker then does without this rail.
void Port::check_queue(const Error& failure) {
  if (broken_ || queue_.srd->works()) {
    return;
  }
  broken_ = failure;
  for (const auto& [token, member] : members_) {
    if (member.lane) {
      member.lane->fail(failure);
    }
  }
}

}  // namespace railyard::efa
