#include "ib_pmd/bay.hpp"

#include "base/errors.hpp"

namespace railyard::ib {
namespace {

using namespace std::chrono_literals;

// The slow path relays the end of a queue pair's receives, but it may have gone, and Soft-RoCE on
// older kernels never reports it.
constexpr Duration receives_end_within = 100ms;
// A device that has died completes nothing.
constexpr Duration marker_returns_within = 2s;
constexpr std::uint32_t soft_roce_vendor = 0xffffff;

}  // namespace

Result<std::unique_ptr<Bay>> Bay::create(const Queues::Spec& spec) {
  auto queues = Queues::create(spec);
  if (const Status ready = queues ? spec.bell->watch((*queues)->channel->fd) : queues.error();
      !ready) {
    return ready.error();
  }
  auto bay = std::make_unique<Bay>(std::move(*queues));
  if (const int error = bay->receive_pool_.post(); error != 0) {
    return system_error("fill a shared receive queue", error);
  }
  return bay;
}

Bay::Bay(std::shared_ptr<Queues> queues)
    : queues_(std::move(queues)), send_pool_(*queues_), receive_pool_(*queues_) {}

Bay::~Bay() {
  adopt_newcomers();
  for (auto& [number, sender] : senders_) {
    sender.link->stop();
  }
}

std::shared_ptr<Tie> Bay::enrol_lane(std::uint32_t token) {
  const std::scoped_lock lock(newcomers_mutex_);
  return new_ties_.emplace_back(std::make_shared<Tie>(token, queues_->bell));
}

void Bay::enrol(std::shared_ptr<Link> link) {
  link->add_bell(queues_->bell);
  const std::scoped_lock lock(newcomers_mutex_);
  new_links_.push_back(std::move(link));
}

void Bay::adopt_newcomers() {
  const std::scoped_lock lock(newcomers_mutex_);
  for (std::shared_ptr<Link>& link : std::exchange(new_links_, {})) {
    link->pair().sends().start(send_pool_, [&own = *link](int number) {
      own.fail(system_error("post to a queue pair", number));
    });
    const std::uint32_t number = link->pair().get()->qp_num;
    senders_[number].link = std::move(link);
  }
  for (std::shared_ptr<Tie>& tie : std::exchange(new_ties_, {})) {
    const std::uint32_t token = tie->token;
    members_[token].tie = std::move(tie);
  }
}

Lane& Bay::attach(std::unique_ptr<Lane> lane, pmd::LaneUser& user) {
  adopt_newcomers();
  lane->start(send_pool_, closing_, &user);
  Member& member = members_.at(lane->tie().token);
  member.lane = std::move(lane);
  queues_->bell->ring();
  return *member.lane;
}

bool Bay::prepare_wait() {
  // Cleared here rather than in `poll`, which keeps system calls out of a wake-up's latency.
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  auto& ring = queues_->completion_ring;
  while (ibv_get_cq_event(queues_->channel.get(), &queue, &context) == 0) {
    ibv_ack_cq_events(queue, 1);
    if (ring) {
      ring->on_event();
    }
  }
  if (ring) {
    ring->arm();
  } else {
    ibv_req_notify_cq(queues_->completions.get(), 0);
  }
  // Only later completions raise the event, so look once more after asking for it.
  fetch_completions();
  return fetched_ == 0 && draining_.empty() && closing_.empty() && !send_pool_.room_returned();
}

void Bay::handle_unusual_receive(const Completion& completion) {
  adopt_newcomers();
  const bool arrived = completion.status == IBV_WC_SUCCESS;
  const auto found = arrived ? members_.find(completion.token & ~token_flags) : members_.end();
  if (found == members_.end()) {
    // For a lane that has gone, or else its queue pair has failed.
    stray_frames_.add(arrived && (completion.token & token_flags) == 0 ? 1 : 0);
    if (Sender* const sender = arrived || queues_->xrc ? nullptr : sender_of(completion.pair)) {
      completion.status == IBV_WC_WR_FLUSH_ERR
          ? sender->link->stop()
          : sender->link->fail(fail(Errc::protocol,
                                    "the peer sent something that is not a frame: {}",
                                    ibv_wc_status_str(completion.status)));
    }
  } else if (Lane* const lane = found->second.receiving; lane == nullptr) {
    kept_.push_back(completion);
    return;
  } else if ((completion.token & farewell_flag) != 0) {
    lane->on_farewell((completion.token & blameless_flag) != 0);
  }
  if (receive_pool_.expects(completion.id)) {
    receive_pool_.give(completion.id);
  }
}

std::size_t Bay::review(Deadline now) {
  adopt_newcomers();
  std::size_t work = 0;
  for (auto& [number, sender] : senders_) {
    if (sender.stage == Sender::Stage::running && sender.link->stopped()) {
      sender.link->pair().sends().stop();
      sender.stage = Sender::Stage::ending_receives;
      sender.stage_ends = queues_->xrc ? now : now + receives_end_within;
      draining_.push_back(sender);
      ++work;
    }
  }
  return work + review_lanes();
}

std::size_t Bay::review_lanes() {
  std::erase_if(members_, [](const auto& entry) {
    const Tie& tie = *entry.second.tie;
    return !entry.second.lane && tie.abandoned && !tie.out;
  });
  for (auto& [token, member] : members_) {
    if (!member.lane && member.tie->abandoned && member.tie->out) {
      // A stand-in, to tell the peer and to take what has come.
      member.lane = std::make_unique<Lane>(member.tie);
      member.lane->start(send_pool_, closing_, nullptr);
      member.lane->close();
    }
    member.receiving = member.lane.get();
    if (member.lane) {
      member.lane->close_if_stopped();
    }
  }
  adopt_newcomers();  // A stand-in's queue pair may be newer than the last look.
  const std::vector<Completion> frames = std::exchange(kept_, {});
  for (const Completion& completion : frames) {
    handle(completion);
  }
  return frames.size() - kept_.size();
}

std::size_t Bay::drain(Deadline now, bool queue_is_empty) {
  std::size_t work = 0;
  for (Sender* next = draining_.front(); next != nullptr;) {
    Sender& sender = *std::exchange(next, draining_.next(*next));
    SendQueue& sends = sender.link->pair().sends();
    const bool overdue = now >= sender.stage_ends;
    if (sender.stage == Sender::Stage::ending_receives) {
      if (overdue || sender.link->receives_ended()) {
        sender.stage = Sender::Stage::awaiting_marker;
        sender.stage_ends = sends.post_marker() ? now + marker_returns_within : now;
      }
    } else if (sends.marker_returned() || (overdue && queue_is_empty)) {
      sends.finish();
      if (sends.failure() == IBV_WC_RETRY_EXC_ERR) {
        sender.link->blame_path();
      }
      const std::uint32_t number = sender.link->pair().get()->qp_num;
      senders_.erase(number);
      may_have_lost_buffers_ = queues_->device->limits().vendor_id == soft_roce_vendor;
      ++work;
    }
  }
  return work;
}

std::size_t Bay::end_lanes(Deadline now, bool queue_is_empty) {
  std::size_t work = 0;
  List<Lane> lanes;
  lanes.take_all(closing_);
  while (Lane* const lane = lanes.pop_front()) {
    lane->wind_down(now, queue_is_empty);
    (lane->has_ended() ? lingering_ : closing_).push_back(*lane);
    work += lane->has_ended() ? 1U : 0U;
  }
  for (Lane* next = lingering_.front(); next != nullptr;) {
    if (Lane& lane = *std::exchange(next, lingering_.next(*next)); lane.is_spent()) {
      const std::uint32_t token = lane.tie().token;
      members_.erase(token);
    }
  }
  return work;
}

/// Soft-RoCE never completes a receive that a queue pair's failure cuts short. But it takes buffers
/// in turn, so no living queue pair holds one from before its latest frame. Hardware promises no
/// such order, and needs none.
void Bay::reclaim_buffers() {
  adopt_newcomers();
  std::uint64_t earliest_held = UINT64_MAX;
  for (const auto& [token, member] : members_) {
    earliest_held = std::min(earliest_held, member.last_turn);
  }
  receive_pool_.reclaim(earliest_held);
}

}  // namespace railyard::ib
