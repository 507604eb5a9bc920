#include "ib_pmd/port.hpp"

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

bool post_marker(ibv_qp* pair) {
  ibv_send_wr request{};
  request.wr_id = drain_marker;
  request.opcode = IBV_WR_RDMA_WRITE;
  request.send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  return ibv_post_send(pair, &request, &refused) == 0;
}

}  // namespace

Result<std::shared_ptr<Port>> Port::create(std::shared_ptr<Queues> queues) {
  auto port = std::make_shared<Port>(std::move(queues));
  if (const int error = port->receive_pool_.post(); error != 0) {
    return system_error("fill a shared receive queue", error);
  }
  return port;
}

Port::Port(std::shared_ptr<Queues> queues)
    : queues_(std::move(queues)), send_pool_(*queues_), receive_pool_(*queues_) {}

Port::~Port() {
  adopt_newcomers();
  for (auto& [number, member] : members_) {
    member.link->stop();
  }
}

void Port::enrol(std::shared_ptr<Link> link) {
  const std::scoped_lock lock(newcomers_mutex_);
  newcomers_.push_back(std::move(link));
}

void Port::adopt_newcomers() {
  const std::scoped_lock lock(newcomers_mutex_);
  for (std::shared_ptr<Link>& link : newcomers_) {
    const std::uint32_t number = link->pair().get()->qp_num;
    members_[number].link = std::move(link);
  }
  newcomers_.clear();
}

pmd::Lane& Port::attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) {
  std::unique_ptr<Lane> own(static_cast<Lane*>(lane.release()));
  own->start(send_pool_, user);
  Member& member = *member_of(own->link().pair().get()->qp_num);
  member.lane = std::move(own);
  queues_->bell.ring();
  return *member.lane;
}

bool Port::prepare_wait() {
  // Cleared here rather than in `poll`, which keeps system calls out of a wake-up's latency.
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  while (ibv_get_cq_event(queues_->channel.get(), &queue, &context) == 0) {
    ibv_ack_cq_events(queue, 1);
  }
  queues_->bell.clear_fd();
  // Only later completions raise the event, so look once more after asking for it.
  ibv_req_notify_cq(queues_->completions.get(), 0);
  fetch_completions();
  return fetched_ == 0 && !queues_->bell.rung() && draining_.empty() && !send_pool_.room_returned();
}

void Port::handle_unusual(const ibv_wc& completion, Member* member) {
  const bool received = (completion.wr_id & receive_flag) != 0;
  if (member == nullptr) {
    // Late, from a queue pair whose marker was given up on.
  } else if (completion.wr_id == drain_marker) {
    member->stage = Stage::drained;
  } else if (completion.status != IBV_WC_SUCCESS) {
    if (member->failure == IBV_WC_SUCCESS && completion.status != IBV_WC_WR_FLUSH_ERR) {
      member->failure = completion.status;
    }
    member->link->stop();
  } else if (member->stage == Stage::unattached) {
    kept_.push_back(completion);
    return;
  } else if (member->lane) {
    member->link->fail({Errc::protocol, "the peer sent something that is not a frame"});
  }
  if (received && receive_pool_.expects(completion.wr_id)) {
    receive_pool_.give(completion.wr_id);
  }
}

/// Follows what has happened to the lanes outside `poll`.
std::size_t Port::review(Deadline now) {
  queues_->bell.answer();
  adopt_newcomers();
  std::size_t work = 0;
  for (auto& [number, member] : members_) {
    if (member.stage == Stage::unattached && (member.lane || member.link->abandoned())) {
      member.stage = Stage::running;
    }
    if (member.stage == Stage::running && member.link->stopped()) {
      if (member.lane) {
        member.lane->stop_posting();
      }
      member.stage = Stage::ending_receives;
      member.stage_ends = now + receives_end_within;
      draining_.push_back(member);
      ++work;
    }
  }
  const std::vector<ibv_wc> frames = std::exchange(kept_, {});
  for (const ibv_wc& completion : frames) {
    handle(completion);
  }
  return work + frames.size() - kept_.size();
}

std::size_t Port::drain(Deadline now, bool queue_is_empty) {
  std::size_t work = 0;
  for (Member* next = draining_.front(); next != nullptr;) {
    Member& member = *std::exchange(next, draining_.next(*next));
    const bool overdue = now >= member.stage_ends;
    ibv_qp* const pair = member.link->pair().get();
    if (member.stage == Stage::ending_receives) {
      if (overdue || member.link->receives_ended()) {
        member.stage = Stage::awaiting_marker;
        member.stage_ends = post_marker(pair) ? now + marker_returns_within : now;
      }
    } else if (member.stage == Stage::drained || (overdue && queue_is_empty)) {
      if (member.lane) {
        member.lane->finish(member.failure);
      }
      const std::uint32_t number = pair->qp_num;
      members_.erase(number);
      may_have_lost_buffers_ = queues_->device->limits().vendor_id == soft_roce_vendor;
      ++work;
    }
  }
  return work;
}

/// Soft-RoCE never completes a receive that a queue pair's failure cuts short. But it takes buffers
/// in turn, so no living queue pair holds one from before its latest frame. Hardware promises no
/// such order, and needs none.
void Port::reclaim_buffers() {
  adopt_newcomers();
  std::uint64_t earliest_held = UINT64_MAX;
  for (const auto& [number, member] : members_) {
    earliest_held = std::min(earliest_held, member.last_turn);
  }
  receive_pool_.reclaim(earliest_held);
}

}  // namespace railyard::ib
