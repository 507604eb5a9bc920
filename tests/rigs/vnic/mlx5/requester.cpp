// A QP sends its work in order, in pieces. When one is not accepted, it waits and goes back to it.
#include "mlx5/adapters.hpp"

namespace vnic::mlx5 {
namespace {

constexpr std::uint32_t most_packets_in_flight = 64;
constexpr std::uint32_t most_bytes_in_flight = 256 << 10;
constexpr std::uint8_t endless_rnr_retries = 7;
constexpr std::chrono::milliseconds pause_check_period{1};

std::chrono::nanoseconds ack_time(std::uint8_t code) {
  return std::chrono::nanoseconds(std::int64_t{4096} << code);
}

/// InfiniBand's table: 10, 20, 30, 40, 60, 80, 120 µs and so on, with 0 as the longest.
std::chrono::microseconds rnr_time(std::uint8_t code) {
  const unsigned step = code == 0 ? 32 : code;
  return std::chrono::microseconds((step % 2 == 0 || step == 1 ? 10 : 15) << step / 2);
}

}  // namespace

void Qp::start() {
  if (state_ == IBV_QPS_ERR) {
    while (!works_.empty()) {
      complete(Syndrome::flushed);
    }
    return;
  }
  if (!works_.empty() && !paused_ && packets_in_flight_ == 0) {
    attempt_ = adapters_.new_attempt();
    if (const auto delay = chance_.delay(); delay.count() > 0) {
      pause(delay);
    }
  }
  pump();
}

void Qp::pump() {
  while (state_ == IBV_QPS_RTS && !paused_ && !is_lost() && next_.work < works_.size()) {
    const Work& work = works_[next_.work];
    const Syndrome fault = fault_in(work);
    const bool local = fault != Syndrome::none || work.opcode == MLX5_OPCODE_NOP;
    const bool fenced = (work.flags & MLX5_WQE_CTRL_FENCE) != 0 && next_.offset == 0;
    if (((local || fenced) && packets_in_flight_ > 0) ||
        packets_in_flight_ >= most_packets_in_flight || bytes_in_flight_ >= most_bytes_in_flight) {
      return;
    }
    if (fault != Syndrome::none) {
      fail(fault);
    } else if (local) {
      complete(Syndrome::none);
    } else if (shape.type == IBV_QPT_UD) {
      send_datagram(work);
    } else if (!transmit(work)) {
      return;
    }
  }
}

Syndrome Qp::fault_in(const Work& work) const {
  const bool reliable = shape.type != IBV_QPT_UD;
  if (work.length > (reliable ? max_message : mtu())) {
    return Syndrome::length;
  }
  switch (work.opcode) {
    case MLX5_OPCODE_NOP:
    case MLX5_OPCODE_SEND:
    case MLX5_OPCODE_SEND_IMM:
      return Syndrome::none;
    case MLX5_OPCODE_RDMA_WRITE:
    case MLX5_OPCODE_RDMA_WRITE_IMM:
      return reliable ? Syndrome::none : Syndrome::operation;
    case MLX5_OPCODE_RDMA_READ:
      return attributes_.max_rd_atomic > 0 && work.inline_data.empty() ? Syndrome::none
                                                                       : Syndrome::operation;
    default:
      return Syndrome::operation;
  }
}

Packet Qp::packet_for(const Work& work, std::uint32_t offset) const {
  Packet packet{};
  packet.attempt = attempt_;
  packet.address = be64toh(work.remote.raddr);
  packet.key = be32toh(work.remote.rkey);
  packet.length = static_cast<std::uint32_t>(work.length);
  packet.offset = offset;
  packet.piece = std::min<std::uint32_t>(packet.length - offset, Wire::max_payload);
  packet.mtu = mtu();
  packet.psn = (attributes_.sq_psn + packets_in_flight_) & mask_24;
  packet.srq = work.srq;
  packet.immediate = work.immediate;
  packet.from_qp = number();
  packet.to_qp = attributes_.dest_qp_num;
  packet.from = place;
  packet.slid = Port{place, device.hardware}.lid() | attributes_.dest.src_path_bits;
  packet.dlid = attributes_.dest.dlid;
  packet.type = static_cast<std::uint8_t>(shape.type);
  packet.opcode = work.opcode;
  packet.sl = attributes_.dest.sl;
  packet.solicited = (work.flags & MLX5_WQE_CTRL_SOLICITED) != 0;
  packet.global = attributes_.dest.is_global != 0;
  packet.framing = framing();
  return packet;
}

std::optional<Bytes> Qp::payload_of(const Work& work, const Packet& packet) {
  if (packet.is_read()) {
    return Bytes();
  }
  // Inline data is shorter than a piece.
  const auto payload = adapters_.outbox().first(packet.piece);
  const std::size_t inlined = packet.offset == 0 ? work.inline_data.size() : 0;
  std::copy_n(work.inline_data.begin(), inlined, payload.begin());
  const std::uint64_t offset = packet.offset + inlined - work.inline_data.size();
  if (!work.buffers.read(*shape.pd, offset, payload.subspan(inlined))) {
    return std::nullopt;
  }
  return payload;
}

bool Qp::transmit(const Work& work) {
  Packet packet = packet_for(work, next_.offset);
  const auto payload = payload_of(work, packet);
  const LinkId link = adapters_.route(packet, std::to_array(attributes_.dest.dgid));
  if (packets_in_flight_ > 0 && (!payload || link != link_)) {
    return false;  // what went before ends first
  }
  if (!payload) {
    fail(Syndrome::protection);
    return false;
  }
  if (link == 0) {
    on_silence();
    return false;
  }
  if (is_held_back(link, packet)) {
    return false;
  }
  link_ = link;
  adapters_.send(link, packet, *payload);
  ++packets_in_flight_;
  bytes_in_flight_ += packet.piece;
  next_ = packet.is_last() ? Cursor{next_.work + 1, 0}
                           : Cursor{next_.work, next_.offset + packet.piece};
  return true;
}

void Qp::send_datagram(const Work& work) {
  const mlx5_wqe_av& path = work.datagram;
  Packet packet = packet_for(work, 0);
  const std::uint32_t qkey = be32toh(path.key.qkey.qkey);
  packet.key = qkey >> 31 != 0 ? attributes_.qkey : qkey;
  packet.to_qp = be32toh(path.dqp_dct) & mask_24;
  packet.slid = place.lid() | (path.fl_mlid & ((1 << lmc) - 1));
  packet.dlid = be16toh(path.rlid);
  packet.sl = path.stat_rate_sl & 0xf;
  packet.global = (be32toh(path.grh_gid_fl) >> 30 & 1) != 0;
  if (const auto payload = payload_of(work, packet)) {
    const LinkId link = adapters_.route(packet, std::to_array(path.rgid));
    if (!is_held_back(link, packet)) {
      adapters_.send(link, packet, *payload);
      complete(Syndrome::none);
    }
  } else {
    fail(Syndrome::protection);
  }
}

// A pause loses nothing, but the timer that waits for an acknowledgement does not know of it.
bool Qp::is_held_back(LinkId link, const Packet& packet) {
  if (link == 0 || !machine_.fabric.paused(place, packet.to)) {
    held_since_.reset();
    return false;
  }
  if (packets_in_flight_ > 0) {
    return true;  // their answers lead here again
  }
  const auto now = machine_.engine.now();
  held_since_ = held_since_.value_or(now);
  if (attributes_.timeout != 0 &&
      now - *held_since_ > (attributes_.retry_cnt + 1) * ack_time(attributes_.timeout)) {
    fail(Syndrome::no_answer);
  } else {
    pause(pause_check_period);
  }
  return true;
}

void Qp::on_answer(const Packet& answer, Bytes payload) {
  if (answer.attempt != attempt_) {
    return;
  }
  if (answer.syndrome == Syndrome::no_answer || !machine_.fabric.connected(place, answer.to)) {
    on_silence();
  } else if (answer.syndrome == Syndrome::not_ready) {
    on_not_ready(answer.rnr_timer);
  } else if (answer.syndrome != Syndrome::none) {
    fail(answer.syndrome);
  } else {
    on_accepted(answer, payload);
    pump();
  }
}

void Qp::on_accepted(const Packet& answer, Bytes payload) {
  const Work& work = works_.front();
  const bool scatters = shape.scatters_reads && (work.flags & MLX5_WQE_CTRL_CQ_UPDATE) != 0 &&
                        work.length <= sizeof(mlx5_cqe64) / 2;
  if (!(scatters ? work.buffers.writable(*shape.pd, payload.size())
                 : work.buffers.write(*shape.pd, answer.offset, payload))) {
    fail(Syndrome::protection);
    return;
  }
  attributes_.sq_psn = (attributes_.sq_psn + 1) & mask_24;
  --packets_in_flight_;
  bytes_in_flight_ -= answer.piece;
  answered_ += answer.piece;
  silences_ = refusals_ = 0;
  if (answer.is_last()) {
    --next_.work;
    complete(Syndrome::none, scatters ? payload : Bytes());
  }
}

void Qp::on_hangup(LinkId link) {
  if (state_ == IBV_QPS_RTS && link == link_ && packets_in_flight_ > 0) {
    on_silence();
  }
}

void Qp::on_silence() {
  const std::chrono::nanoseconds cap = machine_.fabric.settings().timeout;
  const auto share = cap / (attributes_.retry_cnt + 1);
  ++silences_;
  pause(attributes_.timeout == 0 ? share : std::min(ack_time(attributes_.timeout), share));
}

void Qp::on_not_ready(std::uint8_t timer) {
  ++device.counters.rnrs;
  silences_ = 0;
  if (attributes_.rnr_retry != endless_rnr_retries && refusals_++ >= attributes_.rnr_retry) {
    fail(Syndrome::not_ready);
  } else {
    pause(rnr_time(timer));
  }
}

void Qp::pause(Engine::Clock::duration time) {
  paused_ = true;
  next_ = {0, answered_};
  packets_in_flight_ = bytes_in_flight_ = 0;
  attempt_ = adapters_.new_attempt();
  adapters_.wake_after(time, *this, attempt_);
}

void Qp::on_timer(std::uint64_t attempt) {
  if (attempt != attempt_) {
    return;
  }
  paused_ = false;
  if (silences_ > attributes_.retry_cnt) {
    fail(Syndrome::no_answer);
  } else {
    pump();
  }
}

void Qp::complete(Syndrome syndrome, Bytes scattered) {
  const Work& work = works_.front();
  mlx5_cqe64 entry{};
  entry.srqn_uidx = htobe32(shape.user_index);
  entry.sop_drop_qpn = htobe32(std::uint32_t{work.opcode} << 24 | number());
  entry.wqe_counter = htobe16(work.index);
  if (syndrome != Syndrome::none) {
    shape.send_cq->push_error(entry, MLX5_CQE_REQ_ERR, syndrome);
  } else {
    Counters& counters = device.counters;
    const Packet packet = packet_for(work, 0);
    if (work.opcode != MLX5_OPCODE_NOP) {
      Counter& rdma = packet.is_read() ? counters.reads : counters.writes;
      ++(packet.is_send() ? counters.sends : rdma);
    }
    counters.bytes += work.length;
    counters.inline_sends += work.inline_data.empty() ? 0 : 1;
    entry.byte_cnt = htobe32(packet.is_read() ? packet.length : 0);
    if ((work.flags & MLX5_WQE_CTRL_CQ_UPDATE) != 0) {
      shape.send_cq->push(entry, MLX5_CQE_REQ, false, scattered);
    }
  }
  works_.pop_front();
  answered_ = 0;
}

void Qp::fail(Syndrome syndrome) {
  complete(syndrome);
  enter_error();
}

}  // namespace vnic::mlx5
