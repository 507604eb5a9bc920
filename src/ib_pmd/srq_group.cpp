#include "ib_pmd/srq_group.hpp"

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

Result<std::unique_ptr<SrqGroup>> SrqGroup::create(const Queues::Spec& spec) {
  auto queues = Queues::create(spec);
  if (const Status ready = queues ? spec.waker->watch((*queues)->channel->fd) : queues.error();
      !ready) {
    return ready.error();
  }
  auto srq_group = std::make_unique<SrqGroup>(std::move(*queues));
  if (const int error = srq_group->receive_pool_.post(); error != 0) {
    return system_error("fill a shared receive queue", error);
  }
  return srq_group;
}

SrqGroup::SrqGroup(std::shared_ptr<Queues> queues)
    : queues_(std::move(queues)), send_pool_(*queues_), receive_pool_(*queues_) {}

SrqGroup::~SrqGroup() {
  adopt_pending();
  for (auto& [number, entry] : qps_) {
    entry.qp->stop();
  }
}

std::shared_ptr<LaneShared> SrqGroup::add_lane(std::uint32_t token) {
  const std::scoped_lock lock(pending_mutex_);
  return pending_lanes_.emplace_back(std::make_shared<LaneShared>(token, queues_->waker));
}

void SrqGroup::add_qp(std::shared_ptr<ConnectedQp> qp) {
  qp->add_waker(queues_->waker);
  const std::scoped_lock lock(pending_mutex_);
  pending_qps_.push_back(std::move(qp));
}

void SrqGroup::adopt_pending() {
  const std::scoped_lock lock(pending_mutex_);
  for (std::shared_ptr<ConnectedQp>& qp : std::exchange(pending_qps_, {})) {
    qp->pair().sends().start(send_pool_, [&own = *qp](int number) {
      own.fail(system_error("post to a queue pair", number));
    });
    const std::uint32_t number = qp->pair().get()->qp_num;
    qps_[number].qp = std::move(qp);
  }
  for (std::shared_ptr<LaneShared>& shared : std::exchange(pending_lanes_, {})) {
    const std::uint32_t token = shared->token;
    lanes_[token].shared = std::move(shared);
  }
}

Lane& SrqGroup::attach(std::unique_ptr<Lane> lane, pmd::LaneUser& user) {
  adopt_pending();
  lane->start(send_pool_, closing_, &user);
  LaneEntry& entry = lanes_.at(lane->shared().token);
  entry.lane = std::move(lane);
  queues_->waker->wake();
  return *entry.lane;
}

bool SrqGroup::prepare_wait() {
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

void SrqGroup::handle_unusual_receive(const Completion& completion) {
  adopt_pending();
  const bool arrived = completion.status == IBV_WC_SUCCESS;
  const auto found = arrived ? lanes_.find(completion.token & ~token_flags) : lanes_.end();
  if (found == lanes_.end()) {
    // For a lane that has gone, or else its queue pair has failed.
    stray_frames_.add(arrived && (completion.token & token_flags) == 0 ? 1 : 0);
    if (QpEntry* const entry = arrived || queues_->xrc ? nullptr : find_qp(completion.qp_num)) {
      completion.status == IBV_WC_WR_FLUSH_ERR
          ? entry->qp->stop()
          : entry->qp->fail(fail(Errc::protocol, "the peer sent something that is not a frame: {}",
                                 ibv_wc_status_str(completion.status)));
    }
  } else if (Lane* const lane = found->second.receiving; lane == nullptr) {
    early_frames_.push_back(completion);
    return;
  } else if ((completion.token & fin_flag) != 0) {
    lane->on_fin((completion.token & rail_ok_flag) != 0);
  }
  if (receive_pool_.expects(completion.id)) {
    receive_pool_.give(completion.id);
  }
}

std::size_t SrqGroup::check_state(Deadline now) {
  adopt_pending();
  std::size_t work = 0;
  for (auto& [number, entry] : qps_) {
    if (entry.stage == QpEntry::Stage::running && entry.qp->stopped()) {
      entry.qp->pair().sends().stop();
      entry.stage = QpEntry::Stage::ending_receives;
      entry.stage_ends = queues_->xrc ? now : now + receives_end_within;
      draining_.push_back(entry);
      ++work;
    }
  }
  return work + check_lanes();
}

std::size_t SrqGroup::check_lanes() {
  std::erase_if(lanes_, [](const auto& entry) {
    const LaneShared& shared = *entry.second.shared;
    return !entry.second.lane && shared.abandoned && !shared.out;
  });
  for (auto& [token, entry] : lanes_) {
    if (!entry.lane && entry.shared->abandoned && entry.shared->out) {
      // A stand-in, to tell the peer and to take what has come.
      entry.lane = std::make_unique<Lane>(entry.shared);
      entry.lane->start(send_pool_, closing_, nullptr);
      entry.lane->close();
    }
    entry.receiving = entry.lane.get();
    if (entry.lane) {
      entry.lane->close_if_stopped();
    }
  }
  adopt_pending();  // A stand-in's queue pair may be newer than the last look.
  const std::vector<Completion> frames = std::exchange(early_frames_, {});
  for (const Completion& completion : frames) {
    handle(completion);
  }
  return frames.size() - early_frames_.size();
}

std::size_t SrqGroup::drain(Deadline now, bool queue_is_empty) {
  std::size_t work = 0;
  for (QpEntry* next = draining_.front(); next != nullptr;) {
    QpEntry& entry = *std::exchange(next, draining_.next(*next));
    SendQueue& sends = entry.qp->pair().sends();
    const bool overdue = now >= entry.stage_ends;
    if (entry.stage == QpEntry::Stage::ending_receives) {
      if (overdue || entry.qp->receives_ended()) {
        entry.stage = QpEntry::Stage::awaiting_marker;
        entry.stage_ends = sends.post_marker() ? now + marker_returns_within : now;
      }
    } else if (sends.marker_returned() || (overdue && queue_is_empty)) {
      sends.finish();
      if (sends.failure() == IBV_WC_RETRY_EXC_ERR) {
        entry.qp->report_path_failure();
      }
      const std::uint32_t number = entry.qp->pair().get()->qp_num;
      qps_.erase(number);
      may_have_lost_buffers_ = queues_->device->limits().vendor_id == soft_roce_vendor;
      ++work;
    }
  }
  return work;
}

std::size_t SrqGroup::end_lanes(Deadline now, bool queue_is_empty) {
  std::size_t work = 0;
  List<Lane> lanes;
  lanes.take_all(closing_);
  while (Lane* const lane = lanes.pop_front()) {
    lane->advance_close(now, queue_is_empty);
    (lane->has_ended() ? lingering_ : closing_).push_back(*lane);
    work += lane->has_ended() ? 1U : 0U;
  }
  for (Lane* next = lingering_.front(); next != nullptr;) {
    if (Lane& lane = *std::exchange(next, lingering_.next(*next)); lane.can_destroy()) {
      const std::uint32_t token = lane.shared().token;
      lanes_.erase(token);
    }
  }
  return work;
}

/// Soft-RoCE never completes a receive that a queue pair's failure cuts short. But it takes buffers
/// in turn, so no living queue pair holds one from before its latest frame. Hardware promises no
/// such order, and needs none.
void SrqGroup::reclaim_buffers() {
  adopt_pending();
  std::uint64_t earliest_held = UINT64_MAX;
  for (const auto& [token, entry] : lanes_) {
    earliest_held = std::min(earliest_held, entry.last_sequence);
  }
  receive_pool_.reclaim(earliest_held);
}

}  // namespace railyard::ib
