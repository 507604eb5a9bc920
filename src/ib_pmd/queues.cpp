#include "ib_pmd/queues.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "base/cpu.hpp"
#include "base/errors.hpp"
#include "base/units.hpp"
#include "verbs/memory.hpp"

namespace railyard::ib {
namespace {

static_assert(pmd::standard_frame_size % cache_line == 0, "buffers lie back to back");

// For frames that need no credit, and for buffers that wait to be posted again.
constexpr unsigned receive_margin = 64;
constexpr unsigned entries_per_lane = own_entries + 1;  // and the drain marker
constexpr unsigned wanted_inline_size = 128;
// About what a device pins for a queue's entry, to tell whether the locked-memory limit was hit.
constexpr std::size_t entry_size = 64;
constexpr std::size_t send_entry_size = 256;

Error creation_error(const Queues& queues, std::string_view action, std::size_t size) {
  return verbs::pinning_error(*queues.device, action, size, errno, Errc::system);
}

Status create_buffers(Queues& queues, int numa_node) {
  const std::size_t size =
      (queues.receive_buffers + queues.send_buffers) * pmd::standard_frame_size;
  auto memory = allocate_eal_memory(size, numa_node, "an RDMA port's buffers");
  if (!memory) {
    return memory.error();
  }
  queues.memory = std::move(*memory);
  auto region = verbs::pin(*queues.device, {queues.memory.get(), size}, Rights::none);
  if (!region) {
    return region.error();
  }
  queues.region = std::move(*region);
  return {};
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
  ibv_srq_init_attr wanted{
      .srq_context = nullptr,
      .attr = {.max_wr = queues.receive_buffers, .max_sge = 1, .srq_limit = 0}};
  queues.receives.reset(ibv_create_srq(queues.device->domain(), &wanted));
  if (!queues.receives) {
    return creation_error(queues, "create a shared receive queue",
                          entry_size * queues.receive_buffers);
  }
  return {};
}

Status create_epoll(Queues& queues) {
  queues.epoll.reset(::epoll_create1(EPOLL_CLOEXEC));
  for (const int fd : {queues.channel->fd, queues.bell.fd()}) {
    epoll_event event{.events = EPOLLIN, .data = {}};
    if (!queues.epoll || fd < 0 ||
        ::epoll_ctl(queues.epoll.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
      return system_error("create an RDMA port's wake-up descriptor");
    }
  }
  return {};
}

}  // namespace

Bell::Bell() : signal_(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {}

void Bell::ring() {
  // A worker clears the descriptor and then reads the flag, so it sees one or the other.
  rung_.exchange(true);
  ::eventfd_write(signal_.get(), 1);
}

void Bell::clear_fd() const {
  eventfd_t ignored = 0;
  ::eventfd_read(signal_.get(), &ignored);
}

Result<std::shared_ptr<Queues>> Queues::create(std::shared_ptr<verbs::Device> device,
                                               const pmd::PortSpec& spec, unsigned max_lanes) {
  const auto most_entries = static_cast<unsigned>(device->limits().max_cqe);
  const unsigned receive_buffers = spec.receive_credits + receive_margin;
  const unsigned common_entries = receive_buffers + shared_entries;
  if (receive_buffers > static_cast<unsigned>(device->limits().max_srq_wr) ||
      common_entries + entries_per_lane > most_entries) {
    return fail(Errc::bad_config, "the queues of {} cannot hold {} receive credits; use fewer",
                device->name(), spec.receive_credits);
  }
  auto queues = std::make_shared<Queues>();
  queues->device = std::move(device);
  queues->receive_buffers = receive_buffers;
  queues->send_buffers = std::max(spec.send_credits, 1U);
  queues->max_lanes = std::min(max_lanes, (most_entries - common_entries) / entries_per_lane);

  Status made = create_buffers(*queues, spec.numa_node);
  if (made) {
    made = create_queues(*queues, common_entries + queues->max_lanes * entries_per_lane);
  }
  if (made) {
    made = create_epoll(*queues);
  }
  if (!made) {
    return made.error();
  }
  return queues;
}

ibv_sge Queues::buffer(unsigned index) const {
  return {.addr = reinterpret_cast<std::uintptr_t>(memory.get() + index * pmd::standard_frame_size),
          .length = pmd::standard_frame_size,
          .lkey = region->lkey};
}

Result<std::unique_ptr<QueuePair>> QueuePair::create(std::shared_ptr<Queues> queues) {
  if (queues->lanes >= queues->max_lanes) {
    return fail(Errc::peer_limit,
                "a worker has all the {} lanes that it can on {}; raise max_lanes in --net, or add "
                "workers",
                queues->max_lanes, queues->device->name());
  }
  // A device's inline limit cannot be asked for, only tried.
  for (const unsigned inline_size : {wanted_inline_size, wanted_inline_size / 4, 0U}) {
    ibv_qp_init_attr wanted{};
    wanted.qp_type = IBV_QPT_RC;
    wanted.send_cq = wanted.recv_cq = queues->completions.get();
    wanted.srq = queues->receives.get();
    wanted.cap.max_send_wr = send_queue_depth + 1;
    wanted.cap.max_send_sge = 1;
    wanted.cap.max_inline_data = inline_size;
    if (verbs::QueuePair pair{ibv_create_qp(queues->device->domain(), &wanted)}) {
      return std::make_unique<QueuePair>(std::move(queues), std::move(pair),
                                         wanted.cap.max_inline_data);
    }
  }
  return creation_error(*queues, "create a queue pair", send_entry_size * send_queue_depth);
}

QueuePair::QueuePair(std::shared_ptr<Queues> queues, verbs::QueuePair pair, unsigned inline_size)
    : queues_(std::move(queues)), pair_(std::move(pair)), inline_size_(inline_size) {
  ++queues_->lanes;
}

QueuePair::~QueuePair() { --queues_->lanes; }

}  // namespace railyard::ib
