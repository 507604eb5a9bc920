// A QP serves the requests of its peer, in the order of their PSNs.
#include "mlx5/adapters.hpp"

namespace vnic::mlx5 {

void Qp::on_request(LinkId link, const Packet& request, Bytes payload) {
  const bool receiving = state_ == IBV_QPS_RTR || state_ == IBV_QPS_RTS;
  if (request.type == IBV_QPT_UD) {
    if (receiving && shape.type == IBV_QPT_UD) {
      receive_datagram(request, payload);
    }
    return;
  }
  // The half of the PSNs that lies behind is taken for repeats, which are only acknowledged.
  const std::uint32_t behind = (attributes_.rq_psn - request.psn) & mask_24;
  if (!receiving || !expects(request) || behind > mask_24 / 2) {
    adapters_.answer(link, request, Syndrome::no_answer);
    return;
  }
  if (!std::exchange(heard_, true) && state_ == IBV_QPS_RTR) {
    events.raise(IBV_EVENT_COMM_EST);
  }
  Bytes response;
  const Syndrome syndrome =
      behind == 0 || request.is_read() ? serve(request, payload, response) : Syndrome::none;
  if (syndrome == Syndrome::none && behind == 0) {
    attributes_.rq_psn = (request.psn + 1) & mask_24;
  }
  Packet answer = request;
  answer.rnr_timer = attributes_.min_rnr_timer;
  adapters_.answer(link, answer, syndrome, response);
}

bool Qp::expects(const Packet& request) const {
  const auto peer = device.hardware.roce
                        ? Port::named_by(std::to_array(attributes_.dest.dgid), framing())
                        : Place::of_lid(attributes_.dest.dlid);
  return shape.type == (request.type == IBV_QPT_RC ? IBV_QPT_RC : IBV_QPT_XRC_RECV) &&
         attributes_.dest_qp_num == request.from_qp && peer == request.from &&
         framing() == request.framing;
}

std::optional<Qp::Target> Qp::target_of(std::uint32_t srq) const {
  if (!shape.xrcd) {
    return Target{shape.srq.get(), shape.pd.get(), shape.receive_cq.get(), shape.user_index};
  }
  Srq* named = adapters_.find_srq(place, srq);
  if (!named || !named->shape.xrcd || !named->shape.xrcd->same_as(*shape.xrcd)) {
    return std::nullopt;
  }
  return Target{named, named->shape.pd.get(), named->shape.cq.get(), named->shape.user_index};
}

std::optional<Receive> Qp::take_receive(const Target& target) {
  return target.srq ? target.srq->take() : receives_.take();
}

Syndrome Qp::serve(const Packet& request, Bytes payload, Bytes& response) {
  const auto target = target_of(request.srq);
  if (!target || (request.mtu != mtu() && request.length > std::min(request.mtu, mtu()))) {
    return refuse(Syndrome::remote_request);
  }
  if (request.is_send()) {
    return serve_send(*target, request, payload);
  }
  const std::uint32_t right = request.is_read() ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
  if ((attributes_.qp_access_flags & right) == 0 ||
      (request.is_read() && attributes_.max_dest_rd_atomic == 0)) {
    return refuse(Syndrome::remote_request);
  }
  const auto memory = request.length == 0 ? std::span<std::byte>()
                                          : target->pd->translate(request.key, request.address,
                                                                  request.length, right);
  if (!memory) {
    return refuse(Syndrome::remote_access);
  }
  if (request.is_read()) {
    response = memory->subspan(request.offset, request.piece);
    if (!response.empty()) {
      posted_writes_.flush_for_read(*target->pd, request.key);
    }
    return Syndrome::none;
  }
  std::optional<Receive> receive;
  if (request.opcode == MLX5_OPCODE_RDMA_WRITE_IMM && request.is_last()) {
    receive = take_receive(*target);
    if (!receive) {
      return Syndrome::not_ready;
    }
  }
  posted_writes_.post(number(), {target->pd, request.key, request.address + request.offset},
                      payload);
  if (receive) {
    deliver(*target, *receive, request, {});
  }
  return Syndrome::none;
}

Syndrome Qp::serve_send(const Target& target, const Packet& request, Bytes payload) {
  if (request.offset == 0) {
    auto receive = take_receive(target);
    if (!receive) {
      return Syndrome::not_ready;
    }
    filling_ = {std::move(*receive), request.srq};
  }
  if (!filling_) {
    return refuse(Syndrome::remote_request);
  }
  const Pd& pd = target.srq ? *target.srq->shape.pd : *target.pd;
  const Buffers& buffers = filling_->receive.buffers;
  const bool scatters = shape.scatters_receives && request.length <= target.cq->scatter_room();
  const bool fits = request.offset + request.piece <= buffers.length();
  if (!fits || !(scatters ? buffers.writable(pd, payload.size())
                          : buffers.write(pd, request.offset, payload))) {
    fail_filling(fits ? Syndrome::protection : Syndrome::length);
    enter_error();
    return fits ? Syndrome::remote_operation : Syndrome::remote_request;
  }
  if (request.is_last()) {
    deliver(target, filling_->receive, request, scatters ? payload : Bytes());
    filling_.reset();
  }
  return Syndrome::none;
}

// No receive bears the blame, so an event tells the program.
Syndrome Qp::refuse(Syndrome syndrome) {
  events.raise(syndrome == Syndrome::remote_access ? IBV_EVENT_QP_ACCESS_ERR
                                                   : IBV_EVENT_QP_REQ_ERR);
  enter_error();
  return syndrome;
}

// Every receive begins with room for a routing header.
void Qp::receive_datagram(const Packet& request, Bytes payload) {
  if (request.key != attributes_.qkey) {
    ++device.counters.wrong_qkeys;
    return;
  }
  ibv_grh header{};
  if (request.global) {
    header.version_tclass_flow = htobe32(6 << 28);
    header.next_hdr = 0x1b;
    std::ranges::copy(request.from.gid(), header.sgid.raw);
    std::ranges::copy(place.gid(), header.dgid.raw);
  }
  const Bytes room = bytes_of(header);
  std::vector<std::byte> whole(room.begin(), room.end());
  whole.insert(whole.end(), payload.begin(), payload.end());
  Packet longer = request;
  longer.length = longer.piece = static_cast<std::uint32_t>(whole.size());
  if (const auto target = target_of(0)) {
    serve_send(*target, longer, whole);
  }
}

mlx5_cqe64 Qp::entry_for(const Target& target, const Receive& receive) const {
  mlx5_cqe64 entry{};
  entry.srqn_uidx = htobe32(target.user_index);
  entry.sop_drop_qpn = htobe32(number());
  entry.wqe_counter = htobe16(receive.index);
  return entry;
}

void Qp::deliver(const Target& target, const Receive& receive, const Packet& request,
                 Bytes scattered) {
  mlx5_cqe64 entry = entry_for(target, receive);
  entry.byte_cnt = htobe32(request.length);
  entry.slid = htobe16(request.slid);
  entry.ml_path = request.dlid & ((1 << lmc) - 1);
  entry.flags_rqpn =
      htobe32((request.global ? 1U << 28 : 0) | std::uint32_t{request.sl} << 24 | request.from_qp);
  std::uint8_t opcode = MLX5_CQE_RESP_SEND;
  if (request.opcode != MLX5_OPCODE_SEND) {
    entry.imm_inval_pkey = request.immediate;
    opcode = request.is_send() ? MLX5_CQE_RESP_SEND_IMM : MLX5_CQE_RESP_WR_IMM;
  }
  ++device.counters.receives;
  posted_writes_.flush(number());
  target.cq->push(entry, opcode, request.solicited, scattered);
}

void Qp::fail_filling(Syndrome syndrome) {
  if (const auto filling = std::exchange(filling_, std::nullopt)) {
    if (const auto target = target_of(filling->srq)) {
      target->cq->push_error(entry_for(*target, filling->receive), MLX5_CQE_RESP_ERR, syndrome);
    }
  }
}

bool Qp::flush_receives() {
  bool any = false;
  while (auto receive = receives_.take()) {
    filling_ = {std::move(*receive), 0};
    fail_filling(Syndrome::flushed);
    any = true;
  }
  return any;
}

}  // namespace vnic::mlx5
