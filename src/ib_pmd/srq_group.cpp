#include "ib_pmd/srq_group.hpp"

#include "base/errors.hpp"

namespace railyard::ib {
namespace {

using namespace std::chrono_literals;

// The slow path relays the end of a queue pair's receives, but it may have gone, and Soft-RoCE on
// older kernels never reports it.
constexpr Duration receives_end_within = 100ms;
// A device that has died completes nothing, and the slow path may not be there to say so.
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
  if (const int error = srq_group->receives_.post(); error != 0) {
    return system_error("fill a shared receive queue", error);
  }
  return srq_group;
}

SrqGroup::SrqGroup(std::shared_ptr<Queues> queues)
    : queues_(std::move(queues)), send_room_(*queues_), receives_(*queues_) {}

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
    qp->pair().sends().start(send_room_, [&own = *qp](int number) {
      own.fail(system_error("post to a queue pair", number));
    });
    const std::uint32_t number = qp->pair().get()->qp_num;
    qps_[number].qp = std::move(qp);
  }
  for (std::shared_ptr<LaneShared>& shared : std::exchange(pending_lanes_, {})) {
    const std::uint32_t token = shared->token;
    LaneEntry& entry = lanes_[token];
    entry.token = token;
    entry.shared = std::move(shared);
  }
}

Lane& SrqGroup::attach(std::unique_ptr<Lane> lane, pmd::LaneUser& user) {
  adopt_pending();
  lane->start(send_room_, receives_.pool, closing_, &user);
  LaneEntry& entry = lanes_.at(lane->shared().token);
  entry.lane = std::move(lane);
  queues_->waker->wake();
  return *entry.lane;
}

inline SrqGroup::LaneEntry* SrqGroup::find_receiver(std::uint32_t token) {
  LaneEntry* const cached = cache_slot(token);
  if (cached != nullptr && cached->token == token) [[likely]] {
    return cached;
  }
  return cache_receiver(token);
}

[[gnu::noinline]] SrqGroup::LaneEntry* SrqGroup::cache_receiver(std::uint32_t token) {
  const auto found = lanes_.find(token);
  if (found == lanes_.end() || found->second.receiving == nullptr) {
    return nullptr;
  }
  return cache_slot(token) = &found->second;
}

[[gnu::noinline]] std::size_t SrqGroup::read_ring() {
  using Ring = mlx5::CompletionRing;
  Ring& ring = *queues_->completion_ring;
  mlx5::ReceiveRing& receives = *queues_->receive_ring;
  const std::uint16_t given = receives.given();
  std::size_t count = 0;
  do {
    const mlx5_cqe64& cqe = ring.pop();
    const LaneEntry* entry = nullptr;
    if (Ring::has_frame(cqe) && Ring::size_of(cqe) != 0) [[likely]] {
      entry = find_receiver(Ring::token_of(cqe));
    }
    if (entry != nullptr) [[likely]] {
      entry->receiving->deliver(Ring::frame_of(cqe, receives));
      receives.give(Ring::buffer_of(cqe));
    } else {
      decode_and_handle(cqe);
    }
  } while (++count < poll_budget && !ring.empty());
  ring.release();
  receives.ring();
  receives_.pool.note_poll(static_cast<std::uint16_t>(receives.given() - given),
                           count < poll_budget || ring.empty(), early_frames_.size());
  return count;
}

[[gnu::noinline]] void SrqGroup::decode_and_handle(const mlx5_cqe64& cqe) {
  handle(mlx5::CompletionRing::decode(cqe, *queues_->receive_ring));
}

[[gnu::noinline]] std::size_t SrqGroup::poll_verbs(Deadline now) {
  const bool polls_afresh = fetched_ == 0;
  fetch_completions();
  const unsigned count = std::exchange(fetched_, 0);
  unsigned received = 0;
  for (const Completion& completion : std::span(completions_).first(count)) {
    received += (completion.id & receive_flag) != 0 ? 1U : 0U;
    handle(completion);
  }
  receives_.pool.note_poll(received, count < poll_budget, early_frames_.size());
  if (may_have_lost_buffers_ && receives_.lap_ended()) [[unlikely]] {
    reclaim_buffers();
  }
  receives_.post();
  return has_upkeep() ? finish_poll(now, count, polls_afresh && count < poll_budget) : count;
}

[[gnu::noinline]] std::size_t SrqGroup::finish_poll(Deadline now, std::size_t count,
                                                    bool caught_up) {
  std::size_t work = count;
  if (!draining_.empty()) {
    work += drain(now, count == 0);
  }
  if (!closing_.empty() || (work != 0 && !lingering_.empty())) {
    work += end_lanes(now, caught_up);
  }
  if (send_room_.returned) {
    send_room_.wanted = send_room_.returned = false;
    ++work;
  }
  return work;
}

void SrqGroup::fetch_completions() {
  if (fetched_ != 0) {
    return;
  }
  std::array<ibv_wc, poll_budget> entries;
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
  // There is no entry if the completion is late, from a queue pair whose marker was given up on.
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
  LaneEntry* const entry = completion.status == IBV_WC_SUCCESS && completion.size != 0
                               ? find_receiver(completion.token)
                               : nullptr;
  if (entry == nullptr) [[unlikely]] {
    handle_unusual_receive(completion);
    return;
  }
  entry->receiving->deliver(receives_.frame(completion));
  entry->last_sequence = receives_.give(completion.id);
}

bool SrqGroup::prepare_wait() {
  // Events are read here and not in `poll`, to keep system calls out of a wake-up's latency.
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  auto& ring = queues_->completion_ring;
  for (errno = 0; ibv_get_cq_event(queues_->channel.get(), &queue, &context) == 0; errno = 0) {
    ibv_ack_cq_events(queue, 1);
    if (ring) {
      ring->on_event();
    }
  }
  if (errno != EAGAIN) [[unlikely]] {
    queues_->waker->unwatch(queues_->channel->fd);  // A removed device leaves it ready for good.
  }
  // Only later completions raise the event, so look once more after asking for it.
  if (ring) {
    ring->arm();
  } else {
    ibv_req_notify_cq(queues_->completions.get(), 0);
    fetch_completions();
  }
  return (ring ? ring->empty() : fetched_ == 0) && draining_.empty() && closing_.empty() &&
         !send_room_.returned;
}

void SrqGroup::handle_unusual_receive(const Completion& completion) {
  adopt_pending();
  const bool arrived = completion.status == IBV_WC_SUCCESS;
  const auto found = arrived ? lanes_.find(completion.token & ~token_flags) : lanes_.end();
  if (found == lanes_.end()) {
    // Either the frame's lane has gone, or its queue pair has failed.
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
  if (receives_.expects(completion.id)) {
    receives_.give(completion.id);
  }
}

std::size_t SrqGroup::check_state(Deadline now) {
  adopt_pending();
  receives_.adopt_new();
  std::size_t work = send_room_.buffers.adopt_new() ? 1 : 0;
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
      // A stand-in for the lane that was never attached tells the peer, and takes what has come.
      entry.lane = std::make_unique<Lane>(entry.shared);
      entry.lane->start(send_room_, receives_.pool, closing_, nullptr);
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
  receives_.post();
  return frames.size() - early_frames_.size();
}

std::size_t SrqGroup::drain(Deadline now, bool queue_is_empty) {
  std::size_t work = 0;
  for (QpEntry* next = draining_.front(); next != nullptr;) {
    QpEntry& entry = *std::exchange(next, draining_.next(*next));
    SendQueue& sends = entry.qp->pair().sends();
    const bool overdue = now >= entry.stage_ends || queues_->device->is_gone();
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
      // A buffer that it has lost is reclaimed only while others are left to receive in.
      receives_.pool.change_share(0, may_have_lost_buffers_ ? 1 : 0);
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
      cache_slot(token) = nullptr;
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
  receives_.reclaim(earliest_held);
}

}  // namespace railyard::ib
