#include "ib_pmd/queues.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "ib_pmd/mlx5/library.hpp"
#include "ib_pmd/queue_pair.hpp"
#include "verbs/memory.hpp"

namespace railyard::ib {
namespace {

// Extra buffers serve frames that need no credit, and cover those that wait to be posted again.
constexpr unsigned receive_margin = 64;
constexpr unsigned entries_per_lane = own_entries + 1;  // and the drain marker
// About what a device pins for a queue's entry, to tell whether the locked-memory limit was hit.
constexpr std::size_t entry_size = 64;

Error creation_error(const Queues& queues, std::string_view action, std::size_t size) {
  return verbs::pinning_error(*queues.device, action, size, errno, Errc::system);
}

ibv_srq* create_receive_queue(Queues& queues) {
  const ibv_srq_attr size{.max_wr = queues.receive_buffers->most(), .max_sge = 1, .srq_limit = 0};
  if (!queues.xrc) {
    ibv_srq_init_attr wanted{.srq_context = nullptr, .attr = size};
    return ibv_create_srq(queues.device->domain(), &wanted);
  }
  ibv_srq_init_attr_ex wanted{};
  wanted.attr = size;
  wanted.comp_mask =
      IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
  wanted.srq_type = IBV_SRQT_XRC;
  wanted.pd = queues.device->domain();
  wanted.xrcd = queues.xrc.get();
  wanted.cq = queues.completions.get();
  return ibv_create_srq_ex(queues.device->context(), &wanted);
}

Status create_queues(Queues& queues, unsigned entries) {
  ibv_context* const context = queues.device->context();
  queues.channel.reset(ibv_create_comp_channel(context));
  if (!queues.channel) {
    return system_error("create a completion channel");
  }
  verbs::set_non_blocking(queues.channel->fd);
  queues.completions.reset(
      ibv_create_cq(context, static_cast<int>(entries), nullptr, queues.channel.get(), 0));
  if (!queues.completions) {
    return creation_error(queues, "create a completion queue", 2 * entry_size * entries);
  }
  queues.receives.reset(create_receive_queue(queues));
  if (!queues.receives) {
    return creation_error(queues, "create a shared receive queue",
                          entry_size * queues.receive_buffers->most());
  }
  const int error =
      queues.xrc ? ibv_get_srq_num(queues.receives.get(), &queues.receives_number) : 0;
  return error == 0 ? Status() : system_error("read an XRC receive queue's number", error);
}

Status take_over(const std::shared_ptr<Queues>& queues) {
  ibv_context* const context = queues->device->context();
  ibv_td_init_attr plain{};
  queues->thread_domain.reset(ibv_alloc_td(context, &plain));
  if (queues->thread_domain) {
    ibv_parent_domain_init_attr parts{};
    parts.pd = queues->device->domain();
    parts.td = queues->thread_domain.get();
    queues->parent_domain.reset(ibv_alloc_parent_domain(context, &parts));
  }
  if (!queues->parent_domain) {
    return system_error("allocate a thread domain");
  }
  const auto receives =
      mlx5::ReceiveRing::take_over(*queues->receives, queues->receive_buffers->most());
  const auto completions =
      receives ? mlx5::CompletionRing::take_over(*queues->completions) : receives.error();
  if (!completions) {
    return completions.error();
  }
  queues->receive_ring = *receives;
  queues->completion_ring = *completions;
  // Try a queue pair now, since later is too late to fall back. Running out of them is no refusal.
  const auto trial = QueuePair::create(queues);
  return trial || trial.error().code() != Errc::system ? Status() : trial.error();
}

Result<std::shared_ptr<Queues>> create_for_verbs(const Queues::Spec& spec) {
  const verbs::Device& device = *spec.device;
  const auto max_entries = static_cast<unsigned>(device.limits().max_cqe);
  const unsigned receive_buffers = spec.port.receive_credits + receive_margin;
  // A poll holds its entries while their callbacks send, and so cause others.
  const unsigned common_entries = receive_buffers + shared_entries + poll_budget;
  if (receive_buffers > static_cast<unsigned>(device.limits().max_srq_wr) ||
      common_entries + entries_per_lane > max_entries) {
    return fail(Errc::bad_config, "the queues of {} cannot hold {} receive credits; use fewer",
                device.name(), spec.port.receive_credits);
  }
  const verbs::BufferSource source{.device = spec.device,
                                   .numa_node = spec.port.numa_node,
                                   .slow_path = spec.slow_path,
                                   .waker = spec.waker};
  const auto sends = verbs::BufferSupply::create(source, verbs::first_send_buffers,
                                                 std::max(spec.port.send_credits, 1U));
  const auto receives =
      sends ? verbs::BufferSupply::create(source, verbs::first_receive_buffers, receive_buffers)
            : sends.error();
  if (!receives) {
    return receives.error();
  }
  auto queues = std::make_shared<Queues>();
  queues->device = spec.device;
  queues->xrc = spec.xrc;
  queues->waker = spec.waker;
  queues->receive_buffers = *receives;
  queues->send_buffers = *sends;
  queues->max_lanes =
      std::min(spec.settings.max_lanes, (max_entries - common_entries) / entries_per_lane);
  const Status made = create_queues(*queues, common_entries + queues->max_lanes * entries_per_lane);
  if (!made) {
    return made.error();
  }
  return queues;
}

}  // namespace

Result<std::shared_ptr<Queues>> Queues::create(const Spec& spec) {
  auto queues = create_for_verbs(spec);
  if (!queues || spec.settings.path == Settings::Path::verbs) {
    return queues;
  }
  const bool is_mlx5 = mlx5::is_mlx5(*spec.device);
  const Status taken = is_mlx5 ? take_over(*queues) : Error(Errc::no_device, "it is not an mlx5");
  if (!taken && (is_mlx5 || spec.settings.path == Settings::Path::direct)) {
    log(LogLevel::warning, "{} falls back to verbs, which costs more for each message: {}",
        spec.device->name(), taken.error().detail());
  }
  if (!taken && is_mlx5) {
    queues->reset();  // libmlx5 does not take back a queue that it has let go of.
    return create_for_verbs(spec);
  }
  return queues;
}

}  // namespace railyard::ib
