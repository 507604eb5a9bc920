#include "efa_pmd/srd.hpp"

#include <vector>

#include "base/errors.hpp"
#include "base/random.hpp"
#include "efa_pmd/library.hpp"

namespace railyard::efa {
namespace {

// Higher qkeys are privileged.
constexpr std::uint32_t qkey_mask = 0x7fff'ffff;
// This is enough for a receiver that is only late. 7 would retry for ever, and hold up the queue's
// other peers.
constexpr std::uint8_t rnr_retries = 3;

}  // namespace

Result<std::unique_ptr<Srd>> Srd::create(std::shared_ptr<const Nic> nic, const Shape& shape) {
  std::unique_ptr<Srd> self(new Srd(std::move(nic)));
  // Every request is signalled.
  Status made = self->create_completions(shape.sends + shape.receives);
  made = made ? self->create_pair(shape) : made;
  made = made ? self->make_ready() : made;
  if (!made) {
    return made.error();
  }
  return self;
}

Status Srd::create_completions(unsigned entries) {
  ibv_context* const context = nic_->device->context();
  channel_.reset(ibv_create_comp_channel(context));
  if (!channel_) {
    return system_error("create a completion channel on " + nic_->name);
  }
  verbs::set_non_blocking(channel_->fd);
  const auto create = [&] {
    ibv_cq_init_attr_ex wanted{};
    wanted.cqe = entries;
    wanted.channel = channel_.get();
    wanted.wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM;
    completions_.reset(ibv_create_cq_ex(context, &wanted));
  };
  create();
  if (!completions_ && errno == EOPNOTSUPP) {
    channel_.reset();  // Early devices raise no events.
    create();
  }
  return completions_ ? Status() : system_error("create a completion queue on " + nic_->name);
}

Status Srd::create_pair(const Shape& shape) {
  ibv_qp_init_attr_ex wanted{};
  wanted.qp_type = IBV_QPT_DRIVER;
  wanted.send_cq = wanted.recv_cq = ibv_cq_ex_to_cq(completions_.get());
  wanted.cap = {.max_send_wr = shape.sends,
                .max_recv_wr = shape.receives,
                .max_send_sge = 1,
                .max_recv_sge = 1,
                .max_inline_data = nic_->inline_size};
  wanted.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  wanted.pd = nic_->device->domain();
  wanted.send_ops_flags = IBV_QP_EX_WITH_SEND_WITH_IMM;
  if (shape.copies) {
    wanted.send_ops_flags |= IBV_QP_EX_WITH_RDMA_READ;
    wanted.send_ops_flags |= nic_->caps.writes != 0 ? unsigned{IBV_QP_EX_WITH_RDMA_WRITE} : 0U;
  }
  efadv_qp_init_attr kind{};
  kind.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD;
  // The device chooses the number. One that is reserved is held, in a state that serves no one,
  // until the device has offered another.
  const auto create = [&] {
    return verbs::QueuePair(
        library().create_qp_ex(nic_->device->context(), &wanted, &kind, sizeof kind));
  };
  std::vector<verbs::QueuePair> passed_over;
  for (pair_ = create(); pair_ && nic_->reserved_numbers.contains(pair_->qp_num);
       pair_ = create()) {
    passed_over.push_back(std::move(pair_));
  }
  if (!pair_ && errno == ENOMEM) {
    return fail(Errc::no_memory,
                "cannot create a queue pair on {}: it has {} for all processes together, and a "
                "worker takes two; run fewer workers, or give each process its own devices{}",
                nic_->name, nic_->device->limits().max_qp,
                passed_over.empty() ? ""
                                    : "; some numbers also wait for peers that were fenced while "
                                      "stopped, so continue or end those");
  }
  if (!pair_) {
    return system_error("create an SRD queue pair on " + nic_->name);
  }
  sender_ = ibv_qp_to_qp_ex(pair_.get());
  sender_->wr_flags = IBV_SEND_SIGNALED;
  inline_size_ = nic_->inline_size;
  address_ = {.qkey = shape.qkey.value_or(random_value<std::uint32_t>() & qkey_mask),
              .number = pair_->qp_num};
  return {};
}

Status Srd::make_ready() {
  ibv_qp_attr wanted{};
  wanted.port_num = 1;
  wanted.qkey = address_.qkey;
  wanted.rnr_retry = rnr_retries;
  const int rnr = nic_->retries_rnr ? IBV_QP_RNR_RETRY : 0;
  const auto steps = std::to_array<std::pair<ibv_qp_state, int>>(
      {{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY},
       {IBV_QPS_RTR, 0},
       {IBV_QPS_RTS, IBV_QP_SQ_PSN | rnr}});
  for (const auto& [state, fields] : steps) {
    wanted.qp_state = state;
    if (const int error = ibv_modify_qp(pair_.get(), &wanted, IBV_QP_STATE | fields); error != 0) {
      return system_error("start a queue pair on " + nic_->name, error);
    }
  }
  return {};
}

bool Srd::works() const {
  ibv_qp_attr now{};
  ibv_qp_init_attr ignored{};
  return ibv_query_qp(pair_.get(), &now, IBV_QP_STATE, &ignored) == 0 &&
         now.qp_state == IBV_QPS_RTS;
}

void Srd::arm() {
  if (!channel_) {
    return;
  }
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  errno = 0;
  while (ibv_get_cq_event(channel_.get(), &queue, &context) == 0) {
    ibv_ack_cq_events(queue, 1);
  }
  if (errno == EIO) {
    nic_->defunct = true;
  }
  ibv_req_notify_cq(ibv_cq_ex_to_cq(completions_.get()), 0);
}

std::span<const Completion> Srd::read_completions(Completions& into) {
  ibv_cq_ex* const queue = completions_.get();
  std::size_t count = 0;
  do {
    Completion& completion = into[count++];
    completion.id = queue->wr_id;
    completion.error = VendorError::none;
    if (queue->status != IBV_WC_SUCCESS) [[unlikely]] {
      completion.error = std::max(VendorError{ibv_wc_read_vendor_err(queue)}, VendorError::flushed);
    } else if ((completion.id & receive_flag) != 0) {
      completion.size = ibv_wc_read_byte_len(queue);
      completion.token = ibv_wc_read_imm_data(queue);
    }
  } while (count < into.size() && ibv_next_poll(queue) == 0);
  ibv_end_poll(queue);
  return std::span(into).first(count);
}

}  // namespace railyard::efa
