// A work request's way from its doorbell to its completion.
#include "efa/srd.hpp"

namespace vnic::efa {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t pieces_in_flight = 4;
constexpr auto first_rnr_pause = 100us;
constexpr unsigned most_rnr_doublings = 6;
constexpr auto cut_check_period = 10ms;
constexpr auto pause_check_period = 1ms;

std::optional<std::span<std::byte>> local_memory(const Qp& qp, const SendWqe& wqe,
                                                 const Buffer& buffer) {
  const std::uint32_t rights = wqe.operation == Operation::read ? IBV_ACCESS_LOCAL_WRITE : 0;
  return qp.shape.pd->translate(buffer.key & key_mask, buffer.address, buffer.length, rights);
}

std::span<const Buffer> local_buffers(const SendWqe& wqe) {
  if (wqe.operation != Operation::send) {
    return std::span(wqe.buffers).last(1);
  }
  return std::span(wqe.buffers).first(wqe.is_inline ? 0 : wqe.count);
}

bool supports(const Qp& qp, const SendWqe& wqe) {
  const Generation generation = qp.device.hardware.generation;
  const bool rdma = qp.shape.reliable && !wqe.is_inline;
  return wqe.operation == Operation::send ||
         (wqe.operation == Operation::read && rdma && generation >= Generation::read) ||
         (wqe.operation == Operation::write && rdma && generation >= Generation::write);
}

Packet::Kind kind_of(Operation operation) {
  constexpr std::array kinds{Packet::Kind::send, Packet::Kind::read, Packet::Kind::write};
  return kinds.at(static_cast<std::size_t>(operation));
}

bool is_local_fault(Status status) {
  return status > Status::flushed && status <= Status::bad_length;
}

}  // namespace

void Srd::begin(Qp& qp, const SendWqe& wqe) {
  ++last_work_;
  Work& work = works_.emplace(last_work_, Work{last_work_, &qp, wqe}).first->second;
  if (const Status status = prepare(work); status != Status::ok) {
    finish(work, status);
    return;
  }
  // Even a short RDMA has two pieces, so that its last byte can land before its first.
  const bool whole = wqe.operation == Operation::send;
  work.piece_size = std::clamp<std::uint32_t>(
      whole || qp.chance.in_order() ? work.length : (work.length + 1) / 2, 1, Wire::max_payload);
  for (auto piece = std::max(1U, (work.length + work.piece_size - 1) / work.piece_size);
       piece > 0;) {
    work.unsent.push_back(--piece * work.piece_size);
  }
  qp.chance.shuffle(work.unsent);
  while (!work.unsent.empty() && work.unanswered < pieces_in_flight) {
    launch_next(work);
  }
  if (!std::exchange(watching_, true)) {
    engine_.after(cut_check_period, [this] { watch_for_cuts(); });
  }
}

Status Srd::prepare(Work& work) {
  const SendWqe& wqe = work.wqe;
  const Qp& qp = *work.qp;
  if (!supports(qp, wqe)) {
    return Status::unsupported_operation;
  }
  const auto route = routes_.find({qp.place, wqe.ah});
  if (route == routes_.end() || route->second->pd != qp.shape.pd) {
    return Status::bad_ah;
  }
  work.route = route->second;

  const bool is_send = wqe.operation == Operation::send;
  if (is_send ? wqe.count > (wqe.is_inline ? max_inline : max_send_sges)
              : wqe.count != 1 || wqe.buffers[0].length != wqe.buffers[1].length) {
    return Status::bad_length;
  }
  std::uint64_t length = wqe.is_inline ? wqe.count : 0;
  for (const Buffer& buffer : local_buffers(wqe)) {
    if (!local_memory(qp, wqe, buffer)) {
      return Status::bad_lkey;
    }
    length += buffer.length;
  }
  work.length = static_cast<std::uint32_t>(length);
  return length > (is_send ? max_message : max_rdma) ? Status::bad_length : Status::ok;
}

void Srd::launch_next(Work& work) {
  ++work.unanswered;
  later(work, work.qp->chance.delay(), [this, offset = work.unsent.back()](Work& due) {
    transmit(due, kind_of(due.wqe.operation), offset);
  });
  work.unsent.pop_back();
}

void Srd::transmit(Work& work, Packet::Kind kind, std::uint32_t offset) {
  Qp& qp = *work.qp;
  const SendWqe& wqe = work.wqe;
  if (work.unanswered == 0) {
    return;  // another piece has failed
  }
  const auto again = [=, this](Work& resumed) { transmit(resumed, kind, offset); };
  if (!connected(work)) {
    if (qp.shape.reliable) {
      work.stalled.emplace_back(again);
    } else {
      finish(work, Status::ok);
    }
    return;
  }
  if (fabric_.paused(qp.place, work.route->to)) {
    later(work, pause_check_period, again);
    return;
  }
  const Packet request{.work = work.id,
                       .remote = kind == Packet::Kind::send ? Buffer{} : wqe.buffers[0],
                       .offset = offset,
                       .length = std::min(work.piece_size, work.length - offset),
                       .qkey = wqe.qkey,
                       .immediate = wqe.immediate,
                       .from = qp.place,
                       .to = work.route->to,
                       .from_qp = qp.number(),
                       .to_qp = wqe.destination_qp,
                       .flight_us = static_cast<std::uint32_t>(qp.chance.delay().count()),
                       .kind = kind,
                       .asked = kind,
                       .status = Status::ok,
                       .reliable = qp.shape.reliable,
                       .has_immediate = wqe.has_immediate,
                       .padding = {}};

  // The buffers are read only now, and again for each retry.
  std::array<Bytes, max_send_sges> payload{};
  if (wqe.is_inline) {
    payload[0] = bytes_of(wqe.buffers).first(wqe.count);
  } else if (kind == Packet::Kind::send || kind == Packet::Kind::write) {
    for (std::size_t part = 0; const Buffer& buffer : local_buffers(wqe)) {
      const auto memory = local_memory(qp, wqe, buffer);
      if (!memory) {
        finish(work, Status::bad_lkey);
        return;
      }
      payload.at(part++) =
          kind == Packet::Kind::write ? memory->subspan(offset, request.length) : *memory;
    }
  }

  const auto& owners = fabric_.find(request.to)->qp_owners;
  const std::uint32_t owner = request.to_qp < owners.size() ? owners[request.to_qp].load() : 0;
  const LinkId link = owner != 0 ? wire_.link_to(request.to.host, owner) : 0;
  if (link == 0 || (work.link != 0 && work.link != link)) {  // or it died between two pieces
    work.route->has_answered = true;                         // the device outlives its processes
    finish_soon(work, Status::bad_destination_qp);
    return;
  }
  work.link = link;
  wire_.send(link, {bytes_of(request), payload[0], payload[1]});
}

void Srd::on_answer(Work& work, const Packet& answer, Bytes payload) {
  if (work.unanswered == 0) {
    return;  // another piece has failed
  }
  const auto again = [this, kind = answer.asked, offset = answer.offset](Work& due) {
    transmit(due, kind, offset);
  };
  if (!work.qp->shape.reliable) {
    finish_soon(work, Status::ok);
  } else if (answer.kind == Packet::Kind::lost) {
    work.stalled.emplace_back(again);
  } else if (!connected(work)) {
    work.stalled.emplace_back([=, this, held = std::vector(payload.begin(), payload.end())](
                                  Work& resumed) { on_answer(resumed, answer, held); });
  } else {
    work.route->has_answered = true;
    const bool refused = answer.status == Status::receiver_not_ready;
    work.qp->device.counters.rnrs += refused ? 1 : 0;
    const unsigned retries = work.qp->rnr_retry;
    if (refused && (retries == Qp::endless_retries || work.refusals < retries)) {
      work.link = 0;
      later(work, first_rnr_pause * (1 << std::min(work.refusals++, most_rnr_doublings)), again);
    } else if (answer.status == Status::ok) {
      on_accepted(work, answer, payload);
    } else {
      finish_soon(work, answer.status);
    }
  }
}

void Srd::on_accepted(Work& work, const Packet& answer, Bytes payload) {
  if (answer.asked == Packet::Kind::read) {
    const auto memory = local_memory(*work.qp, work.wqe, work.wqe.buffers[1]);
    if (!memory) {
      finish(work, Status::bad_lkey);
      return;
    }
    work.qp->shape.pd->store(memory->subspan(answer.offset), payload);
  }
  --work.unanswered;
  if (!work.unsent.empty()) {
    launch_next(work);
  } else if (work.unanswered > 0) {
    return;
  } else if (answer.asked == Packet::Kind::write && work.wqe.has_immediate) {
    ++work.unanswered;
    transmit(work, Packet::Kind::notice, 0);
  } else {
    finish_soon(work, Status::ok);
  }
}

// The far device would have answered, so the verdict waits while the path is cut.
void Srd::on_hangup(LinkId link) {
  for_each_work([&](Work& work) {
    if (work.link == link) {
      Packet verdict{};
      verdict.kind = Packet::Kind::answer;
      verdict.status = Status::bad_destination_qp;
      on_answer(work, verdict, {});
    }
  });
}

void Srd::finish_soon(Work& work, Status status) {
  work.unanswered = 0;
  later(work, work.qp->chance.delay(),
        [this, status](Work& due) { finish(due, due.qp->shape.reliable ? status : Status::ok); });
}

void Srd::finish(Work& work, Status status) {
  Qp& qp = *work.qp;
  if (status == Status::ok) {
    Counters& counters = qp.device.counters;
    const std::array by_operation{&counters.sends, &counters.reads, &counters.writes};
    ++*by_operation.at(static_cast<std::size_t>(work.wqe.operation));
    counters.bytes += work.length;
  }
  qp.complete_send(work.wqe, status);
  works_.erase(works_.find(work.id));
  if (is_local_fault(status)) {
    qp.fail();
  }
}

// Only a cut times out. A peer that is slow or stopped stands for a device that would have
// answered.
void Srd::watch_for_cuts() {
  for_each_work([this](Work& work) {
    if (connected(work)) {
      work.cut_since.reset();
      for (auto& action : std::exchange(work.stalled, {})) {
        later(work, work.qp->chance.delay(), std::move(action));
      }
    } else if (!work.cut_since) {
      work.cut_since = engine_.now();
    } else if (engine_.now() - *work.cut_since >= fabric_.settings().timeout) {
      const Status silence = work.route->has_answered ? Status::unresponsive : Status::unreachable;
      finish(work, work.qp->shape.reliable ? silence : Status::ok);
    }
  });
  watching_ = !works_.empty();
  if (watching_) {
    engine_.after(cut_check_period, [this] { watch_for_cuts(); });
  }
}

bool Srd::connected(const Work& work) const {
  return fabric_.connected(work.qp->place, work.route->to);
}

void Srd::later(const Work& work, Engine::Clock::duration delay,
                std::function<void(Work&)> action) {
  engine_.after(delay, [this, id = work.id, action = std::move(action)] {
    if (const auto found = works_.find(id); found != works_.end()) {
      action(found->second);
    }
  });
}

}  // namespace vnic::efa
