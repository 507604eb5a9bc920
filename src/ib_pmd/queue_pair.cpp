#include "ib_pmd/queue_pair.hpp"

#include "base/errors.hpp"
#include "ib_pmd/mlx5/library.hpp"
#include "verbs/memory.hpp"

namespace railyard::ib {
namespace {

constexpr unsigned wanted_inline_size = 128;
// About what a device pins for each send entry, to tell whether the locked-memory limit was hit.
constexpr std::size_t send_entry_size = 256;

Error pair_error(const verbs::Device& device, std::size_t size) {
  const int number = errno;
  Error error = verbs::pinning_error(device, "create a queue pair", size, number, Errc::system);
  // mlx5 says EAGAIN when its firmware has run out.
  if ((number != ENOMEM && number != EAGAIN) || error.code() != Errc::system) {
    return error;
  }
  return fail(Errc::no_memory,
              "cannot create a queue pair on {}: it has {} for all processes together; use qp=xrc "
              "in --net, or fewer sessions",
              device.name(), device.limits().max_qp);
}

verbs::QueuePair create_pair(const Queues& queues, ibv_qp_cap& size) {
  ibv_qp_init_attr_ex wanted{};
  wanted.comp_mask = IBV_QP_INIT_ATTR_PD;
  wanted.pd = queues.direct() ? queues.parent_domain.get() : queues.device->domain();
  wanted.qp_type = queues.xrc ? IBV_QPT_XRC_SEND : IBV_QPT_RC;
  wanted.send_cq = queues.completions.get();
  wanted.recv_cq = queues.xrc ? nullptr : queues.completions.get();
  wanted.srq = queues.xrc ? nullptr : queues.receives.get();
  wanted.cap = size;
  // Unless it is told what will be posted, libmlx5 gives each request room to bind a memory window.
  // Some other providers refuse to be told.
  if (mlx5::is_mlx5(*queues.device)) {
    wanted.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    wanted.send_ops_flags =
        IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ;
  }
  verbs::QueuePair pair(ibv_create_qp_ex(queues.device->context(), &wanted));
  size = wanted.cap;
  return pair;
}

}  // namespace

Result<std::unique_ptr<QueuePair>> QueuePair::create(std::shared_ptr<Queues> queues) {
  if (queues->lanes >= queues->max_lanes) {
    return fail(Errc::no_memory,
                "a worker has all the {} queue pairs that it can on {}; raise max_lanes in --net, "
                "or add workers",
                queues->max_lanes, queues->device->name());
  }
  const unsigned depth = queues->xrc ? shared_send_queue_depth : send_queue_depth;
  // A ring needs twice the depth, since other lanes may send between a claim and its commit. It is
  // asked for as requests of one block, which have nothing inline.
  const unsigned ring_blocks = 2 * depth;
  verbs::QueuePair pair;
  ibv_qp_cap size{};
  // A device's inline limit cannot be asked for, only tried.
  for (const unsigned inline_size : {wanted_inline_size, wanted_inline_size / 4, 0U}) {
    size = {.max_send_wr = queues->direct() ? ring_blocks : depth + 1,
            .max_recv_wr = 0,
            .max_send_sge = 1,
            .max_recv_sge = 0,
            .max_inline_data = queues->direct() ? 0 : inline_size};
    if (pair = create_pair(*queues, size); pair) {
      break;
    }
  }
  if (!pair) {
    return pair_error(*queues->device, send_entry_size * depth);
  }
  std::optional<mlx5::SendRing> ring;
  if (queues->direct()) {
    const auto taken = mlx5::SendRing::take_over(*pair, ring_blocks, queues->blueflame_offset);
    if (!taken) {
      return taken.error();
    }
    ring = *taken;
  }
  std::unique_ptr<QueuePair> self(new QueuePair);
  self->sends_ = std::make_unique<SendQueue>(pair.get(), depth, size.max_inline_data, ring);
  self->device_ = queues->device;
  self->queues_ = std::move(queues);
  self->pair_ = std::move(pair);
  ++self->queues_->lanes;
  return self;
}

Result<std::unique_ptr<QueuePair>> QueuePair::create_target(std::shared_ptr<verbs::Device> device,
                                                            XrcDomain domain) {
  ibv_qp_init_attr_ex wanted{};
  wanted.comp_mask = IBV_QP_INIT_ATTR_XRCD;
  wanted.qp_type = IBV_QPT_XRC_RECV;
  wanted.xrcd = domain.get();
  verbs::QueuePair pair(ibv_create_qp_ex(device->context(), &wanted));
  if (!pair) {
    return pair_error(*device, 0);
  }
  std::unique_ptr<QueuePair> self(new QueuePair);
  self->device_ = std::move(device);
  self->domain_ = std::move(domain);
  self->pair_ = std::move(pair);
  return self;
}

Result<std::unique_ptr<QueuePair>> QueuePair::create_alone(std::shared_ptr<verbs::Device> device) {
  std::unique_ptr<QueuePair> self(new QueuePair);
  self->device_ = std::move(device);
  self->own_completions_.reset(ibv_create_cq(self->device_->context(), 1, nullptr, nullptr, 0));
  if (self->own_completions_) {
    ibv_qp_init_attr wanted{};
    wanted.qp_type = IBV_QPT_RC;
    wanted.send_cq = wanted.recv_cq = self->own_completions_.get();
    wanted.cap.max_send_wr = wanted.cap.max_recv_wr = 1;
    wanted.cap.max_send_sge = wanted.cap.max_recv_sge = 1;
    self->pair_.reset(ibv_create_qp(self->device_->domain(), &wanted));
  }
  if (!self->pair_) {
    return pair_error(*self->device_, send_entry_size);
  }
  return self;
}

QueuePair::~QueuePair() {
  pair_.reset();
  if (queues_) {
    --queues_->lanes;
  }
}

}  // namespace railyard::ib
