#include "mlx5/qp.hpp"

#include "mlx5/adapters.hpp"

namespace vnic::mlx5 {
namespace {

struct Transition {
  ibv_qp_state from;
  ibv_qp_state to;
  std::uint32_t required;
  std::uint32_t optional;
};

constexpr std::uint32_t port = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
constexpr std::uint32_t of_responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr std::uint32_t of_requester =
    IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
constexpr std::uint32_t while_running =
    IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MIG_STATE;

using Transitions = std::array<Transition, 5>;
constexpr Transitions connected_transitions{{
    {IBV_QPS_RESET, IBV_QPS_INIT, port | IBV_QP_ACCESS_FLAGS, 0},
    {IBV_QPS_INIT, IBV_QPS_INIT, 0, port | IBV_QP_ACCESS_FLAGS},
    {IBV_QPS_INIT, IBV_QPS_RTR,
     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | of_responder,
     IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | of_requester, while_running},
    {IBV_QPS_RTS, IBV_QPS_RTS, 0, while_running},
}};
constexpr Transitions datagram_transitions{{
    {IBV_QPS_RESET, IBV_QPS_INIT, port | IBV_QP_QKEY, 0},
    {IBV_QPS_INIT, IBV_QPS_INIT, 0, port | IBV_QP_QKEY},
    {IBV_QPS_INIT, IBV_QPS_RTR, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY},
    {IBV_QPS_RTS, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | IBV_QP_QKEY},
}};

/// The kernel drops these, so that what rdma_cm gives for RC suits XRC too.
std::uint32_t ignored_by(ibv_qp_type type) {
  if (type == IBV_QPT_XRC_SEND) {
    return of_responder;
  }
  return type == IBV_QPT_XRC_RECV ? of_requester : 0;
}

std::optional<Claims::Claim> claim_for(const Context& context, ibv_qp_type type) {
  switch (type) {
    case IBV_QPT_RC:
      return claim_one(context, Resource::rc_qp);
    case IBV_QPT_XRC_SEND:
      return claim_one(context, Resource::xrc_send_qp);
    case IBV_QPT_XRC_RECV:
      return claim_one(context, Resource::xrc_recv_qp);
    default:
      return std::nullopt;
  }
}

constexpr std::size_t segment_size = 16;
constexpr std::size_t largest_wqe = 64 * segment_size;

std::uint16_t blocks_of(std::uint64_t segments) {
  return static_cast<std::uint16_t>((segments * segment_size + MLX5_SEND_WQE_BB - 1) /
                                    MLX5_SEND_WQE_BB);
}

}  // namespace

Qp::Qp(Context& context, Adapters& adapters, Shape wanted)
    : shape(std::move(wanted)),
      place(context.place()),
      device(context.device()),
      trap(context.machine().engine, context.calls()),
      events(context.async_events(), shape.address),
      machine_(context.machine()),
      adapters_(adapters),
      posted_writes_(context.posted_writes()),
      device_life_(context.device_life()),
      claim_(claim_one(context, Resource::qp, device.hardware.max_qp)),
      claim_of_type_(claim_for(context, shape.type)),
      chance_(machine_.fabric.settings(), place, number()),
      receives_(shape.receives) {
  // Numbers are the lowest free, so all below this one are in use.
  raise_to(device.counters.qps_peak, claim_.number() + 1);
  ++device.counters.qps_created;
  adapters_.attach(*this);
}

Qp::~Qp() {
  posted_writes_.flush(number());
  adapters_.detach(*this);
}

void Qp::check(const ib_uverbs_modify_qp& request, ibv_qp_state next, std::uint32_t mask) const {
  const auto allows = [&](const Transition& rule) {
    return rule.from == state_ && rule.to == next &&
           (mask & ~rule.optional) == (rule.required & ~ignored_by(shape.type));
  };
  if (next == IBV_QPS_RESET || (next == IBV_QPS_ERR && state_ != IBV_QPS_RESET)) {
    require(mask == 0);
  } else {
    require(std::ranges::any_of(
        shape.type == IBV_QPT_UD ? datagram_transitions : connected_transitions, allows));
  }
  const auto limit = [mask](std::uint32_t attribute, bool holds) {
    require((mask & attribute) == 0 || holds);
  };
  limit(IBV_QP_PORT, request.port_num == 1);
  limit(IBV_QP_PKEY_INDEX, request.pkey_index == 0);
  limit(IBV_QP_PATH_MTU, request.path_mtu >= IBV_MTU_256 && request.path_mtu <= IBV_MTU_4096);
  limit(IBV_QP_MAX_DEST_RD_ATOMIC, request.max_dest_rd_atomic <= max_reads);
  limit(IBV_QP_MAX_QP_RD_ATOMIC, request.max_rd_atomic <= max_reads);
  limit(IBV_QP_MIN_RNR_TIMER, request.min_rnr_timer < 32);
  limit(IBV_QP_TIMEOUT, request.timeout < 32);
  limit(IBV_QP_RETRY_CNT, request.retry_cnt < 8);
  limit(IBV_QP_RNR_RETRY, request.rnr_retry < 8);
  if ((mask & IBV_QP_AV) != 0) {
    const ib_uverbs_qp_dest& path = request.dest;
    require(path.port_num == 1 && path.sl < 16);
    adapters_.check_path(place, path.is_global != 0, path.sgid_index, std::to_array(path.dgid));
  }
}

Framing Qp::framing() const {
  return Port{place, device.hardware}
      .framing_at(attributes_.dest.sgid_index)
      .value_or(Framing::infiniband);
}

std::uint32_t Qp::mtu() const {
  return shape.type == IBV_QPT_UD ? Port{place, device.hardware}.mtu()
                                  : 128U << attributes_.path_mtu;
}

void Qp::store(const ib_uverbs_modify_qp& request, std::uint32_t mask) {
  using Request = ib_uverbs_modify_qp;
  const auto copy = [&](std::uint32_t attribute, auto field) {
    if ((mask & attribute) != 0) {
      attributes_.*field = request.*field;
    }
  };
  copy(IBV_QP_AV, &Request::dest);
  copy(IBV_QP_QKEY, &Request::qkey);
  copy(IBV_QP_RQ_PSN, &Request::rq_psn);
  copy(IBV_QP_SQ_PSN, &Request::sq_psn);
  copy(IBV_QP_DEST_QPN, &Request::dest_qp_num);
  copy(IBV_QP_ACCESS_FLAGS, &Request::qp_access_flags);
  copy(IBV_QP_PATH_MTU, &Request::path_mtu);
  copy(IBV_QP_MAX_QP_RD_ATOMIC, &Request::max_rd_atomic);
  copy(IBV_QP_MAX_DEST_RD_ATOMIC, &Request::max_dest_rd_atomic);
  copy(IBV_QP_MIN_RNR_TIMER, &Request::min_rnr_timer);
  copy(IBV_QP_PORT, &Request::port_num);
  copy(IBV_QP_TIMEOUT, &Request::timeout);
  copy(IBV_QP_RETRY_CNT, &Request::retry_cnt);
  copy(IBV_QP_RNR_RETRY, &Request::rnr_retry);
  attributes_.dest.src_path_bits &= (1 << lmc) - 1;
}

void Qp::modify(const ib_uverbs_modify_qp& request) {
  const auto next =
      (request.attr_mask & IBV_QP_STATE) != 0
          ? static_cast<ibv_qp_state>(std::min<int>(request.qp_state, IBV_QPS_UNKNOWN))
          : state_;
  const std::uint32_t mask = request.attr_mask & ~(IBV_QP_STATE | ignored_by(shape.type));
  check(request, next, mask);
  store(request, mask);
  posted_writes_.flush(number());
  if ((mask & IBV_QP_AV) != 0 && !machine_.cm_psns.contains(request.rq_psn)) {
    device.paths.add({.dlid = request.dest.dlid,
                      .slid = static_cast<std::uint16_t>(Port{place, device.hardware}.lid() |
                                                         attributes_.dest.src_path_bits),
                      .sl = request.dest.sl,
                      .source = Path::Source::manual,
                      .sidr = false});
  }
  if (next == IBV_QPS_ERR) {
    enter_error();
  } else if (next == IBV_QPS_RESET) {
    reset();
  } else {
    state_ = next;
  }
}

void Qp::reset() {
  state_ = IBV_QPS_RESET;
  attributes_ = {};
  works_.clear();
  next_ = {};
  fetched_ = 0;
  answered_ = packets_in_flight_ = bytes_in_flight_ = silences_ = refusals_ = 0;
  attempt_ = 0;
  paused_ = heard_ = false;
  held_since_.reset();
  receives_.reset();
  filling_.reset();
}

void Qp::enter_error() {
  if (std::exchange(state_, IBV_QPS_ERR) == IBV_QPS_ERR) {
    return;
  }
  attempt_ = 0;
  posted_writes_.flush(number());
  fetch_recorded();
  start();
  fail_filling(Syndrome::flushed);
  flush_receives();
  adapters_.watch_receives(*this);
  if (shape.srq || shape.xrcd) {
    events.raise(IBV_EVENT_QP_LAST_WQE_REACHED);
  }
}

std::uint16_t Qp::recorded() const {
  // In RESET the library may not have cleared the record yet.
  return state_ == IBV_QPS_RESET || shape.send_blocks == 0
             ? fetched_
             : static_cast<std::uint16_t>(read_record(shape.receives.record, MLX5_SND_DBR));
}

bool Qp::has_unfetched() const { return recorded() != fetched_; }

void Qp::malformed(const std::string& fault) const {
  die("QP " + std::to_string(number()) + ", send block " + std::to_string(fetched_) + ": " + fault);
}

std::size_t Qp::fetch_recorded() { return fetch_until(recorded()); }

std::size_t Qp::fetch_through(std::uint64_t doorbell) {
  const std::uint64_t fields = be64toh(doorbell);
  const auto end = static_cast<std::uint16_t>((fields >> 40) + blocks_of(fields & 0x3f));
  const auto ahead = static_cast<std::int16_t>(end - fetched_);
  if (ahead <= 0) {
    return 0;  // another QP's doorbell has released it
  }
  if (ahead > static_cast<std::uint16_t>(recorded() - fetched_)) {
    malformed("the doorbell is ahead of the doorbell record; write the record first");
  }
  const std::size_t count = fetch_until(end);
  if (last_fetched_[0] != doorbell) {
    malformed("the doorbell is not the first 8 bytes of a WQE");
  }
  return count;
}

std::size_t Qp::fetch_until(std::uint16_t end) {
  if (end == fetched_) {
    return 0;
  }
  if (state_ != IBV_QPS_RTS && state_ != IBV_QPS_ERR) {
    malformed("a send was posted before RTS");
  }
  const std::uint16_t oldest = works_.empty() ? fetched_ : works_.front().index;
  if (static_cast<std::uint16_t>(end - oldest) > shape.send_blocks) {
    malformed("the send queue has overflowed");
  }
  const std::size_t before = works_.size();
  while (fetched_ != end) {
    fetch();
    if (static_cast<std::int16_t>(end - fetched_) < 0) {
      malformed("the doorbell record ends inside a WQE");
    }
  }
  return works_.size() - before;
}

void Qp::fetch() {
  std::array<std::byte, largest_wqe> wqe{};
  const auto copy_block = [&](std::size_t block) {
    const std::uint64_t slot = (fetched_ + block) % shape.send_blocks;
    std::memcpy(&wqe.at(block * MLX5_SEND_WQE_BB),
                reinterpret_cast<const void*>(shape.send_ring + slot * MLX5_SEND_WQE_BB),
                MLX5_SEND_WQE_BB);
  };
  copy_block(0);
  const auto control = read_as<mlx5_wqe_ctrl_seg>(wqe);
  const std::uint32_t segments = be32toh(control.qpn_ds) & 0x3f;
  if (segments == 0 || be32toh(control.qpn_ds) >> 8 != number() ||
      (be32toh(control.opmod_idx_opcode) >> 8 & 0xffff) != fetched_) {
    malformed("the control segment has a wrong index, QP number or size");
  }
  for (std::size_t block = 1; block < blocks_of(segments); ++block) {
    copy_block(block);
  }
  works_.push_back(parse(std::span(wqe).first(segments * segment_size)));
  last_fetched_ = read_as<WqeWords>(wqe);
  fetched_ += blocks_of(segments);
}

Qp::Work Qp::parse(Bytes wqe) const {
  const auto take = [&](std::size_t size) {
    if (size > wqe.size()) {
      malformed("the WQE is longer than its control segment says");
    }
    return std::exchange(wqe, wqe.subspan(size)).first(size);
  };
  const auto control = read_as<mlx5_wqe_ctrl_seg>(take(segment_size));
  Work work{.index = fetched_,
            .opcode = static_cast<std::uint8_t>(be32toh(control.opmod_idx_opcode)),
            .flags = control.fm_ce_se,
            .immediate = control.imm};
  const bool rdma = work.opcode == MLX5_OPCODE_RDMA_READ || work.opcode == MLX5_OPCODE_RDMA_WRITE ||
                    work.opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
  if (!rdma && work.opcode != MLX5_OPCODE_SEND && work.opcode != MLX5_OPCODE_SEND_IMM) {
    return work;
  }
  if (shape.type == IBV_QPT_XRC_SEND) {
    work.srq = be32toh(read_as<std::uint32_t>(take(segment_size))) & mask_24;
  } else if (shape.type == IBV_QPT_UD) {
    const bool extended = (be32toh(read_as<mlx5_wqe_av>(wqe).dqp_dct) & MLX5_EXTENDED_UD_AV) != 0;
    work.datagram = read_as<mlx5_wqe_av>(take(extended ? sizeof(mlx5_wqe_av) : segment_size));
  }
  if (rdma) {
    work.remote = read_as<mlx5_wqe_raddr_seg>(take(segment_size));
  }
  while (!wqe.empty()) {
    const std::uint32_t count = be32toh(read_as<std::uint32_t>(wqe));
    if ((count & MLX5_INLINE_SEG) == 0) {
      work.buffers.segments.push_back(read_as<mlx5_wqe_data_seg>(take(segment_size)));
      continue;
    }
    if (!work.buffers.segments.empty()) {
      malformed("the model takes inline data only before the data segments");
    }
    const std::size_t size = count & ~std::uint32_t{MLX5_INLINE_SEG};
    const std::size_t padded =
        (sizeof count + size + segment_size - 1) / segment_size * segment_size;
    const Bytes data = take(padded).subspan(sizeof count, size);
    work.inline_data.insert(work.inline_data.end(), data.begin(), data.end());
  }
  work.length = work.inline_data.size() + work.buffers.length();
  return work;
}

}  // namespace vnic::mlx5
